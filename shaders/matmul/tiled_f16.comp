#version 460
// Tiles for GPUs that have no matrix units, but do two f16 multiply-adds in one instruction. An invocation holds four
// rows of one quarter of each step. Only eight products are added up in f16 before they join a sum in f32.
#extension GL_KHR_shader_subgroup_shuffle : require
#include "include/common.glsl"
#include "include/experts.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 16;
layout(constant_id = 41) const uint RUN_TOKENS = 8;  // a tile's empty places are skipped in runs of so many
// Powers of two that shrink the operands, so that eight products cannot overflow f16.
layout(constant_id = 42) const float WEIGHT_FACTOR = 1;
layout(constant_id = 43) const float INPUT_FACTOR = 1;
const uint K_SPLIT = 1;
const uint GROUP_STRIPS = WORKGROUP / 16 / MATRICES;
const uint STAGING_VECTORS = 2 * 8 * TILE_TOKENS;
#include "matmul/half_tile.glsl"

#define quarter (thread % 4)
#define own_slice(c) (thread / 32 * 2 + (c))
#define own_matrices(c) matrices_of(own_slice(c) / GROUP_STRIPS)
#define own_strip(c) strip_of(own_slice(c) % GROUP_STRIPS)
#define staged(step) ((step) % 2 * 8 * TILE_TOKENS)  // two sets of inputs take turns in `scratch`

Cell cells[2];
Block block;
f16vec2 weights[4][8];   // by row and pair of columns
vec4 sums[TILE_TOKENS];  // xy: the rows of the first cell; zw: of the second

void load(uint step, uint input_row) {
    [[unroll]] for (uint c = 0; c < 2; c++) cells[c] = load_cell(own_matrices(c), own_strip(c), step, thread % 32);
    block = load_block((input_row * STEPS + step) * 4 + quarter);
}

// Dequantize the weights into registers, and copy the inputs into shared memory.
void stage(uint step, vec2 gains, float input_factor) {
    [[unroll]] for (uint c = 0; c < 2; c++) {
        Scales scales = cell_scales(cells[c], quarter);
        [[unroll]] for (uint pair = 0; pair < 16; pair++)
            weights[2 * c + pair % 2][pair / 2] = unpackFloat2x16(weight_halves(cells[c], scales, gains[c], pair));
    }
    if (thread >= 4 * TILE_TOKENS) return;
    [[unroll]] for (uint v = 0; v < 2; v++)
        scratch[staged(step) + 2 * thread + v] = scaled_halves(block, v, input_factor);
}

void multiply(uint step, uint token) {
    uint first = staged(step) + 8 * token + 2 * quarter;
    uvec4 halves[2] = uvec4[](scratch[first], scratch[first + 1]);
    [[unroll]] for (uint r = 0; r < 4; r++) {
        f16vec2 chain;  // of the even and of the odd columns
        [[unroll]] for (uint p = 0; p < 8; p++) {
            f16vec2 w = weights[r][p], x = unpackFloat2x16(halves[p / 4][p % 4]);
#ifdef UNSCALED  // nothing bounds f16 weights, so their products need f32
            sums[token][r] = sums[token][r] + float(w.x) * float(x.x) + float(w.y) * float(x.y);
#else
            chain = p == 0 ? w * x : fma(w, x, chain);
            if (p == 7) sums[token][r] = sums[token][r] + float(chain.x) + float(chain.y);
#endif
        }
    }
}

// The four lanes that hold the same rows add up their sums, and each puts one row into `scratch`.
void store_sums(uint token) {
    vec4 own = sums[token];
    vec2 two = (quarter < 2 ? own.xy : own.zw) + subgroupShuffleXor(quarter < 2 ? own.zw : own.xy, 2);
    float one = (quarter % 2 == 0 ? two.x : two.y) + subgroupShuffleXor(quarter % 2 == 0 ? two.y : two.x, 1);
    uint row = thread % 32 / 4 + quarter % 2 * 8;
    uint vector = result_vector(token, 0, own_slice(quarter / 2)) + row / 4;
    scratch[vector][row % 4] = floatBitsToUint(one / (WEIGHT_FACTOR * INPUT_FACTOR));
}

void main() {
    find_tile();
    if (count == 0) return;
    uint input_row = slot_of(min(thread / 4, count - 1)) / slots_per_input;
    float input_factor = INPUT_FACTOR * (INPUT_IN_BLOCKS ? inverse_unit(input_peaks[input_row]) : 1);
    vec2 gains = vec2(load_gain(own_matrices(0), own_strip(0)), load_gain(own_matrices(1), own_strip(1)));
    [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++) sums[t] = vec4(0);
    load(0, input_row);
    prepare_results();

    [[dont_unroll]] for (uint step = 0; step < STEPS; step++) {
        stage(step, gains * WEIGHT_FACTOR, input_factor);
        barrier();
        load(min(step + 1, STEPS - 1), input_row);
        [[unroll]] for (uint first = 0; first < TILE_TOKENS; first += RUN_TOKENS) {
            if (first > 0 && first >= count) continue;
            [[unroll]] for (uint t = 0; t < RUN_TOKENS; t++) multiply(step, first + t);
        }
    }

    barrier();
    for (uint first_token = 0; first_token < count; first_token += ROUND_TOKENS) {
        [[unroll]] for (uint t = 0; t < TILE_TOKENS; t++)
            if (t / ROUND_TOKENS * ROUND_TOKENS == first_token) store_sums(t);
        write_round(first_token);
    }
}
