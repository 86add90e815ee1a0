#version 460
// A counting sort of the slots by expert, cut into tiles of TILE_TOKENS: count, add up the tiles, place.
//
// Every workgroup counts the whole table, so none waits for another, and then places its own part. The order within
// an expert's list varies from run to run. No result does: a slot's output does not depend on its place in a tile.
//
// With ROUTED_SLOTS, the batch has at most that many slots. Then a single workgroup first does the top-k as well.
#include "include/common.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 32;
layout(constant_id = 41) const bool CLEAR_PEAKS = false;
layout(push_constant) uniform Arguments { uint first_workgroup, tokens, experts, top_k, tile_limit, slots_per_sorter; };
layout(binding = 1) restrict writeonly buffer Tiles { uvec2 tiles[]; };
layout(binding = 2) restrict writeonly buffer SortedSlots { uint sorted_slots[]; };
layout(binding = 3) restrict writeonly buffer OutputPeaks { uint peaks[]; };  // see include/halves.glsl

#if ROUTED_SLOTS
#include "include/lanes.glsl"
#include "include/idle_teams.glsl"
#include "include/top_k.glsl"
layout(binding = 0) restrict writeonly buffer Ids { uint routed_ids[]; };
layout(binding = 4) restrict writeonly buffer Shares { float shares[]; };
shared int ids[ROUTED_SLOTS];

void emit_choice(uint rank, uint expert, float weight) {
    if (team >= tokens) return;
    uint slot = team * top_k + rank;
    ids[slot] = int(expert);
    routed_ids[slot] = expert;
    shares[slot] = weight;
}
#else
layout(constant_id = 10) const uint PADDED_EXPERTS = 64;
layout(binding = 0) restrict readonly buffer Ids { int ids[]; };
#endif

const uint IN_FLIGHT = ROUTED_SLOTS > 0 ? 1 : 4;
const uint OWN_EXPERTS = CEIL_DIV(PADDED_EXPERTS, WORKGROUP);
shared uint cursors[PADDED_EXPERTS];  // first an expert's slots in earlier parts, then its next free place
shared uint later[PADDED_EXPERTS];    // its slots in this part and the later ones
shared uint subgroup_tiles[WORKGROUP / 4];

// Count each expert's slots before `own_start`, and from there on.
void count(uint own_start) {
    [[dont_unroll]] for (uint expert = thread; expert < PADDED_EXPERTS; expert += WORKGROUP)
        cursors[expert] = later[expert] = 0;
    barrier();
    [[dont_unroll]] for (uint first = thread; first < tokens * top_k; first += IN_FLIGHT * WORKGROUP) {
        int batch[IN_FLIGHT];
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++)
            batch[i] = first + i * WORKGROUP < tokens * top_k ? ids[first + i * WORKGROUP] : -1;
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++) {
            if (batch[i] < 0) continue;
            if (first + i * WORKGROUP < own_start) atomicAdd(cursors[batch[i]], 1);
            else atomicAdd(later[batch[i]], 1);
        }
    }
    barrier();
}

// A prefix sum over the experts gives each its first tile. The first workgroup writes the table of tiles.
void lay_out_tiles() {
    uint first_expert = thread * OWN_EXPERTS, end_expert = min(first_expert + OWN_EXPERTS, PADDED_EXPERTS);
    uint own_tiles = 0;
    [[dont_unroll]] for (uint expert = first_expert; expert < end_expert; expert++)
        own_tiles += CEIL_DIV(cursors[expert] + later[expert], TILE_TOKENS);
    uint tile = subgroupExclusiveAdd(own_tiles);
    uint used = 0;  // the tiles of all experts
    if (gl_SubgroupInvocationID == gl_SubgroupSize - 1) subgroup_tiles[gl_SubgroupID] = tile + own_tiles;
    barrier();
    [[dont_unroll]] for (uint other = 0; other * gl_SubgroupSize * OWN_EXPERTS < PADDED_EXPERTS; other++) {
        if (other == gl_SubgroupID) tile += used;
        used += subgroup_tiles[other];
    }
    [[dont_unroll]] for (uint expert = first_expert; expert < end_expert; expert++) {
        uint rows = cursors[expert] + later[expert];
        cursors[expert] += tile * TILE_TOKENS;
        [[dont_unroll]] for (uint row = 0; row < rows; row += TILE_TOKENS, tile++)
            if (workgroup_index == 0) tiles[tile] = uvec2(expert, min(rows - row, TILE_TOKENS));
    }
    if (workgroup_index == 0)
        [[dont_unroll]] for (uint unused = used + thread; unused < tile_limit; unused += WORKGROUP)
            tiles[unused] = uvec2(0);
    barrier();
}

void main() {
#if ROUTED_SLOTS
    if (takes_part(team < tokens)) route(min(team, tokens - 1));
#endif
    uint start = workgroup_index * slots_per_sorter, end = min(start + slots_per_sorter, tokens * top_k);
    count(start);
    lay_out_tiles();
    [[dont_unroll]] for (uint slot = start + thread; slot < end; slot += WORKGROUP) {
        if (ids[slot] >= 0) sorted_slots[atomicAdd(cursors[ids[slot]], 1)] = slot;
        if (CLEAR_PEAKS) peaks[slot] = 0;
    }
}
