"""Where a result's values went wrong."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Compared = Mapping[str, tuple[np.ndarray, np.ndarray]]  # result and reference of "value", or of "id" and "weight"

_MOST_RANGES = 5
_MOST_EXAMPLES = 3
_NOTHING_WRITTEN = (
    "Every value is NaN, as before the run, so probably nothing was written. Look for an early return, or for a loop "
    "that cannot end, as with a forgotten step++: a driver may remove such a loop, and all that comes after it."
)


@dataclass(frozen=True)
class Mismatch:
    wrong: np.ndarray  # a flag for each value
    axes: tuple[str, ...]
    examples: list[str]

    def __str__(self) -> str:
        places = zip(self.axes, np.nonzero(self.wrong), self.wrong.shape, strict=True)
        spans = "; ".join(f"{axis}s: {_ranges(indices, length)}" for axis, indices, length in places)
        return "\n".join([f"{self.wrong.sum():,} of {self.wrong.size:,} values are wrong ({spans})", *self.examples])


def _ranges(indices: np.ndarray, length: int) -> str:
    """Indices along an axis of this length as text, such as "0–7, 16"."""
    indices = np.unique(indices)
    if len(indices) == length:
        return "all"
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES]]
    if len(runs) > _MOST_RANGES:
        texts.append("…")
    return ", ".join(texts)


def _differs(result: np.ndarray, expected: np.ndarray, tolerance: float) -> np.ndarray:
    """Flags the values that are off by more than `tolerance`, relative to themselves plus the typical value."""
    typical = np.sqrt(np.mean(np.square(expected)))
    return ~np.isclose(result, expected, rtol=tolerance, atol=tolerance * typical)


def find_mismatch(compared: Compared, tolerance: float) -> Mismatch | None:
    """None if the fault was not in these values."""
    flags = {name: _differs(result, expected, tolerance) for name, (result, expected) in compared.items()}
    wrong = np.any(list(flags.values()), axis=0)
    if not wrong.any():
        return None
    axes = _axes(compared, wrong.ndim)
    if all(np.isnan(result).all() for name, (result, _) in compared.items() if name != "id"):
        return Mismatch(wrong, axes, [_NOTHING_WRITTEN])
    examples = []
    for place in map(tuple, np.argwhere(wrong)[:_MOST_EXAMPLES]):
        where = ", ".join(f"{axis} {index}" for axis, index in zip(axes, place, strict=True))
        values = [
            f"{name} {result[place]:.7g}, not {expected[place]:.7g}"
            for name, (result, expected) in compared.items()
            if flags[name][place]
        ]
        examples.append(f"{where}: {'; '.join(values)}")
    return Mismatch(wrong, axes, examples)


def _axes(compared: Compared, dimensions: int) -> tuple[str, ...]:
    if "id" in compared:  # a router's choices
        return "token", "slot"
    if dimensions == 3:  # of mul_mat_id
        return "token", "slot", "row"
    return "token", "column"
