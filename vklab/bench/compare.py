"""Two sides, checked and timed now, in turns."""

import itertools
import math
import os
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from vklab.arguments import check_int
from vklab.bench.engine import Engine, find_engine
from vklab.bench.grid import RIVAL_AXES, axis_values, expand
from vklab.bench.measure import Bench
from vklab.bench.ops import OPS
from vklab.bench.point import Point
from vklab.bench.sizes import default_cases, method_for
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.kernels.layer import MoELayer
from vklab.kernels.names import find, named
from vklab.kernels.plan import Policy
from vklab.kernels.variant import BaseVariant
from vklab.models import find_spec
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MAX_TOKENS, MoESpec
from vklab.progress import progress_bar
from vklab.results.comparison import compare_pairs
from vklab.results.pairing import Measurement, Pair
from vklab.results.row import Row
from vklab.results.saved import to_measurement
from vklab.results.table import FURTHER_SETTINGS

MAX_ROWS = 1000


@dataclass(frozen=True)
class LiveSide:
    """What one side of a comparison runs."""

    name: str
    engine: Engine
    policy: Policy = field(default_factory=Policy)


def find_live_side(role: str, given: Any) -> LiveSide:
    """From a variant or an engine, or what names one."""
    if isinstance(given, BaseVariant) or (isinstance(given, str) and given in named()):
        variant = find(role, given)
        return LiveSide(variant.name, find_engine("vklab"), Policy().using(variant))
    engine = find_engine(given)
    return LiveSide(engine.label, engine)


def make_fair(before: LiveSide, after: LiveSide) -> tuple[LiveSide, LiveSide]:
    """If one side has edited shaders, give the other the unedited ones from the same compiler."""
    return (
        replace(before, engine=after.engine.opposite(before.engine)),
        replace(after, engine=before.engine.opposite(after.engine)),
    )


def make_cases(
    presets: Any, tokens: Any, axes: Mapping[str, Any], capabilities: Capabilities, purpose: str
) -> list[list[Point]]:
    """The points to compare, in a list for each set of weights. `axes` are further ones of a sweep."""
    for name in axes:
        if name in RIVAL_AXES:
            raise TypeError(f"{name} is chosen by the sides, and cannot be given to compare")
    usual_specs, usual_batches = default_cases(capabilities, purpose, changed=axes)
    specs = usual_specs if presets is None else [_find_preset(each) for each in axis_values("presets", presets)]
    batches = usual_batches if tokens is None else axis_values("tokens", tokens)
    check_int("the number of presets times the number of tokens", len(specs) * len(batches), 1, MAX_ROWS)
    batches = list(dict.fromkeys(check_int("tokens", each, 1, MAX_TOKENS) for each in batches))

    points = []
    for spec in dict.fromkeys(specs):
        for (entry,) in expand(spec, {"tokens": batches, **axes}):
            if isinstance(entry, Row):  # an impossible shape
                raise ValueError(entry.reason)
            points.append(entry)
        check_int("the number of rows", len(points), 1, MAX_ROWS)
    by_weights = itertools.groupby(points, lambda point: (point.spec, id(point.weights), id(point.routing)))
    return [list(alike) for _, alike in by_weights]


def _find_preset(given: Any) -> MoESpec | MoELayer:
    if isinstance(given, MoESpec | MoELayer):
        return given
    return find_spec(given if isinstance(given, os.PathLike) else str(given), "each of presets")


def compare_live(
    sides: Sequence[LiveSide],
    cases: Sequence[Sequence[Point]],
    rounds: int,
    device: Device,
    progress: bool,
    timing: Mapping[str, str],
) -> pd.DataFrame:
    """`cases` are from `make_cases`, and `timing` may set the cache and the clock. An interrupt keeps what is done."""
    points = list(itertools.chain(*cases))
    for side, point in itertools.product(sides, points):
        _check_takes_part(side, point.op)
    clock = "device" if all(side.engine.clock == "device" for side in sides) else "wall"
    method = method_for(device.capabilities, "compare", **{"clock": clock, **timing})

    pairs: list[Pair] = []
    bar = progress_bar(total=len(points) * rounds, unit="round", disable=not progress)
    try:
        with bar, Bench(device, method) as bench:
            for batches in cases:
                pairs += _take_turns(bench, sides, batches, rounds, on_round=bar.update)
    except KeyboardInterrupt:
        if not pairs:
            raise
        warnings.warn(f"Interrupted: keeping the first {len(pairs)} of {len(points)} rows.", stacklevel=3)
    return compare_pairs(pairs, intervals=len(points))


def _check_takes_part(side: LiveSide, op: str) -> None:
    for kernel in (side.policy.variant, side.policy.router):
        if kernel and not OPS[op].uses(kernel):
            raise ValueError(f"{side.name} has no part in {op}")


@dataclass
class _Rounds:
    """One point's rows so far: one for each side in each round."""

    point: Point
    before: list[Row] = field(default_factory=list)
    after: list[Row] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return not all(row.is_ok for row in self.before + self.after)

    def add(self, bench: Bench, sides: Sequence[LiveSide]) -> None:
        """Build, check and time both sides anew. The one that went second last time goes first."""
        before, after = (replace(self.point, engine=side.engine, policy=side.policy) for side in sides)
        if len(self.before) % 2 == 0:
            before_row, after_row = bench.measure([before, after])
        else:
            after_row, before_row = bench.measure([after, before])
        self.before.append(before_row)
        self.after.append(after_row)

    def to_pair(self) -> Pair:
        return Pair(_summarize(self.before), _summarize(self.after), _unusual_settings(self.before[-1]))


def _take_turns(
    bench: Bench, sides: Sequence[LiveSide], batches: Sequence[Point], rounds: int, on_round: Callable[[], Any]
) -> list[Pair]:
    """The batches take turns too, which spreads each one's rounds over time. A batch ends at its first fault."""
    all_rounds = [_Rounds(point) for point in batches]
    for _ in range(rounds):
        for each in all_rounds:
            if not each.has_ended:
                each.add(bench, sides)
            on_round()
    return [each.to_pair() for each in all_rounds]


def _summarize(rows: Sequence[Row]) -> Measurement:
    """One side's rounds as one measurement. A round that failed or fell below the floor speaks for all of them."""
    last = rows[-1]
    if not last.is_ok:
        return to_measurement(last)
    representative = next((row for row in rows if row.is_below_floor), last)
    times_us = [row.time_us for row in rows]
    summary = replace(
        representative,
        time_us=statistics.geometric_mean(times_us),
        error=max((row.error for row in rows if not math.isnan(row.error)), default=math.nan),
        variant=statistics.mode(row.variant for row in rows),  # a peer may choose anew in each round
    )
    return to_measurement(summary, round_times_us=times_us)


def _unusual_settings(row: Row) -> str:
    """The row's further settings, but for those that its preset's name implies."""
    implied = Point(PRESETS[row.model]).columns() if row.model in PRESETS else {}
    names = [name for name in FURTHER_SETTINGS if name in row.extra and name not in implied]
    return " ".join(f"{name}={row.extra[name]}" for name in names)
