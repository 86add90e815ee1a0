#version 460
// The down projection and the weighted sum in one:
//   output[token] = residual[token] + Σ over slots of share · (down[expert] · hidden[slot] + bias)
// A workgroup takes one strip of one token through all of its experts, as if they were one long row.
#include "include/common.glsl"
#include "include/lanes.glsl"
#include "include/experts.glsl"
#include "include/floats.glsl"
#include "matvec/strip.glsl"

layout(constant_id = 42) const bool RESIDUAL = false;
layout(constant_id = 43) const bool EXPERT_SCALE = false;
layout(constant_id = 44) const bool EMPTY_SLOTS = false;  // an id may be −1: that slot has no result, and adds nothing
layout(binding = 6) restrict readonly buffer Residual { float residual[]; };
layout(binding = 7) restrict readonly buffer ExpertScale { float expert_scale[]; };

#define own_token (workgroup_index / PARTS_PER_MATRIX)

void emit_rows(uint row, vec4 totals) {  // zw is the residual: added last, it is rounded once
    outputs[own_token * ROWS + row] = totals.x + totals.z;
    outputs[own_token * ROWS + row + 8] = totals.y + totals.w;
}

float output_share(uint slot) {
    float share = WEIGHT_ON_INPUT ? 1 : shares[slot];
    return EXPERT_SCALE ? share * expert_scale[ids[slot]] : share;
}

void main() {
    uint first_slot = own_token * TOP_K;
    uint long_steps = TOP_K * STEPS;
    uint quarter = thread % 4;
    vec4 sums = vec4(0);
    if (RESIDUAL && own_first_step == 0 && quarter == 0)
        sums.zw = vec2(residual[own_token * ROWS + own_row], residual[own_token * ROWS + own_row + 8]);

    for (uint first = own_first_step; first < long_steps; first += IN_FLIGHT * STEP_STRIDE) {
        Cell cells[IN_FLIGHT];
        vec2 biases[IN_FLIGHT];
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++) {
            uint long_step = min(first + i * STEP_STRIDE, long_steps - 1);
            uint expert = ids[first_slot + long_step / STEPS];
            if (EMPTY_SLOTS) expert = max(int(expert), 0);
            cells[i] = load_cell(first_matrices, expert * STRIPS + own_strip, long_step % STEPS, own_position);
            biases[i] = vec2(0);
            if (long_step % STEPS == 0 && quarter == 0)
                biases[i] = vec2(load_biases(expert, own_row).x, load_biases(expert, own_row + 8).x);
        }
        pin_loads();
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++) {
            uint long_step = min(first + i * STEP_STRIDE, long_steps - 1);
            uint slot = first_slot + long_step / STEPS;
            if (EMPTY_SLOTS && ids[slot] < 0) continue;
            // Past the end, multiply by zero: behind a branch the compiler would delay the loads.
            float share = output_share(slot) * float(first + i * STEP_STRIDE < long_steps);
            sums.xy += share * (cell_dot(cells[i], quarter, load_inputs(slot, long_step % STEPS, quarter)) + biases[i]);
        }
    }
    reduce_rows(sums);
}
