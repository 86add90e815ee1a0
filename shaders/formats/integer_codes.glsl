// Unsigned codes of 4, 5, 6 or 8 bits, less CODE_ZERO, without an integer-to-float conversion: GPUs do those at a
// fraction of their rate. Masked out of their word, two codes already are two subnormal f16 numbers. The odd nibbles
// stay four bits up, which saves a shift and makes their unit 16 times larger.
#define low_bit(pair) (CODE_BITS == 8 ? 0 : (pair) % 2 * 4)

uint code_halves(Cell cell, uint pair) {
#if CODE_BITS == 8
    return code_word(cell, pair / 2) >> pair % 2 * 8 & 0x00FF00FF;
#else
    uint halves = code_word(cell, pair / 4) >> (pair & 2) * 4 & 0x000F000F << low_bit(pair);
#if HIGH_BITS
    uint high = cell.high[pair * HIGH_BITS / 16], from = pair * HIGH_BITS % 16, to = low_bit(pair) + 4;
    halves |= (from > to ? high >> from - to : high << to - from) & ((1 << HIGH_BITS) - 1) * 0x10001 << to;
#endif
    return halves;
#endif
}

float code_unit(uint pair) { return low_bit(pair) == 0 ? 1.0 / (1 << 24) : 1.0 / (1 << 20); }

// In the f16 number 1024 the last bit is worth 1, and in 64 the fifth is: OR-ing a code into them adds it.
const uint TWO_1024S = 0x64006400, TWO_64S = 0x54005400;
uint biased_halves(Cell cell, uint pair) {
    return code_halves(cell, pair) | (low_bit(pair) == 0 ? TWO_1024S : TWO_64S);
}
float code_bias(uint pair) { return CODE_ZERO + (low_bit(pair) == 0 ? 1024 : 64); }

vec2 code_floats(Cell cell, uint pair) { return unpackHalf2x16(biased_halves(cell, pair)) - code_bias(pair); }
