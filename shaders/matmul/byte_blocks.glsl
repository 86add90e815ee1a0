// Activations as signed bytes, in blocks of 32: value ≈ byte · scale. A block is two vectors of bytes, and one of four
// floats: the scale, the sum of all its rounded values, and the sums of each 16.
#extension GL_EXT_spirv_intrinsics : require

const uint BLOCK_VECTORS = 3;

// OpSDot. Older versions of glslc lack the GLSL extension for it.
spirv_instruction(capabilities = [6018, 6019], id = 4450) int signed_dot(uint a, uint b, spirv_literal int packing);
int dot_bytes(uint a, uint b) { return signed_dot(a, b, 0); }

// Four values times `factor`, rounded to bytes. They lie in the order x, z, y, w, in which a cell's codes are cheapest
// to unpack. Adding 1.5 · 2^23 leaves the rounded integer in a float's low bits, with no conversion.
uint round_to_bytes(vec4 values, float factor) {
    uvec4 bytes = floatBitsToUint(fma(values, vec4(factor), vec4(3 << 22))) & 0xFF;
    return bytes.x | (bytes.z << 8) | (bytes.y << 16) | (bytes.w << 24);
}
