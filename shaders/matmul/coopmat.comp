#version 460
// mul_mat_id on KHR cooperative matrices of whatever shape the device has. Pairs arrive sorted into tiles.
// For each step, the workgroup dequantizes its strips and copies its tokens into shared memory, and each subgroup
// multiplies its share of the rows by all the tokens. The next step's loads are in flight meanwhile.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "include/common.glsl"
#include "include/experts.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 32;
layout(constant_id = 41) const uint GROUP_STRIPS = 2;
layout(constant_id = 42) const uint SUBGROUPS = 4;
layout(constant_id = 43) const uint M = 16;
layout(constant_id = 44) const uint N = 16;
layout(constant_id = 45) const uint K = 16;
const uint K_SPLIT = 1;
const uint GROUP_ROWS = 16 * GROUP_STRIPS * MATRICES;
const uint STAGING_VECTORS = (GROUP_ROWS + TILE_TOKENS) * 9;
#include "matmul/half_tile.glsl"

const uint ROW_TILES = GROUP_ROWS / SUBGROUPS / M, TOKEN_TILES = TILE_TOKENS / N;
const uint OWN_CELLS = CEIL_DIV(32 * SLICES, WORKGROUP), OWN_BLOCKS = CEIL_DIV(4 * TILE_TOKENS, WORKGROUP);
#define own(i) (thread + (i) * WORKGROUP)  // the i-th cell or block that this invocation loads
#define first_row (gl_SubgroupID * ROW_TILES * M)

Cell cells[OWN_CELLS];
Block blocks[OWN_BLOCKS];
float gains[OWN_CELLS], peaks[OWN_BLOCKS];
uint input_rows[OWN_BLOCKS];
coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator> sums[ROW_TILES][TOKEN_TILES];

// From memory into registers.
void load(uint step) {
    [[unroll]] for (uint i = 0; i < OWN_CELLS; i++) {
        uint slice = own(i) / 32 % SLICES;
        cells[i] = load_cell(matrices_of(slice / GROUP_STRIPS), strip_of(slice % GROUP_STRIPS), step, own(i) % 32);
    }
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++)
        if (own(i) / 4 < count) blocks[i] = load_block((input_rows[i] * STEPS + step) * 4 + own(i) % 4);
}

// From registers into shared memory, as f16: a row for each row of weights, then one for each token.
void stage() {
    [[unroll]] for (uint i = 0; i < OWN_CELLS; i++) {
        if (own(i) >= 32 * SLICES) continue;
        Scales scales = cell_scales(cells[i], own(i) % 4);
        uint vector = (own(i) / 32 * 16 + own(i) % 32 / 4) * ROW_VECTORS + own(i) % 4 * 2;
        [[unroll]] for (uint part = 0; part < 4; part++) {
            uint row = part % 2, eighth = part / 2;  // eight columns of one of the cell's rows
            uvec4 halves;
            [[unroll]] for (uint p = 0; p < 4; p++)
                halves[p] = weight_halves(cells[i], scales, gains[i], 8 * eighth + 2 * p + row);
            scratch[vector + 8 * row * ROW_VECTORS + eighth] = halves;
        }
    }
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++)
        if (own(i) / 4 < count)
            stage_block(blocks[i], peaks[i], (GROUP_ROWS + own(i) / 4) * ROW_VECTORS + own(i) % 4 * 2);
}

void multiply() {
    for (uint k = 0; k < 64; k += K) {
        coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> weights[ROW_TILES];
        coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> activations;
        [[unroll]] for (uint r = 0; r < ROW_TILES; r++)
            coopMatLoad(weights[r], scratch, (first_row + r * M) * ROW_VECTORS + k / 8, ROW_VECTORS,
                        gl_CooperativeMatrixLayoutRowMajor);
        [[unroll]] for (uint t = 0; t < TOKEN_TILES; t++) {
            if (t * N >= count) continue;
            coopMatLoad(activations, scratch, (GROUP_ROWS + t * N) * ROW_VECTORS + k / 8, ROW_VECTORS,
                        gl_CooperativeMatrixLayoutColumnMajor);
            [[unroll]] for (uint r = 0; r < ROW_TILES; r++)
                sums[r][t] = coopMatMulAdd(weights[r], activations, sums[r][t]);
        }
    }
}

void main() {
    find_tile();
    if (count == 0) return;
    [[unroll]] for (uint i = 0; i < OWN_CELLS; i++) {
        uint slice = own(i) / 32 % SLICES;
        gains[i] = load_gain(matrices_of(slice / GROUP_STRIPS), strip_of(slice % GROUP_STRIPS));
    }
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++) {
        input_rows[i] = slot_of(min(own(i) / 4, count - 1)) / slots_per_input;
        peaks[i] = input_peaks[input_rows[i]];
    }
    [[unroll]] for (uint r = 0; r < ROW_TILES; r++)
        [[unroll]] for (uint t = 0; t < TOKEN_TILES; t++)
            sums[r][t] = coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>(0);
    load(0);
    prepare_results();

    for (uint step = 0; step < STEPS; step++) {
        stage();
        barrier();
        if (step + 1 < STEPS) load(step + 1);
        multiply();
        barrier();
    }

    for (uint first_token = 0; first_token < count; first_token += ROUND_TOKENS) {
        [[unroll]] for (uint t = 0; t < TOKEN_TILES; t++) {
            if (t * N - first_token >= ROUND_TOKENS) continue;  // in another round; an earlier one wraps around
            [[unroll]] for (uint r = 0; r < ROW_TILES; r++) {
                uint row = first_row + r * M;
                coopMatStore(sums[r][t], scratch, result_vector(t * N, 0, row / 16) + row % 16 / 4, RESULT_STRIDE,
                             gl_CooperativeMatrixLayoutColumnMajor);
            }
        }
        write_round(first_token);
    }
}
