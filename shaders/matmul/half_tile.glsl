// What the two cooperative-matrix kernels share: finding the tile, making f16 operands, and writing the results.
// The including shader declares TILE_TOKENS, GROUP_STRIPS (of each matrix), K_SPLIT and STAGING_VECTORS.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "include/halves.glsl"
#include "gather/tiles.glsl"

layout(constant_id = 30) const bool INPUT_IN_BLOCKS = false;  // the input has a unit for each block
layout(constant_id = 31) const bool HALF_OUTPUT = false;
layout(constant_id = 32) const bool OUTPUT_PEAKS = false;
layout(constant_id = 33) const bool DENSE = false;            // one expert takes every row in order: the router
layout(constant_id = 34) const uint ROUND_TOKENS = 8;         // results leave through shared memory, so many at a time
layout(constant_id = 35) const bool FUSED_HALVES = true;

layout(binding = 4) restrict readonly buffer Input { uvec4 inputs[]; };
layout(binding = 5) restrict writeonly buffer Output { uvec4 outputs[]; };
layout(binding = 8) restrict readonly buffer InputUnits { float input_units[]; };
layout(binding = 9) restrict readonly buffer InputPeaks { float input_peaks[]; };
layout(binding = 10) restrict writeonly buffer OutputUnits { float output_units[]; };
layout(binding = 11) restrict buffer OutputPeaks { uint output_peaks[]; };

// In shared memory, a row of one step takes 9 vectors for 8, and a strip's 16 results 5 for 4: no bank conflicts.
const uint ROW_VECTORS = 9, SLICES = MATRICES * GROUP_STRIPS, RESULT_STRIDE = K_SPLIT * SLICES * 5 | 1;
shared uvec4 scratch[LARGER(STAGING_VECTORS, ROUND_TOKENS * RESULT_STRIDE)];  // operands first, then results
shared uint tile_pairs[TILE_TOKENS], tile_peaks[TILE_TOKENS];
shared float tile_factors[TILE_TOKENS], slice_factors[SLICES];

// Neighbouring workgroups take the same tokens, and neighbouring tiles the same expert: both stay in the cache.
const uint ROW_BLOCKS = CEIL_DIV(STRIPS, GROUP_STRIPS);
#define own_tile (workgroup_index / ROW_BLOCKS)
#define first_strip (workgroup_index % ROW_BLOCKS * GROUP_STRIPS)

uint expert, count;

void find_tile() {
    expert = DENSE ? 0 : tiles[own_tile].x;
    count = DENSE ? min(pairs - own_tile * TILE_TOKENS, TILE_TOKENS) : tiles[own_tile].y;
}

// Only the first `count` are valid, but all may be read.
uint pair_of(uint token) {
    return DENSE ? own_tile * TILE_TOKENS + token : sorted_pairs[own_tile * TILE_TOKENS + token];
}

// A strip past the matrix's end repeats the last one, and is not written.
uint strip_of(uint own) { return expert * STRIPS + min(first_strip + own, STRIPS - 1); }

// Load what the results will need. Call it after the first operands have been asked for.
void prepare_results() {
    [[unroll]] for (uint first = 0; first < TILE_TOKENS; first += WORKGROUP) {
        uint token = first + thread;
        if (token >= count) continue;
        uint pair = pair_of(token);
        tile_pairs[token] = pair, tile_peaks[token] = 0;
        tile_factors[token] = input_peaks[pair / pairs_per_input] * input_share(pair);
    }
    if (thread < SLICES)
        slice_factors[thread] =
            inverse_unit(load_gain(matrices_of(thread / GROUP_STRIPS), strip_of(thread % GROUP_STRIPS)));
}

