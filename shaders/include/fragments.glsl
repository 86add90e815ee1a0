// A 16×8×16 matrix product, given by what each of 32 lanes holds. For lane 4g + t:
//   weights      four words of two f16: rows g, g + 8 at columns 2t, 2t + 1; then the same rows at 2t + 8, 2t + 9
//   activations  two words: token g at the same two places
//   sums         row g for tokens 2t, 2t + 1; then row g + 8
// Vulkan leaves the order of a lane's elements to the driver. It is probed when a device is opened, and arrives here
// as octal digits: digit i, from the right, says where the driver keeps element i of the order above.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

layout(constant_id = 3) const int WEIGHT_ORDER = 076543210;
layout(constant_id = 4) const int SUM_ORDER = 03210;

#define Weights coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define Activations coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>

Sums multiply_add(uvec4 weight_words, uvec2 activation_words, Sums sums) {
    Weights weights;
    Activations activations;
    [[unroll]] for (int i = 0; i < 8; i++)
        weights[(WEIGHT_ORDER >> (3 * i)) & 7] = unpackFloat2x16(weight_words[i / 2])[i % 2];
    [[unroll]] for (int i = 0; i < 4; i++) activations[i] = unpackFloat2x16(activation_words[i / 2])[i % 2];
    return coopMatMulAdd(weights, activations, sums);
}

float sum_at(Sums sums, int i) { return sums[(SUM_ORDER >> (3 * i)) & 7]; }
