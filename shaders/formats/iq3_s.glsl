// IQ3_S: 512 entries of four magnitudes, and a sign for each weight.
// The scale is an odd multiple, from 1 to 31, of an f16 unit that 256 weights share.
#include "formats/codebook.glsl"

Scales cell_scales(Cell cell, uint quarter) {
    vec2 multiples = 2 * small_integers(own_fine_bits(cell) & 0x000F000F) + 1;
    return Scales(unpackHalf2x16(cell.coarse.x) * multiples * MAGNITUDE_UNIT, vec2(0));
}
