"""An experiment is a named function from a device to a tidy table: small on a CPU, at a model's size on a GPU."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vklab.bench.sizes import Method
from vklab.bench.workload import Workload
from vklab.files import replace_file
from vklab.gpu.device import Device
from vklab.gpu.shader import shader_hash
from vklab.moe import reference
from vklab.moe.spec import MoESpec
from vklab.paths import DATA, short_name
from vklab.results.files import load_results, save_results
from vklab.results.table import COLUMNS, recorded_label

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


def quickly(device: Device) -> dict[str, Any]:
    """Arguments for a sweep that a reader waits only seconds for."""
    return {"quick": True, "progress": False, "device": device}


def sweep_ids(spec: MoESpec, pattern: str, tokens: int) -> np.ndarray:
    """The experts that a sweep's first layer picks."""
    workload = Workload(spec, pattern, 0, Method(layers=1))
    return reference.choose(spec, workload.x(tokens) @ workload.routers[0].T)


def run_experiment(function: Experiment, device: Device) -> pd.DataFrame:
    """Every row names the device and the shaders."""
    table = function(device).reset_index(drop=True)
    return table.assign(device=device.capabilities.label, shader_hash=shader_hash())


def recording_path(function: Experiment, device_name: str = "H100", folder: Path = DATA) -> Path:
    """The lessons read the H100's files. Another device's have its own name, so they never replace those."""
    return folder / f"{short_name(device_name)}-{function.__name__}.csv"


def save_recording(table: pd.DataFrame, path: Path) -> None:
    if set(COLUMNS) <= set(table.columns):
        save_results(table, path)
    else:
        replace_file(path, table.to_csv(index=False, lineterminator="\n"))


def load_recording(path: Path) -> pd.DataFrame:
    """The `device` column says that the rows are recorded, and charts print it."""
    are_results = "format_version" in pd.read_csv(path, nrows=0).columns
    table = load_results(path) if are_results else pd.read_csv(path, keep_default_na=False, na_values=[""])
    return table.assign(device=recorded_label(table["device"].iloc[0], table.iloc[0].get("shader_hash")))
