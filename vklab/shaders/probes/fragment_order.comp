#version 460
// Load matrices whose elements are their own indices, and count those that are not where fragments.glsl expects them.
#include "include/common.glsl"
#include "include/fragments.glsl"

layout(binding = 0) restrict writeonly buffer Mismatches { uint mismatches[]; };

shared uint half_indices[128];
shared float indices[128];

void main() {
    for (uint i = thread; i < 128; i += WORKGROUP) half_indices[i] = packHalf2x16(vec2(2 * i, 2 * i + 1)), indices[i] = i;
    barrier();
    Weights weights;
    Activations activations;
    Sums sums;
    coopMatLoad(weights, half_indices, 0, 8, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(activations, half_indices, 0, 8, gl_CooperativeMatrixLayoutColumnMajor);
    coopMatLoad(sums, indices, 0, 8, gl_CooperativeMatrixLayoutRowMajor);

    uint g = thread / 4, t = thread % 4, wrong = uint(weights.length() != 8 || activations.length() != 4 || sums.length() != 4);
    if (wrong == 0) {
        [[unroll]] for (int i = 0; i < 8; i++) wrong += uint(uint(weights[i]) != (g + i / 2 % 2 * 8) * 16 + 2 * t + i % 2 + i / 4 * 8);
        [[unroll]] for (int i = 0; i < 4; i++) wrong += uint(uint(activations[i]) != g * 16 + 2 * t + i % 2 + i / 2 * 8);
        [[unroll]] for (int i = 0; i < 4; i++) wrong += uint(uint(sums[i]) != (g + i / 2 * 8) * 8 + 2 * t + i % 2);
    }
    mismatches[thread] = wrong;
}
