#version 460
// Runs ballot.glsl for one expert in one workgroup, and writes down what each invocation saw. For drawing.
#include "include/common.glsl"
#include "include/lanes.glsl"

layout(constant_id = 40) const uint TILE_TOKENS = 32;
layout(push_constant) uniform Arguments { uint pairs, wanted; };
layout(binding = 0) restrict readonly buffer Ids { int ids[]; };
layout(binding = 1) restrict writeonly buffer Notes { uint notes[][7]; };  // a row for each pair
layout(binding = 2) restrict writeonly buffer RowList { uint row_list[]; };

shared uint tile_pairs[TILE_TOKENS];

#define OBSERVE_BALLOT(pair, ballot, earlier_rounds, earlier_teams, place) \
    if (pair < pairs)                                                      \
        notes[pair] = uint[](pair / WORKGROUP, team, lane, ballot[lane / 32] >> lane % 32 & 1, \
                             earlier_rounds, earlier_teams, place)
#define COUNTED  // leaves out gather(), which finds its expert from a tile's number
#include "gather/ballot.glsl"

void main() {
    uint count = gather_by_ballot(wanted, 0);
    for (uint i = thread; i < count; i += WORKGROUP) row_list[i] = tile_pairs[i];
}
