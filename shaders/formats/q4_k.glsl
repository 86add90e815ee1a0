// Q4_K: weight = scale · code − minimum for 32 weights. Both are small multiples of f16 units that 256 weights share.
// Codes are centred first: in f16, scale · code and minimum would be large and cancel.
#define CODE_ZERO (1 << (CODE_BITS - 1))
#define HAS_OFFSET
#include "formats/integer_codes.glsl"

// Bytes 0 and 2 of a word as numbers, without a slow conversion: see integer_codes.glsl.
vec2 even_bytes(uint word) {
#if KEEPS_SUBNORMAL_HALVES
    return unpackHalf2x16(word & 0x00FF00FF) * float(1 << 24);
#else
    return unpackHalf2x16((word & 0x00FF00FF) | TWO_1024S) - 1024;
#endif
}

Scales cell_scales(Cell cell, uint quarter) {
    vec2 first = unpackHalf2x16(cell.coarse.x), second = unpackHalf2x16(cell.coarse.y);
    vec2 scale = vec2(first.x, second.x) * even_bytes(cell.fine);
    vec2 minimum = vec2(first.y, second.y) * even_bytes(cell.fine >> 8);
    return Scales(scale, scale * float(CODE_ZERO) - minimum);
}
