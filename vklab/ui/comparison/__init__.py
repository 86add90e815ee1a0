"""Two sides compared, and pasted benchmark output. Charts and widgets load only when they are used."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from vklab.arguments import check_int
from vklab.bench.compare import ROLES, compare_live, compare_saved, make_cases, read_side
from vklab.files import FilePath
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.layer import MoELayer
from vklab.kernels.variant import BaseVariant
from vklab.moe.spec import MoESpec
from vklab.ui.comparison.outcome import Comparison

ROUNDS = 12


def __getattr__(name: str) -> Any:
    if name != "PasteBox":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vklab.ui.comparison.paste import PasteBox

    return PasteBox


def compare(
    before: FilePath | pd.DataFrame | BaseVariant,
    after: FilePath | pd.DataFrame | BaseVariant,
    presets: str | MoESpec | MoELayer | Iterable[str | MoESpec | MoELayer] | None = None,
    tokens: int | Iterable[int] | None = None,
    *,
    rounds: int | None = None,
    progress: bool = True,
    device: DeviceChoice = None,
) -> Comparison:
    """Is `after` faster than `before`? Returns an outcome with `table`, `markdown` and `chart()`.

    A side is a folder of ggml's libraries, "ggml" for the installed ones, a variant or a router or its name, or "vklab"
    for the plan's choice. Such sides are checked and timed in turns, `rounds` times, on a layer of each of `presets`
    (names, specs or layers) at each of `tokens`. The defaults suit the device. A side that crashes or is wrong becomes
    a row that says so.

    Or both sides are files or tables of results. Then nothing runs, and no device is needed.
    """
    sides = [read_side(role, given) for role, given in zip(ROLES, (before, after), strict=True)]
    names = sides[0].name, sides[1].name
    if sides[0].saved is not None and sides[1].saved is not None:
        if any(value is not None for value in (presets, tokens, rounds, device)):
            raise ValueError("presets, tokens, rounds and device are for live sides; saved ones are compared whole")
        return Comparison(compare_saved(sides[0].saved, sides[1].saved), names, None)
    if any(side.saved is not None for side in sides):
        raise ValueError("before and after must both be saved results, or neither: save a sweep of the other side")
    rounds = check_int("rounds", ROUNDS if rounds is None else rounds, 3, 1000)
    device = open_device(device)
    cases = make_cases(presets, tokens, device.capabilities)
    return Comparison(compare_live(sides, cases, rounds, device, progress), names, rounds)
