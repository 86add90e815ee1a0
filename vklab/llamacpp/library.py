"""ggml's C interface through ctypes. Shapes are in numpy's order here, the reverse of ggml's."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as GGMLType

from vklab.errors import DeviceError, Unsupported
from vklab.files import check_path
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import Quantized

Tensor = int  # the address of a ggml_tensor

_HOW_TO_GET = (
    "Install conda-forge's llama.cpp into this environment, or set VKLAB_GGML_DIR to the folder with the shared "
    "libraries of a llama.cpp built with -DGGML_VULKAN=ON."
)
_UPLOAD_BYTES = 64 << 20  # ggml keeps a staging buffer as large as the largest upload
_USAGE_WEIGHTS = _DEBUG = 1
BACKENDS = {"vulkan": "vk", "cuda": "cuda", "hip": "cuda", "cpu": "cpu"}  # as the name of its registry has it
# Below a folder: llama.cpp's build tree, ggml's own, and an installed prefix. Then beside the base library.
_BASE_PLACES = [".", "bin", "build/bin", "src", "build/src", "lib", "lib64", "lib/*-linux-gnu"]
_BASE_PLACES += ["bin/Release", "build/bin/Release", "Library/bin"]  # Visual Studio's and conda's on Windows
_BACKEND_PLACES = [".", "ggml-*", "ggml/backends*", "../bin"]
_FILES = ("lib{}.so*", "lib{}.dylib", "lib{}.*.dylib", "{}.dll", "lib{}.dll")


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("sources", ctypes.c_void_p * 2),
    )


_C_TYPES: dict[str, Any] = {
    "-": None,
    "b": ctypes.c_bool,
    "f": ctypes.c_float,
    "i": ctypes.c_int,
    "l": ctypes.c_int64,
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
    "z": ctypes.c_size_t,
    "P": _InitParams,
}
# "result:arguments" for functions, without their prefix "ggml_".
_SIGNATURES = {
    "s:": "version commit",
    "z:": "tensor_overhead",
    "p:P": "init",
    "-:p": "free set_output backend_sched_free backend_buffer_free",
    "s:p": "op_desc backend_dev_description",
    "i:p": "graph_n_nodes",
    "z:p": "nbytes backend_reg_dev_count",
    "p:p": "backend_buffer_get_base",
    "p:ppizbb": "backend_sched_new",
    "p:ppb": "graph_dup",
    "z:zb": "graph_overhead_custom",
    "p:pzb": "new_graph_custom",
    "p:pz": "backend_reg_dev_get backend_alloc_buffer",
    "p:ps": "backend_dev_init backend_reg_get_proc_address",
    "p:pi": "graph_node",
    "-:pi": "backend_buffer_set_usage",
    "-:pp": "backend_tensor_copy build_forward_expand log_set",
    "b:pp": "backend_supports_op backend_sched_reserve backend_sched_alloc_graph",
    "i:pp": "backend_sched_graph_compute",
    "i:ppp": "backend_tensor_alloc",
    "-:ppzz": "backend_tensor_set backend_tensor_get",
    "p:pillll": "new_tensor_4d",
    "p:pp": "backend_sched_get_tensor_backend backend_alloc_ctx_tensors "
    "soft_max sigmoid softplus sqrt sqr relu sum_rows cont",
    "p:ppp": "add mul div mul_mat get_rows swiglu_split geglu_split",
    "p:pppp": "mul_mat_id add_id set_rows",
    "p:ppi": "argsort_top_k",
    "p:ppf": "scale fill",
    "p:ppff": "clamp",
    "p:pppf": "swiglu_clamp",
    "p:pppff": "swiglu_oai",
    "p:ppllll": "reshape_4d repeat_4d",
    "p:ppllzz": "view_2d",
    "p:pplllzzz": "view_3d",
}
_NOT_IN_OLDER_BUILDS = {"swiglu_clamp"}


def find_libraries(folder: Path | None = None, backend: str = "vulkan") -> list[Path]:
    """The base library and the backend: in `folder`, else in $VKLAB_GGML_DIR, else in this environment or the system.

    A CPU backend may come in several files, one for each set of instructions. They are all returned.
    """
    given = folder or os.environ.get("VKLAB_GGML_DIR")
    roots = [check_path("folder", given)] if given else [Path(sys.prefix), Path("/usr/local"), Path("/usr")]

    def libraries(places: list[str], name: str) -> list[Path]:
        patterns = [f"{place}/{file.format(name)}" for place in places for file in _FILES]
        found = (
            [path.absolute() for path in sorted(root.glob(each)) if path.exists()]
            for root in roots
            for each in patterns
        )
        return next(filter(None, found), [])

    if not (bases := libraries(_BASE_PLACES, "ggml-base")):
        raise Unsupported(f"The ggml peer needs libggml-base, which is not in {roots[0]}. {_HOW_TO_GET}")
    roots, name = [bases[0].parent], f"ggml-{backend}"
    if not (backends := libraries(_BACKEND_PLACES, name)[:1] or libraries(_BACKEND_PLACES, f"{name}-*")):
        how = f"Build llama.cpp with -DGGML_{backend.upper()}=ON."
        raise Unsupported(f"The ggml peer needs lib{name}, which is not in {roots[0]}. {how}")
    return [bases[0], *backends]


def find_cpu_libraries(base: Path) -> list[Path]:
    """The CPU backend beside the library `base`. ggml's scheduler needs one, even if it gives it no work."""
    return find_libraries(base.parent, "cpu")[1:]


