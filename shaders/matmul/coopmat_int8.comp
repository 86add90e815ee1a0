#version 460
// coopmat.comp on cooperative matrices of bytes. An integer product may only span the columns that share their scales,
// 16 or 32 of them. It is then scaled in f32, as in tiled_int8.comp. No lane knows which elements it holds, so the
// scales are loaded as matrices too: a stride of 0 repeats them along each row or column.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "include/common.glsl"
#include "include/experts.glsl"
#include "matmul/byte_blocks.glsl"
#include "matmul/byte_weights.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 32;
layout(constant_id = 41) const uint GROUP_STRIPS = 2;
layout(constant_id = 42) const uint SUBGROUPS = 4;
layout(constant_id = 43) const uint M = 16;
layout(constant_id = 44) const uint N = 16;
layout(constant_id = 45) const uint K = 16;
layout(constant_id = 46) const uint SCALE_CELLS = 2;     // neighbouring cells that share their scales: 1 or 2
layout(constant_id = 47) const bool LATE_LOADS = false;  // operands are not loaded ahead, which frees registers
#include "matmul/own_tile.glsl"

layout(binding = 4) restrict readonly buffer Input { uvec4 input_vectors[]; };
layout(binding = 5) restrict writeonly buffer Output { float outputs[]; };

const uint SLICES = MATRICES * GROUP_STRIPS, GROUP_ROWS = 16 * SLICES;
const uint DEPTH = 16 * SCALE_CELLS / K;  // the integer products that share their scales
const uint ROW_TILES = GROUP_ROWS / SUBGROUPS / M, TOKEN_TILES = TILE_TOKENS / N;
const uint OWN_CELLS = CEIL_DIV(32 * SLICES, WORKGROUP), OWN_BLOCKS = CEIL_DIV(2 * TILE_TOKENS, WORKGROUP);
#define own(i) (thread + (i) * WORKGROUP)  // the i-th cell or block that this invocation loads
#define first_row (gl_SubgroupID * ROW_TILES * M)
#define Floats coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define Integers coopmat<int, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// A *line* is a row of weights or, after those, a token. Its 16 words take 20, which avoids bank conflicts.
const uint LINES = GROUP_ROWS + TILE_TOKENS, LINE_WORDS = 20, RESULT_WORDS = GROUP_ROWS + 4;
shared uint words[LARGER(LINES * LINE_WORDS, N * RESULT_WORDS)];  // operands first, then results
shared float scales[4 * LINES], offsets[4 * LINES];  // by quarter and line; a token's offset is the sum of its values

Cell cells[OWN_CELLS];
uvec4 blocks[OWN_BLOCKS][BLOCK_VECTORS];
uint first_blocks[OWN_BLOCKS];
Floats sums[ROW_TILES][TOKEN_TILES];

// From memory into registers.
void load(uint step) {
    [[unroll]] for (uint i = 0; i < OWN_CELLS; i++) {
        uint slice = own(i) / 32 % SLICES;
        cells[i] = load_cell(matrices_of(slice / GROUP_STRIPS), strip_of(slice % GROUP_STRIPS), step, own(i) % 32);
    }
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++)
        [[unroll]] for (uint v = 0; v < BLOCK_VECTORS; v++)
            blocks[i][v] = input_vectors[(first_blocks[i] + 2 * step) * BLOCK_VECTORS + v];
}

void stage_quarter(uint line, uint quarter, uvec4 bytes, float scale, float offset) {
    [[unroll]] for (uint quad = 0; quad < 4; quad++) words[line * LINE_WORDS + 4 * quarter + quad] = bytes[quad];
    scales[quarter * LINES + line] = scale;
#ifdef HAS_OFFSET
    offsets[quarter * LINES + line] = offset;
#endif
}

// From registers into shared memory.
void stage() {
    [[unroll]] for (uint i = 0; i < OWN_CELLS; i++) {
        if (own(i) >= 32 * SLICES) continue;
        Scales both = byte_scales(cells[i], own(i) % 4);
        [[unroll]] for (uint row = 0; row < 2; row++) {
            uvec4 bytes;
            [[unroll]] for (uint quad = 0; quad < 4; quad++) bytes[quad] = code_bytes(cells[i], row, quad);
            uint line = own(i) / 32 * 16 + own(i) % 32 / 4 + 8 * row;
            stage_quarter(line, own(i) % 4, bytes, both.scale[row], both.offset[row]);
        }
    }
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++) {
        if (own(i) >= 2 * TILE_TOKENS) continue;
        vec4 floats = uintBitsToFloat(blocks[i][2]);
        [[unroll]] for (uint v = 0; v < 2; v++)
            stage_quarter(GROUP_ROWS + own(i) / 2, own(i) % 2 * 2 + v, blocks[i][v], floats.x,
                          SCALE_CELLS == 2 ? floats.y : floats[2 + v]);
    }
}

