// Logits to scores, for one token held by one team: expert e lives in lane e % LANES, at place e / LANES.
//
// The arrays are sized by a power of two, a constant; the real expert count is a push constant, and the places past
// it are padding that can never win. Scores stay logarithms until the end, so renormalising cannot divide 0 by 0.
// Needs the push constants `tokens` and `experts`.
#define SOFTMAX 0
#define TOPK_SOFTMAX 1
#define SIGMOID 2
#define SQRT_SOFTPLUS 3

layout(constant_id = 10) const uint PADDED_EXPERTS = 64;
layout(constant_id = 11) const uint GATING = SOFTMAX;
layout(constant_id = 12) const bool RENORMALIZE = true;
layout(constant_id = 13) const bool ROUTER_BIAS = false;
layout(constant_id = 14) const bool SELECTION_BIAS = false;
layout(constant_id = 15) const bool SPLIT_LOGITS = false;
layout(constant_id = 16) const uint GROUPS = 1;
layout(constant_id = 17) const uint GROUPS_KEPT = 1;
layout(constant_id = 18) const float ROUTE_SCALE = 1;
const uint PLACES = CEIL_DIV(PADDED_EXPERTS, LANES);

layout(binding = 10) restrict readonly buffer Logits { float logits[]; };
layout(binding = 11) restrict readonly buffer RouterBias { float router_bias[]; };
layout(binding = 12) restrict readonly buffer SelectionBias { float selection_bias[]; };

// A key is a float reordered as an unsigned integer, so that the ranking is total: padding < NaN < −inf < … < +inf.
const uint PADDING_KEY = 0, NAN_KEY = 1, LOWEST_KEY = 0x007FFFFF;
#define MINUS_INFINITY uintBitsToFloat(0xFF800000)

bool is_nan(float value) { return (floatBitsToUint(value) & 0x7FFFFFFF) > 0x7F800000; }

uint to_key(float value) {
    uint bits = floatBitsToUint(value);
    return is_nan(value) ? NAN_KEY : bits > 0x80000000 ? ~bits : bits | 0x80000000;  // −0 ties with +0
}

float from_key(uint key) { return uintBitsToFloat(key >= 0x80000000 ? key ^ 0x80000000 : ~key); }

// One term of a softmax whose largest logarithm is `peak`. Either may be infinite.
float softmax_term(float logarithm, float peak) {
    return to_key(logarithm) <= LOWEST_KEY ? 0 : logarithm == peak ? 1 : exp(logarithm - peak);
}

// log(1 + e^x), by a series: a GPU's log is too coarse near 1.
float softplus(float x) {
    float small = exp(-abs(x)), z = small / (2 + small), series = 0;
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
    uint high = token * stride + 2 * expert, low = high + tokens * stride;
    return logits[high] + (logits[high + 1] + logits[low] + logits[low + 1]) + bias;
}

uint keys[PLACES];  // what the experts are ranked by
#define expert_at(place) ((place) * LANES + lane)

// The best key among experts first … first + count − 1 except `skipped`, and the lowest id that has it.
uvec2 best_expert(uint first, uint count, uint skipped) {
#define entrant(place) \
    (GROUPS == 1 || (expert_at(place) - first < count && expert_at(place) != skipped) ? keys[place] : PADDING_KEY)
    uint own_best = PADDING_KEY, own_id = ~0u;
    [[unroll]] for (uint place = 0; place < PLACES; place++) own_best = max(own_best, entrant(place));
    uint best = team_max(own_best);
    [[unroll]] for (uint place = PLACES; place > 0; place--)
        own_id = entrant(place - 1) == best ? expert_at(place - 1) : own_id;
    return uvec2(best, team_min(own_id));
}

// Turn all but the best groups into padding. A group's score is the sum of its two best.
void drop_groups() {
    uint size = experts / GROUPS, group_keys[GROUPS], kept = 0;
    [[unroll]] for (uint group = 0; group < GROUPS; group++) {
        uvec2 first = best_expert(group * size, size, ~0u);
        group_keys[group] = to_key(from_key(first.x) + from_key(best_expert(group * size, size, first.y).x));
    }
    [[unroll]] for (uint group = 0; group < GROUPS; group++) {
        uint rank = 0;
        [[unroll]] for (uint rival = 0; rival < GROUPS; rival++)
            rank += uint(rival < group ? group_keys[rival] >= group_keys[group] : group_keys[rival] > group_keys[group]);
        kept |= uint(rank < GROUPS_KEPT) << group;
    }
    [[unroll]] for (uint place = 0; place < PLACES; place++)
        if ((kept >> expert_at(place) / size % 32 & 1) == 0) keys[place] = PADDING_KEY;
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

vec2 whole_softmax = vec2(0, 1);  // over all experts, where that is needed

// The logarithm of an expert's weight before renormalising. Call `rank_experts` first.
float log_weight(float logit) { return GATING == SOFTMAX ? log_share(logit, whole_softmax) : log_score(logit); }

// Fill `keys`.
void rank_experts(uint token) {
    // With nothing added to them, logits rank as the scores do, and unlike the scores they never saturate.
    // (Variables, because glslang miscompiles nested && and || of specialization constants.)
    bool adds = SELECTION_BIAS || GROUPS > 1, rank_scores = adds && GATING != TOPK_SOFTMAX;
    float ranking[PLACES];
    [[unroll]] for (uint place = 0; place < PLACES; place++) {
        float logit = load_logit(token, min(expert_at(place), experts - 1));
        ranking[place] = expert_at(place) < experts ? logit : MINUS_INFINITY;
    }
    if (GATING == SOFTMAX && (rank_scores || !RENORMALIZE))
        TEAM_SOFTMAX(whole_softmax, ranking)  // otherwise the sum over all experts cancels
    [[unroll]] for (uint place = 0; place < PLACES; place++) {
        if (rank_scores && !is_nan(ranking[place])) ranking[place] = exp(log_weight(ranking[place]));
        if (SELECTION_BIAS) ranking[place] += selection_bias[min(expert_at(place), experts - 1)];
        keys[place] = expert_at(place) < experts ? to_key(ranking[place]) : PADDING_KEY;
    }
    if (GROUPS > 1) drop_groups();
}
