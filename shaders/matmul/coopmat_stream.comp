#version 460
// coopmat_direct.comp for experts with few tokens, where all that counts is how fast the weights stream.
//
// A workgroup takes only two *slices*: a strip of gate and one of up, or two strips of a lone matrix. Its subgroups
// share out the steps, so that together they read long runs of memory. Each loads its activations straight from the
// cache, and none waits for another until the end.
#extension GL_KHR_shader_subgroup_shuffle : require
#define SHARES_ADDRESSES
#include "include/common.glsl"
#include "fragments.glsl"
#include "include/experts.glsl"
#include "include/halves.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 8;
layout(constant_id = 41) const uint IN_FLIGHT = 2;  // steps that a subgroup loads before it uses any; it divides STEPS
const uint K_SPLIT = WORKGROUP / 32;
const uint GROUP_STRIPS = 2 / MATRICES;
const uint COLUMNS = TILE_TOKENS / 8;  // of fragments, each for eight tokens

#define OutputVector uvec2
#include "matmul/own_tile.glsl"
#include "matmul/half_weights.glsl"
#include "matmul/half_inputs.glsl"
#include "matmul/half_outputs.glsl"

#define k_part (thread / 32)
#define position (thread % 32)
#define quarter (thread % 4)
#define own_token(c) ((c) * 8 + position / 4)
#define own_matrices(s) matrices_of((s) / GROUP_STRIPS)
#define own_strip (expert * STRIPS + first_strip)

shared vec4 partials[K_SPLIT][2][TILE_TOKENS][5];  // by slice and token; 5 for 4 quads avoids bank conflicts

Cell cells[IN_FLIGHT][2];
Sums sums[2][COLUMNS];
float gains[2], peaks[COLUMNS];
uint own_slots[COLUMNS], input_rows[COLUMNS];

// A burst is IN_FLIGHT steps in a row.
void load_cells(uint burst) {
    [[unroll]] for (uint s = 0; s < 2; s++)
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++)
            cells[i][s] =
                load_further_cell(own_matrices(s), own_strip, burst * IN_FLIGHT, position, s % GROUP_STRIPS, i);
}

void multiply_cells(uint i, uint step) {
    Block blocks[COLUMNS];
    [[unroll]] for (uint c = 0; c < COLUMNS; c++) blocks[c] = load_block((input_rows[c] * STEPS + step) * 4 + quarter);
    Scales scales[2] = Scales[](cell_scales(cells[i][0], quarter), cell_scales(cells[i][1], quarter));
    [[unroll]] for (uint fragment = 0; fragment < 4; fragment++) {
        [[unroll]] for (uint s = 0; s < 2; s++) {
            uvec4 weights;
            [[unroll]] for (uint p = 0; p < 4; p++)
                weights[p] = weight_halves(cells[i][s], scales[s], gains[s], 4 * fragment + p);
            [[unroll]] for (uint c = 0; c < COLUMNS; c++) {
                uvec4 x = halves_at_peak(blocks[c], fragment / 2, peaks[c]);
                sums[s][c] = multiply_add(weights, fragment % 2 == 0 ? x.xy : x.zw, sums[s][c]);
            }
        }
    }
}

// One subgroup writes a strip for eight tokens. The four lanes that loaded a token's activations each take a quad.
void write_strip(uint strip, uint c) {
    vec4 totals[2] = vec4[](vec4(0), vec4(0));
    [[unroll]] for (uint m = 0; m < MATRICES; m++) {
        [[unroll]] for (uint part = 0; part < K_SPLIT; part++)
            totals[m] += partials[part][strip + m][own_token(c)][quarter];
        totals[m] = unscale(totals[m], inverse_unit(gains[strip + m]), peaks[c] * input_share(own_slots[c]));
    }
    vec4 results = finish_quad(totals, (first_strip + strip) * 4 + quarter);
    uint largest = largest_of(results);
    uint block = own_slots[c] * STRIPS + first_strip + strip;
    uint quad = 4 * block + quarter;
    largest = max(largest, subgroupShuffleXor(largest, 1));
    float unit = unit_for(max(largest, subgroupShuffleXor(largest, 2)));
    if (own_token(c) >= count) return;
    if (!HALF_OUTPUT) {
        outputs[2 * quad] = floatBitsToUint(results.xy);
        outputs[2 * quad + 1] = floatBitsToUint(results.zw);
        return;
    }
    outputs[quad] = pack_quad(results * inverse_unit(unit));
    if (quarter == 0) output_units[block] = unit;
    if (quarter == 0 && OUTPUT_PEAKS) atomicMax(output_peaks[own_slots[c]], floatBitsToUint(unit));
}

void main() {
    [[unroll]] for (uint c = 0; c < COLUMNS; c++) own_slots[c] = slot_of(own_token(c));
    find_tile();
    if (count == 0) return;
    uint burst = k_part;
    load_cells(burst);
    [[unroll]] for (uint s = 0; s < 2; s++) gains[s] = load_gain(own_matrices(s), own_strip + s % GROUP_STRIPS);
    pin_loads();
    [[unroll]] for (uint c = 0; c < COLUMNS; c++) {
        own_slots[c] = mix(0, own_slots[c], own_token(c) < count);  // an empty place multiplies slot 0 in vain
        input_rows[c] = INPUT_IN_BLOCKS ? own_slots[c] : own_slots[c] / slots_per_input;
        peaks[c] = input_peaks[input_rows[c]];
        sums[0][c] = sums[1][c] = Sums(0);
    }

    [[dont_unroll]] while (true) {
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++) multiply_cells(i, burst * IN_FLIGHT + i);
        burst += K_SPLIT;
        if (K_SPLIT * IN_FLIGHT == STEPS || burst >= STEPS / IN_FLIGHT) break;
        load_cells(burst);
        pin_loads();
    }

    // The subgroups add up their parts of the row through shared memory, and take turns to write.
    [[unroll]] for (uint s = 0; s < 2; s++)
        [[unroll]] for (uint c = 0; c < COLUMNS; c++)
            [[unroll]] for (int i = 0; i < 4; i++)
                partials[k_part][s][c * 8 + quarter * 2 + i % 2][position / 16 + i / 2 * 2][position / 4 % 4] =
                    sum_at(sums[s][c], i);
    barrier();
    [[unroll]] for (uint job = 0; job < GROUP_STRIPS * COLUMNS; job++)
        if (job % K_SPLIT == k_part) write_strip(job % GROUP_STRIPS, job / GROUP_STRIPS);
}
