#version 460
// Tiled mul_mat_id in f32. A workgroup gathers up to TILE_TOKENS pairs of one expert, in the way that is plugged in as
// gather.glsl, and multiplies them by 64 rows. Each weight is dequantized once a tile, into shared memory.
#include "include/common.glsl"
#include "include/lanes.glsl"
#include "include/experts.glsl"
#include "include/floats.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 32;
const uint OWN_STRIPS = 4 / MATRICES;  // of each matrix
const uint TOKEN_STRIDE = WORKGROUP / 16, OWN_TOKENS = TILE_TOKENS / TOKEN_STRIDE;

shared uint tile_pairs[TILE_TOKENS];
shared vec4 weights[64][17], activations[TILE_TOKENS][17];  // one step; the 17th keeps rows in different banks

// uint gather(tile, out expert) fills tile_pairs and returns how many there are.
#include "gather.glsl"

void stage(uint first_strip, uint step, uint count) {
    for (uint i = thread; i < 4 * 32; i += WORKGROUP) {
        uint slice = i / 32, position = i % 32, quarter = i % 4;
        Cell cell = load_cell(matrices_of(slice / OWN_STRIPS), first_strip + slice % OWN_STRIPS, step, position);
        Scales scales = cell_scales(cell, quarter);
        [[unroll]] for (uint row = 0; row < 2; row++)
            [[unroll]] for (uint quad = 0; quad < 4; quad++)
                weights[slice * 16 + position / 4 + 8 * row][quarter * 4 + quad] =
                    code_quad(cell, row, quad) * scales.scale[row] + scales.offset[row];
    }
    for (uint i = thread; i < count * 16; i += WORKGROUP)
        activations[i / 16][i % 16] = inputs[(tile_pairs[i / 16] / pairs_per_input * STEPS + step) * 16 + i % 16];
}

void main() {
    const uint ROW_BLOCKS = STRIPS / OWN_STRIPS;
    uint expert, count = gather(workgroup_index / ROW_BLOCKS, expert);
    if (count == 0) return;
    uint first_strip = workgroup_index % ROW_BLOCKS * OWN_STRIPS, row = thread % 16, first_token = thread / 16;

    vec4 sums[OWN_TOKENS];  // this invocation's row in each of the four strips
    [[unroll]] for (uint t = 0; t < OWN_TOKENS; t++) sums[t] = vec4(0);
    for (uint step = 0; step < STEPS; step++) {
        barrier();
        stage(expert * STRIPS + first_strip, step, count);
        barrier();
        if (first_token >= count) continue;
        for (uint quad = 0; quad < 16; quad++) {
            mat4 rows;
            [[unroll]] for (uint s = 0; s < 4; s++) rows[s] = weights[16 * s + row][quad];
            mat4 columns = transpose(rows);
            [[unroll]] for (uint t = 0; t < OWN_TOKENS; t++) {
                vec4 x = activations[first_token + t * TOKEN_STRIDE][quad];
                [[unroll]] for (uint i = 0; i < 4; i++) sums[t] += columns[i] * x[i];
            }
        }
    }
    [[unroll]] for (uint t = 0; t < OWN_TOKENS; t++) {
        uint token = first_token + t * TOKEN_STRIDE;
        if (token >= count) continue;
        [[unroll]] for (uint s = 0; s < OWN_STRIPS; s++)
            store_output(tile_pairs[token], expert, (first_strip + s) * 16 + row, vec2(sums[t][s], sums[t][s | 2]));
    }
}
