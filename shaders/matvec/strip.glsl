// The part of a strip that one workgroup multiplies: ROW_PAIRS of its eight pairs of rows, over all columns.
// An invocation keeps its position in the step, so a subgroup's load is contiguous and its rows share their inputs.
#include "include/idle_teams.glsl"

layout(constant_id = 40) const uint ROW_PAIRS = 8;
layout(constant_id = 41) const uint IN_FLIGHT = 2;  // cells that an invocation loads before it uses any
layout(constant_id = 45) const uint TOP_K = 1;      // as a push constant, it would put divisions before the first loads
const uint POSITIONS = 4 * ROW_PAIRS;            // the workgroup's cells in each step
const uint STEP_STRIDE = WORKGROUP / POSITIONS;  // the steps that it reads side by side
const uint PARTS_PER_MATRIX = ROWS / (2 * ROW_PAIRS);

#define first_row_pair (workgroup_index % PARTS_PER_MATRIX * ROW_PAIRS)
#define own_strip (first_row_pair / 8)
#define own_position (first_row_pair % 8 * 4 + thread % POSITIONS)
#define own_row (own_strip * 16 + own_position / 4)
#define own_first_step (thread / POSITIONS)

shared vec4 partials[WORKGROUP];

// Defined by the including shader. It takes the totals for `row` (x, z) and row + 8 (y, w).
void emit_rows(uint row, vec4 totals);

// Add up the sums of all invocations that hold the same rows.
void reduce_rows(vec4 sums) {
    const uint PER_ROW_PAIR = 4 * STEP_STRIDE;
    partials[thread % POSITIONS / 4 * PER_ROW_PAIR + own_first_step * 4 + thread % 4] = sums;
    barrier();
    for (uint first = 0; first < ROW_PAIRS; first += TEAMS) {
        uint row_pair = first + team;
        vec4 totals = vec4(0);
        if (row_pair < ROW_PAIRS)
            for (uint i = lane; i < PER_ROW_PAIR; i += LANES) totals += partials[row_pair * PER_ROW_PAIR + i];
        if (takes_part(row_pair < ROW_PAIRS)) totals = team_sum(totals);
        if (row_pair < ROW_PAIRS && lane == 0) emit_rows(own_strip * 16 + first_row_pair % 8 + row_pair, totals);
    }
}
