"""llama.cpp's ggml as an engine."""
