#version 460
// f32 multiply-adds with no memory traffic: 32 independent ones for each invocation, `rounds` times.
#include "include/common.glsl"

layout(push_constant) uniform Arguments { uint first_workgroup, rounds; float factor; };
layout(binding = 1) restrict writeonly buffer Sink { float sink; };

void main() {
    vec4 values[8];
    [[unroll]] for (uint i = 0; i < 8; i++) values[i] = vec4(0, 1, 2, 3) + float(4 * i + gl_LocalInvocationID.x);
    for (uint turn = 0; turn < rounds; turn++)
        [[unroll]] for (uint i = 0; i < 8; i++) values[i] = fma(values[i], vec4(factor), vec4(1));
    [[unroll]] for (uint i = 1; i < 8; i++) values[0] += values[i];
    if (dot(values[0], vec4(1)) == 0.1234) sink = 1;
}
