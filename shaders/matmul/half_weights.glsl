// Weights as f16 operands, in as few instructions as each kind of format allows.
layout(constant_id = 35) const bool FUSED_HALVES = true;  // an f16 multiply-add rounds only once

// Pair `pair` of a cell as two f16 weights, times the strip's gain. The compiler converts each scale only once.
uint weight_halves(Cell cell, Scales scales, float gain, uint pair) {
    uint row = pair % 2;
#if defined(UNSCALED)
    return code_halves(cell, pair);
#elif defined(WIDE_CODES)
    return pack_quad(vec4(code_floats(cell, pair) * (scales.scale[row] * gain), 0, 0)).x;
#elif defined(HAS_OFFSET)
    // The bare bits are a subnormal f16. They are centred first, which is exact, or product and offset would cancel.
    float scale = scales.scale[row] * (gain / code_unit(pair));
    precise f16vec2 codes = unpackFloat2x16(code_halves(cell, pair)) - float16_t(CODE_ZERO * code_unit(pair));
    return packFloat2x16(fma(codes, f16vec2(scale), f16vec2(scales.offset[row] * gain)));
#elif defined(CODE_ZERO)
    // With no offset, and a zero that is a power of two, that is one multiply-add, rounded once. The scales of the two
    // rows are converted together, as one f16vec2.
    const f16vec2 zeros = f16vec2(-CODE_ZERO * vec2(code_unit(0), code_unit(1)));
    f16vec2 raised = f16vec2(scales.scale * (gain / code_unit(0))) * f16vec2(1, code_unit(0) / code_unit(1));
    f16vec2 codes = unpackFloat2x16(code_halves(cell, pair));
    if (FUSED_HALVES) return packFloat2x16(fma(codes, f16vec2(raised[row]), f16vec2((raised * zeros)[row])));
    precise f16vec2 centred = codes + zeros[row];  // for a CPU, which would round the product too
    return packFloat2x16(centred * raised[row]);
#else
    return packFloat2x16(unpackFloat2x16(code_halves(cell, pair)) * f16vec2(scales.scale * gain)[row]);
#endif
}
