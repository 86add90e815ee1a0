// Q2_K: weight = scale · code − minimum for 16 weights. Both are 4-bit multiples of f16 units that 256 weights share.
#define CODE_ZERO 2
#define HAS_OFFSET
#include "formats/integer_codes.glsl"

Scales cell_scales(Cell cell, uint quarter) {
    vec2 first = unpackHalf2x16(cell.coarse.x), second = unpackHalf2x16(cell.coarse.y);
    uint multiples = cell.fine >> (quarter % 2 * 8);
    vec2 scale = vec2(first.x, second.x) * (unpackHalf2x16((multiples & 0x000F000F) | TWO_1024S) - 1024);
    vec2 minimum = vec2(first.y, second.y) * (unpackHalf2x16(((multiples >> 4) & 0x000F000F) | TWO_1024S) - 1024);
    return Scales(scale, scale * float(CODE_ZERO) - minimum);
}
