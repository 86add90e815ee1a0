"""One point, or a grid of them."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vklab.bench.bench import Bench, run_groups
from vklab.bench.journal import Journal, resume_groups
from vklab.bench.points import SPEC_FIELDS, Method, Point
from vklab.bench.results import to_table
from vklab.errors import Unsupported
from vklab.files import FilePath, check_path
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.plan import Policy
from vklab.moe.routing import check_routing
from vklab.moe.spec import MoESpec

POLICY_AXES = ("variant", "router", "subgroup_size", "fuse_glu")
RIVAL_AXES = ("engine", *POLICY_AXES)  # points that differ only in these are timed in turns
AXES = (*SPEC_FIELDS, "seed", "routing", "op", "shared_input", "tokens", *RIVAL_AXES)  # the slowest to change first
MAX_POINTS = 100_000


def make_point(spec: MoESpec, settings: Mapping[str, Any]) -> Point:
    rest = {name: value for name, value in settings.items() if name not in (*SPEC_FIELDS, *POLICY_AXES)}
    policy = Policy(**{name: value for name, value in settings.items() if name in POLICY_AXES})
    point = Point(spec, policy=policy, **rest)
    point = replace(point, spec=replace(spec, **{name: settings[name] for name in SPEC_FIELDS if name in settings}))
    return replace(point, routing=check_routing(point.spec, point.routing))


def _check_axes(names: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in AXES]:
        raise TypeError(f"unexpected argument {unknown[0]!r}; the settings are {', '.join(AXES)}")


def axis_values(name: str, value: Any) -> list[Any]:
    """An axis's values. A string is one value, and so is a table of recorded ids."""
    if isinstance(value, str) or not isinstance(value, Iterable) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return [value]
    if not (values := list(itertools.islice(value, MAX_POINTS + 1))):
        raise ValueError(f"{name} has no values")
    return values


def expand(spec: MoESpec, axes: Mapping[str, Any]) -> list[list[Point | dict[str, Any]]]:
    """The grid, in groups of rivals. A shape that cannot exist, such as top_k above experts, is a row already."""
    _check_axes(axes)
    grid = {name: axis_values(name, axes[name]) for name in AXES if name in axes}
    if (count := np.prod([float(len(values)) for values in grid.values()])) > MAX_POINTS:
        raise ValueError(f"this sweep has {count:,.0f} points, and the limit is {MAX_POINTS:,}")
    outer, inner = ([name for name in grid if (name in RIVAL_AXES) == rival] for rival in (False, True))
    groups, errors = [], []
    for shared in itertools.product(*(grid[name] for name in outer)):
        group: dict[Any, Point | dict[str, Any]] = {}
        for own in itertools.product(*(grid[name] for name in inner)):
            settings = dict(zip(outer + inner, shared + own, strict=True))
            shapeless = make_point(spec, {name: settings[name] for name in settings if name not in SPEC_FIELDS})
            key = own if shapeless.engine == "vklab" else shapeless.engine  # a peer has no variants
            try:
                group[key] = make_point(spec, settings)
            except ValueError as error:
                errors.append(error)
                changed = {
                    name: settings[name] for name in shapeless.columns() if name in SPEC_FIELDS and name in settings
                }
                group[key] = shapeless.columns() | changed | {"status": "unsupported", "reason": str(error)}
        groups.append(list(group.values()))
    if len(errors) == count:
        raise errors[0]
    return groups


def collect(rows: Iterator[dict[str, Any]], total: int, progress: bool = True) -> pd.DataFrame:
    """Show progress if it takes a while, and keep the rows so far on an interrupt."""
    from tqdm.auto import tqdm  # in a notebook, this imports ipywidgets

    kept: list[dict[str, Any]] = []
    try:
        for row in tqdm(rows, total=total, unit="point", delay=2, leave=False, disable=not progress):
            kept.append(row)
    except KeyboardInterrupt:
        warnings.warn(f"Interrupted: keeping the first {len(kept)} of {total} points.", stacklevel=3)
    return to_table(kept)


def open_bench(device: DeviceChoice, engines: Iterable[str], cache: str = "cold", clock: str | None = None) -> Bench:
    """With a peer among the engines, all are timed by the wall clock."""
    device = open_device(device)
    clock = clock or ("device" if set(engines) <= {"vklab"} else "wall")
    return Bench(device, Method.suited_to(device.capabilities, cache=cache, clock=clock))


def measure(
    spec: MoESpec,
    tokens: int = 1,
    *,
    cache: str = "cold",
    clock: str | None = None,
    device: DeviceChoice = None,
    **settings: Any,
) -> pd.Series:
    """Check one point against float64, then time it. Returns a row of `sweep`'s table, and takes its settings.

    A wrong result has the status "wrong" and no time. What the device cannot do raises `Unsupported`.
    """
    _check_axes(settings)
    point = make_point(spec, {"tokens": tokens, **settings})
    with open_bench(device, [point.engine], cache, clock) as bench:
        row = bench.measure([point])[0].row
    if row["status"] == "unsupported":
        raise Unsupported(row["reason"])
    return to_table([row]).iloc[0].rename(None)


def sweep(
    spec: MoESpec,
    tokens: int | Iterable[int] = 1,
    *,
    cache: str = "cold",
    clock: str | None = None,
    path: FilePath | None = None,
    progress: bool = True,
    device: DeviceChoice = None,
    **axes: Any,
) -> pd.DataFrame:
    """Measure every combination of the axes, each a value or a list of values. Returns a row for each.

    The axes are `tokens`, the fields of `MoESpec`, and:
        routing: "uniform", "zipf", "hot", or recorded ids [tokens, top_k].
        engine: "vklab", "ggml" or "torch".
        op: "layer", "topk_moe", or "mul_mat_id" on matrices [d_ff, d_model] (see also `shared_input`).
        variant, router, subgroup_size, fuse_glu: What to run; by default the plan decides.
        seed: For weights and inputs.

    `cache` is "cold" or "warm". `clock` is "device" or "wall"; with a peer among the engines it is "wall" for all.
    A point that is wrong or unsupported stays as a row with its reason. An interrupt returns the rows so far.

    With `path`, each row is added to that file of results as it comes, and the same call resumes a sweep that was
    stopped. Rows from another spec, method, device, driver or state of the kernels stay in the file, and are not used.
    """
    groups = expand(spec, {"tokens": tokens, **axes})
    engines = {entry.engine for group in groups for entry in group if isinstance(entry, Point)}
    with open_bench(device, engines, cache, clock) as bench:
        journal = None if path is None else Journal(check_path("path", path))
        rows = resume_groups(bench, groups, journal) if journal else run_groups(bench, groups)
        return collect(rows, sum(map(len, groups)), progress)
