"""ggml's backends, tensors and graphs as Python objects. Shapes are in numpy's order, the reverse of ggml's."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil
from gguf import GGMLQuantizationType

from vklab.errors import DeviceError, Unsupported
from vklab.llamacpp.library import InitParams, Library, TensorStruct
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import Quantized

Tensor = int  # the address of a ggml_tensor

_UPLOAD_BYTES = 64 << 20  # ggml keeps a staging buffer as large as the largest upload
_BUFFER_USAGE_WEIGHTS = 1


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Always four axes."""
    return tuple(reversed(TensorStruct.from_address(tensor).sizes))


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """In bytes, for the same four axes."""
    return tuple(reversed(TensorStruct.from_address(tensor).strides))


def _ggml_sizes(shape: Sequence[int]) -> list[int]:
    return [*reversed(shape), 1, 1, 1][:4]


class Backend:
    """A started backend, on the one device that it is allowed to see.

    Attributes:
        handles: Its own and then, unless it is that itself, the CPU backend's. The scheduler wants that one last.
        holds_data: False for a device that only compiles. Then nothing is written to it.
    """

    def __init__(self, ggml: Library, kind: str) -> None:
        self.ggml = ggml
        self.kind = kind
        self.holds_data = True

        registry = ggml.registry()
        device = self._only_device(registry)
        self.device_name = ggml.backend_dev_description(device).decode()
        self.handle = ggml.backend_dev_init(device, None)
        if not self.handle:
            raise Unsupported(f"ggml cannot start its {kind} backend on {self.device_name}")
        self.handles = [self.handle] if kind == "cpu" else [self.handle, ggml.cpu_init()]

        set_threads = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads")
        if set_threads:
            cores = psutil.cpu_count(logical=False) or 1
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(set_threads)(self.handle, cores)

    def write(self, tensor: Tensor, data: np.ndarray) -> None:
        if not self.holds_data:
            return
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        for start in range(0, raw.size, _UPLOAD_BYTES):
            piece = raw[start : start + _UPLOAD_BYTES]
            self.ggml.backend_tensor_set(tensor, piece.ctypes.data, start, piece.size)

    def read(self, tensor: Tensor, dtype: type) -> np.ndarray:
        """The contents, with four axes."""
        raw = np.empty(self.ggml.nbytes(tensor), np.uint8)
        self.ggml.backend_tensor_get(tensor, raw.ctypes.data, 0, raw.size)
        return np.ndarray(shape_of(tensor), dtype, raw, strides=strides_of(tensor)).copy()

    def _only_device(self, registry: int | None) -> int:
        count = self.ggml.backend_reg_dev_count(registry) if registry else 0
        if count == 1:
            return self.ggml.backend_reg_dev_get(registry, 0)
        message = f"ggml's {self.kind} backend finds {count} devices."
        if count > 1:
            prefix = "GGML_VK" if self.kind == "vulkan" else self.kind.upper()
            message += f" Choose one with {prefix}_VISIBLE_DEVICES in its env."
        raise Unsupported(message)


class _Context:
    """A ggml_context with room for `capacity` tensors. Its memory, on host and device, is freed with `owner`."""

    def __init__(self, backend: Backend, owner: ExitStack, capacity: int, extra_bytes: int = 0) -> None:
        self._backend = backend
        self._ggml = backend.ggml
        self._owner = owner
        size = capacity * self._ggml.tensor_overhead() + extra_bytes
        self._context = self._ggml.init(InitParams(mem_size=size, mem_buffer=None, no_alloc=True))
        owner.callback(self._ggml.free, self._context)

    def _own(self, buffer: int | None) -> int:
        if not buffer:
            raise Unsupported("ggml cannot allocate these tensors on the device: they are too large")
        self._owner.callback(self._ggml.backend_buffer_free, buffer)
        return buffer


class TensorStore(_Context):
    """Weights or inputs, in a buffer of their own that no run of a graph overwrites."""

    def __init__(self, backend: Backend, owner: ExitStack, capacity: int) -> None:
        super().__init__(backend, owner, capacity)
        self._pending: list[tuple[Tensor, np.ndarray]] = []

    def add(self, values: Quantized | np.ndarray) -> Tensor:
        """A tensor that `upload` will fill. An array becomes float32, unless it is int32."""
        if isinstance(values, Quantized):
            ggml_type = GGML_FORMATS[values.format].ggml_type
            data = values.raw
        elif values.dtype == np.int32:
            ggml_type = GGMLQuantizationType.I32
            data = values
        else:
            ggml_type = GGMLQuantizationType.F32
            data = values.astype(np.float32, copy=False)
        tensor = self._ggml.new_tensor_4d(self._context, ggml_type, *_ggml_sizes(values.shape))
        self._pending.append((tensor, data))
        return tensor

    def add_optional(self, values: np.ndarray | None) -> Tensor | None:
        return None if values is None else self.add(values)

    def upload(self) -> None:
        """Put the tensors on the device. An array that was added several times is sent once, and copied there."""
        if not self._pending:
            return
        buffer = self._own(self._ggml.backend_alloc_ctx_tensors(self._context, self._backend.handle))
        self._ggml.backend_buffer_set_usage(buffer, _BUFFER_USAGE_WEIGHTS)
        written: dict[int, Tensor] = {}  # by the id of the array
        for tensor, data in self._pending:
            if id(data) in written:
                self._ggml.backend_tensor_copy(written[id(data)], tensor)
            else:
                self._backend.write(tensor, data)
                written[id(data)] = tensor
        self._pending.clear()


