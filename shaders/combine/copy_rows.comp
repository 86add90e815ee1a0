#version 460
// Copy rows to another width, cutting them or padding them with zeros. An invocation takes one value of the output.
// After a kernel that only multiplies, it also applies each slot's routing weight and its expert's bias.
#include "include/common.glsl"

layout(constant_id = 40) const bool WEIGH = false;
layout(constant_id = 41) const bool BIAS = false;
layout(push_constant) uniform Arguments { uint first_workgroup, rows, input_width, output_width; };
layout(binding = 0) restrict readonly buffer Input { float inputs[]; };
layout(binding = 1) restrict writeonly buffer Output { float outputs[]; };
layout(binding = 2) restrict readonly buffer Shares { float shares[]; };
layout(binding = 3) restrict readonly buffer Ids { int ids[]; };
layout(binding = 4) restrict readonly buffer Bias { float bias[]; };  // [experts, output_width]

void main() {
    uint row = invocation_index / output_width, column = invocation_index % output_width;
    if (row >= rows) return;
    float value = 0;
    if (column < input_width) value = inputs[row * input_width + column];
    if (WEIGH) value *= shares[row];
    if (BIAS) value += bias[ids[row] * output_width + column];
    outputs[invocation_index] = value;
}
