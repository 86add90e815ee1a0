// A softmax over logarithms, any of which may be infinite.

// One term of a softmax whose largest logarithm is `peak`. Either may be infinite.
float softmax_term(float logarithm, float peak) {
    return to_key(logarithm) <= LOWEST_KEY ? 0 : logarithm == peak ? 1 : exp(logarithm - peak);
}

// A softmax is described by its largest logarithm, and its sum relative to that.
float log_share(float logarithm, vec2 softmax) {
    if (to_key(logarithm) <= LOWEST_KEY) return MINUS_INFINITY;
    return (logarithm == softmax.x ? 0 : logarithm - softmax.x) - log(softmax.y);
}

// A macro, because it takes arrays of two lengths.
#define TEAM_SOFTMAX(softmax, logarithms)                                  \
    {                                                                      \
        uint peak_key = LOWEST_KEY;                                        \
        [[unroll]] for (int i = 0; i < logarithms.length(); i++)           \
            peak_key = max(peak_key, to_key(logarithms[i]));               \
        float peak = from_key(team_max(peak_key)), total = 0;              \
        [[unroll]] for (int i = 0; i < logarithms.length(); i++)           \
            total += softmax_term(logarithms[i], peak);                    \
        softmax = vec2(peak, max(team_sum(total), 1));                     \
    }
