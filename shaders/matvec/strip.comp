#version 460
// mul_mat_vec_id for the lowest latency: a workgroup for each strip of each slot, with its loads all in flight at once.
// With ROUTE, each workgroup first finds its own expert from the logits. Repeating that little work everywhere is
// cheaper than waiting for a dispatch that does it once.
#include "include/common.glsl"
#include "include/lanes.glsl"
#if ROUTE
#define CHOICES_ACCESS
#endif
#include "include/experts.glsl"
#include "include/floats.glsl"
#include "matvec/strip.glsl"

#define own_slot (workgroup_index / PARTS_PER_MATRIX)

#if ROUTE
#include "include/top_k.glsl"

// After the workgroups that multiply comes one for each token, which writes its choices for the kernels that follow.
#define only_routes (own_slot >= tokens * TOP_K)
#define own_token (only_routes ? workgroup_index - tokens * TOP_K * PARTS_PER_MATRIX : own_slot / TOP_K)
#define own_rank (own_slot % TOP_K)

shared int routed_expert;
shared float routed_share;

void emit_choice(uint rank, uint expert, float weight) {
    if (team != 0) return;
    if (only_routes) {
        ids[own_token * TOP_K + rank] = int(expert);
        shares[own_token * TOP_K + rank] = weight;
    } else if (rank == own_rank) {
        routed_expert = int(expert);
        routed_share = weight;
    }
}

// Without the routing weight, the top-k can stop at this workgroup's own expert.
void find_own_expert() {
    rank_experts(own_token);
    for (uint first = 0; first <= own_rank; first += LANES) {
        uint expert = take_winners(first, own_rank + 1);
        if (team == 0 && first + lane == own_rank) routed_expert = int(expert);
    }
}
#endif

void emit_rows(uint row, vec4 totals) {
    outputs[own_slot * ROWS + row] = activate(totals.xz);
    outputs[own_slot * ROWS + row + 8] = activate(totals.yw);
}

void main() {
#if ROUTE
    if (takes_part(gl_SubgroupID == 0)) {
        if (only_routes || WEIGHT_ON_INPUT) route(own_token);
        else find_own_expert();
    }
    if (only_routes) return;
    barrier();
    int expert = routed_expert;
    float share = WEIGHT_ON_INPUT ? routed_share : 1;
    uint input_row = own_slot / TOP_K;
#else
    int expert = ids[own_slot];
    if (expert < 0) return;
    float share = input_share(own_slot);
    uint input_row = own_slot / slots_per_input;
#endif
    uint strip = expert * STRIPS + own_strip;
    uint quarter = thread % 4;
    vec4 sums = vec4(0), biases = vec4(0);
    if (own_first_step == 0 && quarter == 0) {  // one invocation adds each bias
        biases.xz = load_biases(expert, own_row);
        biases.yw = load_biases(expert, own_row + 8);
    }

    for (uint first = own_first_step; first < STEPS; first += IN_FLIGHT * STEP_STRIDE) {
        Cell cells[IN_FLIGHT][MATRICES];
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++)
            [[unroll]] for (uint m = 0; m < MATRICES; m++)
                cells[i][m] = load_cell(matrices_of(m), strip, min(first + i * STEP_STRIDE, STEPS - 1), own_position);
        pin_loads();
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++) {
            // Past the end, multiply by zero: behind a branch the compiler would delay the loads.
            uint step = first + i * STEP_STRIDE;
            float in_row = float(step < STEPS);
            mat4 x = load_inputs(input_row, min(step, STEPS - 1), quarter);
            sums.xy += in_row * cell_dot(cells[i][0], quarter, x);
            if (MATRICES == 2) sums.zw += in_row * cell_dot(cells[i][MATRICES - 1], quarter, x);
        }
    }
    reduce_rows(sums * share + biases);
}
