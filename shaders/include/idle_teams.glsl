// Whether this invocation makes the calls of lanes.glsl, where only some teams have work.
//
// Vulkan promises that lanes meet again after a branch only if the whole workgroup came to it together. Idle subgroups
// may stay out where the driver promises the same for a subgroup. Elsewhere they go along, and keep from writing.
#if RECONVERGES && LANES_MODE == NATIVE
#define takes_part(has_work) (has_work)
#if ASKS_TO_RECONVERGE
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(extensions = ["SPV_KHR_subgroup_uniform_control_flow"], 4421);  // SubgroupUniformControlFlowKHR
#endif
#else
#define takes_part(has_work) true
#endif
