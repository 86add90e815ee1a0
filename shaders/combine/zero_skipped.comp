#version 460
// Zero the output rows of the pairs whose id is −1, which the mul_mat_id kernels skip. One workgroup a pair.
#include "include/common.glsl"

layout(push_constant) uniform Arguments { uint first_workgroup, rows; };
layout(binding = 0) restrict readonly buffer Ids { int ids[]; };
layout(binding = 1) restrict writeonly buffer Output { float outputs[]; };

void main() {
    if (ids[workgroup_index] >= 0) return;
    for (uint row = gl_LocalInvocationID.x; row < rows; row += WORKGROUP) outputs[workgroup_index * rows + row] = 0;
}
