// Weights as signed bytes, which hold the codes of every quantized format exactly: weight = scale · byte + offset.

// Columns 4·quad … 4·quad + 3 of one of the cell's rows, in the order of `round_to_bytes`.
uint code_bytes(Cell cell, uint row, uint quad) {
#ifdef CODE_ZERO
    uint pair = 4 * quad + row;
    uint bytes = (code_halves(cell, pair) >> low_bit(pair)) | (code_halves(cell, pair + 2) << (8 - low_bit(pair)));
    // Subtract CODE_ZERO from each byte with no borrow between them: add 128 - CODE_ZERO, then flip the top bit.
    return (bytes + (128 - CODE_ZERO) * 0x01010101u) ^ 0x80808080u;
#else
    return round_to_bytes(code_quad(cell, row, quad), 1 / CODE_UNIT);
#endif
}

Scales byte_scales(Cell cell, uint quarter) {
    Scales scales = cell_scales(cell, quarter);
#ifndef CODE_ZERO
    scales.scale *= CODE_UNIT;
#endif
    return scales;
}
