// Unsigned codes of 2 to 8 bits, less CODE_ZERO, without an integer-to-float conversion: GPUs do those at a fraction
// of their rate. Masked out of their word, two codes already are two subnormal f16 numbers. The codes of odd pairs
// stay LOW_BITS up, which saves a shift and makes their unit larger.
#define low_bit(pair) (CODE_BITS == 8 ? 0 : (pair) % 2 * LOW_BITS)
#define MASK_IN_BOTH_HALVES(bits) (((1 << (bits)) - 1) * 0x10001)

uint code_halves(Cell cell, uint pair) {
    uint place = pair * LOW_BITS;
    uint low = low_bit(pair);
    uint halves = (code_word(cell, place / 16) >> (place % 16 - low)) & (MASK_IN_BOTH_HALVES(LOW_BITS) << low);
#if HIGH_BITS
    uint high = cell.high[pair * HIGH_BITS / 16];
    uint from = pair * HIGH_BITS % 16;
    uint to = low + LOW_BITS;
    uint moved = from > to ? high >> (from - to) : high << (to - from);
    halves |= moved & (MASK_IN_BOTH_HALVES(HIGH_BITS) << to);
#endif
    return halves;
}

// The value of a code of 1, as `code_halves` gives it.
float code_unit(uint pair) { return low_bit(pair) == 0 ? 1.0 / (1 << 24) : 1.0 / (1 << (24 - LOW_BITS)); }

// In the f16 number 1024 the last bit is worth 1, in 256 the third, and in 64 the fifth: OR-ing a code in adds it.
const uint TWO_1024S = 0x64006400, TWO_EXPONENT_STEPS = 0x04000400;
vec2 code_floats(Cell cell, uint pair) {
    uint biased = code_halves(cell, pair) | (TWO_1024S - low_bit(pair) * TWO_EXPONENT_STEPS);
    return unpackHalf2x16(biased) - float(CODE_ZERO + (1024 >> low_bit(pair)));
}
