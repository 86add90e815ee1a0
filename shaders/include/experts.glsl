// What every mul_mat_id kernel is given:  output[slot] = matrices[ids[slot]] · input[slot / slots_per_input] + bias.
//
// Each token has top_k *slots*, one for each choice: slot = token · top_k + rank. With MATRICES = 2 the kernel
// multiplies by gate and up together and writes their GLU. Rows and columns are padded with zeros to multiples of 64,
// so no kernel has a ragged edge. A slot whose id is −1 is skipped, and its output is not written.
#include "include/weights.glsl"
#include "include/glu.glsl"

layout(constant_id = 21) const uint ROWS = 64;
layout(constant_id = 22) const uint MATRICES = 1;
layout(constant_id = 23) const bool EXPERT_BIAS = false;
layout(constant_id = 24) const bool WEIGHT_ON_INPUT = false;
const uint STRIPS = ROWS / 16;

layout(push_constant) uniform Arguments {
    Matrices first_matrices, second_matrices;
    uint first_workgroup, tokens, experts, top_k, slots_per_input, tiles_per_expert;
};
#define slots (tokens * top_k)

// A kernel that does the top-k itself also writes the ids and routing weights, and defines this as empty.
#ifndef CHOICES_ACCESS
#define CHOICES_ACCESS readonly
#endif
layout(binding = 0) restrict CHOICES_ACCESS buffer Ids { int ids[]; };
layout(binding = 1) restrict CHOICES_ACCESS buffer Shares { float shares[]; };  // the routing weights
layout(binding = 2) restrict readonly buffer FirstBias { vec4 first_bias[]; };
layout(binding = 3) restrict readonly buffer SecondBias { vec4 second_bias[]; };

#define matrices_of(m) ((m) == 0 ? first_matrices : second_matrices)

// In a vec2 of sums or biases, x belongs to the first matrix and y to the second.
vec2 load_biases(uint expert, uint row) {
    if (!EXPERT_BIAS) return vec2(0);
    uint quad = (expert * ROWS + row) / 4;
    return vec2(first_bias[quad][row % 4], MATRICES == 2 ? second_bias[quad][row % 4] : 0);
}

vec4 load_bias_quad(uint matrix, uint expert, uint quad) {
    if (matrix == 0) return first_bias[expert * (ROWS / 4) + quad];
    return second_bias[expert * (ROWS / 4) + quad];
}

// Llama 4 weights an expert's input, where other models weight its output.
float input_share(uint slot) { return WEIGHT_ON_INPUT ? shares[slot] : 1; }

float activate(vec2 sums) {
    if (ACTIVATION == RELU2) return glu(sums.x, sums.x);
    return MATRICES == 2 ? glu(sums.x, sums.y) : sums.x;
}
