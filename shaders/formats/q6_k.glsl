// Q6_K: a signed byte of scale for 16 weights, times an f16 unit that 256 weights share.
#define CODE_ZERO (1 << (CODE_BITS - 1))
#include "formats/integer_codes.glsl"

Scales cell_scales(Cell cell, uint quarter) {
    vec2 units = vec2(unpackHalf2x16(cell.coarse.x).x, unpackHalf2x16(cell.coarse.y).x);
    // Flipping a signed byte's top bit adds 128 to it.
    uint raised = ((cell.fine >> (quarter % 2 * 8)) & 0x00FF00FF) ^ (0x00800080 | TWO_1024S);
    return Scales(units * (unpackHalf2x16(raised) - (1024 + 128)), vec2(0));
}
