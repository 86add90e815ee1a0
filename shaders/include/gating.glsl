// Rank the experts of one token, held by one team: expert e lives in lane e % LANES, at place e / LANES.
//
// The arrays are sized by a power of two, a constant; the real expert count is a push constant, and the places past
// it are padding that can never win. Needs the push constants `tokens` and `experts`.
layout(constant_id = 10) const uint PADDED_EXPERTS = 64;
layout(constant_id = 12) const bool RENORMALIZE = true;
layout(constant_id = 14) const bool SELECTION_BIAS = false;
layout(constant_id = 16) const uint GROUPS = 1;
layout(constant_id = 17) const uint GROUPS_KEPT = 1;
layout(constant_id = 18) const float ROUTE_SCALE = 1;
const uint PLACES = CEIL_DIV(PADDED_EXPERTS, LANES);

layout(binding = 12) restrict readonly buffer SelectionBias { float selection_bias[]; };

#include "router/keys.glsl"
#include "router/softmax.glsl"
#include "router/scores.glsl"
#include "router/best_expert.glsl"
#include "router/groups.glsl"

vec2 whole_softmax = vec2(0, 1);  // the softmax over all experts; see router/softmax.glsl

// The logarithm of an expert's weight before renormalising. Call `rank_experts` first.
float log_weight(float logit) { return GATING == SOFTMAX ? log_share(logit, whole_softmax) : log_score(logit); }

// Fill `keys` with what each of this lane's experts is ranked by.
void rank_experts(uint token) {
    // Logits have the same order as scores, and never saturate, so they are ranked unless scores must be added up.
    // These are variables because glslang miscompiles nested && and || of specialization constants.
    bool adds_to_scores = SELECTION_BIAS || GROUPS > 1;
    bool rank_scores = adds_to_scores && GATING != TOPK_SOFTMAX;
    float ranking[PLACES];
    [[unroll]] for (uint place = 0; place < PLACES; place++) {
        float logit = load_logit(token, min(expert_at(place), experts - 1));
        ranking[place] = mix(MINUS_INFINITY, logit, expert_at(place) < experts);
    }
    // Renormalising cancels the sum over all experts, so that sum is not always needed.
    if (GATING == SOFTMAX && (rank_scores || !RENORMALIZE)) {
        uint peak_key = LOWEST_KEY;
        [[unroll]] for (int i = 0; i < ranking.length(); i++) peak_key = max(peak_key, to_key(ranking[i]));
        float peak = from_key(team_max(peak_key));
        float total = 0;
        [[unroll]] for (int i = 0; i < ranking.length(); i++) total += softmax_term(ranking[i], peak);
        whole_softmax = vec2(peak, max(team_sum(total), 1));
    }
    [[unroll]] for (uint place = 0; place < PLACES; place++) {
        if (rank_scores && !is_nan(ranking[place])) ranking[place] = exp(log_weight(ranking[place]));
        if (SELECTION_BIAS) ranking[place] += selection_bias[min(expert_at(place), experts - 1)];
        keys[place] = mix(PADDING_KEY, to_key(ranking[place]), expert_at(place) < experts);
    }
    if (GROUPS > 1) drop_groups();
}
