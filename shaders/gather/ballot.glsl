// Ballot gather: each invocation tests one id. A match's place in the expert's list is
//   the matches of earlier rounds + those of earlier teams + the set bits below its own lane.
#include "include/ballot.glsl"

shared uint team_counts[TEAMS];

// The tile takes the matches after the first `skipped`. For an earlier one, place - skipped wraps to a large number.
uint gather_by_ballot(uint expert, uint skipped) {
    uint found = 0;
    for (uint first = 0; first < slots && found < skipped + TILE_TOKENS; first += WORKGROUP) {
        uint slot = first + thread;
        bool matches = slot < slots && ids[slot] == expert;
        uvec4 ballot = team_ballot(matches);
        if (lane == 0) team_counts[team] = votes_below(ballot, LANES);
        barrier();
        uint earlier_teams = 0, all_teams = 0;
        for (uint other = 0; other < TEAMS; other++) {
            if (other == team) earlier_teams = all_teams;
            all_teams += team_counts[other];
        }
        uint place = found + earlier_teams + votes_below(ballot, lane);
        if (matches && place - skipped < TILE_TOKENS) tile_slots[place - skipped] = slot;
        found += all_teams;
        barrier();
    }
    return clamp(found, skipped, skipped + TILE_TOKENS) - skipped;
}

#ifndef COUNTED
uint gather(uint tile, out uint expert) {
    expert = tile / tiles_per_expert;
    return gather_by_ballot(expert, tile % tiles_per_expert * TILE_TOKENS);
}
#endif
