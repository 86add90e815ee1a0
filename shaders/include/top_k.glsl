// Top-k selection by one team, in registers: k rounds, in each of which the best remaining expert wins.
// Needs the push constant `top_k`, and a function that takes the results.
//
// Arrays here are indexed only by unrolled loops. NVIDIA's driver 580 gave wrong results with run-time indices.
#include "include/gating.glsl"

layout(constant_id = 19) const uint PADDED_TOP_K = 32;

// Defined by the including shader. `rank` is 0 for a token's best expert.
void emit_choice(uint rank, uint expert, float weight);

// Run the rounds from `first` on, at most one for each lane. Lane n keeps the n-th winner.
uint take_winners(uint first, uint rounds) {
    uint own = 0;
    [[dont_unroll]] for (uint rank = first; rank < min(rounds, first + LANES); rank++) {
        uint winner = best_expert(0, experts, ~0u).y;
        [[unroll]] for (uint place = 0; place < PLACES; place++)
            keys[place] = expert_at(place) == winner ? PADDING_KEY : keys[place];
        own = rank - first == lane ? winner : own;
    }
    return own;
}

// The logarithm of a winner's weight. A lane past top_k has no winner, and adds nothing to the softmax.
float winners_logarithm(uint token, uint rank, uint expert) {
    float logarithm = log_weight(load_logit(token, expert));
    return rank < top_k ? logarithm : MINUS_INFINITY;
}

// Add a term from each lane to a softmax.
vec2 extend(vec2 softmax, float logarithm) {
    float peak = from_key(team_max(max(to_key(softmax.x), to_key(logarithm))));
    return vec2(peak, softmax.y * softmax_term(softmax.x, peak) + team_sum(softmax_term(logarithm, peak)));
}

// Find a token's choices and their weights.
void route(uint token) {
    vec2 softmax = RENORMALIZE ? vec2(MINUS_INFINITY, 0) : vec2(0, 1);
    bool fits = PADDED_TOP_K <= LANES;  // every winner has a lane to stay in until the sum is known
    // Otherwise the selection runs twice: first for the sum of the winners' scores, and then for the winners.
    if (RENORMALIZE && !fits) {
        rank_experts(token);
        for (uint first = 0; first < top_k; first += LANES)
            softmax = extend(softmax, winners_logarithm(token, first + lane, take_winners(first, top_k)));
    }
    rank_experts(token);
    for (uint first = 0; first < (fits ? 1 : top_k); first += LANES) {
        uint expert = take_winners(first, top_k);
        float logarithm = winners_logarithm(token, first + lane, expert);
        if (RENORMALIZE && fits) softmax = extend(softmax, logarithm);
        if (first + lane < top_k)
            emit_choice(first + lane, expert, ROUTE_SCALE * softmax_term(logarithm, softmax.x) / max(softmax.y, 1));
    }
}
