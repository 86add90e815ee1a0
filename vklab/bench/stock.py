"""A workload on the device."""

from functools import cached_property

import numpy as np

from vklab.bench.points import CACHE_BYTES, Method, Point
from vklab.bench.workload import Workload
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.kernels import resident
from vklab.kernels.layout import ceil_div, repack
from vklab.moe import reference


class Stock:
    """Weights, routers and ids, with enough copies of the weights that a layer never finds them in the cache."""

    def __init__(self, device: Device, method: Method, workload: Workload) -> None:
        self.device, self.method, self.workload = device, method, workload

    def copies(self, size: int) -> int:
        if self.method.cache == "warm":
            return 1
        wanted = ceil_div(6 * CACHE_BYTES["gpu"], size)
        return max(1, min(wanted, self.method.layers, self.device.capabilities.memory_bytes // (4 * size)))

    @property
    def layer_copies(self) -> int:
        return self.copies(sum(resident.expert_sizes(self.workload.spec).values()))

    def layer_index(self, layer: int) -> int:
        """With a warm cache every layer is the first, so that it takes the same experts."""
        return layer if self.method.cache == "cold" else 0

    @cached_property
    def routers(self) -> list[resident.DeviceRouter]:
        return [resident.upload_router(self.device, self.workload.weights, each) for each in self.workload.routers]

    @cached_property
    def experts(self) -> list[resident.DeviceExperts]:
        first = resident.upload_experts(self.device, self.workload.weights)
        return [first, *(resident.duplicate_experts(self.device, first) for _ in range(self.layer_copies - 1))]

    @cached_property
    def matrices(self) -> list[Buffer]:
        first = self.device.upload(repack(self.workload.matrices))
        return [first, *(resident.duplicate(self.device, first) for _ in range(self.copies(first.size) - 1))]

    def product_case(self, point: Point) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """For mul_mat_id alone: x, the ids of each step, and the first step's right answer."""
        workload, spec = self.workload, point.spec
        logits = [workload.logits(point.tokens, self.layer_index(layer)) for layer in range(self.method.layers)]
        ids = [reference.choose(spec, each) for each in logits]
        x = workload.inputs(point.tokens)
        if not point.shared_input:
            x = np.random.default_rng(point.seed).standard_normal((point.tokens, spec.top_k, spec.d_model), np.float32)
        return x, ids, reference.mul_mat_id(workload.matrices, x, ids[0])
