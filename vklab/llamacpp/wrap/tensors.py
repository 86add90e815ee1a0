"""ggml inside the wrapped program: its functions, and its tensors and graphs as structs.

A user's build has no headers, so the structs are declared here. `RunningGgml` verifies them against the running build.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from vklab.errors import Unsupported
from vklab.llamacpp.graph import Graph, Tensor
from vklab.llamacpp.library import InitParams, Library

OUTPUT_FLAG = 2
_BUFFER_USAGE_WEIGHTS = 1
_ALIGNMENT = 16  # of every tensor's address
_ADDRESSES = 1 << 52  # as many as Linux gives a process unasked
_FORMAT_NAMES = {each.value: each.name.lower() for each in GGMLQuantizationType}


class Node(ctypes.Structure):
    """`struct ggml_tensor`. Sizes and strides have the fastest axis first."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_uint64),
        ("sizes", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("sources", c_uint64 * 10),
        ("view_source", c_uint64),
        ("view_offset", c_size_t),
        ("data", c_uint64),
        ("name", c_char * 64),
    )

    @property
    def address(self) -> Tensor:
        return ctypes.addressof(self)

    @property
    def format(self) -> str:
        return _FORMAT_NAMES.get(self.type, f"ggml type {self.type}")

    def source(self, index: int) -> "Node":
        return Node.from_address(self.sources[index])

    def float_param(self, index: int) -> float:
        return float(np.int32(self.op_params[index]).view(np.float32))


class GraphStruct(ctypes.Structure):
    """The start of `struct ggml_cgraph`."""

    _fields_ = (("capacity", c_int), ("node_count", c_int), ("leaf_count", c_int), ("nodes", c_uint64))

    def node_addresses(self) -> np.ndarray:
        """The graph's own array, not a copy."""
        return np.frombuffer((c_int64 * self.node_count).from_address(self.nodes), np.int64)