def _score(backend: ctypes.CDLL) -> int:
    """How well it suits this processor."""
    return backend.ggml_backend_score() if hasattr(backend, "ggml_backend_score") else 1


class Library:
    """ggml's functions as attributes, without their prefix. A process can hold only one build.

    Attributes:
        features: What the backend has logged of its device, such as "fp16: 1, matrix cores: KHR_coopmat".
    """

    def __init__(self, paths: Sequence[Path], backend: str = "vulkan") -> None:
        try:
            base, *backends = (ctypes.CDLL(str(path)) for path in paths)  # base first, or the search path supplies one
            for signature, names in _SIGNATURES.items():
                result, arguments = signature.split(":")
                for name in names.split():
                    if name in _NOT_IN_OLDER_BUILDS and not hasattr(base, f"ggml_{name}"):
                        continue
                    function = base[f"ggml_{name}"]
                    function.restype, function.argtypes = _C_TYPES[result], [_C_TYPES[code] for code in arguments]
                    setattr(self, name, function)
            chosen = max(backends, key=_score)
            self.backend_reg = chosen[f"ggml_backend_{BACKENDS[backend]}_reg"]
            self.backend_reg.restype = ctypes.c_void_p
            cpu = max((ctypes.CDLL(str(path)) for path in find_cpu_libraries(paths[0])), key=_score)
            self.backend_cpu_init = cpu["ggml_backend_cpu_init"]
            self.backend_cpu_init.restype = ctypes.c_void_p
        except (OSError, AttributeError) as error:
            raise Unsupported(f"ggml in {paths[0].parent} cannot be used: {error}. {_HOW_TO_GET}") from None
        # A DLL does not show what it imports, and takes the base library that is loaded already.
        entries = base.ggml_init, *(getattr(each, "ggml_init", base.ggml_init) for each in (chosen, cpu))
        if len({ctypes.cast(entry, ctypes.c_void_p).value for entry in entries}) > 1:
            raise Unsupported(f"A backend in {paths[1].parent} belongs to another build than {paths[0]}. {_HOW_TO_GET}")
        self.features = ""
        self._logger = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(self._log)
        self.log_set(self._logger, None)

    def _log(self, level: int, message: bytes, _: object) -> None:
        text = message.decode(errors="replace")
        if " | " in text and not self.features:
            self.features = ", ".join(text.strip().split(" | ")[1:])
        elif level != _DEBUG:
            print(text, end="", file=sys.stderr)

    def describe(self) -> str:
        return f"{self.version().decode()} ({self.commit().decode()})"

    def write(self, tensor: Tensor, data: np.ndarray) -> None:
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        for start in range(0, raw.size, _UPLOAD_BYTES):
            piece = raw[start : start + _UPLOAD_BYTES]
            self.backend_tensor_set(tensor, piece.ctypes.data, start, piece.size)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"ggml_{name} has no declared signature")


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Always four axes."""
    return tuple(_TensorHead.from_address(tensor).sizes)[::-1]


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(_TensorHead.from_address(tensor).strides)[::-1]


def _sizes(shape: Sequence[int]) -> list[int]:
    return [*reversed(shape), 1, 1, 1][:4]


class Context:
    """Room for some tensors, whose host and device memory is freed with `owner`. ggml's operations are its methods."""

    def __init__(self, ggml: Library, backends: Sequence[int], owner: ExitStack, tensors: int) -> None:
        """The first of `backends` does all the work. The last is the CPU's."""
        self._ggml, self._backend, self._owner = ggml, backends[0], owner
        self._backends = backends
        self._capacity = tensors
        size = tensors * ggml.tensor_overhead() + 2 * ggml.graph_overhead_custom(tensors, False)
        self._handle = ggml.init(_InitParams(size, None, True))
        owner.callback(ggml.free, self._handle)
        self._graph = ggml.new_graph_custom(self._handle, tensors, False)
        self._contents: list[tuple[Tensor, np.ndarray]] = []

    def __getattr__(self, operation: str) -> Callable[..., Tensor]:
        return partial(getattr(self._ggml, operation), self._handle)

    def reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        return self.reshape_4d(tensor, *_sizes(shape))

    def after(self, earlier: Tensor | None, tensor: Tensor) -> Tensor:
        """A view of `tensor` that depends on `earlier`, so that graph_optimize does not interleave independent steps.

        No operation gives a dependency for free, so `earlier` becomes a second source of the view, which nothing reads.
        """
        view = self.reshape(tensor, *shape_of(tensor))
        sources = _TensorHead.from_address(view).sources
        if sources[0] != tensor:
            raise Unsupported("this build of ggml lays out its tensors in a way that vklab does not know")
        sources[1] = earlier
        return view

    def constant(self, values: Quantized | np.ndarray) -> Tensor:
        """A tensor that `upload` will fill. An array becomes float32, unless it is int32."""
        if isinstance(values, Quantized):
            type, data = GGML_FORMATS[values.format].ggml_type, values.raw
        elif values.dtype == np.int32:
            type, data = GGMLType.I32, values
        else:
            type, data = GGMLType.F32, values.astype(np.float32, copy=False)
        tensor = self.new_tensor_4d(type, *_sizes(values.shape))
        self._contents.append((tensor, data))
        return tensor

    def upload(self) -> None:
        """Put the constants on the device."""
        buffer = self._own(self._ggml.backend_alloc_ctx_tensors(self._handle, self._backend))
        self._ggml.backend_buffer_set_usage(buffer, _USAGE_WEIGHTS)
        written: dict[int, Tensor] = {}  # by the id of the data: further copies of it are made on the device
        for tensor, data in self._contents:
            if (first := written.setdefault(id(data), tensor)) == tensor:
                self._ggml.write(tensor, data)
            else:
                self._ggml.backend_tensor_copy(first, tensor)
        self._contents.clear()

    def append(self, tensor: Tensor) -> Tensor:
        """Add to the graph whatever `tensor` still needs. The order decides what the backend can fuse."""
        self._ggml.build_forward_expand(self._graph, tensor)
        return tensor

    def keep(self, tensor: Tensor) -> Tensor:
        """Mark as an output, whose memory is never reused."""
        self._ggml.set_output(tensor)
        return tensor

    def pin(self, view: Tensor) -> None:
        """Keep a sort's result by adding a view that nothing reads. `keep` would stop the sort from being fused."""
        self.append(self.view_2d(view, 1, 1, 4, 0))

    def allocate(self) -> None:
        """Hand the graph to ggml's scheduler, which lets the backend optimize it and gives it scratch memory."""
        ggml = self._ggml
        self._check_support()
        backends = (ctypes.c_void_p * len(self._backends))(*self._backends)
        self._scheduler = ggml.backend_sched_new(backends, None, len(backends), self._capacity, False, True)
        self._owner.callback(ggml.backend_sched_free, self._scheduler)
        # Each of the two calls reorders the graph that it gets, and both must start from the same order.
        copy = ggml.graph_dup(self._handle, self._graph, False)
        is_reserved = ggml.backend_sched_reserve(self._scheduler, copy)
        if not (is_reserved and ggml.backend_sched_alloc_graph(self._scheduler, self._graph)):
            raise Unsupported("ggml cannot allocate the scratch memory for this batch on the device")
        for index in range(ggml.graph_n_nodes(self._graph)):
            node = ggml.graph_node(self._graph, index)
            if ggml.backend_sched_get_tensor_backend(self._scheduler, node) != self._backend:
                raise Unsupported(f"ggml's scheduler would run this {ggml.op_desc(node).decode()} on the CPU")

    def overlay(self, tensors: Sequence[Tensor]) -> None:
        """Put tensors of one size at one address, so that the backend must finish each before it starts the next."""
        buffer = self._own(self._ggml.backend_alloc_buffer(self._backend, self._ggml.nbytes(tensors[0])))
        for tensor in tensors:
            self._ggml.backend_tensor_alloc(buffer, tensor, self._ggml.backend_buffer_get_base(buffer))

    def compute(self) -> None:
        """Run the graph and wait for it: what llama.cpp does for each token while it reuses a graph."""
        if status := self._ggml.backend_sched_graph_compute(self._scheduler, self._graph):
            raise DeviceError(f"ggml failed to compute its graph, with status {status}")

    def read(self, tensor: Tensor, dtype: type) -> np.ndarray:
        """The contents, with four axes."""
        raw = np.empty(self._ggml.nbytes(tensor), np.uint8)
        self._ggml.backend_tensor_get(tensor, raw.ctypes.data, 0, raw.size)
        return np.ndarray(shape_of(tensor), dtype, raw, strides=strides_of(tensor)).copy()

    def _own(self, buffer: int | None) -> int:
        if not buffer:
            raise Unsupported("ggml cannot allocate these tensors on the device: they are too large")
        self._owner.callback(self._ggml.backend_buffer_free, buffer)
        return buffer

    def _check_support(self) -> None:
        for index in range(self._ggml.graph_n_nodes(self._graph)):
            node = self._ggml.graph_node(self._graph, index)
            if not self._ggml.backend_supports_op(self._backend, node):
                raise Unsupported(
                    f"ggml's backend does not support this {self._ggml.op_desc(node).decode()} on this device "
                    f"(result shape {list(shape_of(node))}): the format, or the size of a tensor, is beyond it"
                )
