"""Vulkan compute in four nouns. It knows nothing of MoE. Start with device.py.

device    device.py        `open_device`, and the public calls `array`, `empty` and `dispatch`
          logical.py       the VkDevice and its queue, which everything below is built on
          adapters.py      the physical devices, and the validation layer
          capabilities.py  what a device can do, as plain data
          fragments.py     a probe for how its cooperative matrices lie in registers
array     array.py         a shape and a dtype on a buffer, and transfers
          buffer.py        memory
shader    shader.py        GLSL to SPIR-V
          reflection.py    the blocks and constants that it declares; spirv.py reads the words
          shared_memory.py the bytes of its shared arrays
program   steps.py         what a program is made of
          program.py       steps, recorded once and replayed
          pipeline.py      one shader, compiled by the driver

binding.py loads the `vulkan` package. Three files catch faulty kernels: guards.py (stray accesses), index_checks.py
(indices into shared arrays) and watchdog.py (work that would reset the GPU).
"""
