// f32 activations, for the kernels of experts.glsl.
layout(binding = 4) restrict readonly buffer Input { vec4 inputs[]; };
layout(binding = 5) restrict writeonly buffer Output { float outputs[]; };

// The 16 inputs that one cell multiplies.
mat4 load_inputs(uint input_row, uint step, uint quarter) {
    uint first = (input_row * STEPS + step) * 16 + quarter * 4;
    return mat4(inputs[first], inputs[first + 1], inputs[first + 2], inputs[first + 3]);
}

void store_output(uint slot, uint expert, uint row, vec2 sums) {
    outputs[slot * ROWS + row] = activate(sums * input_share(slot) + load_biases(expert, row));
}
