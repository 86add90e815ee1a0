#version 460
// Unfused router, the remaining steps: each is a dispatch of its own, with next to nothing to do.
//   TAKE the winners' scores; SUM them per token; DIVIDE by the sum; SCALE.
#include "include/common.glsl"
#include "include/lanes.glsl"

const uint TAKE = 0, SUM = 1, DIVIDE = 2, SCALE = 3;
layout(push_constant) uniform Arguments { uint first_workgroup, tokens, experts, top_k, operation; };
layout(binding = 0) restrict readonly buffer Ids { uint ids[]; };
layout(binding = 1) restrict readonly buffer LogScores { float all_log_scores[]; };
layout(binding = 2) restrict buffer Shares { float shares[]; };  // logarithms until DIVIDE
layout(binding = 3) restrict buffer Sums { vec2 sums[]; };       // the largest logarithm, and the sum relative to it

#include "include/gating.glsl"

vec2 sum_token(uint token) {
    uint peak_key = LOWEST_KEY;
    for (uint rank = 0; rank < top_k; rank++) peak_key = max(peak_key, to_key(shares[token * top_k + rank]));
    float peak = from_key(peak_key), total = 0;
    for (uint rank = 0; rank < top_k; rank++) total += softmax_term(shares[token * top_k + rank], peak);
    return vec2(peak, max(total, 1));
}

void main() {
    uint slot = invocation_index, token = slot / top_k;
    if (token >= tokens) return;
    if (operation == TAKE) {
        float logarithm = all_log_scores[token * experts + ids[slot]];
        shares[slot] = RENORMALIZE ? logarithm : exp(logarithm);
    }
    if (operation == SUM && slot % top_k == 0) sums[token] = sum_token(token);
    if (operation == DIVIDE) shares[slot] = softmax_term(shares[slot], sums[token].x) / sums[token].y;
    if (operation == SCALE) shares[slot] *= ROUTE_SCALE;
}
