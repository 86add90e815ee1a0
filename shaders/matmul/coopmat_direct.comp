#version 460
// mul_mat_id on cooperative matrices, with weights that never touch shared memory. Slots arrive sorted into tiles.
//
// A cell is exactly what one lane holds of four 16×16 fragments. So a lane loads its cell, dequantizes it in registers
// and hands it to the matrix unit. The columns come in an odd order, which does no harm, since the activations follow
// the same one. Only they are staged in shared memory, in two buffers that take turns.
//
// Subgroups share out the tile by rows, by tokens and along K. Each keeps a ring of DEPTH steps of weights: while
// it multiplies one, the next are on their way. The main loop has no conditional loads, which would cost copies.
#define SHARES_ADDRESSES
#include "include/common.glsl"
#include "fragments.glsl"
#include "include/experts.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 8;
layout(constant_id = 41) const uint OWN_SLICES = 2;   // the slices in a row that one subgroup takes
layout(constant_id = 42) const uint ROW_SPLIT = 4;
layout(constant_id = 43) const uint TOKEN_SPLIT = 1;
layout(constant_id = 44) const uint K_SPLIT = 1;
layout(constant_id = 45) const uint DEPTH = 2;
layout(constant_id = 46) const uint STAGE = 2;        // a subgroup's steps between barriers; it divides DEPTH
layout(constant_id = 47) const uint FILL_LEVELS = 1;  // copies of the main loop, for tiles that are partly full
layout(constant_id = 48) const uint BURST = 1;        // the steps of weights that are loaded at once; it divides DEPTH
const uint GROUP_STRIPS = OWN_SLICES * ROW_SPLIT / MATRICES;
const uint STAGE_STEPS = STAGE * K_SPLIT;  // the workgroup's steps between barriers
// Each copy of the main loop is this much narrower than the one before. Its tokens are its `width`.
const uint LEVEL_TOKENS = TILE_TOKENS / FILL_LEVELS / (8 * TOKEN_SPLIT) * (8 * TOKEN_SPLIT);
const uint BUFFER_VECTORS = STAGE_STEPS * TILE_TOKENS * 9, STAGING_VECTORS = 2 * BUFFER_VECTORS;
#include "matmul/half_tile.glsl"

// A subgroup's slices are all of one matrix, unless it is alone in its rows and so takes both.
const uint OWN_STRIPS = OWN_SLICES < GROUP_STRIPS ? OWN_SLICES : GROUP_STRIPS;
const uint OWN_COLUMNS = TILE_TOKENS / 8 / TOKEN_SPLIT;  // of fragments, each for eight tokens
const uint OWN_STEPS = STEPS / K_SPLIT;
const uint OWN_BLOCKS = CEIL_DIV(STAGE_STEPS * TILE_TOKENS * 4, WORKGROUP);  // of activations, for one invocation
#define position (thread % 32)
#define row_part (thread / 32 % ROW_SPLIT)
#define token_part (thread / 32 / ROW_SPLIT % TOKEN_SPLIT)
#define k_part (thread / 32 / (ROW_SPLIT * TOKEN_SPLIT) % K_SPLIT)
#define first_slice (row_part * OWN_SLICES)
#define own_matrices(s) matrices_of(first_slice / GROUP_STRIPS + (s) / OWN_STRIPS)

// A stage has a row in shared memory for each of its steps and each of the first `width` tokens.
#define block_row(i) (thread / 4 + (i) * (WORKGROUP / 4))
#define FOR_OWN_BLOCKS(i) [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++) if (i * WORKGROUP < STAGE_STEPS * width * 4)

Cell cells[DEPTH][OWN_SLICES];
Block blocks[OWN_BLOCKS];
Sums sums[OWN_SLICES][OWN_COLUMNS];
float gains[OWN_SLICES], peaks[OWN_BLOCKS];
uint own_strip, first_blocks[OWN_BLOCKS];

// Past the end, the last burst is loaded again and never used.
void load_cells(uint ring, uint burst) {
    uint step = min(burst, OWN_STEPS / BURST - 1) * BURST * K_SPLIT + k_part;
    [[unroll]] for (uint i = 0; i < BURST; i++)
        [[unroll]] for (uint s = 0; s < OWN_SLICES; s++)
            cells[ring + i][s] =
                load_further_cell(own_matrices(s), own_strip, step, position, s % OWN_STRIPS, i * K_SPLIT);
}

// The activations of the stage that starts at `own_step`, from memory into registers.
void load_blocks(uint own_step, uint width) {
    FOR_OWN_BLOCKS(i) {
        uint step = own_step * K_SPLIT + (STAGE_STEPS == 1 ? 0 : block_row(i) / width);
        blocks[i] = load_block(first_blocks[i] + 4 * min(step, STEPS - 1));
    }
}

// From those registers into one of the two buffers in shared memory.
void stage_blocks(uint buffer_start, uint width) {
    FOR_OWN_BLOCKS(i)
        if ((i + 1) * WORKGROUP <= STAGE_STEPS * width * 4 || block_row(i) < STAGE_STEPS * width)
            stage_block(blocks[i], peaks[i],
                        buffer_start + thread / 4 * ROW_VECTORS + thread % 4 * 2 + i * (WORKGROUP / 4 * ROW_VECTORS));
}

