// From a tile's sums in shared memory to its outputs.
#define OutputVector uvec4
#include "matmul/half_outputs.glsl"

shared uint tile_slots[TILE_TOKENS], tile_peaks[TILE_TOKENS];
shared float tile_factors[TILE_TOKENS], slice_factors[SLICES];

// Load what the results will need. Call it after the first loads of operands, so that it does not delay them.
void prepare_results() {
    [[unroll]] for (uint first = 0; first < TILE_TOKENS; first += WORKGROUP) {
        uint token = first + thread;
        if (token >= count) continue;
        uint slot = slot_of(token);
        tile_slots[token] = slot;
        tile_peaks[token] = 0;
        tile_factors[token] = input_peaks[slot / slots_per_input] * input_share(slot);
    }
    if (thread < SLICES)
        slice_factors[thread] =
            inverse_unit(load_gain(matrices_of(thread / GROUP_STRIPS), strip_of(thread % GROUP_STRIPS)));
}

// Where in `scratch` the 16 sums of one token and strip go.
uint result_vector(uint token, uint k_part, uint slice) {
    return token % ROUND_TOKENS * RESULT_STRIDE + (k_part * SLICES + slice) * 5;
}

// One token's 16 outputs for one strip: add up the parts of K, and undo unit and gain.
mat4 finish_block(uint token, uint strip) {
    mat4 results;
    [[unroll]] for (uint quad = 0; quad < 4; quad++) {
        vec4 sums[2] = vec4[](vec4(0), vec4(0));
        [[unroll]] for (uint m = 0; m < MATRICES; m++) {
            uint slice = m * GROUP_STRIPS + strip;
            [[unroll]] for (uint part = 0; part < K_SPLIT; part++)
                sums[m] += uintBitsToFloat(scratch[result_vector(token, part, slice) + quad]);
            sums[m] = unscale(sums[m], slice_factors[slice], tile_factors[token]);
        }
        results[quad] = finish_quad(sums, (first_strip + strip) * 4 + quad);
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
        uint block = tile_slots[token] * STRIPS + first_strip + strip;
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
    // After the last round, each token raises its row's peak in memory once.
    if (OUTPUT_PEAKS && first_token + ROUND_TOKENS >= count)
        for (uint token = thread; token < count; token += WORKGROUP)
            atomicMax(output_peaks[tile_slots[token]], tile_peaks[token]);
}
