// Unsigned codes of 2 to 8 bits, less CODE_ZERO, without an integer-to-float conversion: GPUs do those at a fraction
// of their rate. Masked out of their word, two codes already are two subnormal f16 numbers. The codes of odd pairs
// stay LOW_BITS up, which saves a shift and makes their unit larger.
#define low_bit(pair) (CODE_BITS == 8 ? 0 : (pair) % 2 * LOW_BITS)

uint code_halves(Cell cell, uint pair) {
    uint place = pair * LOW_BITS, low = low_bit(pair);
    uint halves = code_word(cell, place / 16) >> place % 16 - low & ((1 << LOW_BITS) - 1) * 0x10001 << low;
#if HIGH_BITS
    uint high = cell.high[pair * HIGH_BITS / 16], from = pair * HIGH_BITS % 16, to = low + LOW_BITS;
    halves |= (from > to ? high >> from - to : high << to - from) & ((1 << HIGH_BITS) - 1) * 0x10001 << to;
#endif
    return halves;
}

float code_unit(uint pair) { return low_bit(pair) == 0 ? 1.0 / (1 << 24) : 1.0 / (1 << 24 - LOW_BITS); }

// In the f16 number 1024 the last bit is worth 1, in 256 the third, and in 64 the fifth: OR-ing a code in adds it.
const uint TWO_1024S = 0x64006400, TWO_EXPONENT_STEPS = 0x04000400;
vec2 code_floats(Cell cell, uint pair) {
    uint biased = code_halves(cell, pair) | TWO_1024S - low_bit(pair) * TWO_EXPONENT_STEPS;
    return unpackHalf2x16(biased) - float(CODE_ZERO + (1024 >> low_bit(pair)));
}
