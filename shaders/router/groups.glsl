// Turn all but the best groups into padding. A group's score is the sum of its GROUP_TOP_K best, one or two.
layout(constant_id = 9) const uint GROUP_TOP_K = 2;

void drop_groups() {
    uint size = experts / GROUPS;
    uint group_keys[GROUPS];
    uint kept = 0;  // a bit for each group
    [[unroll]] for (uint group = 0; group < GROUPS; group++) {
        uvec2 first = best_expert(group * size, size, ~0u);
        float second = GROUP_TOP_K == 2 ? from_key(best_expert(group * size, size, first.y).x) : 0;
        group_keys[group] = to_key(from_key(first.x) + second);
    }
    [[unroll]] for (uint group = 0; group < GROUPS; group++) {
        uint rank = 0;  // the groups that beat this one; a tie goes to the lower group
        [[unroll]] for (uint rival = 0; rival < GROUPS; rival++)
            rank += uint(rival < group ? group_keys[rival] >= group_keys[group]
                                       : group_keys[rival] > group_keys[group]);
        kept |= uint(rank < GROUPS_KEPT) << group;
    }
    [[unroll]] for (uint place = 0; place < PLACES; place++)
        if (((kept >> (expert_at(place) / size % 32)) & 1) == 0) keys[place] = PADDING_KEY;
}
