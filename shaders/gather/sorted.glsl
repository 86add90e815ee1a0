// Sorted gather: sort.comp has built every expert's list once, so a workgroup only looks its tile up.
#include "gather/tiles.glsl"

uint gather(uint tile, out uint expert) {
    expert = tiles[tile].x;
    if (thread < tiles[tile].y) tile_pairs[thread] = sorted_pairs[tile * TILE_TOKENS + thread];
    return tiles[tile].y;
}
