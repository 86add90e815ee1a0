#version 460
// tiled.comp on integer dot products, which multiply and add four bytes in one instruction. The weights' codes are
// exact as bytes, and the activations are rounded to them beforehand. For each row, token and block of 32 columns:
//
//     sum += row's scale · block's scale · Σ code · byte  +  row's offset · Σ value
//
// An invocation holds four rows, and one of a step's two blocks. Its neighbour has the other block of the same rows.
#extension GL_KHR_shader_subgroup_shuffle : require
#include "include/common.glsl"
#include "include/experts.glsl"
#include "matmul/byte_blocks.glsl"
#include "matmul/byte_weights.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 16;
layout(constant_id = 41) const uint RUN_TOKENS = 8;      // a tile's empty places are skipped in runs of so many
layout(constant_id = 42) const uint SCALE_CELLS = 2;     // neighbouring cells that share their scales: 1 or 2
layout(constant_id = 43) const bool LATE_LOADS = false;  // weights are not loaded ahead, which frees registers
const uint GROUP_STRIPS = WORKGROUP / 8 / MATRICES, ROW_BLOCKS = CEIL_DIV(STRIPS, GROUP_STRIPS);
const uint TOKEN_VECTORS = 2 * BLOCK_VECTORS, STEP_VECTORS = TILE_TOKENS * TOKEN_VECTORS;
const uint OWN_VECTORS = CEIL_DIV(STEP_VECTORS, WORKGROUP);

layout(binding = 4) restrict readonly buffer Input { uvec4 input_vectors[]; };
layout(binding = 5) restrict writeonly buffer Output { float outputs[]; };

#define own_block (thread % 2)
#define row_pair (thread / 2)
// Of an invocation's two pairs of rows, the second is in the second matrix, or else in the next strip.
#define strip_of(c) (workgroup_index % ROW_BLOCKS * GROUP_STRIPS + (row_pair / 8 * 2 + (c)) / MATRICES)

shared uint tile_slots[TILE_TOKENS];
shared uvec4 activations[2][STEP_VECTORS];  // by token and block; the two take turns
#include "gather/sorted.glsl"

uint expert, count;
vec4 sums[TILE_TOKENS];  // xy: the first pair of rows; zw: the second
Cell cells[2][2];        // by quarter of the step, and pair of rows
uvec4 codes[8];          // for each four columns of the block, the bytes of the four rows
vec4 scales[2], offsets[2];

void load_cells(uint step) {
    [[unroll]] for (uint q = 0; q < 2; q++)
        [[unroll]] for (uint c = 0; c < 2; c++)
            cells[q][c] = load_cell(matrices_of(c % MATRICES), expert * STRIPS + min(strip_of(c), STRIPS - 1),
                                    min(step, STEPS - 1), row_pair % 8 * 4 + 2 * own_block + q);
}

void unpack_cells() {
    [[unroll]] for (uint q = 0; q < 2; q++) {
        [[unroll]] for (uint quad = 0; quad < 4; quad++)
            [[unroll]] for (uint r = 0; r < 4; r++) codes[4 * q + quad][r] = code_bytes(cells[q][r / 2], r % 2, quad);
        uint quarter = 2 * own_block + q;
        Scales first = byte_scales(cells[q][0], quarter), second = byte_scales(cells[q][1], quarter);
        scales[q] = vec4(first.scale, second.scale);
        offsets[q] = vec4(first.offset, second.offset);
    }
}

void multiply(uint step, uint token) {
    uint start = token * TOKEN_VECTORS + own_block * BLOCK_VECTORS;
    vec4 block = uintBitsToFloat(activations[step % 2][start + 2]);  // the scale and sums of byte_blocks.glsl
    vec4 scaled = vec4(0);
    [[unroll]] for (uint first = 0; first < 2; first += SCALE_CELLS) {
        ivec4 dots = ivec4(0);
        [[unroll]] for (uint quad = 4 * first; quad < 4 * (first + SCALE_CELLS); quad++) {
            uint bytes = activations[step % 2][start + quad / 4][quad % 4];
            [[unroll]] for (uint r = 0; r < 4; r++) dots[r] += dot_bytes(codes[quad][r], bytes);
        }
        scaled = first == 0 ? scales[0] * vec4(dots) : scaled + scales[1] * vec4(dots);
#ifdef HAS_OFFSET
        sums[token] += offsets[first] * (SCALE_CELLS == 2 ? block.y : block[2 + first]);
#endif
    }
    sums[token] += block.x * scaled;
}

// The two lanes that hold the same rows add up their sums, and each writes every other token.
void write_results() {
    [[unroll]] for (uint t = 0; t < TILE_TOKENS; t += 2) {
        vec4 kept = own_block == 0 ? sums[t] : sums[t + 1];
        vec4 passed = own_block == 0 ? sums[t + 1] : sums[t];
        sums[t] = kept + subgroupShuffleXor(passed, 1);
    }
    [[unroll]] for (uint t = 0; t < TILE_TOKENS; t += 2) {
        [[unroll]] for (uint r = 0; r < 4 / MATRICES; r++) {
            if (t + own_block >= count || strip_of(r / 2) >= STRIPS) continue;
            uint slot = tile_slots[t + own_block], row = strip_of(r / 2) * 16 + row_pair % 8 + r % 2 * 8;
            vec2 totals = vec2(sums[t][r], sums[t][r | 2]) * input_share(slot) + load_biases(expert, row);
            outputs[slot * ROWS + row] = activate(totals);
        }
    }
}

void main() {
    count = gather(workgroup_index / ROW_BLOCKS, expert);
    if (count == 0) return;
    uint sources[OWN_VECTORS];
    uvec4 next_vectors[OWN_VECTORS];
    if (!LATE_LOADS) load_cells(0);
    barrier();
    [[unroll]] for (uint i = 0; i < OWN_VECTORS; i++) {
        uint vector = thread + i * WORKGROUP, slot = tile_slots[min(vector / TOKEN_VECTORS, count - 1)];
        sources[i] = slot / slots_per_input * STEPS * TOKEN_VECTORS + vector % TOKEN_VECTORS;
        next_vectors[i] = input_vectors[sources[i]];
    }
    [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) sums[t] = vec4(0);

    [[dont_unroll]] for (uint step = 0; step < STEPS; step++) {
        [[unroll]] for (uint i = 0; i < OWN_VECTORS; i++)
            if (thread + i * WORKGROUP < STEP_VECTORS) activations[step % 2][thread + i * WORKGROUP] = next_vectors[i];
        if (LATE_LOADS) load_cells(step);
        unpack_cells();
        barrier();
        [[unroll]] for (uint i = 0; i < OWN_VECTORS; i++)
            next_vectors[i] = input_vectors[sources[i] + min(step + 1, STEPS - 1) * TOKEN_VECTORS];
        if (!LATE_LOADS) load_cells(step + 1);
        [[unroll]] for (uint first = 0; first < TILE_TOKENS; first += RUN_TOKENS) {
            if (first > 0 && first >= count) continue;
            [[unroll]] for (uint t = 0; t < RUN_TOKENS; t++) multiply(step, first + t);
        }
    }
    write_results();
}
