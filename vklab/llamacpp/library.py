"""ggml's C interface, through ctypes."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from vklab.errors import Unsupported
from vklab.llamacpp.build import HOW_TO_GET_GGML, find_backend


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class TensorStruct(ctypes.Structure):
    """The start of `struct ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("sizes", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("sources", c_void_p * 2),  # the first two
    )


_CONTEXT = _TENSOR = _GRAPH = _REGISTRY = _DEVICE = _BACKEND = _BUFFER = _SCHEDULER = c_void_p

# Without the prefix "ggml_": the result's type, and the arguments'.
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "version": (c_char_p, []),
    "commit": (c_char_p, []),
    "log_set": (None, [c_void_p, c_void_p]),
    # Contexts and tensors.
    "init": (_CONTEXT, [InitParams]),
    "free": (None, [_CONTEXT]),
    "tensor_overhead": (c_size_t, []),
    "nbytes": (c_size_t, [_TENSOR]),
    "op_desc": (c_char_p, [_TENSOR]),
    "set_output": (None, [_TENSOR]),
    # Graphs.
    "graph_overhead_custom": (c_size_t, [c_size_t, c_bool]),
    "new_graph_custom": (_GRAPH, [_CONTEXT, c_size_t, c_bool]),
    "graph_dup": (_GRAPH, [_CONTEXT, _GRAPH, c_bool]),
    "graph_n_nodes": (c_int, [_GRAPH]),
    "graph_node": (_TENSOR, [_GRAPH, c_int]),
    "build_forward_expand": (None, [_GRAPH, _TENSOR]),
    # Backends.
    "backend_reg_dev_count": (c_size_t, [_REGISTRY]),
    "backend_reg_dev_get": (_DEVICE, [_REGISTRY, c_size_t]),
    "backend_reg_get_proc_address": (c_void_p, [_REGISTRY, c_char_p]),
    "backend_dev_description": (c_char_p, [_DEVICE]),
    "backend_dev_init": (_BACKEND, [_DEVICE, c_char_p]),
    "backend_supports_op": (c_bool, [_BACKEND, _TENSOR]),
    # Memory on the device.
    "backend_alloc_buffer": (_BUFFER, [_BACKEND, c_size_t]),
    "backend_alloc_ctx_tensors": (_BUFFER, [_CONTEXT, _BACKEND]),
    "backend_buffer_free": (None, [_BUFFER]),
    "backend_buffer_get_base": (c_void_p, [_BUFFER]),
    "backend_buffer_set_usage": (None, [_BUFFER, c_int]),
    "backend_tensor_alloc": (c_int, [_BUFFER, _TENSOR, c_void_p]),
    "backend_tensor_copy": (None, [_TENSOR, _TENSOR]),
    "backend_tensor_get": (None, [_TENSOR, c_void_p, c_size_t, c_size_t]),
    "backend_tensor_set": (None, [_TENSOR, c_void_p, c_size_t, c_size_t]),
    # The scheduler.
    "backend_sched_new": (_SCHEDULER, [c_void_p, c_void_p, c_int, c_size_t, c_bool, c_bool]),
    "backend_sched_free": (None, [_SCHEDULER]),
    "backend_sched_reserve": (c_bool, [_SCHEDULER, _GRAPH]),
    "backend_sched_alloc_graph": (c_bool, [_SCHEDULER, _GRAPH]),
    "backend_sched_get_tensor_backend": (_BACKEND, [_SCHEDULER, _TENSOR]),
    "backend_sched_graph_compute": (c_int, [_SCHEDULER, _GRAPH]),
}

# These take a context and then the arguments listed, and return a tensor.
_OPERATIONS: dict[str, list[Any]] = {
    "new_tensor_4d": [c_int, c_int64, c_int64, c_int64, c_int64],
    "reshape_4d": [_TENSOR, c_int64, c_int64, c_int64, c_int64],
    "repeat_4d": [_TENSOR, c_int64, c_int64, c_int64, c_int64],
    "view_2d": [_TENSOR, c_int64, c_int64, c_size_t, c_size_t],
    "view_3d": [_TENSOR, c_int64, c_int64, c_int64, c_size_t, c_size_t, c_size_t],
    **{name: [_TENSOR] for name in ("cont", "relu", "sigmoid", "soft_max", "softplus", "sqr", "sqrt", "sum_rows")},
    **{name: [_TENSOR] * 2 for name in ("add", "div", "geglu_split", "get_rows", "mul", "mul_mat", "swiglu_split")},
    **{name: [_TENSOR] * 3 for name in ("add_id", "mul_mat_id", "set_rows")},
    "argsort_top_k": [_TENSOR, c_int],
    "clamp": [_TENSOR, c_float, c_float],
    "fill": [_TENSOR, c_float],
    "scale": [_TENSOR, c_float],
    "swiglu_clamp": [_TENSOR, _TENSOR, c_float],
    "swiglu_oai": [_TENSOR, _TENSOR, c_float, c_float],
}
_NOT_IN_OLDER_BUILDS = {"swiglu_clamp"}

_REGISTRY_FUNCTIONS = {
    "vulkan": "ggml_backend_vk_reg",
    "cuda": "ggml_backend_cuda_reg",
    "hip": "ggml_backend_cuda_reg",
    "cpu": "ggml_backend_cpu_reg",
}
_LOG_CALLBACK = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_LOG_LEVEL_DEBUG = 1


class Library:
    """A loaded build. ggml's functions are its attributes, without their prefix. A process can hold only one build.

    Args:
        paths: The base library, and then the backend's.

    Attributes:
        features: What the backend has logged of its device, such as "fp16: 1, matrix cores: KHR_coopmat".
    """

    def __init__(self, paths: Sequence[Path], backend: str = "vulkan") -> None:
        base_path, *backend_paths = paths
        try:
            # The base library comes first. Otherwise the backend would load one from the search path.
            base = ctypes.CDLL(str(base_path))
            self._declare_functions(base)
            self.registry = _declare(_load_backend(backend_paths, base), _REGISTRY_FUNCTIONS[backend], _REGISTRY, [])
            cpu = _load_backend(find_backend(base_path, "cpu"), base)  # the scheduler needs it, if only to stand by
            self.cpu_init = _declare(cpu, "ggml_backend_cpu_init", _BACKEND, [])
        except (OSError, AttributeError) as error:
            raise Unsupported(f"ggml in {base_path.parent} cannot be used: {error}. {HOW_TO_GET_GGML}") from None
        self.features = ""
        self._logger = _LOG_CALLBACK(self._log)  # ggml keeps only its address
        self.log_set(self._logger, None)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"ggml_{name} is not declared, or not in this build")

    def describe(self) -> str:
        return f"{self.version().decode()} ({self.commit().decode()})"

    def _declare_functions(self, base: ctypes.CDLL) -> None:
        operations = {name: (_TENSOR, [_CONTEXT, *arguments]) for name, arguments in _OPERATIONS.items()}
        for name, (result, arguments) in (_FUNCTIONS | operations).items():
            if name not in _NOT_IN_OLDER_BUILDS or hasattr(base, f"ggml_{name}"):
                setattr(self, name, _declare(base, f"ggml_{name}", result, arguments))

    def _log(self, level: int, message: bytes, _user_data: object) -> None:
        text = message.decode(errors="replace")
        if " | " in text and not self.features:  # "ggml_vulkan: 0 = NAME | uma: 0 | fp16: 1 | …"
            _, *features = text.strip().split(" | ")
            self.features = ", ".join(features)
        elif level != _LOG_LEVEL_DEBUG:
            print(text, end="", file=sys.stderr)


def _declare(library: ctypes.CDLL, name: str, result: Any, arguments: list[Any]) -> Any:
    function = library[name]
    function.restype = result
    function.argtypes = arguments
    return function


def _load_backend(paths: Sequence[Path], base: ctypes.CDLL) -> ctypes.CDLL:
    """Of a backend's files, the one that suits this processor best."""
    backend = max((ctypes.CDLL(str(path)) for path in paths), key=_score)
    # A backend that links to another base library finds another ggml_init. A DLL does not show what it imports, but
    # it takes the base library that is loaded already.
    if hasattr(backend, "ggml_init") and _address(backend.ggml_init) != _address(base.ggml_init):
        raise Unsupported(f"{paths[0]} belongs to another build than the libggml-base beside it. {HOW_TO_GET_GGML}")
    return backend


def _score(backend: ctypes.CDLL) -> int:
    return backend.ggml_backend_score() if hasattr(backend, "ggml_backend_score") else 1


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value
