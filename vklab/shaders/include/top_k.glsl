// Top-k selection by one team, in registers: k rounds, in each of which the best remaining expert wins.
// Needs the push constant `top_k`, and a function that takes the results.
#include "include/gating.glsl"

// Slot s is kept by lane s % LANES, so top_k may exceed LANES.
layout(constant_id = 19) const uint PADDED_TOP_K = 32;
const uint OWN_SLOTS = CEIL_DIV(PADDED_TOP_K, LANES);

void emit_choice(uint slot, uint expert, float weight);

// Find the first `rounds` choices. With fewer than top_k of them, their weights are left at zero.
void route(uint token, uint rounds) {
    rank_experts(token);
    uint winners[OWN_SLOTS];
    float logarithms[OWN_SLOTS];
    // No branch here depends on the lane: lanes that part ways are not always together again for the next reduction.
    for (uint i = 0; i < OWN_SLOTS; i++) {
        uint own = 0;
        [[dont_unroll]] for (uint slot = i * LANES; slot < min(rounds, (i + 1) * LANES); slot++) {
            uint winner = best_expert(0, experts, ~0u).y;
            [[unroll]] for (uint place = 0; place < PLACES; place++)
                keys[place] = expert_at(place) == winner ? PADDING_KEY : keys[place];
            own = slot % LANES == lane ? winner : own;
        }
        winners[i] = own, logarithms[i] = MINUS_INFINITY;
    }
    vec2 softmax = vec2(0, 1);
    if (rounds == top_k) {
        for (uint i = 0; i < OWN_SLOTS; i++) {
            float logarithm = log_weight(load_logit(token, winners[i]));
            logarithms[i] = i * LANES + lane < top_k ? logarithm : MINUS_INFINITY;
        }
        if (RENORMALIZE) TEAM_SOFTMAX(softmax, logarithms)
    }
    for (uint i = 0; i < OWN_SLOTS; i++)
        if (i * LANES + lane < rounds)
            emit_choice(i * LANES + lane, winners[i], ROUTE_SCALE * softmax_term(logarithms[i], softmax.x) / softmax.y);
}
