// A token's logits, and the logarithms of their scores. As logarithms, renormalising them cannot divide 0 by 0.
#define SOFTMAX 0
#define TOPK_SOFTMAX 1
#define SIGMOID 2
#define SQRT_SOFTPLUS 3

layout(constant_id = 11) const uint GATING = SOFTMAX;
layout(constant_id = 13) const bool ROUTER_BIAS = false;
layout(constant_id = 15) const bool SPLIT_LOGITS = false;

layout(binding = 10) restrict readonly buffer Logits { float logits[]; };
layout(binding = 11) restrict readonly buffer RouterBias { float router_bias[]; };

// log(1 + e^x), by a series: a GPU's log is too coarse near 1.
float softplus(float x) {
    float small = exp(-abs(x));
    float z = small / (2 + small);  // log(1 + small) = 2 · (z + z³/3 + z⁵/5 + …)
    float series = 0;
    [[unroll]] for (int n = 13; n > 0; n -= 2) series = series * z * z + 1.0 / n;
    return max(x, 0) + 2 * z * series;
}

float log_score(float logit) {
    if (is_nan(logit)) return MINUS_INFINITY;
    if (GATING == SIGMOID) return -softplus(-logit);
    if (GATING == SQRT_SOFTPLUS) return 0.5 * (logit < -20 ? logit : log(softplus(logit)));
    return logit;
}

float load_logit(uint token, uint expert) {
    float bias = ROUTER_BIAS ? router_bias[expert] : 0;
    if (!SPLIT_LOGITS) return logits[token * experts + expert] + bias;
    // The matrix units take f16, so token and router row were each split into a high and a low part: four products.
    uint stride = CEIL_DIV(2 * experts, 64) * 64;
    uint high = token * stride + 2 * expert;
    uint low = high + tokens * stride;
    return logits[high] + (logits[high + 1] + logits[low] + logits[low + 1]) + bias;
}
