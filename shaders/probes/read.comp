#version 460
// Read memory as fast as it comes: contiguous 16-byte loads, four in flight for each invocation.
#extension GL_EXT_buffer_reference : require
#include "include/common.glsl"

layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Source { uvec4 vectors[]; };
layout(push_constant) uniform Arguments { Source source; uint first_workgroup; };
layout(binding = 0) restrict writeonly buffer Sink { uint sink; };

void main() {
    uvec4 mixed = uvec4(0);
    [[unroll]] for (uint i = 0; i < 4; i++)
        mixed += source.vectors[(workgroup_index * 4 + i) * WORKGROUP + gl_LocalInvocationID.x];
    if (mixed.x + mixed.y + mixed.z + mixed.w == 1) sink = 1;  // almost never true, but it keeps the loads alive
}
