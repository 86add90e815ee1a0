// f16 activations that neither overflow nor vanish: value = half · unit, where the unit is a power of two.
//
// A kernel that sees a whole row gives it one unit, its *peak*. A matrix kernel sees only a part of each output row,
// so it gives every block of 16 its own unit and raises the row's peak with an atomic maximum. The next kernel
// brings the blocks to the peak as it loads them.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

// The unit that puts `largest`, from `largest_of`, just below 2^15. Bits 23 and up of an f32 are its exponent.
float unit_for(uint largest) {
    uint exponent = max(largest >> 23, 15) - 14;
    return uintBitsToFloat(exponent << 23);
}

// 1 / unit without a division: for a power of two, negate the exponent.
float inverse_unit(float unit) { return uintBitsToFloat(0x7F000000 - floatBitsToUint(unit)); }

// The bits of the largest magnitude. Compared as bits, NaN is the largest of all, so it is not lost.
uint largest_of(vec4 values) {
    uvec4 bits = floatBitsToUint(values) & 0x7FFFFFFF;
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// Round to the nearest f16. RADV's packHalf2x16 rounds towards zero, which triples the error, and its conversions do
// not. Only a shader that calls this needs a device with f16 arithmetic.
layout(constant_id = 36) const bool PACK_TRUNCATES = false;
uvec2 pack_quad(vec4 values) {
    if (PACK_TRUNCATES) return uvec2(packFloat2x16(f16vec2(values.xy)), packFloat2x16(f16vec2(values.zw)));
    return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
}

vec4 unpack_quad(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }
