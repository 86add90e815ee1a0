// Q4_1: weight = scale · code + offset, with an f16 scale and offset for 32 weights. Codes are centred, as in Q4_K.
#define CODE_ZERO (1 << (CODE_BITS - 1))
#define HAS_OFFSET
#include "formats/integer_codes.glsl"

Scales cell_scales(Cell cell, uint quarter) {
    vec2 first = unpackHalf2x16(cell.coarse.x), second = unpackHalf2x16(cell.coarse.y);
    vec2 scale = vec2(first.x, second.x);
    return Scales(scale, scale * float(CODE_ZERO) + vec2(first.y, second.y));
}
