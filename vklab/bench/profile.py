"""A row for each dispatch of one layer, for any engine on Vulkan."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from vklab.bench.grid import device_of, expand
from vklab.bench.measure import Bench, run_groups
from vklab.bench.sizes import method_for
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import DeviceChoice
from vklab.kernels.layer import MoELayer
from vklab.moe.spec import MoESpec

_COUNTS = ["subgroup_size", "registers", "spills", "shared_bytes"]
_DISPATCH = ["stage", "pipeline", "grid", "workgroup", "subgroup_size", "barrier", "start_us", "time_us"]
_DISPATCH += ["registers", "spills", "shared_bytes", "constants"]
_POINT = ["model", "weights", "tokens", "op", "variant", "device", "build"]
_OF_ANY_KERNEL = ("variant", "router", "subgroup_size", "fuse_glu", "tunables")


def profile(
    spec: MoESpec | MoELayer,
    tokens: int | Iterable[int] = 1,
    *,
    cache: str = "cold",
    device: DeviceChoice = None,
    **settings: Any,
) -> pd.DataFrame:
    """Check a layer, then time each of its dispatches on the GPU. It takes `sweep`'s settings, such as `engine`.

    Returns a row for each dispatch, with its `spirv` and, where the driver has it, its `machine_code`. With lists of
    settings, `label` tells the points apart. A point that is wrong or fails raises `DeviceError`.
    """
    groups = expand(spec, {"tokens": tokens, **settings})
    opened = device_of(spec, device)
    with Bench(opened, method_for(opened.capabilities, "profile", cache=cache)) as bench:
        points = []
        for row in run_groups(bench, groups):
            if row["status"] != "ok":
                error = Unsupported if row["status"] == "unsupported" else DeviceError
                raise error(f"{row['engine']} at batch {row['tokens']} is {row['status']}: {row['reason']}")
            points.append(row)
    table = dispatch_table(points, _labels(points, ["tokens", *settings]))
    sizes = opened.capabilities.native_subgroup_sizes  # a pipeline that asks for none leaves the choice to the driver
    return table.fillna({"subgroup_size": sizes[0]}) if len(sizes) == 1 else table


def dispatch_table(points: Iterable[dict[str, Any]], labels: Iterable[str]) -> pd.DataFrame:
    """From the rows of points that were measured with `Method.profile`."""
    rows = []
    for point, label in zip(points, labels, strict=True):
        start_us, shared = 0.0, {name: point.get(name) or "" for name in ("engine", *_POINT)}
        for dispatch in point["profile"]:
            rows.append(dispatch | shared | {"label": label, "start_us": start_us})
            start_us += dispatch["time_us"]
    columns = ["engine", *_DISPATCH, "label", *_POINT, "spirv", "machine_code"]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(_COUNTS, "Int64"))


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
