#version 460
#extension GL_KHR_shader_subgroup_arithmetic : require
layout(local_size_x = 64) in;
layout(push_constant) uniform Shape { uint rows, cols, slots_per_input; };
layout(binding = 0) readonly buffer Weights { float weights[]; };  // [experts, rows, cols]
layout(binding = 1) readonly buffer Input { float inputs[]; };
layout(binding = 2) readonly buffer Ids { int ids[]; };            // [tokens, top_k]
layout(binding = 3) writeonly buffer Output { float outputs[]; };  // [tokens, top_k, rows]

void main() {
    uint row = gl_WorkGroupID.x * gl_NumSubgroups + gl_SubgroupID, slot = gl_WorkGroupID.y;
    uint first_weight = (ids[slot] * rows + min(row, rows - 1)) * cols;  // stays in bounds
    uint first_input = slot / slots_per_input * cols;

    float sum = 0;
    for (uint col = gl_SubgroupInvocationID; col < cols; col += gl_SubgroupSize)
        sum += weights[first_weight + col] * inputs[first_input + col];
    sum = subgroupAdd(sum);
    if (gl_SubgroupInvocationID == 0 && row < rows) outputs[slot * rows + row] = sum;
}
