// Codes that are indices: each picks ENTRY_WEIGHTS neighbouring weights of a row from a codebook.
// The codebook leads the weights' buffer. It is small enough to stay in the first-level cache, so no kernel has to
// copy it into shared memory and wait at a barrier. A cell's indices are bytes, its two rows taking turns.

// The bits of the fine scales that belong to this cell: in the low half for its first row, in the high for its second.
uint own_fine_bits(Cell cell) { return cell.fine >> (cell.quarter * 2 * FINE_BYTES % 16); }

// The word of the codebook that holds pair `pair`. The compiler merges the loads of pairs that share an entry.
uint look_up(Cell cell, uint pair) {
    uint row = pair % 2;
    uint column = pair - row;
    uint entry = column / ENTRY_WEIGHTS;
    uint byte = 2 * entry + row;
    uint index = (code_word(cell, byte / 4) >> (byte % 4 * 8)) & 0xFF;
#if CODEBOOK_ENTRIES > 256  // an index's ninth and tenth bit are in the upper nibble of the fine scale's byte
    uint high_bits = own_fine_bits(cell) >> (16 * row + 4 + entry * ENTRY_WORDS);
    index |= (high_bits & (CODEBOOK_ENTRIES / 256 - 1)) << 8;
#endif
#if ENTRY_WORDS == 1
    return MatrixWords(cell.codebook).words[index];
#else
    uvec2 words = MatrixDoubles(cell.codebook).doubles[index];
    return words[column / 4 % 2];
#endif
}

#if ENTRY_WEIGHTS == 2
// An entry is two f16 numbers. In either kind of codebook, a code is a small whole multiple of CODE_UNIT.
const float CODE_UNIT = 1;

uint code_halves(Cell cell, uint pair) { return look_up(cell, pair); }
#else
// An entry has a byte for each weight, which is bits 5–12 of the f16 number that is its magnitude ÷ MAGNITUDE_UNIT.
// The even bytes of a word make one pair and the odd bytes the next. The cell's last word has the signs of pair p in
// bits p and 16 + p.
const float MAGNITUDE_UNIT = 1 << 14, CODE_UNIT = 1 / MAGNITUDE_UNIT / 8;

uint code_halves(Cell cell, uint pair) {
    uint word = look_up(cell, pair);
    uint magnitudes = (pair / 2 % 2 == 0 ? word << 5 : word >> 3) & 0x1FE01FE0;
    uint signs = HIGH_BITS == 1 ? cell.high.x : code_word(cell, 1);
    return magnitudes | ((signs << (15 - pair)) & 0x80008000);
}
#endif

vec2 code_floats(Cell cell, uint pair) { return unpackHalf2x16(code_halves(cell, pair)); }

// Two integers below 1024, one in each half of a word, without a slow conversion: see integer_codes.glsl.
vec2 small_integers(uint halves) { return unpackHalf2x16(halves | 0x64006400) - 1024; }
