#version 460
// mul_mat_id as one would first write it. It needs no other file.
//
//     output[slot, row] = Σ over col of weights[ids[slot], row, col] · input[slot / slots_per_input, col]
//
// Each token has top_k slots, and `slot` counts through those of all tokens. An invocation computes one output.
// The grid is (rows / WORKGROUP rounded up, tokens · top_k), and the weights are plain f32.

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint WORKGROUP = 64;
layout(push_constant) uniform Shape { uint rows, cols, slots_per_input; };

layout(binding = 0) readonly buffer Weights { float weights[]; };   // [experts, rows, cols]
layout(binding = 1) readonly buffer Input { float inputs[]; };      // [tokens · top_k / slots_per_input, cols]
layout(binding = 2) readonly buffer Ids { int ids[]; };             // [tokens, top_k]
layout(binding = 3) writeonly buffer Output { float outputs[]; };   // [tokens, top_k, rows]

void main() {
    uint row = gl_GlobalInvocationID.x, slot = gl_GlobalInvocationID.y;
    if (row >= rows) return;

    uint first_weight = (ids[slot] * rows + row) * cols;
    uint first_input = slot / slots_per_input * cols;
    float sum = 0;
    for (uint col = 0; col < cols; col++) sum += weights[first_weight + col] * inputs[first_input + col];
    outputs[slot * rows + row] = sum;
}
