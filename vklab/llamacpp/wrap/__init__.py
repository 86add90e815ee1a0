"""vklab's kernels in place of the MoE blocks of an unmodified llama.cpp. docs/wrap.md has the design.

launch.py     checks a command, and makes the environment that preloads hooks.c into it
hooks.c       intercepts ggml, and starts Python in the program
layer.c       intercepts Vulkan, and replays dispatches; hooks.h has what the two share
hooks.py      the Python side of those calls
session.py    decides which blocks are taken, and says so
tensors.py    ggml's structs
blocks.py     recognizes a MoE block
graphs.py     finds a graph's blocks, and replaces each with one marked node
experts.py    the experts in ggml's own buffers; repacking.py changes their layout
kernels.py    plans and checks each kind of block
replay.py     turns steps into the commands that layer.c replays
device.py     ggml's VkDevice and VkBuffers as vklab's objects
"""
