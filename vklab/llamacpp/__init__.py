"""All that vklab knows of llama.cpp: its builds as an engine, its programs and their output, and its rules."""

from vklab.llamacpp.engine import Ggml

__all__ = ["Ggml"]
