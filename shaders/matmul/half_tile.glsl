// What the kernels with f16 operands share: their shared memory, and a file for each step around the product.
// The including shader declares TILE_TOKENS, GROUP_STRIPS (of each matrix), K_SPLIT and STAGING_VECTORS.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "include/halves.glsl"

layout(constant_id = 34) const uint ROUND_TOKENS = 8;  // results leave through shared memory, so many at a time

// In shared memory, a row of one step takes 9 vectors for 8, and a strip's 16 results 5 for 4: no bank conflicts.
const uint ROW_VECTORS = 9, SLICES = MATRICES * GROUP_STRIPS, RESULT_STRIDE = K_SPLIT * SLICES * 5 | 1;
shared uvec4 scratch[LARGER(STAGING_VECTORS, ROUND_TOKENS * RESULT_STRIDE)];  // operands first, then results

#include "matmul/own_tile.glsl"
#include "matmul/half_weights.glsl"
#include "matmul/half_inputs.glsl"
#include "matmul/tile_results.glsl"

void stage_block(Block block, float peak, uint vector) {
    [[unroll]] for (uint v = 0; v < 2; v++) scratch[vector + v] = halves_at_peak(block, v, peak);
}
