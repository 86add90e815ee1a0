"""A row for each dispatch of one layer, for any engine on Vulkan."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from vklab.bench.child import ChildError
from vklab.bench.grid import KERNEL_AXES, device_of, expand
from vklab.bench.measure import Bench, Entry
from vklab.bench.ops import OPS
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.bench.targets import Target, find_target, recorded_capabilities
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device, DeviceChoice
from vklab.kernels.layer import MoELayer
from vklab.moe.spec import MoESpec
from vklab.results.row import Row, Status

_RESOURCE_COLUMNS = ("registers", "spills", "shared_bytes", "occupancy", "instructions")
_LAUNCH_COLUMNS = ("stage", "pipeline", "grid", "workgroup", "subgroup_size", "barrier")
_POINT_COLUMNS = ("model", "weights", "tokens", "op", "variant", "status", "reason", "device", "build")
_COLUMNS = (
    "engine",
    *_LAUNCH_COLUMNS,
    "start_us",
    "time_us",
    *_RESOURCE_COLUMNS,
    "constants",
    "label",
    *_POINT_COLUMNS,
    "spirv",
    "machine_code",
)
_NO_DISPATCH: dict[str, Any] = {
    "stage": "",
    "pipeline": "",
    "barrier": False,
    "constants": "",
    "spirv": b"",
    "machine_code": "",
}


def profile(
    spec: MoESpec | MoELayer,
    tokens: int | Iterable[int] = 1,
    *,
    cache: str = "cold",
    device: DeviceChoice = None,
    target: str | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Check a layer, then time each of its dispatches on the GPU.

    Args:
        spec: A spec gets random weights. A `MoELayer` is profiled on its own weights and with its own router.
        tokens: The size of the batch, or several.
        cache: "cold" gives each layer of a submission its own weights, as in a model. "warm" repeats one layer.
        device: A `Device`, an index or part of a name. By default a layer's own, else the best GPU.
        target: In place of a device, a card such as "rx7900xtx". The layer is planned and compiled for it, and neither
            run nor timed.
        **settings: A value, or a list of values, for any of `sweep`'s axes, such as `engine`.

    Returns:
        A row for each dispatch, with its `spirv` and, where the driver has it, its `machine_code`. `label` tells the
        points apart. A point that is wrong has its dispatches without times, and one that failed has a single row.
        Either gives a warning, and says so in `status`, `reason` and `label`.

    Raises:
        Unsupported: The device or the engine cannot run one of the points.
    """
    groups = expand(spec, {"tokens": tokens, **settings})
    points = _all_points(groups)
    if target is None:
        opened = device_of(spec, device)
        capabilities = opened.capabilities
        rows = _timed(groups, opened, cache)
    elif device is None:
        rows = _compiled(points, find_target(target))
        capabilities = recorded_capabilities()[target]
    else:
        raise ValueError("give a device or a target, not both")

    labels = _labels(points, rows, ["tokens", *settings])
    for row, label in zip(rows, labels, strict=True):
        if row.is_faulty:
            warnings.warn(f"{label} has no times at batch {row.tokens}: {row.reason}", stacklevel=2)
    table = dispatch_table(rows, labels)
    if target is not None:
        table["status"] = "not run"
    sizes = capabilities.native_subgroup_sizes
    if len(sizes) == 1:  # a pipeline that asks for no size leaves the choice to the driver, which has only this one
        return table.fillna({"subgroup_size": sizes[0]})
    return table


def dispatch_table(rows: Iterable[Row], labels: Iterable[str]) -> pd.DataFrame:
    """From the rows of points that were measured with `Method.profile`, or compiled for a target."""
    records = []
    for row, label in zip(rows, labels, strict=True):
        columns = row.columns()
        shared = {name: columns.get(name, "") for name in ("engine", *_POINT_COLUMNS)}
        start_us = 0.0
        for dispatch in row.profile or [_NO_DISPATCH]:
            records.append(dispatch | shared | {"label": label, "start_us": start_us})
            start_us += dispatch.get("time_us", 0)
    table = pd.DataFrame(records, columns=list(_COLUMNS))
    table = table.astype(dict.fromkeys(["subgroup_size", *_RESOURCE_COLUMNS], "Int64"))
    return table.assign(start_us=table["start_us"].mask(table["time_us"].isna()))


def _all_points(groups: Sequence[Sequence[Entry]]) -> list[Point]:
    points = []
    for group in groups:
        for entry in group:
            if isinstance(entry, Row):
                raise _unsupported(entry)
            points.append(entry)
    return points


def _unsupported(row: Row) -> Unsupported:
    return Unsupported(f"{row.engine} at batch {row.tokens} is unsupported: {row.reason}")


def _timed(groups: Sequence[Sequence[Entry]], device: Device, cache: str) -> list[Row]:
    rows = []
    with Bench(device, method_for(device.capabilities, "profile", cache=cache)) as bench:
        for row in bench.run(groups):
            if row.status is Status.UNSUPPORTED:
                raise _unsupported(row)
            rows.append(row)
    return rows


def _compiled(points: Sequence[Point], target: Target) -> list[Row]:
    if not all(OPS[point.op].is_layer for point in points):
        raise ValueError('a target compiles whole layers, so op must be "layer"')
    rows = {}
    for engine in dict.fromkeys(point.engine for point in points):
        own = [point for point in points if point.engine == engine]
        try:
            compiled = list(engine.compile_for(target, own))
        except ChildError as error:
            raise DeviceError(f"Compiling {engine.label} for the {target.name} failed. {error}") from None
        for point, found in zip(own, compiled, strict=True):
            rows[point] = replace(
                point.row(),
                status=Status.UNSUPPORTED,  # it cannot run here
                device=f"{target.name}: compiled, not run",
                variant=found["variant"],
                build=found["build"],
                reason=found.get("reason", ""),
                profile=tuple(found["profile"]),
            )
    return [rows[point] for point in points]


def _labels(points: Sequence[Point], rows: Sequence[Row], settings: Sequence[str]) -> list[str]:
    """The engine, with each setting that differs among its points, and a number if that is not enough."""
    labels: list[str] = []
    for point, row in zip(points, rows, strict=True):
        same_engine = [other.columns() for other in rows if other.engine == row.engine]
        words = [point.engine.label]
        for name in settings:
            if name == "engine" or (point.engine.is_peer and name in KERNEL_AXES):
                continue
            if len({str(columns.get(name)) for columns in same_engine}) > 1:
                words.append(f"{name}={row.columns().get(name)}")
        if row.is_faulty:
            words.append(f"({row.status})")
        if " ".join(words) in labels:
            words.append(f"({len(labels) + 1})")
        labels.append(" ".join(words))
    return labels
