"""llama.cpp's ggml as an engine."""

from vklab.peers.ggml.engine import Ggml

__all__ = ["Ggml"]
