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
    """As a shell does. Where backslashes divide paths, they stay."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", lexer.escape.replace(os.sep, "")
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
    if not (above < float(value) and abs(float(value)) < _FLOAT32_MAX):
        raise ValueError(
            f"{name} must be a finite f32{f' and above {above:g}' if above > -math.inf else ''}, not {value}"
        )
    return float(value)


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if isinstance(value, np.ndarray) or value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; not {value!r}")


def as_array(name: str, value: Any) -> np.ndarray:
    """From an array, nested lists, or any object with DLPack, such as a torch tensor. An array is not copied."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        try:
            return np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from None
    try:
        return np.from_dlpack(value, device=None if value.__dlpack_device__()[0] == _DLPACK_CPU else "cpu")
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be read ({error}); pass a detached float32 tensor on the CPU") from None


def check_array(name: str, value: Any, *layouts: tuple[str, ...], integer: bool = False) -> np.ndarray:
    """Return `value` as an array of real numbers with the axes of one of `layouts`. An array is not copied."""
    array = as_array(name, value)
    if array.dtype.kind not in ("iu" if integer else "iuf"):
        raise TypeError(f"{name} must hold {'integers' if integer else 'real numbers'}, not {array.dtype}")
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
