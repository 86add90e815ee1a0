"""One point, or a grid of them."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from vklab.arguments import check_bool
from vklab.bench.grid import device_of, expand
from vklab.bench.journal import Journal, resume_groups
from vklab.bench.measure import Bench, Entry, run_groups
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.errors import Unsupported
from vklab.files import FilePath, check_path
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.layer import MoELayer
from vklab.moe.spec import MoESpec
from vklab.progress import progress_bar
from vklab.results.table import to_table


def collect(rows: Iterator[dict[str, Any]], total: int, progress: bool = True) -> pd.DataFrame:
    """Show progress if it takes a while, and keep the rows so far on an interrupt."""
    kept: list[dict[str, Any]] = []
    try:
        for row in progress_bar(rows, total=total, unit="point", disable=not progress):
            kept.append(row)
    except KeyboardInterrupt:
        warnings.warn(f"Interrupted: keeping the first {len(kept)} of {total} points.", stacklevel=3)
    return to_table(kept)


def open_bench(
    device: DeviceChoice, engines: Iterable[str], cache: str = "cold", clock: str | None = None, quick: bool = False
) -> Bench:
    """With a peer among the engines, all are timed by the wall clock."""
    device = open_device(device)
    if clock == "device" and not device.capabilities.timestamp_ns:
        raise Unsupported(f'{device.name} has no timestamps. Time it with clock="wall".')
    clock = clock or ("device" if set(engines) <= {"vklab"} else "wall")
    purpose = "quick" if check_bool("quick", quick) else "full"
    return Bench(device, method_for(device.capabilities, purpose, cache=cache, clock=clock))


def engines_in(groups: Iterable[Iterable[Entry]]) -> set[str]:
    return {entry.engine_name for group in groups for entry in group if isinstance(entry, Point)}


def measure(
    spec: MoESpec | MoELayer,
    tokens: int = 1,
    *,
    cache: str = "cold",
    clock: str | None = None,
    quick: bool = False,
    device: DeviceChoice = None,
    **settings: Any,
) -> pd.Series:
    """Check one point against float64, then time it. Returns a row of `sweep`'s table, and takes its settings.

    A wrong result has the status "wrong" and no time. What the device cannot do raises `Unsupported`.
    """
    groups = expand(spec, {name: [value] for name, value in {"tokens": tokens, **settings}.items()})
    if len(groups[0]) > 1:
        raise ValueError("measure takes one value for each tunable; sweep takes several")
    with open_bench(device_of(spec, device), engines_in(groups), cache, clock, quick) as bench:
        (row,) = run_groups(bench, groups)
    if row["status"] == "unsupported":
        raise Unsupported(row["reason"])
    return to_table([row]).iloc[0].rename(None)


def sweep(
    spec: MoESpec | MoELayer,
    tokens: int | Iterable[int] = 1,
    *,
    cache: str = "cold",
    clock: str | None = None,
    quick: bool = False,
    path: FilePath | None = None,
    progress: bool = True,
    device: DeviceChoice = None,
    **axes: Any,
) -> pd.DataFrame:
    """Measure every combination of the axes, each a value or a list of values. Returns a row for each.

    A spec gets random weights. A `MoELayer` is measured on its own weights and with its own router.

    The axes are `tokens`, the fields of `MoESpec`, and:
        routing: "uniform", "zipf", "hot", or recorded ids [tokens, top_k], which are repeated if too few.
        engine: "vklab", "ggml" or "torch".
        op: "layer", "topk_moe", or "mul_mat_id" on matrices [d_ff, d_model] (see also `shared_input`).
        variant, router, subgroup_size, fuse_glu: What to run; by default the plan decides.
        tunables: Such as `{"tile_tokens": [8, 16]}`, or `{"down": {"k_split": 2}}` for one stage. Each variant takes
            those that it has.
        seed: For weights and inputs.

    `cache` is "cold" or "warm". `clock` is "device" or "wall"; with a peer among the engines it is "wall" for all.
    `quick` takes few samples, and leaves out the stages and the floor.
    A point that is wrong or unsupported stays as a row with its reason. An interrupt returns the rows so far.

    With `path`, each row is added to that file of results as it comes, and the same call resumes a sweep that was
    stopped. Rows from another spec, method, device, driver or state of the kernels stay in the file, and are not used.
    """
    groups = expand(spec, {"tokens": tokens, **axes})
    with open_bench(device_of(spec, device), engines_in(groups), cache, clock, quick) as bench:
        journal = None if path is None else Journal(check_path("path", path))
        rows = resume_groups(bench, groups, journal) if journal else run_groups(bench, groups)
        return collect(rows, sum(map(len, groups)), progress)
