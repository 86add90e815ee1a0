#include "include/ballot.glsl"

// Fill tile_pairs with this tile's pairs, and return how many there are.
uint gather(uint tile, out uint expert) {
    expert = tile / tiles_per_expert;
    uint skipped = tile % tiles_per_expert * TILE_TOKENS;  // matches of earlier tiles
    uint found = 0;                                        // matches so far, skipped or not
    for (uint first = 0; first < pairs && found < skipped + TILE_TOKENS; first += LANES) {
        uint pair = first + lane;
        bool matches = pair < pairs && ids[pair] == expert;
        uvec4 ballot = team_ballot(matches);
        uint place = found + votes_below(ballot, lane);
        if (team == 0 && matches && place >= skipped && place < skipped + TILE_TOKENS)
            tile_pairs[place - skipped] = pair;
        found += votes_below(ballot, LANES);
    }
    return clamp(found, skipped, skipped + TILE_TOKENS) - skipped;
}
