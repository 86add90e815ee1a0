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
        ranking[place] = mix(MINUS_INFINITY, logit, expert_at(place) < experts);
    }
    if (GATING == SOFTMAX && (rank_scores || !RENORMALIZE))
        TEAM_SOFTMAX(whole_softmax, ranking)  // otherwise the sum over all experts cancels
    [[unroll]] for (uint place = 0; place < PLACES; place++) {
        if (rank_scores && !is_nan(ranking[place])) ranking[place] = exp(log_weight(ranking[place]));
        if (SELECTION_BIAS) ranking[place] += selection_bias[min(expert_at(place), experts - 1)];
        keys[place] = mix(PADDING_KEY, to_key(ranking[place]), expert_at(place) < experts);
    }
    if (GROUPS > 1) drop_groups();
}
