// Counted gather: count.comp has counted each expert's slots, so a workgroup with none leaves without a scan.
#define COUNTED
#include "gather/ballot.glsl"

layout(binding = 6) restrict readonly buffer Counts { uint counts[]; };

uint gather(uint tile, out uint expert) {
    expert = tile / tiles_per_expert;
    uint skipped = tile % tiles_per_expert * TILE_TOKENS;
    return skipped < counts[expert] ? gather_by_ballot(expert, skipped) : 0;
}
