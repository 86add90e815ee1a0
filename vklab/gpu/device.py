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
from vklab.gpu.fragments import probe_order
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.program import Program
from vklab.gpu.reflection import Interface, StorageBlock, reflect
from vklab.gpu.shader import Shader, compile_shader, read_source
from vklab.gpu.steps import Dispatch, Fill, check_one_value, pipeline_cache

_KINDS_BY_PREFERENCE = ("discrete", "integrated", "virtual", "other", "cpu")


class Device(LogicalDevice):
    """A Vulkan device, from `open_device`. `name`, `capabilities`, `array`, `empty` and `dispatch` are public."""

    def __init__(self, index: int, validate: bool) -> None:
        super().__init__(adapters(validate)[index], validate)
        self.index = index
        # The cache holds on to the device that first asks for it. Were that a guarded view, its buffers would leak.
        pipeline_cache(self)
        self.capabilities = replace(self.capabilities, fragment_order=probe_order(self))

    def __repr__(self) -> str:
        validated = "; validated" if self.validate else ""
        return f"<Device {self.capabilities.label}; {self.capabilities.driver}{validated}>"

    def array(self, values: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
        """Copy numbers to the device. `np.asarray` reads the result back.

        Args:
            values: An array, nested lists, or any object with DLPack.
            dtype: An integer or float type. By default it is that of `values`, but 64-bit numbers become 32-bit ones,
                as GLSL expects. A float type rounds. A value that the type cannot hold, such as 300 or 1.5 in uint8,
                raises ValueError.
        """
        array = as_array("values", values)
        result = self._new_array(array.shape, default_dtype(array.dtype) if dtype is None else dtype)
        write(self, result.buffer, convert("values", array, result.dtype))
        return result

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> DeviceArray:
        """An array for a shader to write. Every bit starts as 1, which is NaN or −1, so that a gap shows.

        Args:
            shape: A length, or one for each axis.
            dtype: An integer or float type.
        """
        result = self._new_array(shape if isinstance(shape, Sequence) else [shape], dtype)
        Program(self, [Fill(result.buffer)]).run()
        return result

    def dispatch(
        self, glsl: FilePath, grid: int | Sequence[int], /, *, subgroup_size: int | None = None, **values: Any
    ) -> None:
        """Run a compute shader, and wait. It runs in this process, unguarded: if it hangs or crashes, so does Python.

        Args:
            glsl: The text, or the path of a file. It may include files beside it.
            grid: One to three workgroup counts.
            subgroup_size: One of `capabilities.native_subgroup_sizes`. By default the driver chooses.
            **values: Storage blocks, push constants and specialization constants, by their names in the GLSL.
                A block takes a device array of its element type. A `readonly` block also takes any other array, and
                converts it to that type. A block of `uint` takes any type, as packed data.
        """
        shader = Shader.of(read_source("glsl", glsl))
        counts = check_grid(grid)
        if subgroup_size is not None:
            check_choice("subgroup_size", subgroup_size, self.capabilities.native_subgroup_sizes)
        values |= self._buffers_for(reflect(compile_shader(shader)), values)
        Program(self, [Dispatch("dispatch", shader, counts, values, subgroup_size)]).run()

    def _buffers_for(self, interface: Interface, values: Mapping[str, Any]) -> dict[str, Buffer]:
        """A buffer for each value that is given to a block, or is a device array that is passed by address."""
        buffers = {
            name: value.buffer_on(name, self) for name, value in values.items() if isinstance(value, DeviceArray)
        }
        for names in interface.blocks_by_binding().values():
            given = [name for name in names if name in values]
            if not given:
                continue
            check_one_value(given, values)
            array = self._array_for([interface.buffers[name] for name in names], given[0], values[given[0]])
            buffers |= dict.fromkeys(given, array.buffer)
        return buffers

    def _array_for(self, blocks: list[StorageBlock], name: str, value: Any) -> DeviceArray:
        """`value` on the device, in the element type of the blocks on one binding."""
        codes = {code for block in blocks for code in block.codes}
        if isinstance(value, DeviceArray):
            wanted = dtype_for_block(name, value.dtype, codes)
            if wanted != value.dtype and codes != {"I"}:
                raise TypeError(f"{name} holds {wanted}, but its device array has {value.dtype}; give dtype='{wanted}'")
            return value
        if any(block.is_writable for block in blocks):
            raise TypeError(f"{name} is not readonly, so it needs an array from device.array or device.empty")
        array = as_array(name, value)
        wanted = dtype_for_block(name, array.dtype, codes)
        return self.array(convert(name, array, wanted), wanted)

    def _new_array(self, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
        shape = tuple(check_int("each of shape", length, 0, 1 << 62) for length in shape)
        dtype = np.dtype(dtype)
        if dtype.kind not in "iuf" or not dtype.isnative:
            raise TypeError(f"a device array holds integers or floats, not {dtype}")
        words = max(1, (math.prod(shape) * dtype.itemsize + 3) // 4)  # a buffer has whole words, and at least one
        self.check_fits({"The array": 4 * words}, advice="Split it.")
        return DeviceArray(self, self.allocate(4 * words), shape, dtype)

    # The rest is for vklab's own use.

    def allocate(self, size: int) -> Buffer:
        """A buffer of `size` bytes, with any contents."""
        return Buffer(self, size)

    def upload(self, array: np.ndarray) -> Buffer:
        """A new buffer with the array's bytes."""
        buffer = self.allocate(array.nbytes)
        write(self, buffer, array)
        return buffer

    def read(self, buffer: Buffer, dtype: type) -> np.ndarray:
        """The whole buffer, as a flat array of `dtype`."""
        return read(self, buffer).view(dtype)

    def claiming(self, **capabilities: Any) -> Self:
        """A view of this device with these fields of `Capabilities` changed, to try limits that the hardware lacks."""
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
        """Raise `Unsupported` for buffers that would not fit, before any is made.

        Args:
            bound: The bytes of each buffer that a shader binds, under the name that the message calls it.
            addressed: The same for buffers that are reached by address, which may be larger.
            more_bytes: Further memory that is needed at the same time.
            advice: What the message ends with.
        """
        limits = self.capabilities
        addressed = addressed or {}
        self._check_each_fits(bound, min(limits.max_binding_bytes, limits.max_allocation_bytes), advice)
        self._check_each_fits(addressed, limits.max_allocation_bytes, advice)
        total_bytes = sum(bound.values()) + sum(addressed.values()) + more_bytes
        if total_bytes > limits.memory_bytes:
            raise Unsupported(
                f"This needs {total_bytes:,} bytes of device memory, and {self.name} has {limits.memory_bytes:,}. "
                f"{advice}"
            )

    def _check_each_fits(self, sizes: Mapping[str, int], limit_bytes: int, advice: str) -> None:
        for name, size in sizes.items():
            if size > limit_bytes:
                raise Unsupported(
                    f"{name} would take {size:,} bytes, and {self.name} allows {limit_bytes:,} in one buffer. {advice}"
                )


def check_grid(grid: Any) -> tuple[int, ...]:
    """One to three workgroup counts, from a number or a sequence."""
    counts = list(grid) if isinstance(grid, tuple | list | np.ndarray) else [grid]
    if not 1 <= len(counts) <= 3:
        raise ValueError(f"grid must have one to three workgroup counts, not {len(counts)}")
    return tuple(check_int("each count of grid", count, 0, (1 << 32) - 1) for count in counts)


DeviceChoice = Device | int | str | None
_opening = threading.Lock()


def open_device(device: DeviceChoice = None, *, validate: bool = False) -> Device:
    """Open a Vulkan device. Each is opened once, and then shared.

    Args:
        device: A `Device`, an index or part of a name. By default it is the best GPU, else lavapipe.
        validate: Run it under the Khronos validation layer, with synchronization checks. Any message from the layer
            then raises a `DeviceError`.
    """
    refuse_if_forked()
    if isinstance(device, Device):
        if device.validate or not validate:
            return device
        device = device.index
    with _opening:
        found = adapters(validate)
        index = min(_matching(device, found), key=lambda index: _rank(found[index]))
        if found[index].obstacle:
            raise Unsupported(f"vklab cannot use {found[index].capabilities.name}: {found[index].obstacle}.")
        return _open_once(index, validate)


@cache
def _open_once(index: int, validate: bool) -> Device:
    device = Device(index, validate)
    reason = device.capabilities.why_no_matrices
    if reason != Capabilities.why_no_matrices:  # the hardware has them
        warnings.warn(f"{device.name} runs without its matrix units: {reason}.", stacklevel=3)
    return device


def _matching(device: int | str | None, found: Sequence[Adapter]) -> list[int]:
    """The indices of the adapters that `device` may stand for."""
    labels = dict(enumerate(adapter.capabilities.label for adapter in found))
    if device is None:
        matches = list(labels)
    elif isinstance(device, str) and not device.isdecimal():
        matches = [index for index, label in labels.items() if device.lower() in label.lower()]
    elif isinstance(device, str | Integral) and not isinstance(device, bool):
        matches = [index for index in labels if index == int(device)]
    else:
        raise TypeError(f"device must be a Device, an index or part of a name, not {device!r}")
    if not matches:
        known = "; ".join(f"{index}: {label}" for index, label in labels.items())
        raise ValueError(f"device {device!r} matches none of: {known}")
    return matches


def _rank(adapter: Adapter) -> tuple[bool, int, bool]:
    """The lowest is the best. The matrices decide where the system's old lavapipe stands beside a newer one."""
    capabilities = adapter.capabilities
    return bool(adapter.obstacle), _KINDS_BY_PREFERENCE.index(capabilities.kind), not capabilities.matrix_shapes
