#version 460
// f32 rows to the blocks of byte_blocks.glsl. An invocation for each block of 32.
#include "include/common.glsl"
#include "matmul/byte_blocks.glsl"

layout(push_constant) uniform Arguments { uint first_workgroup, blocks; };
layout(binding = 0) restrict readonly buffer Input { vec4 inputs[]; };
layout(binding = 1) restrict writeonly buffer Output { uvec4 outputs[]; };

void main() {
    uint block = invocation_index;
    if (block >= blocks) return;
    vec4 values[8];
    uvec4 bits = uvec4(0);  // of the largest magnitudes. Compared as bits, NaN is the largest, and reaches the scale.
    [[unroll]] for (uint quad = 0; quad < 8; quad++) {
        values[quad] = inputs[block * 8 + quad];
        bits = max(bits, floatBitsToUint(values[quad]) & 0x7FFFFFFF);
    }
    uint largest_bits = max(max(bits.x, bits.y), max(bits.z, bits.w));
    float largest = uintBitsToFloat(max(largest_bits, floatBitsToUint(1e-35)));  // so that zeros do not divide by 0

    float factor = 127 / largest, scale = largest / 127;
    ivec2 sums = ivec2(0);
    [[unroll]] for (uint v = 0; v < 2; v++) {
        uvec4 codes;
        [[unroll]] for (uint quad = 0; quad < 4; quad++) {
            codes[quad] = round_to_bytes(values[4 * v + quad], factor);
            sums[v] += dot_bytes(codes[quad], 0x01010101);
        }
        outputs[block * BLOCK_VECTORS + v] = codes;
    }
    outputs[block * BLOCK_VECTORS + 2] = floatBitsToUint(scale * vec4(1, sums.x + sums.y, sums));
}
