"""A grid of the playground's cells, recorded on a GPU. The file has a line of JSON for each cell, after a heading."""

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
from vklab.kernels.names import VARIANTS
from vklab.paths import DATA
from vklab.progress import progress_bar
from vklab.results.table import recorded_label
from vklab.ui.playground.meter import Meter, live_source
from vklab.ui.playground.settings import PEER, PLAN, Budget, Cell, Source, View
from vklab.ui.playground.survey import Survey

SUFFIX = "-playground.jsonl.gz"
# Most of a recording's time goes into checking, so subgroup sizes that are not native get only the first four.
KERNELS = (
    PEER,
    "matvec",
    "tiled_ballot",
    "tiled_sorted",
    "naive",
    "matvec_fused",
    "tiled_serial",
    "coopmat",
    "coopmat_direct",
    "coopmat_stream",
)
GRID: dict[str, list[Any]] = {
    "model": ["granite-3b"],
    "weights": ["q8_0"],
    "routing": ["uniform"],
    "experts": [8, 40, 128],
    "top_k": [1, 2, 4, 8],
    "tokens": [1, 4, 8, 16, 32, 128, 512],
    "subgroup_size": [16, 32, 64],
}


def _line(value: Any) -> bytes:
    """Figures keep four digits, which halves the file."""
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(rounded).encode() + b"\n"


def recordings() -> dict[str, Path]:
    """By their names in the choice of device."""
    found = {path.name.removesuffix(SUFFIX): path for path in sorted(DATA.glob(f"*{SUFFIX}"))}
    return {f"Recorded on {'an H100' if name == 'h100' else name}": path for name, path in found.items()}


def record(device: Device, path: Path, grid: dict[str, list[Any]], kernels: tuple[str, ...]) -> Counter[str]:
    """Counts the rows by status. Each cell is written as it comes, so a file that was cut short still loads."""
    live, counts = live_source(device), Counter[str]()
    grid = grid | {"subgroup_size": [size for size in grid["subgroup_size"] if size in live.modes]}
    view = View(replace(live, grid=grid), Cell(*(values[0] for values in grid.values())), {}, kernels)
    with closing(Meter(device.index, device.validate, live.budget)) as meter, gzip.open(path, "wb") as file:
        survey = Survey(view, limits=(limits := meter.limits()))
        modes = [(size, live.modes[size]) for size in grid["subgroup_size"]]
        heading = {"device": live.label, "grid": grid, "modes": modes, "budget": asdict(live.budget)}
        file.write(_line(heading | {"limits": asdict(limits)}))
        for cell in progress_bar(view.over(*grid), unit="cell"):
            names = (PLAN, *kernels[: None if live.modes[cell.subgroup_size] == "native" else 4])
            shown = {name: VARIANTS.get(name) for name in names if not survey.row(cell, name)}  # not cut off
            survey = survey.with_round(cell, rows := meter.measure(cell, shown, limits))
            counts.update(row["status"] for name, row in rows.items() if name != PLAN)
            file.write(_line([cell, rows]))
            file.flush()
    return counts


@cache
def load(path: Path) -> Source:
    lines = []
    with gzip.open(path) as file, suppress(EOFError):
        for line in file:
            lines.append(json.loads(line))
    heading, *cells = lines
    label = recorded_label(heading["device"], cells[0][1][PLAN].get("shader_hash") if cells else None)
    rounds = {Cell(*cell): {name: row | {"device": label} for name, row in rows.items()} for cell, rows in cells}
    reads = {int(mib): time_us for mib, time_us in heading["limits"]["read_us"].items()}
    limits = Limits(**heading["limits"] | {"read_us": reads})
    return Source(label, Budget(**heading["budget"]), heading["grid"], dict(heading["modes"]), None, rounds, limits)
