// Serial gather: every invocation walks the whole id table, and invocation n stores the tile's n-th match.
uint gather(uint tile, out uint expert) {
    expert = tile / tiles_per_expert;
    uint skipped = tile % tiles_per_expert * TILE_TOKENS;  // the matches that belong to earlier tiles
    uint found = 0;
    for (uint pair = 0; pair < pairs && found < skipped + TILE_TOKENS; pair++) {
        if (ids[pair] != expert) continue;
        if (found == skipped + thread) tile_pairs[thread] = pair;
        found++;
    }
    return max(found, skipped) - skipped;
}
