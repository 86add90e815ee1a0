#version 460
// mul_mat_vec_id: a team for each two rows of each slot. Its lanes share out the columns, 16 bytes of weights a load,
// and one subgroup reduction adds them up.
#include "include/common.glsl"
#include "include/lanes.glsl"
#include "include/experts.glsl"
#include "include/floats.glsl"

void main() {
    uint task = workgroup_index * TEAMS + team;
    // A team with no task, or with an id of −1, must still join the reduction. It computes a row and drops it.
    uint slot = min(task / (ROWS / 2), slots - 1);
    uint strip = task % (ROWS / 2) / 8;
    uint row = task % 8;
    uint expert = max(ids[slot], 0);
    uint quarter = lane % 4;

    vec4 sums = vec4(0);  // xy: both rows of the first matrix; zw: of the second
    for (uint step = lane / 4; step < STEPS; step += LANES / 4) {
        mat4 x = load_inputs(slot / slots_per_input, step, quarter);
        sums.xy += cell_dot(load_cell(first_matrices, expert * STRIPS + strip, step, row * 4 + quarter), quarter, x);
        if (MATRICES == 2)
            sums.zw +=
                cell_dot(load_cell(second_matrices, expert * STRIPS + strip, step, row * 4 + quarter), quarter, x);
    }
    sums = team_sum(sums);

    if (lane < 2 && task < slots * (ROWS / 2) && ids[slot] >= 0)
        store_output(slot, expert, strip * 16 + row + 8 * lane, lane == 0 ? sums.xz : sums.yw);
}
