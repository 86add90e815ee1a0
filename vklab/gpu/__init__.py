"""Vulkan compute in four nouns: device, array, shader and program. Knows nothing of MoE."""
