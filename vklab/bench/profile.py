"""A row for each dispatch of one layer, for any engine on Vulkan."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from vklab.bench.child import ChildError
from vklab.bench.grid import device_of, expand
from vklab.bench.measure import Bench, Entry, run_groups
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.bench.targets import Target, find_target, recorded_capabilities
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device, DeviceChoice
from vklab.kernels.layer import MoELayer
from vklab.moe.spec import MoESpec

_COUNTS = ["subgroup_size", "registers", "spills", "shared_bytes", "occupancy", "instructions"]
_DISPATCH = ["stage", "pipeline", "grid", "workgroup", "subgroup_size", "barrier", "start_us", "time_us"]
_DISPATCH += ["registers", "spills", "shared_bytes", "occupancy", "instructions", "constants"]
_POINT = ["model", "weights", "tokens", "op", "variant", "device", "build"]
_OF_ANY_KERNEL = ("variant", "router", "subgroup_size", "fuse_glu", "tunables")


def profile(
    spec: MoESpec | MoELayer,
    tokens: int | Iterable[int] = 1,
    *,
    cache: str = "cold",
    device: DeviceChoice = None,
    target: str | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Check a layer, then time each of its dispatches on the GPU. It takes `sweep`'s settings, such as `engine`.

    Returns a row for each dispatch, with its `spirv` and, where the driver has it, its `machine_code`. With lists of
    settings, `label` tells the points apart. A point that is wrong or fails raises `DeviceError`.

    With a `target`, such as "rx7900xtx", the layer is planned and compiled for that card, and neither run nor timed.
    """
    groups = expand(spec, {"tokens": tokens, **settings})
    if target is None:
        opened = device_of(spec, device)
        points, limits = _timed(groups, opened, cache), opened.capabilities
    elif device is not None:
        raise ValueError("give a device or a target, not both")
    else:
        points, limits = _compiled(groups, find_target(target)), recorded_capabilities()[target]
    table = dispatch_table(points, _labels(points, ["tokens", *settings]))
    sizes = limits.native_subgroup_sizes  # a pipeline that asks for none leaves the choice to the driver
    return table.fillna({"subgroup_size": sizes[0]}) if len(sizes) == 1 else table


def dispatch_table(points: Iterable[dict[str, Any]], labels: Iterable[str]) -> pd.DataFrame:
    """From the rows of points that were measured with `Method.profile`, or compiled for a target."""
    rows = []
    for point, label in zip(points, labels, strict=True):
        start_us, shared = 0.0, {name: point.get(name) or "" for name in ("engine", *_POINT)}
        for dispatch in point["profile"]:
            rows.append(dispatch | shared | {"label": label, "start_us": start_us})
            start_us += dispatch.get("time_us", 0)
    columns = ["engine", *_DISPATCH, "label", *_POINT, "spirv", "machine_code"]
    table = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(_COUNTS, "Int64"))
    return table.assign(start_us=table["start_us"].mask(table["time_us"].isna()))


def _timed(groups: list[list[Entry]], device: Device, cache: str) -> list[dict[str, Any]]:
    with Bench(device, method_for(device.capabilities, "profile", cache=cache)) as bench:
        rows = [_unless_faulty(row) for row in run_groups(bench, groups)]
    points = [point for group in groups for point in group if isinstance(point, Point)]
    return [row | {"label": point.engine.label} for row, point in zip(rows, points, strict=True)]


def _unless_faulty(row: dict[str, Any]) -> dict[str, Any]:
    if row["status"] != "ok":
        error = Unsupported if row["status"] == "unsupported" else DeviceError
        raise error(f"{row['engine']} at batch {row['tokens']} is {row['status']}: {row['reason']}")
    return row


def _compiled(groups: list[list[Entry]], target: Target) -> list[dict[str, Any]]:
    points: list[Any] = [
        each if isinstance(each, Point) else _unless_faulty(each) for group in groups for each in group
    ]
    if any(point.op != "layer" for point in points):
        raise ValueError('a target compiles whole layers, so op must be "layer"')
    rows = {}
    for engine in dict.fromkeys(point.engine for point in points):
        own = [point for point in points if point.engine == engine]
        place = {"device": f"{target.name}: compiled, not run", "label": engine.label}
        try:
            for point, found in zip(own, engine.compile_for(target, own), strict=True):
                rows[point] = point.columns() | point.asked() | found | place
        except ChildError as error:
            raise DeviceError(f"Compiling {engine.label} for the {target.name} failed. {error}") from None
    return [rows[point] for point in points]


def _labels(points: list[dict[str, Any]], settings: list[str]) -> list[str]:
    """The engine, with each setting that differs among its points, and a number if that is not enough."""
    labels: list[str] = []
    for point in points:
        words = [point["label"]]
        for name in settings:
            values = {str(each.get(name)) for each in points if each["engine"] == point["engine"]}
            if len(values) > 1 and name != "engine" and (point["engine"] == "vklab" or name not in _OF_ANY_KERNEL):
                words.append(f"{name}={point.get(name)}")
        label = " ".join(words)
        labels.append(f"{label} ({len(labels) + 1})" if label in labels else label)
    return labels
