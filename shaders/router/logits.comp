#version 460
// logits[token, expert] = x[token] · router[expert], in f32.
// A workgroup takes TILE_TOKENS tokens and four experts, and its invocations share out the columns: with so little
// work, what counts is that every load is in flight at once.
#include "include/common.glsl"
#include "include/lanes.glsl"

layout(constant_id = 40) const uint QUADS = 16;  // columns ÷ 4
layout(constant_id = 41) const uint TILE_TOKENS = 1;
layout(push_constant) uniform Arguments { uint first_workgroup, tokens, experts; };
layout(binding = 0) restrict readonly buffer Input { vec4 x[]; };
layout(binding = 1) restrict readonly buffer Router { vec4 router[]; };
layout(binding = 2) restrict writeonly buffer Logits { float logits[]; };

shared vec4 partials[TILE_TOKENS][TEAMS];

void main() {
    uint expert_tiles = CEIL_DIV(experts, 4);
    uint first_expert = workgroup_index % expert_tiles * 4;
    uint first_token = workgroup_index / expert_tiles * TILE_TOKENS;
    vec4 sums[TILE_TOKENS];
    [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) sums[t] = vec4(0);
    [[dont_unroll]] for (uint quad = thread; quad < QUADS; quad += WORKGROUP) {
        mat4 rows;
        [[unroll]] for (uint e = 0; e < 4; e++) rows[e] = router[min(first_expert + e, experts - 1) * QUADS + quad];
        vec4 inputs[TILE_TOKENS];
        [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) {
            inputs[t] = x[min(first_token + t, tokens - 1) * QUADS + quad];
        }
        pin_loads();
        [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) sums[t] += inputs[t] * rows;
    }
    [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) {
        vec4 total = team_sum(sums[t]);
        if (lane == 0) partials[t][team] = total;
    }
    barrier();
    for (uint i = thread; i < 4 * TILE_TOKENS; i += WORKGROUP) {
        float total = 0;
        for (uint other = 0; other < TEAMS; other++) total += partials[i / 4][other][i % 4];
        uint token = first_token + i / 4, expert = first_expert + i % 4;
        if (token < tokens && expert < experts) logits[token * experts + expert] = total;
    }
}
