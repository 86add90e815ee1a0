#version 460
// mul_mat_id on cooperative matrices, with weights that never touch shared memory. Pairs arrive sorted into tiles.
//
// A cell is exactly what one lane holds of four 16×16 fragments. So a lane loads its cell, dequantizes it in registers
// and hands it to the matrix unit. The columns come in an odd order, which does no harm, since the activations follow
// the same one. Only they are staged in shared memory, in two buffers that take turns.
//
// Subgroups share out the tile by rows, by tokens and along K. Each keeps DEPTH steps of weights in flight.
#include "include/common.glsl"
#include "fragments.glsl"
#include "include/experts.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 8;
layout(constant_id = 41) const uint OWN_STRIPS = 1;   // of each matrix, for one subgroup
layout(constant_id = 42) const uint ROW_SPLIT = 4;
layout(constant_id = 43) const uint TOKEN_SPLIT = 1;
layout(constant_id = 44) const uint K_SPLIT = 1;
layout(constant_id = 45) const uint DEPTH = 2;
layout(constant_id = 46) const uint STAGE = 2;        // a subgroup's steps between barriers; it divides DEPTH
layout(constant_id = 47) const uint FILL_LEVELS = 1;  // copies of the main loop, for tiles that are partly full
const uint GROUP_STRIPS = OWN_STRIPS * ROW_SPLIT, STAGE_STEPS = STAGE * K_SPLIT;
const uint BUFFER_VECTORS = STAGE_STEPS * TILE_TOKENS * 9, STAGING_VECTORS = 2 * BUFFER_VECTORS;
#include "matmul/half_tile.glsl"

const uint OWN_SLICES = OWN_STRIPS * MATRICES, OWN_COLUMNS = TILE_TOKENS / 8 / TOKEN_SPLIT;  // a column is 8 tokens
const uint STAGE_BLOCKS = STAGE_STEPS * TILE_TOKENS * 4, OWN_BLOCKS = CEIL_DIV(STAGE_BLOCKS, WORKGROUP);
#define position (thread % 32)
#define row_part (thread / 32 % ROW_SPLIT)
#define token_part (thread / 32 / ROW_SPLIT % TOKEN_SPLIT)
#define k_part (thread / 32 / (ROW_SPLIT * TOKEN_SPLIT) % K_SPLIT)
#define column_start(c) (((c) * TOKEN_SPLIT + token_part) * 8)
#define block_row(i) (thread / 4 + (i) * (WORKGROUP / 4))  // step of the stage · TILE_TOKENS + token

Cell cells[DEPTH][OWN_SLICES];
Block blocks[OWN_BLOCKS];
Sums sums[OWN_SLICES][OWN_COLUMNS];
float gains[OWN_SLICES], peaks[OWN_BLOCKS];
uint strips[OWN_STRIPS], input_rows[OWN_BLOCKS];

// Past the last step, weights repeat and activations are zero.
void load_cells(uint ring, uint first_step) {
    uint step = STEPS % K_SPLIT == 0 ? first_step + k_part : min(first_step + k_part, STEPS - 1);
    if (first_step < STEPS)
        [[unroll]] for (uint s = 0; s < OWN_SLICES; s++)
            cells[ring][s] = load_cell(matrices_of(s / OWN_STRIPS), strips[s % OWN_STRIPS], step, position);
}

void load_blocks(uint first_step) {
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++) {
        uint step = first_step + block_row(i) / TILE_TOKENS;
        if (STEPS % K_SPLIT != 0) blocks[i] = Block(uvec4[](uvec4(0), uvec4(0)), 0);
        if (block_row(i) < STAGE_BLOCKS / 4 && block_row(i) % TILE_TOKENS < count && step < STEPS)
            blocks[i] = load_block((input_rows[i] * STEPS + step) * 4 + thread % 4);
    }
}

void stage_blocks(uint buffer_start) {
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++)
        if (block_row(i) < STAGE_BLOCKS / 4 && block_row(i) % TILE_TOKENS < count)
            stage_block(blocks[i], peaks[i], buffer_start + block_row(i) * ROW_VECTORS + thread % 4 * 2);
}

