from vklab.gpu.shader import Source, read_source

__all__ = ["Source", "read_source"]
