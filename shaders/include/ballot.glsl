// Ballots for the teams of lanes.glsl: bit n of the 128 is lane n's vote.
#extension GL_KHR_shader_subgroup_ballot : require

#if LANES_MODE == NATIVE
uvec4 team_ballot(bool vote) { return subgroupBallot(vote); }

#elif LANES_MODE == CLUSTERED
uvec4 team_ballot(bool vote) {
    uvec4 everyone = subgroupBallot(vote);
    uint first = gl_SubgroupInvocationID - lane;
    if (LANES == 64) return uvec4(everyone[first / 32], everyone[first / 32 + 1], 0, 0);
    return uvec4(bitfieldExtract(everyone[first / 32], int(first % 32), int(min(LANES, 32))), 0, 0, 0);
}

#else
#define EITHER(a, b) ((a) | (b))
REDUCTION(team_or, uvec4, Or, EITHER)
uvec4 team_ballot(bool vote) {
    uvec4 own_word = uvec4(equal(uvec4(0, 1, 2, 3), uvec4(lane / 32)));  // 1 in the word that holds this lane's bit
    return team_or(own_word * (uint(vote) << (lane % 32)));
}
#endif

// The votes of the lanes below `end`.
uint votes_below(uvec4 ballot, uint end) {
    uint count = 0;
    [[unroll]] for (uint word = 0; word < CEIL_DIV(LANES, 32); word++) {
        uint votes = ballot[word];
        int lanes_below = clamp(int(end) - 32 * int(word), 0, 32);
        count += bitCount(bitfieldExtract(votes, 0, lanes_below));
    }
    return count;
}
