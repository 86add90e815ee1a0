// MXFP4: 4-bit floats, and a power of two for 32 of them.
// A code's sign in bit 15 and its other bits in 11–9 make an f16 that is its value ÷ 2^14: no table is needed.
// layout.py spreads four codes over 16 bits so that few shifts bring each there: from the top, the signs of codes 0, 2,
// 3 and 1, and then the other three bits of codes 0, 1, 2 and 3.
const float CODE_UNIT = 1.0 / (1 << 15);  // every code is a small whole multiple of this

uint code_halves(Cell cell, uint pair) {
    uint word = code_word(cell, pair / 4);
    uint n = pair % 4;
    if (n < 2) return (word << (3 * n)) & 0x8E008E00;
    // Sign and magnitude need different shifts. One multiplication does both, and the mask drops the spare copies.
    return (n == 2 ? (word & 0x40384038) * (2 + 64) : (word & 0x20072007) * (4 + 512)) & 0x8E008E00;
}

vec2 code_floats(Cell cell, uint pair) { return unpackHalf2x16(code_halves(cell, pair)); }

Scales cell_scales(Cell cell, uint quarter) {
    uint exponents = ((cell.fine >> (quarter / 2 * 8)) & 0x00FF00FF) + 14 * 0x10001;  // 14 undoes the ÷ 2^14
    return Scales(uintBitsToFloat(uvec2(exponents << 23, (exponents >> 16) << 23)), vec2(0));
}
