// Q5_0: an f16 scale for 32 weights.
#define CODE_ZERO 16
#include "formats/integer_codes.glsl"

Scales cell_scales(Cell cell, uint quarter) { return Scales(unpackHalf2x16(cell.fine), vec2(0)); }
