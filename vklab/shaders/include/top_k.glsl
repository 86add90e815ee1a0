// Top-k selection by one team, in registers: k rounds, in each of which the best remaining expert wins.
// Needs the push constant `top_k`, and a function that takes the results.
#include "include/gating.glsl"

void emit_choice(uint slot, uint expert, float weight);

// Find the first `rounds` choices. Weights are only right if that is all top_k of them.
void route(uint token, uint rounds) {
    score_experts(token);
    uint slots[PLACES];
    [[unroll]] for (uint place = 0; place < PLACES; place++) slots[place] = top_k;
    for (uint slot = 0; slot < rounds; slot++) {
        uint winner = best_expert(0, experts, ~0u).y;
        [[unroll]] for (uint place = 0; place < PLACES; place++)
            if (expert_at(place) == winner) keys[place] = PADDING_KEY, slots[place] = slot;
    }
    // The losers score nothing. Winners stay in their own lanes, so top_k may exceed LANES.
    [[unroll]] for (uint place = 0; place < PLACES; place++)
        if (slots[place] == top_k) log_scores[place] = MINUS_INFINITY;
    if (RENORMALIZE && rounds == top_k) normalize_scores();
    [[unroll]] for (uint place = 0; place < PLACES; place++)
        if (slots[place] < top_k) emit_choice(slots[place], expert_at(place), ROUTE_SCALE * exp(log_scores[place]));
}
