#version 460
// Tiled mul_mat_id in f32. A workgroup gathers up to TILE_TOKENS slots of one expert, in the way that is plugged in as
// gather.glsl, and copies their inputs into shared memory, a step at a time. An invocation holds four rows: it
// dequantizes each weight once, in registers, for all the tokens, and each input that it reads serves all four.
// The next step's weights and inputs are on their way meanwhile.
#extension GL_KHR_shader_subgroup_shuffle : require
#include "include/common.glsl"
#include "include/lanes.glsl"
#include "include/experts.glsl"
#include "include/floats.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 16;
layout(constant_id = 41) const uint RUN_TOKENS = 8;  // a tile's empty places are skipped in runs of so many
layout(constant_id = 42) const uint K_SPLIT = 4;     // lanes that hold the same rows, and share out a step's quarters
layout(constant_id = 43) const bool LATE_LOADS = false;  // weights are not loaded ahead, which frees registers
const uint GROUP_STRIPS = WORKGROUP / K_SPLIT / 4 / MATRICES, ROW_BLOCKS = CEIL_DIV(STRIPS, GROUP_STRIPS);
const uint OWN_QUARTERS = 4 / K_SPLIT, STEP_QUADS = 16 * TILE_TOKENS, OWN_QUADS = CEIL_DIV(STEP_QUADS, WORKGROUP);

// Neighbouring lanes take different rows and the same input, which shared memory serves fastest.
#define k_part (thread / 2 % K_SPLIT)
#define row_pair (thread / 2 / K_SPLIT * 2 + thread % 2)
// Of an invocation's two cells, the second is in the second matrix, or else in the next strip.
#define strip_of(c) (workgroup_index % ROW_BLOCKS * GROUP_STRIPS + (row_pair / 8 * 2 + (c)) / MATRICES)

shared uint tile_slots[TILE_TOKENS];
shared vec4 activations[2][STEP_QUADS];  // by token, quad and quarter; the two take turns

// uint gather(tile, out expert) fills tile_slots and returns how many there are.
#include "gather.glsl"

uint expert, count;
vec4 sums[TILE_TOKENS];  // xy: the rows of the first cell; zw: of the second

// Rounding adds up along a chain of additions, so in a long row the sums are set aside every 256 terms.
const bool LONG_ROWS = STEPS * OWN_QUARTERS > 64;
vec4 earlier_sums[TILE_TOKENS];

void load_cells(out Cell cells[2], uint step, uint quarter) {
    [[unroll]] for (uint c = 0; c < 2; c++)
        cells[c] = load_cell(matrices_of(c % MATRICES), expert * STRIPS + min(strip_of(c), STRIPS - 1),
                             min(step, STEPS - 1), row_pair % 8 * 4 + quarter);
}

void multiply(Cell cells[2], uint step, uint quarter) {
    Scales scales[2] = Scales[](cell_scales(cells[0], quarter), cell_scales(cells[1], quarter));
    [[unroll]] for (uint quad = 0; quad < 4; quad++) {
        mat4 rows;
        [[unroll]] for (uint r = 0; r < 4; r++)
            rows[r] = code_quad(cells[r / 2], r % 2, quad) * scales[r / 2].scale[r % 2] + scales[r / 2].offset[r % 2];
        mat4 columns = transpose(rows);
        [[unroll]] for (uint first = 0; first < TILE_TOKENS; first += RUN_TOKENS) {
            if (first > 0 && first >= count) continue;
            [[unroll]] for (uint t = 0; t < RUN_TOKENS; t++) {
                vec4 x = activations[step % 2][(first + t) * 16 + quad * 4 + quarter];
                [[unroll]] for (uint i = 0; i < 4; i++) sums[first + t] += columns[i] * x[i];
            }
        }
    }
}

// The K_SPLIT lanes that hold the same rows add up their sums. Each then writes every K_SPLIT-th token.
void write_results() {
    vec4 totals[TILE_TOKENS / K_SPLIT];
    [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) {
        if (LONG_ROWS) sums[t] += earlier_sums[t];
        if (K_SPLIT > 1) sums[t] += subgroupShuffleXor(sums[t], 2);
        if (K_SPLIT > 2) sums[t] += subgroupShuffleXor(sums[t], 4);
        // A select in place of a run-time index, which would move the sums from registers to memory.
        totals[t / K_SPLIT] = (t % K_SPLIT == 0 || t % K_SPLIT == k_part) ? sums[t] : totals[t / K_SPLIT];
    }
    [[unroll]] for (uint i = 0; i < TILE_TOKENS / K_SPLIT; i++) {
        uint token = i * K_SPLIT + k_part;
        [[unroll]] for (uint r = 0; r < 4 / MATRICES; r++)
            if (token < count && strip_of(r / 2) < STRIPS)
                store_output(tile_slots[token], expert, strip_of(r / 2) * 16 + row_pair % 8 + r % 2 * 8,
                             vec2(totals[i][r], totals[i][r | 2]));  // with two matrices, zw belongs to up
    }
}

void main() {
    count = gather(workgroup_index / ROW_BLOCKS, expert);
    if (count == 0) return;
    uint first_quarter = k_part * OWN_QUARTERS;
    uint sources[OWN_QUADS];  // where the inputs that this invocation copies start
    Cell cells[2], next_cells[2];
    vec4 next_quads[OWN_QUADS];
    if (!LATE_LOADS) load_cells(next_cells, 0, first_quarter);
    barrier();
    [[unroll]] for (uint i = 0; i < OWN_QUADS; i++) {
        uint slot = tile_slots[min((thread + i * WORKGROUP) / 16, count - 1)];
        sources[i] = slot / slots_per_input * STEPS * 16 + thread % 4 * 4 + thread % 16 / 4;
        next_quads[i] = inputs[sources[i]];
    }
    [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) sums[t] = earlier_sums[t] = vec4(0);

    [[dont_unroll]] for (uint step = 0; step < STEPS; step++) {
        [[unroll]] for (uint i = 0; i < OWN_QUADS; i++)
            if (thread + i * WORKGROUP < STEP_QUADS) activations[step % 2][thread + i * WORKGROUP] = next_quads[i];
        barrier();
        [[unroll]] for (uint i = 0; i < OWN_QUADS; i++)
            next_quads[i] = inputs[sources[i] + min(step + 1, STEPS - 1) * 16];
        [[dont_unroll]] for (uint turn = 0; turn < OWN_QUARTERS; turn++) {
            if (LATE_LOADS) {
                load_cells(cells, step, first_quarter + turn);
            } else {
                cells = next_cells;
                load_cells(next_cells, step + (turn + 1) / OWN_QUARTERS, first_quarter + (turn + 1) % OWN_QUARTERS);
            }
            multiply(cells, step, first_quarter + turn);
        }
        if (LONG_ROWS && (step + 1) * OWN_QUARTERS % 16 == 0) {
            [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) {
                earlier_sums[t] += sums[t];
                sums[t] = vec4(0);
            }
        }
    }
    write_results();
}
