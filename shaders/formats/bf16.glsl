// BF16: the upper half of an f32.
#define WIDE_CODES

vec2 code_floats(Cell cell, uint pair) {
    return uintBitsToFloat(uvec2(code_word(cell, pair) << 16, code_word(cell, pair) & 0xFFFF0000));
}
Scales cell_scales(Cell cell, uint quarter) { return Scales(vec2(1), vec2(0)); }
