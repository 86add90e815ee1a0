#version 460
// The GLU as a dispatch of its own, for when gate and up are not fused: both make a trip through memory.
#include "include/common.glsl"
#include "include/glu.glsl"

layout(push_constant) uniform Arguments { uint first_workgroup, values; };
layout(binding = 0) restrict readonly buffer Gate { float gates[]; };
layout(binding = 1) restrict readonly buffer Up { float ups[]; };
layout(binding = 2) restrict writeonly buffer Output { float outputs[]; };

void main() {
    if (invocation_index < values) outputs[invocation_index] = glu(gates[invocation_index], ups[invocation_index]);
}
