"""Vulkan compute in four nouns: device, buffer, pipeline, program. Knows nothing of MoE."""
