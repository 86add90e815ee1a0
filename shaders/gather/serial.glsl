// Serial gather: every invocation walks the whole id table, and invocation n stores the tile's n-th match.
uint gather(uint tile, out uint expert) {
    expert = tile / tiles_per_expert;
    uint skipped = tile % tiles_per_expert * TILE_TOKENS;  // the matches that belong to earlier tiles
    uint found = 0;
    for (uint slot = 0; slot < slots && found < skipped + TILE_TOKENS; slot++) {
        if (ids[slot] != expert) continue;
        if (found == skipped + thread) tile_slots[thread] = slot;
        found++;
    }
    return max(found, skipped) - skipped;
}