// One step, for the first `columns` columns. The ring's place is refilled as soon as it has been dequantized.
void multiply_step(uint ring, uint first_step, uint step_start, uint columns) {
    Scales scales[OWN_SLICES];
    [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) scales[s] = cell_scales(cells[ring][s], thread % 4);
    [[unroll]] for (uint vector = 0; vector < 2; vector++) {
        uvec4 weights[OWN_SLICES][2];
        [[unroll]] for (uint s = 0; s < OWN_SLICES; s++)
            [[unroll]] for (uint p = 0; p < 8; p++)
                weights[s][p / 4][p % 4] = weight_halves(cells[ring][s], scales[s], gains[s], 8 * vector + p);
        if (vector == 1) load_cells(ring, first_step + DEPTH * K_SPLIT);
        [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) {
            if (c >= columns) continue;
            uvec4 x = scratch[step_start + (column_start(c) + position / 4) * ROW_VECTORS + thread % 4 * 2 + vector];
            [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) sums[s][c] = multiply_add(weights[s][0], x.xy, sums[s][c]);
            [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) sums[s][c] = multiply_add(weights[s][1], x.zw, sums[s][c]);
        }
    }
}

void multiply(uint columns) {
    uint buffer_start = 0;
    [[dont_unroll]] for (uint lap_step = 0; lap_step < STEPS; lap_step += DEPTH * K_SPLIT) {
        [[unroll]] for (uint ring = 0; ring < DEPTH; ring++) {
            uint first_step = lap_step + ring * K_SPLIT;
            if (STEPS % (DEPTH * K_SPLIT) != 0 && first_step >= STEPS) continue;
            if (ring % STAGE == 0) {
                buffer_start = BUFFER_VECTORS - buffer_start;
                stage_blocks(buffer_start);
                barrier();
                load_blocks(first_step + STAGE_STEPS);
            }
            multiply_step(ring, first_step, buffer_start + (ring % STAGE * K_SPLIT + k_part) * TILE_TOKENS * ROW_VECTORS, columns);
        }
    }
}

void write_results() {
    barrier();
    for (uint first_token = 0; first_token < count; first_token += ROUND_TOKENS) {
        [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) {
            if (c * TOKEN_SPLIT * 8 - first_token >= ROUND_TOKENS) continue;
            [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) {
                uint slice = s / OWN_STRIPS * GROUP_STRIPS + row_part * OWN_STRIPS + s % OWN_STRIPS;
                uint vector = result_vector(column_start(c) + thread % 4 * 2, k_part, slice) + position / 16;
                [[unroll]] for (int i = 0; i < 4; i++)
                    scratch[vector + i % 2 * RESULT_STRIDE + i / 2 * 2][position / 4 % 4] = floatBitsToUint(sums[s][c][i]);
            }
        }
        write_round(first_token);
    }
}

void main() {
    find_tile();
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++) input_rows[i] = pair_of(block_row(i) % TILE_TOKENS) / pairs_per_input;
    if (count == 0) return;

    [[unroll]] for (uint s = 0; s < OWN_STRIPS; s++) strips[s] = strip_of(row_part * OWN_STRIPS + s);
    load_blocks(0);
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++)
        peaks[i] = INPUT_IN_BLOCKS && block_row(i) % TILE_TOKENS < count ? input_peaks[input_rows[i]] : 1;
    [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) {
        gains[s] = load_gain(matrices_of(s / OWN_STRIPS), strips[s % OWN_STRIPS]);
        [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) sums[s][c] = Sums(0);
    }
    [[unroll]] for (uint ring = 0; ring < DEPTH; ring++) load_cells(ring, ring * K_SPLIT);
    prepare_results();

    // A branch for each column would keep the compiler from overlapping them, so branch once, to a loop that has none.
    const uint LEVEL_TOKENS = TILE_TOKENS / FILL_LEVELS;
    [[unroll]] for (uint level = 1; level <= FILL_LEVELS; level++)
        if (FILL_LEVELS == 1 || CEIL_DIV(count, LEVEL_TOKENS) == level) multiply(level * OWN_COLUMNS / FILL_LEVELS);
    write_results();
}
