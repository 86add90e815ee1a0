#version 460
// output[token] = residual[token] + Σ over slots of share · expert_output[slot]. An invocation takes four columns.
// The slots are added in order, so the same input always gives the same bits.
#include "include/common.glsl"
#include "include/halves.glsl"

layout(constant_id = 24) const bool WEIGHT_ON_INPUT = false;
layout(constant_id = 40) const uint QUADS = 16;  // columns ÷ 4
layout(constant_id = 41) const uint IN_FLIGHT = 8;  // slots that are loaded before any is added
layout(constant_id = 42) const bool RESIDUAL = false;
layout(constant_id = 43) const bool EXPERT_SCALE = false;
layout(constant_id = 44) const bool EMPTY_SLOTS = false;  // an id may be −1: that slot has no result, and adds nothing
layout(push_constant) uniform Arguments { uint first_workgroup, tokens, top_k; };
layout(binding = 0) restrict readonly buffer Shares { float shares[]; };
layout(binding = 1) restrict readonly buffer Residual { vec4 residual[]; };
layout(binding = 2) restrict writeonly buffer Output { vec4 outputs[]; };
layout(binding = 5) restrict readonly buffer Ids { int ids[]; };
layout(binding = 6) restrict readonly buffer ExpertScale { float expert_scale[]; };

#if HALF_INPUT
layout(binding = 3) restrict readonly buffer Input { uvec2 inputs[]; };
layout(binding = 4) restrict readonly buffer InputUnits { float input_units[]; };
struct Quad { uvec2 halves; float unit; };
Quad load(uint index) { return Quad(inputs[index], input_units[index / 4]); }
vec4 floats(Quad quad) { return unpack_quad(quad.halves) * quad.unit; }
#else
layout(binding = 3) restrict readonly buffer Input { vec4 inputs[]; };
#define Quad vec4
Quad load(uint index) { return inputs[index]; }
vec4 floats(Quad quad) { return quad; }
#endif

void main() {
    uint token = invocation_index / QUADS, quad = invocation_index % QUADS;
    if (token >= tokens) return;
    vec4 before = RESIDUAL ? residual[invocation_index] : vec4(0);
    vec4 sum = vec4(0);
    for (uint first = 0; first < top_k; first += IN_FLIGHT) {
        Quad quads[IN_FLIGHT];
        float factors[IN_FLIGHT];
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++) {
            uint slot = token * top_k + min(first + i, top_k - 1);
            quads[i] = load(slot * QUADS + quad);
            factors[i] = WEIGHT_ON_INPUT ? 1 : shares[slot];
            if (EXPERT_SCALE) factors[i] *= expert_scale[EMPTY_SLOTS ? max(ids[slot], 0) : ids[slot]];
        }
        pin_loads();
        [[unroll]] for (uint i = 0; i < IN_FLIGHT; i++) {
            if (EMPTY_SLOTS && ids[token * top_k + min(first + i, top_k - 1)] < 0) continue;
            // Past top_k, multiply by zero: behind a branch the compiler would delay the loads.
            sum += factors[i] * float(first + i < top_k) * floats(quads[i]);
        }
    }
    precise vec4 after = before + sum;  // the residual comes last, so that it is rounded into the sum only once
    outputs[invocation_index] = after;
}
