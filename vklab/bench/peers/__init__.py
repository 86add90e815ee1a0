"""The implementations that vklab is measured against: llama.cpp's Vulkan backend, and torch on CUDA."""

from vklab.bench.peers.peer import Peer, open_peer

__all__ = ["Peer", "open_peer"]
