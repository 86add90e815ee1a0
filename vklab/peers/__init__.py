"""The implementations that vklab is measured against: llama.cpp's Vulkan backend, and torch on CUDA."""
