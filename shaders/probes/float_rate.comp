#version 460
// f32 multiply-adds with no memory traffic: 128 a round, in 16 chains, which fit even a CPU's registers.
#include "include/common.glsl"

layout(push_constant) uniform Arguments { uint first_workgroup, rounds; float factor; };
layout(binding = 1) restrict writeonly buffer Sink { float sink; };

void main() {
    vec4 values[4];
    [[unroll]] for (uint i = 0; i < 4; i++) values[i] = vec4(0, 1, 2, 3) + float(4 * i + gl_LocalInvocationID.x);
    for (uint turn = 0; turn < rounds; turn++)
        [[unroll]] for (uint i = 0; i < 32; i++) values[i % 4] = fma(values[i % 4], vec4(factor), vec4(1));
    [[unroll]] for (uint i = 1; i < 4; i++) values[0] += values[i];
    if (dot(values[0], vec4(1)) == 0.1234) sink = 1;  // almost never true, but it keeps the work alive
}
