#version 460
layout(local_size_x = 64) in;
layout(push_constant) uniform Shape { uint rows, cols, slots_per_input; };
layout(binding = 0) readonly buffer Weights { uint words[]; };     // [experts, rows, cols / 32] blocks
layout(binding = 1) readonly buffer Input { float inputs[]; };
layout(binding = 2) readonly buffer Ids { int ids[]; };            // [tokens, top_k]
layout(binding = 3) writeonly buffer Output { float outputs[]; };  // [tokens, top_k, rows]

// The signed byte, and the f16 number, at a byte offset.
float code_at(uint offset) { return bitfieldExtract(int(words[offset / 4]), int(offset % 4 * 8), 8); }
float half_at(uint offset) { return unpackHalf2x16(words[offset / 4])[offset / 2 % 2]; }

void main() {
    uint row = gl_GlobalInvocationID.x, slot = gl_GlobalInvocationID.y;
    if (row >= rows) return;
    uint blocks = cols / 32, first_block = (ids[slot] * rows + row) * blocks;
    uint first_input = slot / slots_per_input * cols;

    float sum = 0;
    for (uint block = 0; block < blocks; block++) {
        uint start = 34 * (first_block + block);
        float block_sum = 0;
        for (uint i = 0; i < 32; i++) block_sum += code_at(start + 2 + i) * inputs[first_input + 32 * block + i];
        sum += half_at(start) * block_sum;
    }
    outputs[slot * rows + row] = sum;
}
