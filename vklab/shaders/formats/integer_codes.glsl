// Unsigned codes of 4, 5, 6 or 8 bits, less CODE_ZERO, without an integer-to-float conversion (GPUs do those at a
// fraction of their rate). In the f16 number 1024 the last mantissa bit is worth 1, so OR-ing a code into it gives
// 1024 + code, for both halves of a word at once. In 64 the fifth bit is worth 1, which saves a nibble its shift.
const uint TWO_1024S = 0x64006400, TWO_64S = 0x54005400;

uint code_halves(Cell cell, uint pair) {
#if CODE_BITS == 8
    return code_word(cell, pair / 2) >> pair % 2 * 8 & 0x00FF00FF | TWO_1024S;
#else
    uint nibbles = code_word(cell, pair / 4) >> (pair & 2) * 4, low_bit = pair % 2 * 4;
    uint halves = nibbles & 0x000F000F << low_bit | (pair % 2 == 0 ? TWO_1024S : TWO_64S);
#if HIGH_BITS
    uint high = cell.high[pair * HIGH_BITS / 16], from = pair * HIGH_BITS % 16, to = low_bit + 4;
    halves |= (from > to ? high >> from - to : high << to - from) & ((1 << HIGH_BITS) - 1) * 0x10001 << to;
#endif
    return halves;
#endif
}

float code_bias(uint pair) { return CODE_ZERO + (CODE_BITS == 8 || pair % 2 == 0 ? 1024 : 64); }
