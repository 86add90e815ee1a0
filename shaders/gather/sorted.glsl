// Sorted gather: sort.comp has built every expert's list once, so a workgroup only looks its tile up.
#include "gather/tiles.glsl"

uint gather(uint tile, out uint expert) {
    expert = tiles[tile].x;
    if (thread < tiles[tile].y) tile_slots[thread] = sorted_slots[tile * TILE_TOKENS + thread];
    return tiles[tile].y;
}
