// takes_part(has_work): whether to call the reductions of lanes.glsl, where only some teams have work.
//
// Vulkan promises that lanes reconverge after a branch only if the whole workgroup entered it together. Some drivers
// promise the same for each subgroup, and there an idle subgroup may skip the calls. Elsewhere it must make them too,
// and discard the results.
#if RECONVERGES && LANES_MODE == NATIVE
#define takes_part(has_work) (has_work)
#if ASKS_TO_RECONVERGE
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(extensions = ["SPV_KHR_subgroup_uniform_control_flow"], 4421);  // SubgroupUniformControlFlowKHR
#endif
#else
#define takes_part(has_work) true
#endif
