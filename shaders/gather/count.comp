#version 460
// counts[expert] = how many slots chose it. One workgroup an expert.
#include "include/common.glsl"

layout(push_constant) uniform Arguments { uint first_workgroup, tokens, top_k; };
layout(binding = 0) restrict readonly buffer Ids { uint ids[]; };
layout(binding = 1) restrict writeonly buffer Counts { uint counts[]; };

shared uint total;

void main() {
    uint own = gl_LocalInvocationID.x, count = 0;
    if (own == 0) total = 0;
    barrier();
    for (uint slot = own; slot < tokens * top_k; slot += WORKGROUP) count += uint(ids[slot] == workgroup_index);
    count = subgroupAdd(count);
    if (subgroupElect()) atomicAdd(total, count);
    barrier();
    if (own == 0) counts[workgroup_index] = total;
}
