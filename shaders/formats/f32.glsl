// F32: the codes are the weights.
#define WIDE_CODES

vec2 code_floats(Cell cell, uint pair) {
    return uintBitsToFloat(uvec2(code_word(cell, 2 * pair), code_word(cell, 2 * pair + 1)));
}
Scales cell_scales(Cell cell, uint quarter) { return Scales(vec2(1), vec2(0)); }
