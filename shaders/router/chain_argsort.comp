#version 460
// Unfused router, step 2: a bitonic sort of all of a token's experts, to keep the first top_k. One workgroup a token.
#include "include/common.glsl"

layout(constant_id = 10) const uint PADDED_EXPERTS = 64;
layout(push_constant) uniform Arguments { uint first_workgroup, experts, top_k; };
layout(binding = 0) restrict readonly buffer Keys { uint keys[]; };
layout(binding = 1) restrict writeonly buffer Ids { uint ids[]; };

shared uvec2 entries[PADDED_EXPERTS];  // key, id

void main() {
    uint token = workgroup_index, own = gl_LocalInvocationID.x;
    for (uint i = own; i < PADDED_EXPERTS; i += WORKGROUP)
        entries[i] = uvec2(i < experts ? keys[token * experts + i] : 0, i);
    barrier();
    for (uint run = 2; run <= PADDED_EXPERTS; run *= 2) {
        for (uint gap = run / 2; gap > 0; gap /= 2) {
            for (uint comparison = own; comparison < PADDED_EXPERTS / 2; comparison += WORKGROUP) {
                uint i = 2 * comparison - (comparison & (gap - 1));  // the lower of its two entries
                uvec2 a = entries[i], b = entries[i + gap];
                bool b_is_better = b.x > a.x || (b.x == a.x && b.y < a.y);
                bool best_first = (i & run) == 0;  // runs take turns in their direction
                if (b_is_better == best_first) {
                    entries[i] = b;
                    entries[i + gap] = a;
                }
            }
            barrier();
        }
    }
    for (uint rank = own; rank < top_k; rank += WORKGROUP) ids[token * top_k + rank] = entries[rank].y;
}
