#version 460
// The whole router in one dispatch: score, choose top_k, renormalise, scale. One team a token.
#include "include/common.glsl"
#include "include/lanes.glsl"

layout(push_constant) uniform Arguments { uint first_workgroup, tokens, experts, top_k; };
layout(binding = 0) restrict writeonly buffer Ids { uint ids[]; };
layout(binding = 1) restrict writeonly buffer Shares { float shares[]; };

#include "include/top_k.glsl"

#define own_token (workgroup_index * TEAMS + team)

void emit_choice(uint rank, uint expert, float weight) {
    if (own_token >= tokens) return;
    ids[own_token * top_k + rank] = expert;
    shares[own_token * top_k + rank] = weight;
}

void main() { route(min(own_token, tokens - 1)); }
