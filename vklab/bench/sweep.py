"""One point, or a grid of them."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from vklab.arguments import check_bool
from vklab.bench.engine import Engine, find_engine
from vklab.bench.grid import device_of, expand
from vklab.bench.measure import Bench, Entry
from vklab.bench.point import Point
from vklab.bench.resume import resume_groups
from vklab.bench.sizes import method_for
from vklab.errors import Unsupported
from vklab.files import FilePath, check_path
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.layer import MoELayer
from vklab.moe.spec import MoESpec
from vklab.progress import progress_bar
from vklab.results.journal import Journal
from vklab.results.row import Row, Status
from vklab.results.table import to_table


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
    """Check one point against float64, then time it.

    Args:
        spec: A spec gets random weights. A `MoELayer` is measured on its own weights and with its own router.
        tokens: The size of the batch.
        cache: "cold" gives each layer of a submission its own weights, as in a model. "warm" repeats one layer.
        clock: "device" for GPU timestamps, or "wall" for the host's clock. By default "wall" only for a peer.
        quick: Take few samples, and leave out the stages and the floor.
        device: A `Device`, an index or part of a name. By default a layer's own, else the best GPU.
        **settings: One value for any of `sweep`'s axes, such as `variant` or `engine`.

    Returns:
        A row of `sweep`'s table. A wrong result has the status "wrong" and no time.

    Raises:
        Unsupported: The device or the engine cannot run this point.
    """
    axes = {name: [value] for name, value in {"tokens": tokens, **settings}.items()}
    groups = expand(spec, axes)
    if len(groups[0]) > 1:
        raise ValueError("measure takes one value for each tunable; sweep takes several")
    with open_bench(device_of(spec, device), engines_in(groups), cache, clock, quick) as bench:
        (row,) = bench.run(groups)
    if row.status is Status.UNSUPPORTED:
        raise Unsupported(row.reason)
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
    """Check and time every combination of the axes.

    Args:
        spec: A spec gets random weights. A `MoELayer` is measured on its own weights and with its own router.
        tokens: The size of the batch, or several.
        cache: "cold" gives each layer of a submission its own weights, as in a model. "warm" repeats one layer.
        clock: "device" for GPU timestamps, or "wall" for the host's clock. With a peer among the engines, the default
            is "wall" for all.
        quick: Take few samples, and leave out the stages and the floor.
        path: A file of results. Each row is added to it as it comes, and the same call resumes a sweep that was
            stopped. Rows of another spec, method, device, driver or state of the kernels stay there, and are not used.
        progress: Show a bar if it takes a while.
        device: A `Device`, an index or part of a name. By default a layer's own, else the best GPU.
        **axes: A value, or a list of values, for any of the fields of `MoESpec` and for:
            routing: "uniform", "zipf", "hot", or recorded ids [tokens, top_k], which are repeated if too few.
            engine: "vklab", the name of a peer, or a build of one.
            op: "layer", "topk_moe", or "mul_mat_id" on matrices [d_ff, d_model].
            shared_input: For "mul_mat_id": whether a token's slots share one input, as for gate and up.
            seed: For weights and inputs.
            variant, router, subgroup_size, fuse_glu: Which of vklab's kernels to run. By default the plan decides.
            tunables: Such as `{"tile_tokens": [8, 16]}`, or `{"down": {"k_split": 2}}` for one stage. Each variant
                takes those that it has.

    Returns:
        A row for each point; docs/measuring.md has the columns. A point that is wrong or cannot run stays as a row with
        its reason. After an interrupt, the rows so far.
    """
    groups = expand(spec, {"tokens": tokens, **axes})
    with open_bench(device_of(spec, device), engines_in(groups), cache, clock, quick) as bench:
        rows = bench.run(groups) if path is None else resume_groups(bench, groups, Journal(check_path("path", path)))
        return collect(rows, sum(map(len, groups)), progress)


def open_bench(
    device: DeviceChoice,
    engines: Iterable[Engine | str],
    cache: str = "cold",
    clock: str | None = None,
    quick: bool = False,
) -> Bench:
    """With a peer among the engines, all are timed by the wall clock, unless `clock` says otherwise."""
    device = open_device(device)
    if clock == "device" and not device.capabilities.timestamp_ns:
        raise Unsupported(f'{device.name} has no timestamps. Time it with clock="wall".')
    if not clock:
        has_peer = any(find_engine(engine).is_peer for engine in engines)
        clock = "wall" if has_peer else "device"
    purpose = "quick" if check_bool("quick", quick) else "full"
    return Bench(device, method_for(device.capabilities, purpose, cache=cache, clock=clock))


def engines_in(groups: Iterable[Iterable[Entry]]) -> set[Engine]:
    return {find_engine(entry.engine) for group in groups for entry in group if isinstance(entry, Point)}


def collect(rows: Iterator[Row], total: int, progress: bool = True) -> pd.DataFrame:
    """Show progress if it takes a while, and keep the rows so far on an interrupt."""
    kept = []
    try:
        for row in progress_bar(rows, total=total, unit="point", disable=not progress):
            kept.append(row)
    except KeyboardInterrupt:
        warnings.warn(f"Interrupted: keeping the first {len(kept)} of {total} points.", stacklevel=3)
    return to_table(kept)