// One step: dequantize half a cell at a time, and multiply it by every column.
void multiply_cells(uint ring, uint step_start, uint width) {
    Scales scales[OWN_SLICES];
    [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) scales[s] = cell_scales(cells[ring][s], thread % 4);
    uint own_start = (k_part * width + token_part * 8 + position / 4) * ROW_VECTORS + thread % 4 * 2;
    [[unroll]] for (uint vector = 0; vector < 2; vector++) {
        uvec4 weights[OWN_SLICES][2];
        [[unroll]] for (uint s = 0; s < OWN_SLICES; s++)
            [[unroll]] for (uint p = 0; p < 8; p++)
                weights[s][p / 4][p % 4] = weight_halves(cells[ring][s], scales[s], gains[s], 8 * vector + p);
        [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) {
            if (c * TOKEN_SPLIT * 8 >= width) continue;
            uvec4 x = scratch[own_start + (step_start + c * TOKEN_SPLIT * 8 * ROW_VECTORS + vector)];
            [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) sums[s][c] = multiply_add(weights[s][0], x.xy, sums[s][c]);
            [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) sums[s][c] = multiply_add(weights[s][1], x.zw, sums[s][c]);
        }
    }
}

// Start the loads for later steps, and multiply this one. A lap is one turn round the ring.
void advance(uint lap, uint ring, uint width) {
    uint own_step = lap * DEPTH + ring;
    uint buffer_start = (lap * (DEPTH / STAGE % 2) + ring / STAGE) % 2 * BUFFER_VECTORS;
    if (ring % STAGE == 0) {
        barrier();
        load_blocks(own_step + STAGE, width);
    }
    if (ring % BURST == 0) {
        load_cells((ring + DEPTH - BURST) % DEPTH, (lap + 1) * (DEPTH / BURST) + ring / BURST - 1);
        pin_loads();
    }
    multiply_cells(ring, buffer_start + ring % STAGE * K_SPLIT * width * ROW_VECTORS, width);
    if (ring % STAGE == STAGE - 1) stage_blocks(BUFFER_VECTORS - buffer_start, width);
}

// Spelled out, here and in main: a compiler that declines to unroll so large a loop moves the arrays to memory.
#define ADVANCE(ring)                                                          \
    if (ring < DEPTH) {                                                        \
        if (ring == OWN_STEPS % DEPTH && lap == OWN_STEPS / DEPTH) break;      \
        advance(lap, ring % DEPTH, width);                                     \
    }

void multiply(uint width) {
    [[unroll]] for (uint burst = 0; burst + 1 < DEPTH / BURST; burst++) load_cells(burst * BURST, burst);
    pin_loads();
    FOR_OWN_BLOCKS(i) {
        uint input_row = slot_of(min(block_row(i) % width, count - 1)) / slots_per_input;
        first_blocks[i] = input_row * STEPS * 4 + thread % 4;
        peaks[i] = INPUT_IN_BLOCKS ? input_peaks[input_row] : 1;
    }
    load_blocks(0, width);
    prepare_results();
    stage_blocks(0, width);
    [[dont_unroll]] for (uint lap = 0; lap <= OWN_STEPS / DEPTH; lap++) {
        ADVANCE(0) ADVANCE(1) ADVANCE(2) ADVANCE(3)
    }
}

// The subgroup's first `repeated` strips belong to another, which writes them.
void write_results(uint repeated) {
    uint own_start = result_vector(0, k_part, first_slice - repeated) + position / 16;
    own_start += (token_part * 8 + thread % 4 * 2) * RESULT_STRIDE;
    barrier();
    for (uint first_token = 0; first_token < count; first_token += ROUND_TOKENS) {
        [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) {
            if (c * TOKEN_SPLIT * 8 - first_token >= ROUND_TOKENS) continue;  // it is in another round
            [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) {
                if (s % OWN_STRIPS < repeated) continue;
                uint vector = own_start + result_vector(c * TOKEN_SPLIT * 8, 0, s);
                [[unroll]] for (int i = 0; i < 4; i++)
                    scratch[vector + i % 2 * RESULT_STRIDE + i / 2 * 2][position / 4 % 4] =
                        floatBitsToUint(sum_at(sums[s][c], i));
            }
        }
        write_round(first_token);
    }
}

void main() {
    find_tile();
    if (count == 0) return;
    // Strips that would reach past the matrix's end move back, and repeat some before them.
    uint wanted = first_strip + first_slice % GROUP_STRIPS;
    uint repeated = STRIPS % GROUP_STRIPS == 0 ? 0 : wanted - min(wanted, STRIPS - OWN_STRIPS);
    own_strip = expert * STRIPS + wanted - repeated;
    [[unroll]] for (uint s = 0; s < OWN_SLICES; s++) {
        gains[s] = load_gain(own_matrices(s), own_strip + s % OWN_STRIPS);
        [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) sums[s][c] = Sums(0);
    }

    // A branch for each column would keep the compiler from overlapping them, so branch once, to a loop that has none.
    if (FILL_LEVELS > 3 && count <= TILE_TOKENS - 3 * LEVEL_TOKENS) multiply(TILE_TOKENS - 3 * LEVEL_TOKENS);
    else if (FILL_LEVELS > 2 && count <= TILE_TOKENS - 2 * LEVEL_TOKENS) multiply(TILE_TOKENS - 2 * LEVEL_TOKENS);
    else if (FILL_LEVELS > 1 && count <= TILE_TOKENS - LEVEL_TOKENS) multiply(TILE_TOKENS - LEVEL_TOKENS);
    else multiply(TILE_TOKENS);
    write_results(repeated);
}
