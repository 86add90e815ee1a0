// What every shader starts with. Workgroups are one-dimensional.
//
// Values come from Python by name: specialization constants (UPPER_CASE), push constants, and storage blocks.
// Constant ids: 0–9 subgroups, 10–19 routing, 20–39 weights and outputs, from 40 the shader's own.
#extension GL_EXT_control_flow_attributes : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_arithmetic : require

layout(local_size_x = 64, local_size_x_id = 0) in;
layout(constant_id = 0) const uint WORKGROUP = 64;

// A device limits the workgroups of one dispatch, so a large grid arrives in pieces.
#define workgroup_index (first_workgroup + gl_WorkGroupID.x)
#define invocation_index (workgroup_index * WORKGROUP + gl_LocalInvocationID.x)

// Invocations numbered subgroup by subgroup. gl_LocalInvocationID promises no such order.
#define thread (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)

#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

// NVIDIA's compiler saves registers by moving each load down to its first use, so that their latencies add up.
// pin_loads() holds the loads before it in place, so that they are all in flight at once.
layout(constant_id = 5) const bool PINS_LOADS = false;
#define pin_loads() if (PINS_LOADS) subgroupBarrier()
