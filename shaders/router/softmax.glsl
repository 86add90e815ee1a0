// A softmax over logarithms, any of which may be infinite. It is kept as a vec2: x is its largest logarithm, the peak,
// and y is the sum of its terms.

// exp(logarithm - peak), where either may be infinite.
float softmax_term(float logarithm, float peak) {
    return to_key(logarithm) <= LOWEST_KEY ? 0 : logarithm == peak ? 1 : exp(logarithm - peak);
}

// The logarithm of one term divided by the sum.
float log_share(float logarithm, vec2 softmax) {
    if (to_key(logarithm) <= LOWEST_KEY) return MINUS_INFINITY;
    return (logarithm == softmax.x ? 0 : logarithm - softmax.x) - log(softmax.y);
}
