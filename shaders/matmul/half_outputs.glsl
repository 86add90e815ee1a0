// Where results go: out in f32, or as f16 operands for the next product, with a unit for each block of 16.
layout(constant_id = 31) const bool HALF_OUTPUT = false;
layout(constant_id = 32) const bool OUTPUT_PEAKS = false;

layout(binding = 5) restrict writeonly buffer Output { OutputVector outputs[]; };
layout(binding = 10) restrict writeonly buffer OutputUnits { float output_units[]; };
layout(binding = 11) restrict buffer OutputPeaks { uint output_peaks[]; };

// Undo the weights' gain and the inputs' unit, in an order that stays within f32. A small weight_factor goes first,
// since its product with input_factor could underflow. A large one joins input_factor, since the sums could overflow.
vec4 unscale(vec4 sums, float weight_factor, float input_factor) {
    precise vec4 unscaled = sums * min(weight_factor, 1) * (max(weight_factor, 1) * input_factor);
    return unscaled;
}

// Four outputs, from their sums in each matrix: add the biases, and activate. `quad` counts from the first row.
vec4 finish_quad(vec4 sums[2], uint quad) {
    if (EXPERT_BIAS) [[unroll]] for (uint m = 0; m < MATRICES; m++) sums[m] += load_bias_quad(m, expert, quad);
    vec4 results;
    [[unroll]] for (uint i = 0; i < 4; i++) results[i] = activate(vec2(sums[0][i], sums[1][i]));
    return results;
}
