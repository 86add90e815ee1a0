#version 460
// A counting sort of the pairs by expert, cut into tiles of TILE_TOKENS: count, add up the tiles, place.
//
// Every workgroup counts the whole table, so none waits for another, and then places its own slice. The order within
// an expert's list varies from run to run. No result does: a pair's output does not depend on its place in a tile.
#include "include/common.glsl"

layout(constant_id = 10) const uint PADDED_EXPERTS = 64;
layout(constant_id = 40) const uint TILE_TOKENS = 32;
layout(constant_id = 41) const bool CLEAR_PEAKS = false;
layout(push_constant) uniform Arguments { uint first_workgroup, tokens, top_k, tile_limit, slice_pairs; };
layout(binding = 0) restrict readonly buffer Ids { int ids[]; };
layout(binding = 1) restrict writeonly buffer Tiles { uvec2 tiles[]; };
layout(binding = 2) restrict writeonly buffer SortedPairs { uint sorted_pairs[]; };
layout(binding = 3) restrict writeonly buffer OutputPeaks { uint peaks[]; };  // see include/halves.glsl

const uint OWN_EXPERTS = CEIL_DIV(PADDED_EXPERTS, WORKGROUP);
shared uint cursors[PADDED_EXPERTS];  // first an expert's pairs in earlier slices, then its next free place
shared uint later[PADDED_EXPERTS];    // its pairs in this slice and after
shared uint subgroup_tiles[WORKGROUP / 4];

void count(uint slice_start) {
    for (uint expert = thread; expert < PADDED_EXPERTS; expert += WORKGROUP) cursors[expert] = later[expert] = 0;
    barrier();
    for (uint first = thread; first < tokens * top_k; first += 4 * WORKGROUP) {
        int batch[4];
        [[unroll]] for (uint i = 0; i < 4; i++) batch[i] = first + i * WORKGROUP < tokens * top_k ? ids[first + i * WORKGROUP] : -1;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            if (batch[i] < 0) continue;
            if (first + i * WORKGROUP < slice_start) atomicAdd(cursors[batch[i]], 1);
            else atomicAdd(later[batch[i]], 1);
        }
    }
    barrier();
}

void lay_out_tiles() {
    uint first_expert = thread * OWN_EXPERTS, end_expert = min(first_expert + OWN_EXPERTS, PADDED_EXPERTS), own_tiles = 0;
    for (uint expert = first_expert; expert < end_expert; expert++) own_tiles += CEIL_DIV(cursors[expert] + later[expert], TILE_TOKENS);
    uint tile = subgroupExclusiveAdd(own_tiles), used = 0;
    if (gl_SubgroupInvocationID == gl_SubgroupSize - 1) subgroup_tiles[gl_SubgroupID] = tile + own_tiles;
    barrier();
    for (uint other = 0; other < gl_NumSubgroups; other++) {
        if (other == gl_SubgroupID) tile += used;
        used += subgroup_tiles[other];
    }
    for (uint expert = first_expert; expert < end_expert; expert++) {
        uint rows = cursors[expert] + later[expert];
        cursors[expert] += tile * TILE_TOKENS;
        for (uint row = 0; row < rows; row += TILE_TOKENS, tile++)
            if (workgroup_index == 0) tiles[tile] = uvec2(expert, min(rows - row, TILE_TOKENS));
    }
    if (workgroup_index == 0)
        for (uint unused = used + thread; unused < tile_limit; unused += WORKGROUP) tiles[unused] = uvec2(0);
    barrier();
}

void main() {
    uint start = workgroup_index * slice_pairs, end = min(start + slice_pairs, tokens * top_k);
    count(start);
    lay_out_tiles();
    for (uint pair = start + thread; pair < end; pair += WORKGROUP) {
        if (ids[pair] >= 0) sorted_pairs[atomicAdd(cursors[ids[pair]], 1)] = pair;
        if (CLEAR_PEAKS) peaks[pair] = 0;
    }
}
