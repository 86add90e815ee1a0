// One round of the top-k: each lane finds the best of its own keys, and two reductions find the team's.
uint keys[PLACES];  // what the experts are ranked by
#define expert_at(place) ((place) * LANES + lane)

// The best key among experts first … first + count − 1 except `skipped`, and the lowest id that has it.
uvec2 best_expert(uint first, uint count, uint skipped) {
#define entrant(place) \
    ((GROUPS == 1 || (expert_at(place) - first < count && expert_at(place) != skipped)) ? keys[place] : PADDING_KEY)
    uint own_best = PADDING_KEY, own_id = ~0u;
    [[unroll]] for (uint place = 0; place < PLACES; place++) own_best = max(own_best, entrant(place));
    uint best = team_max(own_best);
    [[unroll]] for (uint place = PLACES; place > 0; place--)
        own_id = entrant(place - 1) == best ? expert_at(place - 1) : own_id;
    return uvec2(best, team_min(own_id));
}
