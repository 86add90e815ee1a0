// Which expert, tokens and strips this workgroup multiplies.
#include "gather/tiles.glsl"

layout(constant_id = 33) const bool DENSE = false;  // for the router: one matrix takes every token, in order

// Neighbouring workgroups take the same tokens, and neighbouring tiles the same expert, so both are found in the cache.
const uint ROW_BLOCKS = CEIL_DIV(STRIPS, GROUP_STRIPS);
#define own_tile (workgroup_index / ROW_BLOCKS)
#define first_strip (workgroup_index % ROW_BLOCKS * GROUP_STRIPS)

uint expert, count;  // the tile's expert, and how many of its places are filled

void find_tile() {
    expert = DENSE ? 0 : tiles[own_tile].x;
    count = DENSE ? min(slots - own_tile * TILE_TOKENS, TILE_TOKENS) : tiles[own_tile].y;
}

// The slot in a place of the tile. Places from `count` on may be read, but hold no slot.
uint slot_of(uint token) {
    return DENSE ? own_tile * TILE_TOKENS + token : sorted_slots[own_tile * TILE_TOKENS + token];
}

// A strip past the matrix's end repeats the last one, and is not written.
uint strip_of(uint own) { return expert * STRIPS + min(first_strip + own, STRIPS - 1); }
