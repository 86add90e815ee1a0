#version 460
// plain.comp on the repacked, quantized weights: an invocation for each output, which walks its row alone.
// Nothing is shared. Every weight is loaded again for every token, and half of each load belongs to another row.
#include "include/common.glsl"
#include "include/experts.glsl"
#include "include/floats.glsl"

void main() {
    uint slot = invocation_index / ROWS, row = invocation_index % ROWS;
    if (slot >= slots || ids[slot] < 0) return;
    uint expert = ids[slot];
    vec2 sums = vec2(0);
    for (uint step = 0; step < STEPS; step++) {
        for (uint quarter = 0; quarter < 4; quarter++) {
            mat4 x = load_inputs(slot / slots_per_input, step, quarter);
            [[unroll]] for (uint m = 0; m < MATRICES; m++) {
                Cell cell = load_cell(matrices_of(m), expert * STRIPS + row / 16, step, row % 8 * 4 + quarter);
                vec2 both_rows = cell_dot(cell, quarter, x);
                sums[m] += row % 16 < 8 ? both_rows.x : both_rows.y;
            }
        }
    }
    store_output(slot, expert, row, sums);
}