// The SCALE_CELLS quarters of the step from `quarter` on.
void multiply(uint quarter) {
    coopmat<int8_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> weights[ROW_TILES][DEPTH];
    coopmat<int8_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> activations[DEPTH];
    Floats row_scales[ROW_TILES], row_offsets[ROW_TILES], token_scales, token_sums;
    [[unroll]] for (uint r = 0; r < ROW_TILES; r++) {
        uint line = first_row + r * M;
        [[unroll]] for (uint d = 0; d < DEPTH; d++)
            coopMatLoad(weights[r][d], words, line * LINE_WORDS + 4 * quarter + d * K / 4, LINE_WORDS, BY_ROWS);
        coopMatLoad(row_scales[r], scales, quarter * LINES + line, 0, BY_COLUMNS);
#ifdef HAS_OFFSET
        coopMatLoad(row_offsets[r], offsets, quarter * LINES + line, 0, BY_COLUMNS);
#endif
    }
    [[unroll]] for (uint t = 0; t < TOKEN_TILES; t++) {
        if (t * N >= count) continue;
        uint line = GROUP_ROWS + t * N;
        [[unroll]] for (uint d = 0; d < DEPTH; d++)
            coopMatLoad(activations[d], words, line * LINE_WORDS + 4 * quarter + d * K / 4, LINE_WORDS, BY_COLUMNS);
        coopMatLoad(token_scales, scales, quarter * LINES + line, 0, BY_ROWS);
        [[unroll]] for (uint r = 0; r < ROW_TILES; r++) {
            Integers dots = Integers(0);
            [[unroll]] for (uint d = 0; d < DEPTH; d++) dots = coopMatMulAdd(weights[r][d], activations[d], dots);
            sums[r][t] = sums[r][t] + Floats(dots) * row_scales[r] * token_scales;
        }
#ifdef HAS_OFFSET
        coopMatLoad(token_sums, offsets, quarter * LINES + line, 0, BY_ROWS);
        [[unroll]] for (uint r = 0; r < ROW_TILES; r++) sums[r][t] = sums[r][t] + row_offsets[r] * token_sums;
#endif
    }
}

// N tokens' sums are in `words`, with those of gate and up apart.
void write_results(uint first_token) {
    const uint OWN_ROWS = 16 * GROUP_STRIPS;
    for (uint i = thread; i < min(count - first_token, N) * OWN_ROWS; i += WORKGROUP) {
        uint slot = slot_of(first_token + i / OWN_ROWS), row = 16 * first_strip + i % OWN_ROWS;
        uint word = i / OWN_ROWS * RESULT_WORDS + i % OWN_ROWS;
        vec2 totals = uintBitsToFloat(uvec2(words[word], words[word + (MATRICES - 1) * OWN_ROWS]));
        if (row < ROWS) outputs[slot * ROWS + row] = activate(totals * input_share(slot) + load_biases(expert, row));
    }
}

void main() {
    find_tile();
    if (count == 0) return;
    [[unroll]] for (uint i = 0; i < OWN_BLOCKS; i++)
        first_blocks[i] = slot_of(min(own(i) / 2, count - 1)) / slots_per_input * STEPS * 2 + own(i) % 2;
    [[unroll]] for (uint r = 0; r < ROW_TILES; r++)
        [[unroll]] for (uint t = 0; t < TOKEN_TILES; t++) sums[r][t] = Floats(0);
    if (!LATE_LOADS) load(0);

    [[dont_unroll]] for (uint step = 0; step < STEPS; step++) {
        if (LATE_LOADS) load(step);
        stage();
        barrier();
        if (!LATE_LOADS) load(min(step + 1, STEPS - 1));
        [[unroll]] for (uint quarter = 0; quarter < 4; quarter += SCALE_CELLS) multiply(quarter);
        barrier();
    }

    for (uint first_token = 0; first_token < count; first_token += N) {
        [[unroll]] for (uint t = 0; t < TOKEN_TILES; t++) {
            if (t * N != first_token) continue;
            [[unroll]] for (uint r = 0; r < ROW_TILES; r++)
                coopMatStore(sums[r][t], words, first_row + r * M, RESULT_WORDS, BY_COLUMNS);
        }
        barrier();
        write_results(first_token);
        barrier();
    }
}
