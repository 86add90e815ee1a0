#version 460
// f32 rows to f16 with one unit each (see include/halves.glsl). One workgroup a row.
// With SPLIT, what the rounding lost follows as a second set of rows: together they hold 22 bits.
#include "include/common.glsl"
#include "include/halves.glsl"

layout(constant_id = 40) const uint QUADS = 16;  // columns ÷ 4
layout(constant_id = 41) const bool SPLIT = false;
layout(push_constant) uniform Arguments { uint first_workgroup, rows; };
layout(binding = 0) restrict readonly buffer Input { vec4 inputs[]; };
layout(binding = 1) restrict writeonly buffer Output { uvec2 halves[]; };
layout(binding = 2) restrict writeonly buffer OutputPeaks { float peaks[]; };

const uint OWN_QUADS = CEIL_DIV(QUADS, WORKGROUP);
shared uint subgroup_largest[WORKGROUP / 4];

void main() {
    uint row = workgroup_index, largest = 0;
    vec4 values[OWN_QUADS];
    [[unroll]] for (uint i = 0; i < OWN_QUADS; i++) {
        values[i] = inputs[row * QUADS + min(thread + i * WORKGROUP, QUADS - 1)];
        largest = max(largest, largest_of(values[i]));
    }
    largest = subgroupMax(largest);
    if (subgroupElect()) subgroup_largest[gl_SubgroupID] = largest;
    barrier();
    for (uint other = 0; other < gl_NumSubgroups; other++) largest = max(largest, subgroup_largest[other]);

    float unit = unit_for(largest);
    if (thread < (SPLIT ? 2 : 1)) peaks[row + thread * rows] = unit;
    [[unroll]] for (uint i = 0; i < OWN_QUADS; i++) {
        uint quad = thread + i * WORKGROUP;
        if (quad >= QUADS) continue;
        vec4 scaled = values[i] * inverse_unit(unit);
        // Round to f16's precision on the bits. A compiler may skip a conversion there and back, leaving no low part.
        vec4 high = SPLIT ? uintBitsToFloat((floatBitsToUint(scaled) + 0x1000) & 0xFFFFE000) : scaled;
        // That rounding could turn a NaN into zero, so a row that is not finite goes without it.
        halves[row * QUADS + quad] = pack_quad((SPLIT && largest >= 0x7F800000) ? scaled : high);
        if (SPLIT) halves[(rows + row) * QUADS + quad] = pack_quad(scaled - high);
    }
}
