"""llama.cpp's ggml as an engine."""

from vklab.llamacpp.engine import Ggml

__all__ = ["Ggml"]
