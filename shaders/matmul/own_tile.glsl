// Which expert, tokens and strips this workgroup multiplies.
#include "gather/tiles.glsl"

layout(constant_id = 33) const bool DENSE = false;  // one expert takes every row in order: the router

// Neighbouring workgroups take the same tokens, and neighbouring tiles the same expert: both stay in the cache.
const uint ROW_BLOCKS = CEIL_DIV(STRIPS, GROUP_STRIPS);
#define own_tile (workgroup_index / ROW_BLOCKS)
#define first_strip (workgroup_index % ROW_BLOCKS * GROUP_STRIPS)

uint expert, count;

void find_tile() {
    expert = DENSE ? 0 : tiles[own_tile].x;
    count = DENSE ? min(pairs - own_tile * TILE_TOKENS, TILE_TOKENS) : tiles[own_tile].y;
}

// Only the first `count` are valid, but all may be read.
uint pair_of(uint token) {
    return DENSE ? own_tile * TILE_TOKENS + token : sorted_pairs[own_tile * TILE_TOKENS + token];
}

// A strip past the matrix's end repeats the last one, and is not written.
uint strip_of(uint own) { return expert * STRIPS + min(first_strip + own, STRIPS - 1); }
