#version 460
// The ballot gather of vklab's shaders/gather/ballot.glsl, for one expert in one workgroup.
// It also writes down what each invocation saw, for lesson 02 to draw.
#extension GL_KHR_shader_subgroup_ballot : require

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint WORKGROUP = 64;
layout(constant_id = 1) const uint LANES = 32;     // in a team
layout(constant_id = 2) const bool NATIVE = true;  // a team is one of the device's own subgroups
const uint TEAMS = WORKGROUP / LANES;

layout(push_constant) uniform Arguments { uint slots, expert; };
layout(binding = 0) readonly buffer Ids { int ids[]; };
layout(binding = 1) writeonly buffer Notes { uint notes[][7]; };  // a row for each slot
layout(binding = 2) writeonly buffer RowList { uint row_list[]; };

shared uint team_counts[TEAMS];
shared bool votes[WORKGROUP];

// Bit n is the vote of the team's lane n. A size that the device lacks is emulated in shared memory.
uvec4 team_ballot(bool vote, uint team, uint lane) {
    if (NATIVE) return subgroupBallot(vote);
    votes[team * LANES + lane] = vote;
    barrier();
    uvec4 ballot = uvec4(0);
    for (uint other = 0; other < LANES; other++) {
        if (votes[team * LANES + other]) ballot[other / 32] |= 1u << other % 32;
    }
    return ballot;
}

// How many of the lanes below `end` voted true.
uint votes_below(uvec4 ballot, uint end) {
    uint count = 0;
    for (int word = 0; word < 4; word++)
        count += bitCount(bitfieldExtract(ballot[word], 0, clamp(int(end) - 32 * word, 0, 32)));
    return count;
}

void main() {
    uint team = NATIVE ? gl_SubgroupID : gl_LocalInvocationID.x / LANES;
    uint lane = NATIVE ? gl_SubgroupInvocationID : gl_LocalInvocationID.x % LANES;
    uint found = 0;  // the matches of earlier rounds
    for (uint first = 0; first < slots; first += WORKGROUP) {
        uint slot = first + team * LANES + lane;
        bool matches = slot < slots && ids[slot] == expert;
        uvec4 ballot = team_ballot(matches, team, lane);
        if (lane == 0) team_counts[team] = votes_below(ballot, LANES);
        barrier();

        uint earlier_teams = 0, all_teams = 0;
        for (uint other = 0; other < TEAMS; other++) {
            if (other == team) earlier_teams = all_teams;
            all_teams += team_counts[other];
        }
        uint place = found + earlier_teams + votes_below(ballot, lane);
        if (matches) row_list[place] = slot;

        uint own_bit = bitfieldExtract(ballot[lane / 32], int(lane % 32), 1);
        if (slot < slots) notes[slot] = uint[](first / WORKGROUP, team, lane, own_bit, found, earlier_teams, place);
        found += all_teams;
        barrier();
    }
}
