// IQ4_XS: the levels of IQ4_NL. The scale for 32 weights is a 6-bit multiple of an f16 unit that 256 weights share.
#include "formats/codebook.glsl"

Scales cell_scales(Cell cell, uint quarter) {
    vec2 multiples = small_integers((cell.fine >> (quarter / 2 * 8)) & 0x00FF00FF) - 32;
    return Scales(unpackHalf2x16(cell.coarse.x) * multiples, vec2(0));
}
