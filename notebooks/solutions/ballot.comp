#include "include/ballot.glsl"

// Fill tile_slots with this tile's slots, and return how many there are.
uint gather(uint tile, out uint expert) {
    expert = tile / tiles_per_expert;
    uint skipped = tile % tiles_per_expert * TILE_TOKENS;  // matches of earlier tiles
    uint found = 0;                                        // matches so far, skipped or not
    for (uint first = 0; first < slots && found < skipped + TILE_TOKENS; first += LANES) {
        uint slot = first + lane;
        bool matches = slot < slots && ids[slot] == expert;
        uvec4 ballot = team_ballot(matches);
        uint place = found + votes_below(ballot, lane);
        if (team == 0 && matches && place >= skipped && place < skipped + TILE_TOKENS)
            tile_slots[place - skipped] = slot;
        found += votes_below(ballot, LANES);
    }
    return clamp(found, skipped, skipped + TILE_TOKENS) - skipped;
}
