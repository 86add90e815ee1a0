// What the tiled kernels with f16 operands have in common: their shared memory, and the files that read and write it.
//
// The including shader declares TILE_TOKENS, GROUP_STRIPS (the workgroup's strips of each matrix), K_SPLIT (the parts
// in which a row is summed) and STAGING_VECTORS (the shared memory for its operands). A *slice* is a strip of either
// matrix: first those of gate, then those of up.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "include/halves.glsl"

layout(constant_id = 34) const uint ROUND_TOKENS = 8;  // results leave through shared memory, so many at a time

// Odd strides avoid bank conflicts: a row of one step takes 9 vectors for its 8, and a strip's results 5 for their 4.
const uint ROW_VECTORS = 9;
const uint SLICES = MATRICES * GROUP_STRIPS;
const uint RESULT_STRIDE = (K_SPLIT * SLICES * 5) | 1;  // from one token's results to the next
shared uvec4 scratch[LARGER(STAGING_VECTORS, ROUND_TOKENS * RESULT_STRIDE)];  // operands first, then results

#include "matmul/own_tile.glsl"
#include "matmul/half_weights.glsl"
#include "matmul/half_inputs.glsl"
#include "matmul/tile_results.glsl"

void stage_block(Block block, float peak, uint vector) {
    [[unroll]] for (uint v = 0; v < 2; v++) scratch[vector + v] = halves_at_peak(block, v, peak);
}
