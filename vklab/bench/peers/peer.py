"""The caller's side of a peer. The engine itself lives in a child process, which a failed assertion may end."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from vklab.arguments import check_array, check_choice, check_int
from vklab.bench.child import Child
from vklab.bench.peers.engine import Engine
from vklab.bench.peers.ggml_engine import GgmlEngine
from vklab.bench.peers.ggml_library import find_libraries
from vklab.errors import Unsupported
from vklab.moe.quantized import Quantized
from vklab.moe.spec import MAX_TOKENS
from vklab.moe.weights import LayerWeights

_MAX_STEPS = 4096  # layers in a chain, and copies of the weights
_MAX_DEVICES = 16


class Peer:
    """Another implementation, ready to be timed: load weights, prepare a batch, then run. Made by `open_peer`.

    Ctrl-C during a call closes the peer.

    Attributes:
        description: The library's version and the device.
        variant: How the prepared batch is computed.
    """

    def __init__(self, child: Child) -> None:
        self._child = child
        self._d_model: int | None = None  # of the loaded layer
        self._matrices_shape: tuple[int, int, int] | None = None
        self.description: str = child.call("describe")
        self.variant = ""

    @property
    def alive(self) -> bool:
        return self._child.alive

    def load_layer(self, weights: LayerWeights, routers: Sequence[np.ndarray], copies: int) -> None:
        """Upload a chain, in place of whatever was loaded. Layer i uses `routers[i]` and weight copy `i % copies`."""
        shape = weights.spec.experts, weights.spec.d_model
        check_int("the number of routers", len(routers), 1, _MAX_STEPS)
        if any(np.shape(router) != shape for router in routers):
            raise ValueError(f"each of routers must have shape {list(shape)}")
        routers = [np.ascontiguousarray(router, np.float32) for router in routers]
        self._load("load_layer", weights, routers, min(check_int("copies", copies, 1, _MAX_STEPS), len(routers)))
        self._d_model = weights.spec.d_model

    def prepare_layer(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Build the chain of `x += moe(x)` for this batch.

        Returns:
            From a run of that very chain, the first layer's output [tokens, d_model], residual included, and its
            ids [tokens, top_k].
        """
        if self._d_model is None:
            raise RuntimeError("prepare_layer needs load_layer first")
        x = _check_input(x, self._d_model, ("tokens", "d_model"))
        y, ids, self.variant = self._child.call("prepare_layer", x)
        return y, ids

    def load_mul_mat_id(self, matrices: Quantized, copies: int) -> None:
        """Upload copies of the matrices, in place of whatever was loaded. Only ggml has this operation."""
        self._load("load_mul_mat_id", matrices, check_int("copies", copies, 1, _MAX_STEPS))
        self._matrices_shape = matrices.shape

    def prepare_mul_mat_id(self, x: np.ndarray, ids: Sequence[np.ndarray]) -> np.ndarray:
        """Build steps that run one after another. Step i uses `ids[i]` and copy `i % copies`.

        x is [tokens, cols] or [tokens, top_k, cols]. Returns step 0's result, [tokens, top_k, rows].
        """
        if self._matrices_shape is None:
            raise RuntimeError("prepare_mul_mat_id needs load_mul_mat_id first")
        experts, _, cols = self._matrices_shape
        x = _check_input(x, cols, ("tokens", "cols"), ("tokens", "top_k", "cols"))
        check_int("the number of ids", len(ids), 1, _MAX_STEPS)
        steps = check_array("ids", ids, ("steps", "tokens", "top_k"), integer=True)
        if steps.shape[1 : x.ndim] != x.shape[:-1]:
            raise ValueError(f"ids of shape {list(steps.shape[1:])} do not fit x of shape {list(x.shape)}")
        check_int("the top_k of ids", steps.shape[2], 1, experts)
        if steps.min() < 0 or steps.max() >= experts:
            raise ValueError(f"ids must be from 0 to {experts - 1}, not {steps.min()} to {steps.max()}")
        y, self.variant = self._child.call("prepare_mul_mat_id", x, steps.astype(np.int32))
        return y

    def run(self, repeats: int = 1) -> list[float]:
        """The wall seconds of each whole submission, clocked in the child around computing and waiting alone."""
        return self._child.call("run", check_int("repeats", repeats, 1, 1_000_000))

    def close(self) -> None:
        self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, method: str, *args: object) -> None:
        self._d_model, self._matrices_shape, self.variant = None, None, ""
        self._child.call(method, *args)


def _check_input(x: np.ndarray, width: int, *layouts: tuple[str, ...]) -> np.ndarray:
    x = check_array("x", x, *layouts)
    check_int("the tokens of x", len(x), 1, MAX_TOKENS)
    if x.shape[-1] != width:
        raise ValueError(f"x must have {width} columns, not {x.shape[-1]}")
    return np.ascontiguousarray(x, np.float32)


def open_peer(engine: str, device_name: str, folder: Path | None = None) -> Peer:
    """Start "ggml" or "torch" on the first device with this Vulkan `deviceName`, or raise Unsupported.

    ggml's libraries come from `folder`, else from $VKLAB_GGML_DIR, else from this environment's lib folder.
    """
    check_choice("engine", engine, ("ggml", "torch"))
    if engine == "ggml":
        folder = Path(folder or os.environ.get("VKLAB_GGML_DIR") or Path(sys.prefix, "lib"))
        return Peer(_start_ggml(folder.expanduser(), device_name))
    if folder is not None:
        raise ValueError("folder is for the ggml engine only")
    return Peer(Child(_torch_engine, device_name))


def _start_ggml(folder: Path, device_name: str) -> Child:
    """ggml picks its devices once a process, by index, and passes over lavapipe unless told: offer each in turn."""
    libraries, others = find_libraries(folder), []
    for index in range(_MAX_DEVICES):
        child = Child(GgmlEngine, libraries, env={"GGML_VK_VISIBLE_DEVICES": str(index), "GGML_NO_BACKTRACE": "1"})
        if (name := child.call("device_name")) == device_name:
            return child
        child.close()
        if name is None:
            break
        others.append(repr(name))
    raise Unsupported(f"ggml has no Vulkan device named {device_name!r}; it found {', '.join(others) or 'none'}")


def _torch_engine(device_name: str) -> Engine:
    """Runs in the child, so that only the child imports torch."""
    try:
        from vklab.bench.peers.torch_engine import TorchEngine
    except (ImportError, OSError) as error:
        raise Unsupported(f"The torch peer needs PyTorch with CUDA: `pip install torch` ({error})") from None
    return TorchEngine(device_name)
