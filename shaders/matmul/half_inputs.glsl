// Activations as f16 operands. They reach shared memory in the unit of their row's peak: see include/halves.glsl.
layout(constant_id = 30) const bool INPUT_IN_BLOCKS = false;  // the input has a unit for each block

layout(binding = 4) restrict readonly buffer Input { uvec4 inputs[]; };
layout(binding = 8) restrict readonly buffer InputUnits { float input_units[]; };
layout(binding = 9) restrict readonly buffer InputPeaks { float input_peaks[]; };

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
