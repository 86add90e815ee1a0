#version 460
// Cooperative-matrix products with no memory traffic: eight independent sums for each subgroup, `rounds` times.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "include/common.glsl"

layout(constant_id = 43) const uint M = 16;
layout(constant_id = 44) const uint N = 16;
layout(constant_id = 45) const uint K = 16;
layout(push_constant) uniform Arguments { uint first_workgroup, rounds; };
layout(binding = 0) restrict readonly buffer Operands { uvec4 operands[]; };
layout(binding = 1) restrict writeonly buffer Sink { float sink; };

void main() {
    coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> a[4];
    coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> b[2];
    coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator> sums[8];
    [[unroll]] for (uint i = 0; i < 4; i++)
        coopMatLoad(a[i], operands, 256 * i, K / 8, gl_CooperativeMatrixLayoutRowMajor);
    [[unroll]] for (uint i = 0; i < 2; i++)
        coopMatLoad(b[i], operands, 256 * (4 + i), K / 8, gl_CooperativeMatrixLayoutColumnMajor);
    [[unroll]] for (uint i = 0; i < 8; i++)
        sums[i] = coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>(0);
    for (uint turn = 0; turn < rounds; turn++)
        [[unroll]] for (uint i = 0; i < 8; i++) sums[i] = coopMatMulAdd(a[i / 2], b[i % 2], sums[i]);
    [[unroll]] for (uint i = 1; i < 8; i++) sums[0] += sums[i];
    float total = 0;  // every element counts, or the compiler drops a part of each product
    for (int i = 0; i < sums[0].length(); i++) total += sums[0][i];
    if (total == 0.1234) sink = 1;
}
