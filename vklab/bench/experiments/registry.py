"""An experiment is a named function from a device to a tidy table: small on a CPU, at a model's size on a GPU."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.bench.bench import Bench, run_groups
from vklab.bench.points import Method, Point
from vklab.bench.results import COLUMNS, to_table
from vklab.bench.results_file import load_results, save_results
from vklab.errors import DeviceError, Unsupported
from vklab.files import replace_file
from vklab.gpu.device import Device
from vklab.gpu.program import Dispatch, build_pipelines
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.router_steps import topk_moe_steps
from vklab.kernels.scratch import Scratch
from vklab.kernels.tuned import tuned_plan
from vklab.paths import DATA

Experiment = Callable[[Device], pd.DataFrame]
_EXPERIMENTS: dict[str, Experiment] = {}


def experiment(function: Experiment) -> Experiment:
    """Make this function known to `vklab record`, by its name."""
    _EXPERIMENTS[function.__name__] = function
    return function


def experiments() -> dict[str, Experiment]:
    """Those of every module in this package."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return dict(_EXPERIMENTS)


def on_cpu(device: Device) -> bool:
    return device.capabilities.kind == "cpu"


def quick_bench(device: Device, **changes: Any) -> Bench:
    """Few samples, so that a reader waits seconds. `changes` are fields of `Method`."""
    pace = {"layers": 1, "warm_up_s": 0, "budget_s": 0.05} if on_cpu(device) else {"layers": 8, "warm_up_s": 0.02}
    usual: dict[str, Any] = {"samples": 5, "budget_s": 0.2, "submission_s": 0.02, "stages": False, "floor": False}
    return Bench(device, Method(**{**usual, **pace, **changes}))


def measure_groups(bench: Bench, groups: Sequence[Sequence[Point | dict[str, Any]]]) -> pd.DataFrame:
    """A row for each point; those of a group take turns. Their pipelines are first built side by side."""
    steps: list[Dispatch] = []
    for point in chain.from_iterable(groups):
        if isinstance(point, Point) and point.engine == "vklab" and point.op != "mul_mat_id":
            with suppress(Unsupported):  # measuring the point will report it
                steps += _steps(point, bench.device)
    with suppress(Unsupported, DeviceError):  # likewise
        build_pipelines(bench.device, steps)
    return to_table(run_groups(bench, groups))


def _steps(point: Point, device: Device) -> list[Dispatch]:
    """Without buffers."""
    plan = tuned_plan(point.spec, point.tokens, device.capabilities, point.policy)
    if point.op == "topk_moe":
        return topk_moe_steps(plan.router, plan.lanes, point.spec, point.tokens, None, None, Scratch())
    return dry_steps(plan)


def run_experiment(function: Experiment, device: Device) -> pd.DataFrame:
    """Every row names the device."""
    return function(device).reset_index(drop=True).assign(device=device.capabilities.label)


def recording_path(function: Experiment, device_name: str = "H100", folder: Path = DATA) -> Path:
    """The lessons read the H100's files. Another device's have its own name, so they never replace those."""
    short = "h100" if "H100" in device_name else "-".join(re.findall(r"[a-z0-9]+", device_name.split("(")[0].lower()))
    return folder / f"{short}-{function.__name__}.csv"


def save_recording(table: pd.DataFrame, path: Path) -> None:
    if set(COLUMNS) <= set(table.columns):
        save_results(table, path)
    else:
        replace_file(path, table.to_csv(index=False, lineterminator="\n"))


def load_recording(path: Path) -> pd.DataFrame:
    """The `device` column says that the rows are recorded, and charts print it."""
    are_results = "format_version" in pd.read_csv(path, nrows=0).columns
    table = load_results(path) if are_results else pd.read_csv(path, keep_default_na=False, na_values=[""])
    return table.assign(device="recorded on " + table["device"])
