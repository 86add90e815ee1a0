// Stands in for include/fragments.glsl on a device without such matrix units: the same lane order, by plain arithmetic.
layout(constant_id = 3) const int WEIGHT_ORDER = 0;
layout(constant_id = 4) const int SUM_ORDER = 0;

#define Sums vec4

shared uvec4 all_weights[WORKGROUP];
shared uvec2 all_activations[WORKGROUP];

Sums multiply_add(uvec4 weight_words, uvec2 activation_words, Sums sums) {
    all_weights[thread] = weight_words;
    all_activations[thread] = activation_words;
    barrier();
    [[dont_unroll]] for (uint i = 0; i < 16; i++) {
        uint t = i % 4, row = i / 8, token = thread % 4 * 2 + i / 4 % 2;
        uvec4 w = all_weights[thread / 4 * 4 + t];
        uvec2 x = all_activations[thread / 32 * 32 + token * 4 + t];
        sums[i / 4] +=
            dot(unpackHalf2x16(w[row]), unpackHalf2x16(x.x)) + dot(unpackHalf2x16(w[row + 2]), unpackHalf2x16(x.y));
    }
    barrier();
    return sums;
}

float sum_at(Sums sums, int i) { return sums[i]; }
