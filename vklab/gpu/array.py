"""Arrays on the device, their element types, and their way there and back."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from vklab.gpu.buffer import Buffer
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.program import Program
from vklab.gpu.steps import Copy

_STAGING_BYTES = 32 << 20
_NARROWED = {"float64": np.float32, "int64": np.int32, "uint64": np.uint32, "bool": np.uint32}


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """An array that stays on the device, from `device.array` or `device.empty`. `np.asarray` reads it back.

    `shape` and `dtype` are public. The elements lie in row-major order, with no padding.
    """

    device: LogicalDevice
    buffer: Buffer
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a device array cannot be read without a copy")
        size_bytes = math.prod(self.shape) * self.dtype.itemsize
        data = read(self.device, self.buffer)[:size_bytes]
        return np.asarray(data.view(self.dtype).reshape(self.shape), dtype)

    def __copy__(self) -> Self:
        """As in numpy, a copy has memory of its own. A layer reuses a result's memory once that result is dropped."""
        buffer = Buffer(self.device, self.buffer.size)
        Program(self.device, [Copy(self.buffer, buffer)]).run()
        return replace(self, buffer=buffer)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a device array cannot be pickled, since its memory is this process's: use np.asarray(array)")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.device.capabilities.label}>"

    def buffer_on(self, name: str, device: LogicalDevice) -> Buffer:
        """Its buffer, for use on `device`. `name` is what an error calls the array."""
        if self.device.handle is not device.handle:
            raise ValueError(f"{name} is on {self.device!r}, and is needed on {device!r}")
        return self.buffer


def default_dtype(dtype: np.dtype) -> np.dtype:
    """64-bit numbers and booleans become 32-bit numbers, as GLSL expects."""
    return np.dtype(_NARROWED.get(dtype.name, dtype.newbyteorder("=")))


def convert(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same numbers as `dtype`. A float type may round them; any other change of value is refused."""
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold integers or floats, not {array.dtype}")
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    changed = _changed_values(array, converted)
    if changed.any():
        raise ValueError(f"{name} holds numbers that do not fit {dtype}, such as {array[changed][0]}")
    return converted


def _changed_values(array: np.ndarray, converted: np.ndarray) -> np.ndarray:
    """Flags the values that are beyond the new type's range and, if that is an integer type, fractions and NaN."""
    if converted.dtype.kind == "f":
        return np.isinf(converted) & np.isfinite(array)
    limits = np.iinfo(converted.dtype)
    if array.dtype.kind == "b":
        return np.zeros(array.shape, bool)
    if array.dtype.kind in "iu":
        return (array < limits.min) | (array > limits.max)
    # A float can hold the largest integer plus one, which is a power of two, but not always the largest itself.
    is_in_range = (array >= np.float64(limits.min)) & (array < np.float64(limits.max + 1))
    return ~is_in_range | (array != np.trunc(array))


def dtype_for_block(name: str, dtype: np.dtype, codes: Collection[str]) -> np.dtype:
    """The type in which the block `name`, whose scalars have the `struct` types `codes`, takes an array of `dtype`.

    A block of `uint` takes any array as packed data. So does a block of several types, if the array has one of them or
    is unsigned. Any other block has one type, to which the values must be converted.
    """
    types = sorted((np.dtype(code) for code in codes), key=str)
    if dtype in types:
        return dtype
    if types == [np.uint32]:
        return default_dtype(dtype)
    if len(types) == 1:
        if dtype == np.uint8 or (dtype.kind == "f" and types[0].kind == "u"):
            raise TypeError(
                f"{name} holds {types[0]}, and an array of {dtype} could mean numbers or packed bits. "
                f"Give it as {types[0]}, with .astype for numbers or .view for bits"
            )
        return types[0]
    if dtype.kind == "u" or not types:
        return dtype.newbyteorder("=")
    if default_dtype(dtype) in types:
        return default_dtype(dtype)
    raise TypeError(
        f"{name} holds {' and '.join(map(str, types))}, so it cannot take {dtype}. "
        "Give it one of those types, or its bytes as uint8"
    )


def _staging(device: LogicalDevice) -> Buffer:
    """The host memory that transfers go through. Use it only while holding the queue."""
    if "staging" not in device.cache:
        device.cache["staging"] = Buffer(device, _STAGING_BYTES, on_host=True)
    return device.cache["staging"]


def write(device: LogicalDevice, buffer: Buffer, array: np.ndarray) -> None:
    """Copy the array's bytes to the start of the buffer."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    with device.queue:
        device.queue.finish()
        staging = _staging(device)
        for start in range(0, data.size, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            staging.mapped[: piece.size] = piece
            Program(device, [Copy(staging, buffer.view(start, piece.size))]).run()


def read(device: LogicalDevice, buffer: Buffer) -> np.ndarray:
    """The buffer's bytes."""
    data = np.empty(buffer.size, np.uint8)
    with device.queue:
        staging = _staging(device)
        for start in range(0, data.size, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            Program(device, [Copy(buffer.view(start, piece.size), staging)]).run()
            piece[:] = staging.mapped[: piece.size]
    return data
