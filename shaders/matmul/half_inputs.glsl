// Activations as f16 operands. They are multiplied in the unit of their row's peak: see include/halves.glsl.
layout(constant_id = 30) const bool INPUT_IN_BLOCKS = false;  // the input has a unit for each block

layout(binding = 4) restrict readonly buffer Input { uvec4 inputs[]; };
layout(binding = 8) restrict readonly buffer InputUnits { float input_units[]; };
layout(binding = 9) restrict readonly buffer InputPeaks { float input_peaks[]; };

// 16 activations, as they come from memory.
struct Block {
    uvec4 halves[2];
    float unit;
};

Block load_block(uint index) {
    return Block(uvec4[](inputs[2 * index], inputs[2 * index + 1]), INPUT_IN_BLOCKS ? input_units[index] : 1);
}

// One of a block's two vectors, times a power of two.
uvec4 scaled_halves(Block block, uint vector, float factor) {
    uvec4 halves = block.halves[vector];
    [[unroll]] for (uint i = 0; i < 4; i++)
        halves[i] = packFloat2x16(unpackFloat2x16(halves[i]) * f16vec2(block.unit * factor));
    return halves;
}

uvec4 halves_at_peak(Block block, uint vector, float peak) {
    return INPUT_IN_BLOCKS ? scaled_halves(block, vector, inverse_unit(peak)) : block.halves[vector];
}
