// The activations. MoESpec says what each computes. RELU2 is for experts with no gate: both arguments are the same.
const uint SWIGLU = 0, SWIGLU_OAI = 1, SWIGLU_CLAMPED = 2, GEGLU = 3, RELU2 = 4;

layout(constant_id = 25) const uint ACTIVATION = SWIGLU;
layout(constant_id = 26) const float GLU_LIMIT = 7;
layout(constant_id = 27) const float GLU_ALPHA = 1.702;

// e^80 still fits in f32, and makes a sigmoid zero for every purpose.
#define safe_exp(x) exp(min(x, 80))

float glu(float gate, float up) {
    if (ACTIVATION == RELU2) return up < 0 ? 0 : up * up;
    // GELU's tanh approximation, written with (1 + tanh(z)) / 2 = sigmoid(2z).
    if (ACTIVATION == GEGLU) return gate / (1 + safe_exp(-1.5957691216 * gate * (1 + 0.044715 * gate * gate))) * up;
    if (ACTIVATION != SWIGLU) {  // clamp by comparisons, because min and clamp would turn NaN into a number
        gate = gate > GLU_LIMIT ? GLU_LIMIT : gate;
        up = up > GLU_LIMIT ? GLU_LIMIT : up < -GLU_LIMIT ? -GLU_LIMIT : up;
    }
    if (ACTIVATION == SWIGLU_OAI) return gate / (1 + safe_exp(-GLU_ALPHA * gate)) * (up + 1);
    return gate / (1 + safe_exp(-gate)) * up;
}
