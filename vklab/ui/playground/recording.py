"""A grid of the playground's cells, recorded on a GPU.

The file is gzipped JSON lines: a heading, then `[cell, {kernel: columns}]` for each cell. The plan's row also has the
keys "why", "plan", "loads" and "shaders_run". Files of earlier releases must keep opening.
"""

import gzip
import json
from collections import Counter
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from vklab.bench.limits import Limits
from vklab.gpu.device import Device
from vklab.gpu.steps import noting_shader_files
from vklab.kernels.names import VARIANTS
from vklab.paths import DATA
from vklab.progress import progress_bar
from vklab.results.recordings import SHADERS_RUN, describe_shaders, recorded_label
from vklab.results.row import Row
from vklab.ui.playground.meter import PEERS, Meter, live_origin
from vklab.ui.playground.settings import PLAN, Budget, Cell, Gap, Origin, Round, View
from vklab.ui.playground.survey import Survey

SUFFIX = "-playground.jsonl.gz"
H100 = "Recorded on an H100"
GRID: dict[str, list[Any]] = {
    "model": ["granite-3b"],
    "weights": ["q8_0"],
    "routing": ["uniform"],
    "experts": [8, 40, 128],
    "top_k": [1, 2, 4, 8],
    "tokens": [1, 4, 8, 16, 32, 128, 512],
    "subgroup_size": [16, 32, 64],
}
# Most of a recording's time goes into checking, so subgroup sizes that are not native get few variants.
_NATIVE_ONLY = ("naive", "matvec_fused", "tiled_serial", "coopmat", "coopmat_direct", "coopmat_stream")
KERNELS = (*PEERS, "matvec", "tiled_ballot", "tiled_sorted", *_NATIVE_ONLY)


def recordings() -> dict[str, Path]:
    """By their names in the choice of device."""
    found = {}
    for path in sorted(DATA.glob(f"*{SUFFIX}")):
        device = path.name.removesuffix(SUFFIX)
        found[H100 if device == "h100" else f"Recorded on {device}"] = path
    return found


def record(device: Device, path: Path, grid: dict[str, list[Any]], kernels: tuple[str, ...]) -> Counter[str]:
    """Measure the plan and `kernels` on the grid. Returns how many rows have each status.

    Each cell is written as it comes, so a file that was cut short still loads.
    """
    live = live_origin(device)
    modes = {size: live.modes[size] for size in grid["subgroup_size"] if size in live.modes}
    grid = grid | {"subgroup_size": list(modes)}
    first_cell = Cell(**{name: values[0] for name, values in grid.items()})
    view = View(replace(live, grid=grid), first_cell, {}, kernels)
    counts: Counter[str] = Counter()
    with closing(Meter(device.index, device.validate, live.budget)) as meter, gzip.open(path, "wb") as file:
        limits = meter.limits()
        heading = {"device": live.label, "grid": grid, "modes": list(modes.items())}
        file.write(_line(heading | {"budget": asdict(live.budget), "limits": asdict(limits)}))
        survey = Survey(view, limits=limits)
        for cell in progress_bar(view.over(*grid), unit="cell"):
            is_native = modes[cell.subgroup_size] == "native"
            names = [name for name in view.shown if is_native or name not in _NATIVE_ONLY]
            shown = {name: VARIANTS.get(name) for name in names if not survey.row(cell, name)}  # not cut off
            with noting_shader_files() as files_run:
                new_round = meter.measure(cell, shown, limits)
            survey = survey.with_round(cell, new_round)
            counts.update(row.status.value for name, row in new_round.rows.items() if name != PLAN)
            file.write(_line([cell, _stored_round(new_round, files_run)]))
            file.flush()
    return counts


def _line(value: Any) -> bytes:
    """Figures keep four digits, which halves the file."""
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(rounded).encode() + b"\n"


def _stored_round(measured: Round, files_run: set[str]) -> dict[str, dict[str, Any]]:
    stored = {name: row.columns() for name, row in measured.rows.items()}
    if PLAN in stored:
        stored[PLAN] |= {"why": measured.why, "plan": measured.plan, "loads": measured.rows[PLAN].loads}
        stored[PLAN][SHADERS_RUN] = describe_shaders(files_run)
    return stored


def _loaded_round(stored: dict[str, dict[str, Any]], device: str) -> Round:
    plan_columns = stored.get(PLAN, {})
    why = plan_columns.pop("why", "")
    plan = tuple((key, text) for key, text in plan_columns.pop("plan", []))
    rows: dict[str, Row] = {}
    for name, columns in stored.items():
        loads = tuple(columns.pop("loads", []))
        kind = Row if "engine" in columns else Gap
        rows[name] = replace(kind.from_columns(columns), device=device, loads=loads)
    return Round(rows, why, plan)


@cache
def load(path: Path) -> Origin:
    lines = []
    with gzip.open(path) as file, suppress(EOFError):  # it was cut short
        for line in file:
            lines.append(json.loads(line))
    heading, *cells = lines
    stored_rows = [columns for _, stored in cells for columns in stored.values()]
    shaders = next((columns["shader_hash"] for columns in stored_rows if "shader_hash" in columns), None)
    shaders_run = " ".join(columns.pop(SHADERS_RUN) for columns in stored_rows if SHADERS_RUN in columns)
    label = recorded_label(heading["device"], shaders, shaders_run.strip())
    engines = dict.fromkeys(columns.get("engine", PLAN) for columns in stored_rows)
    read_us = {int(mib): time_us for mib, time_us in heading["limits"]["read_us"].items()}
    return Origin(
        label,
        Budget(**heading["budget"]),
        heading["grid"],
        modes=dict(heading["modes"]),
        peers=tuple(name for name in engines if name != PLAN),
        rounds={Cell(*cell): _loaded_round(stored, label) for cell, stored in cells},
        limits=Limits(**heading["limits"] | {"read_us": read_us}),
    )
