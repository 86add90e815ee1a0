"""An open device: arrays on it, and shaders dispatched on those."""

import copy
import math
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from vklab.arguments import as_array, check_choice, check_int
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.gpu.adapters import Adapter, adapters
from vklab.gpu.array import DeviceArray, convert, default_dtype, dtype_for_block, read, write
from vklab.gpu.binding import refuse_if_forked
from vklab.gpu.buffer import Buffer
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.fragments import derive_order
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.program import Program
from vklab.gpu.reflection import Block, reflect
from vklab.gpu.shader import Shader, compile_shader, read_source
from vklab.gpu.steps import Dispatch, Fill, check_one_value

_PREFERENCE = ("discrete", "integrated", "virtual", "other", "cpu")


class Device(LogicalDevice):
    """A Vulkan device, from `open_device`. `name`, `capabilities`, `array`, `empty` and `dispatch` are public."""

    def __init__(self, index: int, validate: bool) -> None:
        super().__init__(adapters(validate)[index], validate)
        self.index = index
        if self.capabilities.why_no_matrices != Capabilities.why_no_matrices:
            warnings.warn(
                f"{self.name} runs without its matrix units: {self.capabilities.why_no_matrices}.", stacklevel=3
            )
        if (16, 8, 16) in self.capabilities.matrix_shapes and self.capabilities.subgroup_size == 32:
            found = self.upload(np.zeros((32, 16), np.uint32))
            probe = Dispatch("probe", Shader("probes/fragment_order.comp"), 1, {"Found": found, "WORKGROUP": 32}, 32)
            Program(self, [probe]).run()
            order = derive_order(self.read(found, np.uint32).reshape(32, 16))
            self.capabilities = replace(self.capabilities, fragment_order=order)

    def __repr__(self) -> str:
        return f"<Device {self.capabilities.label}; {self.capabilities.driver}{'; validated' * self.validate}>"

    def array(self, values: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
        """Copy values to the device. Unless `dtype` is given, 64-bit numbers become 32-bit ones, as GLSL expects."""
        array = as_array("values", values)
        result = self._new_array(array.shape, default_dtype(array.dtype) if dtype is None else dtype)
        write(self, result.buffer, convert("values", array, result.dtype))
        return result

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> DeviceArray:
        """An array for a shader to write. Every bit starts as 1, which is NaN or −1, so that a gap shows."""
        result = self._new_array(shape if isinstance(shape, Sequence) else [shape], dtype)
        Program(self, [Fill(result.buffer)]).run()
        return result

    def dispatch(
        self, glsl: FilePath, grid: int | Sequence[int], /, *, subgroup_size: int | None = None, **values: Any
    ) -> None:
        """Run a compute shader, given as text or a path, on a grid of one to three workgroup counts, and wait.

        `values` gives storage blocks, push constants and specialization constants by their names in the GLSL. A block
        takes a device array or, if it is `readonly`, any array. The shader runs in this process, unguarded: if it hangs
        or crashes, so does Python.
        """
        shader, counts = Shader.of(read_source("glsl", glsl)), check_grid(grid)
        if subgroup_size is not None:
            check_choice("subgroup_size", subgroup_size, self.capabilities.native_subgroup_sizes)
        interface = reflect(compile_shader(shader))
        for names in interface.blocks_by_binding().values():
            given = [name for name in names if name in values]
            if given:
                check_one_value(given, values)
                blocks = [interface.buffers[name] for name in names]
                values |= dict.fromkeys(given, self._buffer_for(given[0], values[given[0]], blocks))
        for name, value in values.items():
            if isinstance(value, DeviceArray):  # for a push constant, which gets its address
                values[name] = value.buffer_on(name, self)
        Program(self, [Dispatch("dispatch", shader, counts, values, subgroup_size)]).run()

    def _buffer_for(self, name: str, value: Any, blocks: list[Block]) -> Buffer:
        """The buffer that holds `value` in the element type of the blocks on one binding."""
        codes = {code for block in blocks for code in block.codes}
        if isinstance(value, DeviceArray):
            if codes != {"I"} and dtype_for_block(name, value.dtype, codes) != value.dtype:
                wanted = dtype_for_block(name, value.dtype, codes)
                raise TypeError(f"{name} holds {wanted}, but its device array has {value.dtype}; give dtype='{wanted}'")
            return value.buffer_on(name, self)
        if any(block.is_writable for block in blocks):
            raise TypeError(f"{name} is not readonly, so it needs an array from device.array or device.empty")
        array = as_array(name, value)
        dtype = dtype_for_block(name, array.dtype, codes)
        return self.array(convert(name, array, dtype), dtype).buffer

    def _new_array(self, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
        shape, dtype = tuple(check_int("each of shape", size, 0, 1 << 62) for size in shape), np.dtype(dtype)
        if dtype.kind not in "iuf" or not dtype.isnative:
            raise TypeError(f"a device array holds integers or floats, not {dtype}")
        size = 4 * max(1, -(-math.prod(shape) * dtype.itemsize // 4))  # in whole words
        self.check_fits({"The array": size}, advice="Split it.")
        return DeviceArray(self, self.allocate(size), shape, dtype)

    def claiming(self, **capabilities: Any) -> Self:
        """A second view of this device that claims other capabilities, to try limits that the hardware lacks."""
        view = copy.copy(self)
        view.capabilities = replace(self.capabilities, **capabilities)
        return view

    def check_fits(
        self,
        bound: Mapping[str, int],
        addressed: Mapping[str, int] | None = None,
        more_bytes: int = 0,
        advice: str = "Use fewer tokens or experts, or a smaller weight format.",
    ) -> None:
        """Refuse buffers, named with their bytes, before any is made. Those reached by address may be larger."""
        limits, addressed = self.capabilities, addressed or {}
        largest_bound = min(limits.max_binding_bytes, limits.max_allocation_bytes)
        for sizes, limit in ((bound, largest_bound), (addressed, limits.max_allocation_bytes)):
            for name, size in sizes.items():
                if size > limit:
                    raise Unsupported(
                        f"{name} would take {size:,} bytes, and {self.name} allows {limit:,} in one buffer. {advice}"
                    )
        if (total := sum(bound.values()) + sum(addressed.values()) + more_bytes) > limits.memory_bytes:
            raise Unsupported(
                f"This needs {total:,} bytes of device memory, and {self.name} has {limits.memory_bytes:,}. {advice}"
            )

    def allocate(self, size: int) -> Buffer:
        return Buffer(self, size)

    def upload(self, array: np.ndarray) -> Buffer:
        write(self, buffer := self.allocate(array.nbytes), array)
        return buffer

    def read(self, buffer: Buffer, dtype: type) -> np.ndarray:
        return read(self, buffer).view(dtype)


def check_grid(grid: Any) -> tuple[int, ...]:
    counts = list(grid) if isinstance(grid, tuple | list | np.ndarray) else [grid]
    if not 1 <= len(counts) <= 3:
        raise ValueError(f"grid must have one to three workgroup counts, not {len(counts)}")
    return tuple(check_int("each count of grid", count, 0, (1 << 32) - 1) for count in counts)


DeviceChoice = Device | int | str | None
_open, _opening = cache(Device), threading.Lock()


def _find(device: int | str | None, found: tuple[Adapter, ...]) -> int:
    matches = list(range(len(found)))
    if isinstance(device, str) and not device.isdecimal():
        matches = [index for index in matches if device.lower() in found[index].capabilities.label.lower()]
    elif isinstance(device, str | Integral) and not isinstance(device, bool):
        matches = [index for index in matches if index == int(device)]
    elif device is not None:
        raise TypeError(f"device must be a Device, an index or part of a name, not {device!r}")
    if not matches:
        known = "; ".join(f"{index}: {adapter.capabilities.label}" for index, adapter in enumerate(found))
        raise ValueError(f"device {device!r} matches none of: {known}")

    def rank(index: int) -> tuple[bool, int, bool]:  # the system's lavapipe may stand beside a newer one
        capabilities = found[index].capabilities
        return bool(found[index].obstacle), _PREFERENCE.index(capabilities.kind), not capabilities.matrix_shapes

    return min(matches, key=rank)


def open_device(device: DeviceChoice = None, *, validate: bool = False) -> Device:
    """The device with this index or part of a name; by default the best GPU, else lavapipe.

    A device is opened once and then shared. With `validate`, it runs under the Khronos validation layer, with
    synchronization checks, and any message from the layer raises a `DeviceError`.
    """
    refuse_if_forked()
    if isinstance(device, Device):
        return open_device(device.index, validate=True) if validate and not device.validate else device
    with _opening:
        found = adapters(validate)
        index = _find(device, found)
        if found[index].obstacle:
            raise Unsupported(f"vklab cannot use {found[index].capabilities.name}: {found[index].obstacle}.")
        return _open(index, validate)
