#version 460
// Load matrices whose elements are their own indices, and write down what each lane was given.
#include "include/common.glsl"
#include "include/fragments.glsl"

layout(binding = 0) restrict writeonly buffer Found { uint found[]; };

shared uint half_indices[128];
shared float indices[128];

void main() {
    for (uint i = thread; i < 128; i += WORKGROUP) {
        half_indices[i] = packHalf2x16(vec2(2 * i, 2 * i + 1));
        indices[i] = i;
    }
    barrier();
    Weights weights;
    Activations activations;
    Sums sums;
    coopMatLoad(weights, half_indices, 0, 8, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(activations, half_indices, 0, 8, gl_CooperativeMatrixLayoutColumnMajor);
    coopMatLoad(sums, indices, 0, 8, gl_CooperativeMatrixLayoutRowMajor);

    if (weights.length() != 8 || activations.length() != 4 || sums.length() != 4) return;
    [[unroll]] for (int i = 0; i < 8; i++) found[16 * thread + i] = uint(weights[i]);
    [[unroll]] for (int i = 0; i < 4; i++) found[16 * thread + 8 + i] = uint(activations[i]);
    [[unroll]] for (int i = 0; i < 4; i++) found[16 * thread + 12 + i] = uint(sums[i]);
}