def _fields_everywhere() -> dict[str, np.ndarray]:
    """For each field of `Node`, a view of all memory: row n is that of a tensor at (n + 1) × the alignment."""
    first = np.frombuffer((c_char * ctypes.sizeof(Node)).from_address(_ALIGNMENT), np.dtype(Node))
    nodes = np.lib.stride_tricks.as_strided(first, (_ADDRESSES // _ALIGNMENT,), (_ALIGNMENT,))
    return {name: nodes[name] for name, *_ in Node._fields_}


class NodeTable:
    """Many tensors at once, for numpy. `table[field]` has a row for each, and may be assigned to."""

    _fields = _fields_everywhere()  # only the rows of real tensors may be touched

    def __init__(self, addresses: np.ndarray) -> None:
        self._rows = addresses // _ALIGNMENT - 1

    def __getitem__(self, field: str) -> np.ndarray:
        return self._fields[field][self._rows]

    def __setitem__(self, field: str, values: Any) -> None:
        self._fields[field][self._rows] = values


# Beyond those that `Library` declares.
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "get_name": (c_char_p, [c_void_p]),
    "set_name": (c_void_p, [c_void_p, c_char_p]),
    "get_data": (c_void_p, [c_void_p]),
    "graph_nodes": (c_void_p, [c_void_p]),
    "get_first_tensor": (c_void_p, [c_void_p]),
    "get_next_tensor": (c_void_p, [c_void_p, c_void_p]),
    "backend_buft_name": (c_char_p, [c_void_p]),
    "backend_buffer_get_size": (c_size_t, [c_void_p]),
    "backend_buffer_get_type": (c_void_p, [c_void_p]),
    "backend_buffer_get_usage": (c_int, [c_void_p]),
    "backend_buffer_is_host": (c_bool, [c_void_p]),
    "backend_get_default_buffer_type": (c_void_p, [c_void_p]),
    "backend_sched_get_n_backends": (c_int, [c_void_p]),
    "backend_sched_get_backend": (c_void_p, [c_void_p, c_int]),
    "backend_sched_set_tensor_backend": (None, [c_void_p, c_void_p, c_void_p]),
}


class RunningGgml(Library):
    """The build that this process has loaded.

    Attributes:
        glu_op: The number of the op that marks a replaced block. Such numbers change from build to build.
        glu_kind: Its first parameter, for swiglu_oai.
    """

    def __init__(self) -> None:
        process = ctypes.CDLL(None)
        try:
            self._declare_functions(process)
            for name, (result, arguments) in _FUNCTIONS.items():
                setattr(self, name, ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", process)))
        except AttributeError as error:
            raise Unsupported(f"This build of ggml cannot be wrapped: {error}") from None
        self._verify_layout()

    def op_of(self, node: Node) -> str:
        """Such as "ADD". For a unary op or a GLU it is the kind, such as "SIGMOID" or "SWIGLU"."""
        return self.op_desc(node.address).decode()

    def is_weight(self, node: Node) -> bool:
        return bool(node.buffer and node.data) and self.backend_buffer_get_usage(node.buffer) == _BUFFER_USAGE_WEIGHTS

    def tensors_of(self, context: int) -> Iterator[Node]:
        address = self.get_first_tensor(context)
        while address:
            yield Node.from_address(address)
            address = self.get_next_tensor(context, address)

    def read(self, node: Node) -> np.ndarray:
        """A tensor's bytes."""
        data = np.empty(self.nbytes(node.address), np.uint8)
        self.backend_tensor_get(node.address, data.ctypes.data, 0, data.size)
        return data

    @contextmanager
    def sketch(self, capacity: int, holds_data: bool = False) -> Iterator["Sketch"]:
        size_bytes = capacity * self.tensor_overhead() + self.graph_overhead_custom(capacity, False)
        context = self.init(InitParams(size_bytes, None, not holds_data))
        try:
            yield Sketch(self, context)
        finally:
            self.free(context)

    def _verify_layout(self) -> None:
        """Builds a small graph through ggml's functions, and looks for each value where the structs above have it."""
        with self.sketch(capacity=16, holds_data=True) as sketch:
            whole = sketch.new_tensor_4d(GGMLQuantizationType.F16, 8, 3, 1, 1)
            view = Node.from_address(sketch.view_2d(whole, 4, 2, 16, 16))
            other = sketch.new_tensor_4d(GGMLQuantizationType.F16, 4, 2, 1, 1)
            glu = Node.from_address(sketch.swiglu_oai(view.address, other, 1.5, 2.5))
            self.set_name(glu.address, b"probe")
            self.set_output(glu.address)
            graph = sketch.new_graph_custom(16, False)
            self.build_forward_expand(graph, glu.address)
            graph_struct = GraphStruct.from_address(graph)
            is_known = (
                view.format == "f16"
                and (view.sizes[:], view.strides[:2]) == ([4, 2, 1, 1], [2, 16])
                and (view.view_source, view.view_offset, view.data) == (whole, 16, self.get_data(view.address))
                and glu.sources[:3] == [view.address, other, 0]
                and (glu.float_param(2), glu.float_param(3)) == (1.5, 2.5)
                and glu.flags & OUTPUT_FLAG
                and glu.name == b"probe"
                and glu.address % _ALIGNMENT == 0
                and (graph_struct.node_count, graph_struct.nodes)
                == (self.graph_n_nodes(graph), self.graph_nodes(graph))
            )
            if not is_known:
                raise Unsupported(f"ggml {self.describe()} lays out its tensors in a way that vklab does not know.")
            self.glu_op: int = glu.op
            self.glu_kind: int = glu.op_params[0]


class Sketch(Graph):
    """Tensors that are made only to be looked at. Those that they read are not touched."""

    def __init__(self, ggml: Library, context: int) -> None:
        self._ggml = ggml
        self._context = context

    def append(self, tensor: Tensor) -> Tensor:
        return tensor

    def keep(self, tensor: Tensor) -> None:
        pass
