// IQ4_NL: 16 unevenly spaced levels, looked up two at a time, and an f16 scale for 32 weights.
#include "formats/codebook.glsl"

Scales cell_scales(Cell cell, uint quarter) { return Scales(unpackHalf2x16(cell.fine), vec2(0)); }