// Pair `pair` of a cell as two f16 weights, times the strip's gain.
uint weight_halves(Cell cell, Scales scales, float gain, uint pair) {
    float scale = scales.scale[pair % 2] * gain;
#if defined(UNSCALED)
    return code_halves(cell, pair);
#elif defined(WIDE_CODES)
    return packHalf2x16(code_floats(cell, pair) * scale);
#elif defined(HAS_OFFSET)
    precise f16vec2 codes = unpackFloat2x16(biased_halves(cell, pair)) - float16_t(code_bias(pair));  // exact
    return packFloat2x16(fma(codes, f16vec2(scale), f16vec2(scales.offset[pair % 2] * gain)));
#elif defined(CODE_ZERO)
    // The bare bits are a subnormal f16, and the zero is a power of two: one multiply-add, rounded once.
    float16_t raised = float16_t(scale / code_unit(pair)), zero = float16_t(-CODE_ZERO * code_unit(pair));
    f16vec2 codes = unpackFloat2x16(code_halves(cell, pair));
    precise f16vec2 centred = codes + zero;  // for a CPU, which would round the product too
    return packFloat2x16(FUSED_HALVES ? fma(codes, f16vec2(raised), f16vec2(raised * zero)) : centred * raised);
#else
    return packFloat2x16(unpackFloat2x16(code_halves(cell, pair)) * f16vec2(scale));
#endif
}

// 16 activations on their way from memory to `scratch`.
struct Block {
    uvec4 halves[2];
    float unit;
};

Block load_block(uint index) {
    return Block(uvec4[](inputs[2 * index], inputs[2 * index + 1]), INPUT_IN_BLOCKS ? input_units[index] : 1);
}

void stage_block(Block block, float peak, uint vector) {
    f16vec2 ratio = f16vec2(block.unit * inverse_unit(peak));
    [[unroll]] for (uint v = 0; v < 2; v++) {
        uvec4 halves = block.halves[v];
        if (INPUT_IN_BLOCKS)
            [[unroll]] for (uint i = 0; i < 4; i++) halves[i] = packFloat2x16(unpackFloat2x16(halves[i]) * ratio);
        scratch[vector + v] = halves;
    }
}

// Where in `scratch` the 16 sums of one token and strip go.
uint result_vector(uint token, uint k_part, uint slice) {
    return token % ROUND_TOKENS * RESULT_STRIDE + (k_part * SLICES + slice) * 5;
}

// One token's 16 outputs for one strip: add up the parts of K, undo unit and gain, add biases, activate.
mat4 finish_block(uint token, uint strip) {
    mat4 results;
    [[unroll]] for (uint quad = 0; quad < 4; quad++) {
        vec4 sums[2] = vec4[](vec4(0), vec4(0));
        [[unroll]] for (uint m = 0; m < MATRICES; m++) {
            uint slice = m * GROUP_STRIPS + strip;
            [[unroll]] for (uint part = 0; part < K_SPLIT; part++)
                sums[m] += uintBitsToFloat(scratch[result_vector(token, part, slice) + quad]);
            sums[m] *= slice_factors[slice] * tile_factors[token];
            if (EXPERT_BIAS) sums[m] += load_bias_quad(m, expert, (first_strip + strip) * 4 + quad);
        }
        [[unroll]] for (uint i = 0; i < 4; i++) results[quad][i] = activate(vec2(sums[0][i], sums[1][i]));
    }
    return results;
}

// Write the round of results that starts at `first_token`, once the sums are in `scratch`.
void write_round(uint first_token) {
    barrier();
    for (uint i = thread; i < min(count - first_token, ROUND_TOKENS) * GROUP_STRIPS; i += WORKGROUP) {
        uint token = first_token + i / GROUP_STRIPS, strip = i % GROUP_STRIPS;
        if (first_strip + strip >= STRIPS) continue;
        mat4 results = finish_block(token, strip);
        uint block = tile_pairs[token] * STRIPS + first_strip + strip;
        if (!HALF_OUTPUT) {
            [[unroll]] for (uint quad = 0; quad < 4; quad++) outputs[4 * block + quad] = floatBitsToUint(results[quad]);
            continue;
        }
        uint largest = 0;
        [[unroll]] for (uint quad = 0; quad < 4; quad++) largest = max(largest, largest_of(results[quad]));
        float unit = unit_for(largest);
        results *= inverse_unit(unit);
        outputs[2 * block] = uvec4(pack_quad(results[0]), pack_quad(results[1]));
        outputs[2 * block + 1] = uvec4(pack_quad(results[2]), pack_quad(results[3]));
        output_units[block] = unit;
        if (OUTPUT_PEAKS) atomicMax(tile_peaks[token], floatBitsToUint(unit));
    }
    barrier();
    if (OUTPUT_PEAKS && first_token + ROUND_TOKENS >= count)
        for (uint token = thread; token < count; token += WORKGROUP)
            atomicMax(output_peaks[tile_pairs[token]], tile_peaks[token]);
}
