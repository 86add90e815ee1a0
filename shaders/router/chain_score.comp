#version 460
// Unfused router, step 1: every expert's ranking key and score go to memory. One team a token.
#include "include/common.glsl"
#include "include/lanes.glsl"

layout(push_constant) uniform Arguments { uint first_workgroup, tokens, experts; };
layout(binding = 0) restrict writeonly buffer Keys { uint all_keys[]; };
layout(binding = 1) restrict writeonly buffer LogScores { float all_log_scores[]; };

#include "include/gating.glsl"

void main() {
    uint token = workgroup_index * TEAMS + team;
    rank_experts(min(token, tokens - 1));
    [[unroll]] for (uint place = 0; place < PLACES; place++) {
        if (token >= tokens || expert_at(place) >= experts) continue;
        all_keys[token * experts + expert_at(place)] = keys[place];
        all_log_scores[token * experts + expert_at(place)] = log_weight(load_logit(token, expert_at(place)));
    }
}