class Graph(_Context):
    """A graph of at most `capacity` tensors, counting those that it only reads.

    ggml's operations are its methods, as in `graph.mul_mat(w, x)`. `append` their results, `schedule` the graph once,
    and then `compute` it any number of times.
    """

    def __init__(self, backend: Backend, owner: ExitStack, capacity: int) -> None:
        graph_bytes = backend.ggml.graph_overhead_custom(capacity, False)
        super().__init__(backend, owner, capacity, extra_bytes=2 * graph_bytes)  # `schedule` makes a copy
        self._capacity = capacity
        self._graph = self._ggml.new_graph_custom(self._context, capacity, False)
        self._scheduler: int | None = None

    def __getattr__(self, operation: str) -> Callable[..., Tensor]:
        return partial(getattr(self._ggml, operation), self._context)

    def reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        return self.reshape_4d(tensor, *_ggml_sizes(shape))

    def repeat(self, tensor: Tensor, *shape: int) -> Tensor:
        return self.repeat_4d(tensor, *_ggml_sizes(shape))

    def after(self, earlier: Tensor | None, tensor: Tensor) -> Tensor:
        """A view of `tensor` that depends on `earlier`, so that graph_optimize does not interleave independent steps.

        No operation gives a dependency for free, so `earlier` becomes a second source of the view, which nothing reads.
        """
        view = self.reshape(tensor, *shape_of(tensor))
        sources = TensorStruct.from_address(view).sources
        if sources[0] != tensor:
            raise Unsupported("this build of ggml lays out its tensors in a way that vklab does not know")
        sources[1] = earlier
        return view

    def append(self, tensor: Tensor) -> Tensor:
        """Add to the graph whatever `tensor` still needs. The order decides what the backend can fuse."""
        self._ggml.build_forward_expand(self._graph, tensor)
        return tensor

    def keep(self, tensor: Tensor) -> None:
        """Mark a tensor as an output, whose memory is never reused."""
        self._ggml.set_output(tensor)

    def keep_ids(self, ids: Tensor) -> None:
        """Keep the result of a top-k, by adding a view of it that nothing reads. `keep` would prevent its fusion."""
        self.append(self.view_2d(ids, 1, 1, 4, 0))

    def overlay(self, tensors: Sequence[Tensor]) -> None:
        """Put tensors of one size at one address, so that the backend must finish each before it starts the next."""
        buffer = self._own(self._ggml.backend_alloc_buffer(self._backend.handle, self._ggml.nbytes(tensors[0])))
        for tensor in tensors:
            self._ggml.backend_tensor_alloc(buffer, tensor, self._ggml.backend_buffer_get_base(buffer))

    def schedule(self) -> None:
        """Hand the graph to ggml's scheduler, which runs the backend's graph_optimize and allocates scratch memory."""
        ggml = self._ggml
        for node in self._nodes():
            if not ggml.backend_supports_op(self._backend.handle, node):
                raise Unsupported(
                    f"ggml's backend does not support this {ggml.op_desc(node).decode()} on this device "
                    f"(result shape {list(shape_of(node))}): the format, or the size of a tensor, is beyond it"
                )

        backends = (ctypes.c_void_p * len(self._backend.handles))(*self._backend.handles)
        is_parallel, offloads_ops = False, True  # llama.cpp's settings for one GPU
        self._scheduler = ggml.backend_sched_new(
            backends, None, len(backends), self._capacity, is_parallel, offloads_ops
        )
        self._owner.callback(ggml.backend_sched_free, self._scheduler)

        # Reserving reorders the graph that it is given, and allocating must start from the same order.
        copy = ggml.graph_dup(self._context, self._graph, False)
        is_reserved = ggml.backend_sched_reserve(self._scheduler, copy)
        if not (is_reserved and ggml.backend_sched_alloc_graph(self._scheduler, self._graph)):
            raise Unsupported("ggml cannot allocate the scratch memory for this batch on the device")

        for node in self._nodes():
            if ggml.backend_sched_get_tensor_backend(self._scheduler, node) != self._backend.handle:
                raise Unsupported(f"ggml's scheduler would run this {ggml.op_desc(node).decode()} on the CPU")

    def compute(self) -> None:
        """Run the graph and wait for it, as llama.cpp does for each token while it reuses a graph."""
        status = self._ggml.backend_sched_graph_compute(self._scheduler, self._graph)
        if status:
            raise DeviceError(f"ggml failed to compute its graph, with status {status}")

    def _nodes(self) -> list[Tensor]:
        return [self._ggml.graph_node(self._graph, index) for index in range(self._ggml.graph_n_nodes(self._graph))]
