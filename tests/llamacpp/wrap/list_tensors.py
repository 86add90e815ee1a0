"""Print, as JSON, the shapes of all tensors that llama.cpp would read for a GGUF file that has only settings.

    python list_tensors.py FOLDER_OF_LIBLLAMA SETTINGS.gguf

It runs in a process of its own, since llama.cpp aborts on settings that it does not like.
"""

import ctypes
import json
import sys
from ctypes import CFUNCTYPE, c_bool, c_char, c_char_p, c_int, c_int64, c_void_p


class Tensor(ctypes.Structure):
    """The start of `struct ggml_tensor`."""

    _fields_ = (("type", c_int), ("buffer", c_void_p), ("sizes", c_int64 * 4))


class GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class ModelParams(ctypes.Structure):
    """Only handed on, so room for any build's fields is enough."""

    _fields_ = (("bytes", c_char * 512),)


def list_tensors(folder, settings_file):
    llama = ctypes.CDLL(f"{folder}/libllama.so")
    llama.ggml_get_name.restype = c_char_p
    llama.gguf_init_from_file.restype = c_void_p
    llama.llama_model_default_params.restype = ModelParams
    llama.ggml_backend_load_all_from_path(folder.encode())
    shapes = {}

    @CFUNCTYPE(None, c_void_p, c_void_p)
    def note(address, _):
        name = llama.ggml_get_name(c_void_p(address)).decode()
        shapes[name] = Tensor.from_address(address).sizes[: llama.ggml_n_dims(c_void_p(address))][::-1]

    settings = c_void_p(llama.gguf_init_from_file(settings_file.encode(), GgufParams(no_alloc=True)))
    llama.llama_model_init_from_user(settings, note, None, llama.llama_model_default_params())
    return shapes


if __name__ == "__main__":
    print(json.dumps(list_tensors(*sys.argv[1:])))
