"""Where a draft's values went wrong."""

from dataclasses import dataclass

import numpy as np

from vklab.workbench.battery import Trial

_NOTHING_WRITTEN = (
    "Every value is NaN, as before the run, so probably nothing was written. Look for an early return, or for a loop "
    "that cannot end, as with a forgotten step++: a driver may remove such a loop, and all that comes after it."
)


def _ranges(found: np.ndarray) -> str:
    """Such as "0–7, 16"."""
    runs = np.split(places := np.flatnonzero(found), np.flatnonzero(np.diff(places) > 1) + 1)
    listed = ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:5])
    return "all" if found.all() else listed + ", …" * (len(runs) > 5)


@dataclass(frozen=True)
class Mismatch:
    wrong: np.ndarray  # a flag for each value
    axes: tuple[str, ...]
    examples: list[str]

    def __str__(self) -> str:
        spans = [
            f"{name}s: {_ranges(np.bincount(np.nonzero(self.wrong)[axis], minlength=self.wrong.shape[axis]) > 0)}"
            for axis, name in enumerate(self.axes)
        ]
        count = f"{self.wrong.sum():,} of {self.wrong.size:,} values are wrong"
        return "\n".join([f"{count} ({'; '.join(spans)})", *self.examples])


def find_mismatch(trial: Trial) -> Mismatch | None:
    """In the last result that the trial compared. None if the fault was not in its values."""
    flags = [
        ~np.isclose(
            result, expected, trial.standard.tolerance, trial.standard.tolerance * np.sqrt(np.mean(np.square(expected)))
        )
        for result, expected in trial.compared.values()
    ]
    if not np.any(flags):
        return None
    wrong, examples = np.any(flags, axis=0), []
    axes = ("token", "slot", "row") if wrong.ndim == 3 else ("token", "slot" if "id" in trial.compared else "column")
    for place in map(tuple, np.argwhere(wrong)[:3]):
        where = ", ".join(f"{axis} {index}" for axis, index in zip(axes, place, strict=True))
        values = [
            f"{name} {result[place]:.7g}, not {expected[place]:.7g}"
            for flag, (name, (result, expected)) in zip(flags, trial.compared.items(), strict=True)
            if flag[place]
        ]
        examples.append(f"{where}: {'; '.join(values)}")
    if all(np.isnan(result).all() for name, (result, _) in trial.compared.items() if name != "id"):
        examples = [_NOTHING_WRITTEN]
    return Mismatch(wrong, axes, examples)
