// Subgroups of any size on any device. A *team* is LANES invocations that act as one subgroup.
//
//   native     the hardware's subgroup has LANES lanes
//   clustered  it is wider: clustered operations and masked ballots split it into teams
//   emulated   it is narrower: several subgroups meet in shared memory. That takes barriers, so every invocation of
//              the workgroup must make every call. Idle teams repeat another's work and write nothing.
#define NATIVE 0
#define CLUSTERED 1
#define EMULATED 2

layout(constant_id = 1) const uint LANES = 32;
layout(constant_id = 2) const uint HARDWARE_LANES = 32;
const uint TEAMS = WORKGROUP / LANES;

#define lane (thread % LANES)
#define team (thread / LANES)

// REDUCTION defines a function that combines a value from each lane of the team, and gives every lane the result.
#if LANES_MODE == NATIVE
#define REDUCTION(name, type, Operation, combine) \
    type name(type value) { return subgroup##Operation(value); }

#elif LANES_MODE == CLUSTERED
#extension GL_KHR_shader_subgroup_clustered : require
// The cluster size must be a literal.
#define REDUCTION(name, type, Operation, combine)                     \
    type name(type value) {                                           \
        if (LANES == 4) return subgroupClustered##Operation(value, 4);   \
        if (LANES == 8) return subgroupClustered##Operation(value, 8);   \
        if (LANES == 16) return subgroupClustered##Operation(value, 16); \
        if (LANES == 32) return subgroupClustered##Operation(value, 32); \
        return subgroupClustered##Operation(value, 64);                  \
    }

#else
const uint PARTS = LANES / HARDWARE_LANES;
#define REDUCTION(name, type, Operation, combine)                         \
    shared type name##_##type[WORKGROUP / HARDWARE_LANES];                \
    type name(type value) {                                               \
        value = subgroup##Operation(value);                               \
        if (subgroupElect()) name##_##type[gl_SubgroupID] = value;        \
        barrier();                                                        \
        value = name##_##type[team * PARTS];                              \
        for (uint part = 1; part < PARTS; part++)                         \
            value = combine(value, name##_##type[team * PARTS + part]);   \
        barrier();                                                        \
        return value;                                                     \
    }
#endif

#define PLUS(a, b) ((a) + (b))
REDUCTION(team_sum, float, Add, PLUS)
REDUCTION(team_sum, vec4, Add, PLUS)
REDUCTION(team_max, uint, Max, max)
REDUCTION(team_min, uint, Min, min)
