#version 460
// The least that a dispatch can do: read a word and write it back. A chain of these measures the cost of a dispatch.
#include "include/common.glsl"

layout(binding = 0) restrict buffer Counter { uint counter; };

void main() {
    if (gl_LocalInvocationID.x == 0) counter++;
}
