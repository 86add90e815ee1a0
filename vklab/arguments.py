"""Checks on arguments, with errors that name the argument."""

import math
import os
import shlex
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_DLPACK_CPU = 1


def split_words(line: str) -> list[str]:
    """Split a command line as a shell does. On Windows, backslashes divide paths and so escape nothing."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.sep == "\\":
        lexer.escape = ""
    return list(lexer)


def check_int(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def check_float(name: str, value: Any, above: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if number > above and abs(number) < _FLOAT32_MAX:
        return number
    bound = "" if above == -math.inf else f" and above {above:g}"
    raise ValueError(f"{name} must be a finite f32{bound}, not {value}")


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    # An array would be compared by element, and a list cannot be looked up in a dict.
    if isinstance(value, np.ndarray) or value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; not {value!r}")


def as_array(name: str, value: Any) -> np.ndarray:
    """From an array, nested lists, or any object with DLPack, such as a torch tensor. An array is not copied.

    numpy has no bfloat16, so that becomes float32, which holds it exactly.
    """
    if hasattr(value, "detach"):  # a tensor that records gradients does not export its data
        value = value.detach()
    if is_bfloat16(value):
        value = value.float() if hasattr(value, "float") else value.astype(np.float32)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return _from_dlpack(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def is_bfloat16(value: Any) -> bool:
    return str(getattr(value, "dtype", "")).endswith("bfloat16")


def _from_dlpack(name: str, value: Any) -> np.ndarray:
    try:
        device_type, _ = value.__dlpack_device__()
        if device_type == _DLPACK_CPU:
            return np.from_dlpack(value)
        return np.from_dlpack(value, device="cpu")
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be read ({error}); pass a dense float32 tensor on the CPU") from None


def check_array(name: str, value: Any, *layouts: tuple[str, ...], integer: bool = False) -> np.ndarray:
    """`value` as an array of real numbers with the axes of one of `layouts`. An array is not copied."""
    array = as_array(name, value)
    if integer and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    if layouts and array.ndim not in [len(axes) for axes in layouts]:
        expected = " or ".join(f"[{', '.join(axes)}]" for axes in layouts)
        raise ValueError(f"{name} must have shape {expected}, not {list(array.shape)}")
    return array


def to_float32(name: str, array: np.ndarray) -> np.ndarray:
    """NaN and infinity pass, but a finite number never turns into infinity unnoticed."""
    if array.dtype == np.float32:
        return array
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float32)
    except FloatingPointError:
        raise ValueError(f"{name} holds values too large for float32") from None
