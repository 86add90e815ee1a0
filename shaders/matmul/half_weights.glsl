// Weights as f16 operands, in as few instructions as each kind of format allows.
layout(constant_id = 35) const bool FUSED_HALVES = true;  // an f16 multiply-add rounds only once

// Pair `pair` of a cell as two f16 weights, times the strip's gain.
uint weight_halves(Cell cell, Scales scales, float gain, uint pair) {
    float scale = scales.scale[pair % 2] * gain;
#if defined(UNSCALED)
    return code_halves(cell, pair);
#elif defined(WIDE_CODES)
    return pack_quad(vec4(code_floats(cell, pair) * scale, 0, 0)).x;
#elif defined(HAS_OFFSET)
    // The bare bits are a subnormal f16. They are centred first, which is exact, or product and offset would cancel.
    precise f16vec2 codes = unpackFloat2x16(code_halves(cell, pair)) - float16_t(CODE_ZERO * code_unit(pair));
    return packFloat2x16(fma(codes, f16vec2(scale / code_unit(pair)), f16vec2(scales.offset[pair % 2] * gain)));
#elif defined(CODE_ZERO)
    // With no offset, and a zero that is a power of two, that is one multiply-add, rounded once.
    float16_t raised = float16_t(scale / code_unit(pair)), zero = float16_t(-CODE_ZERO * code_unit(pair));
    f16vec2 codes = unpackFloat2x16(code_halves(cell, pair));
    precise f16vec2 centred = codes + zero;  // for a CPU, which would round the product too
    return packFloat2x16(FUSED_HALVES ? fma(codes, f16vec2(raised), f16vec2(raised * zero)) : centred * raised);
#else
    return packFloat2x16(unpackFloat2x16(code_halves(cell, pair)) * f16vec2(scale));
#endif
}
