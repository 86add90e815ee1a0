"""Record each target's capabilities, and what its compiler makes of our kernels and of ggml's.

ggml is the build in $VKLAB_GGML_DIR, else this environment's. The column `build` names it. The script prints the
table for docs/cards.md.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import pandas as pd

import vklab
from vklab.bench.targets import CAPABILITIES_FILE, COMPILED_FILE, TARGETS, recorded_capabilities
from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import Capabilities

BY_NAME = ("tiled_int8", "coopmat_int8")  # no plan picks these
FIGURES = ["subgroup_size", "registers", "spills", "shared_bytes", "occupancy", "instructions"]


def record_capabilities() -> None:
    """The H100's entry stays as it is, unless this machine has one."""
    devices = {}
    for key, target in TARGETS.items():
        with target.child(lambda index: SimpleNamespace(describe=lambda: adapters()[index].capabilities)) as child:
            devices[key] = replace(child.call("describe"), name=target.name)
    for key in ("lavapipe", "h100"):
        with suppress(ValueError):  # no such device here
            devices[key] = vklab.open_device(key).capabilities
    stored = json.loads(CAPABILITIES_FILE.read_text(encoding="utf-8"))
    for key, capabilities in devices.items():
        stored[key] = without_defaults(capabilities)
    lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in stored.items()]
    CAPABILITIES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def without_defaults(capabilities: Capabilities) -> dict[str, Any]:
    return {name: value for name, value in asdict(capabilities).items() if value != getattr(Capabilities, name, None)}


def loops(machine_code: str) -> list[list[str]]:
    """The instructions of each loop in RADV's or Intel's listing, an outer loop before its inner ones.

    The basic blocks follow, since that is what a compiler makes of a loop with a single turn.
    """
    code: list[str] = []
    labels: dict[str, int] = {}  # label → its place in `code`
    ends: dict[int, int] = {}  # a loop's start → the place after the last jump back to it
    for line in machine_code.splitlines():
        if label := re.match(r"(BB\d+|LABEL\d+):", line):
            labels[label[1]] = len(code)
        elif repeated := re.match(r"\s*\(then repeated (\d+) times", line):
            code += [code[-1]] * int(repeated[1])
        elif line.strip() and not re.match(r"\s*(START|END|;|/\*|.*MsgDesc)", line):
            code.append(line)
            jump = re.search(r"(?:branch\S*|while.*JIP:)\s+(\w+)", line)
            if jump and jump[1] in labels:
                ends[labels[jump[1]]] = len(code)
    return [code[start:end] for start, end in [*sorted(ends.items()), *pairwise(labels.values())]]


def main_loop(row: Any) -> tuple[list[str], float]:
    """The loop with the most of the widest kind of multiplication, and a lane's multiply-adds in one turn of it."""
    multiply_adds_by_pattern = {
        "v_wmma": 16 * 16 * 16 / row.subgroup_size,
        "dpas": 8 * 16 * 16 / row.subgroup_size,
        "v_dot4|dp4a": 4,
        r"v_(fmac|mac|fma|fma_mix|mad)_f32|\bmad\(": 1,
    }
    candidates = loops(row.machine_code)
    for pattern, multiply_adds in multiply_adds_by_pattern.items():
        counts = [len([line for line in loop if re.search(pattern, line)]) for loop in candidates]
        most = max(counts)
        if most:
            return candidates[counts.index(most)], most * multiply_adds
    raise ValueError(f"no loop of {row.pipeline} multiplies")


def exact_multiply_adds(row: Any) -> float | None:
    """For most of our kernels the constants tell a lane's multiply-adds in a turn, without those that dequantize."""
    constants = dict(pair.split("=") for pair in row.constants.split())
    if "IN_FLIGHT" in constants:  # a mat-vec: cells of 32 weights
        return 32 * int(constants["IN_FLIGHT"]) * int(constants["MATRICES"])
    if "RUN_TOKENS" in constants:  # tiles on plain arithmetic: a lane's weights, for each token
        weights = 128 if row.engine == "tiled_int8" else 64
        return weights * int(constants["TILE_TOKENS"])
    if row.engine == "coopmat_int8":  # one step of gate and up, shared out over the workgroup
        weights = 64 * 32 * int(constants["GROUP_STRIPS"])
        return weights * int(constants["TILE_TOKENS"]) / int(constants["WORKGROUP"])
    return None


def per_multiply_add(row: Any) -> float:
    """The main loop's instructions, over the multiply-adds that a lane does in one turn of it."""
    loop, counted = main_loop(row)
    return round(len(loop) / (exact_multiply_adds(row) or counted), 3)


def gate_up_profile(target: str, spec: vklab.MoESpec) -> pd.DataFrame:
    """The gate and up kernel: the plan's at each subgroup size of the card, those in BY_NAME, and ggml's."""
    sizes = list(recorded_capabilities()[target].native_subgroup_sizes)
    tables = [vklab.profile(spec, [1, 512], target=target, engine=["vklab", "ggml"], subgroup_size=sizes)]
    for name in BY_NAME:
        with suppress(vklab.Unsupported):
            tables.append(vklab.profile(spec, 512, target=target, variant=name).assign(engine=name, label=name))
    table = pd.concat(tables)
    is_product = (table["stage"] == "gate_up") & ~table["pipeline"].str.startswith("add_id")
    return table[is_product].drop_duplicates("label")


def compiled_rows() -> Iterator[dict[str, Any]]:
    for target in TARGETS:
        for spec in (vklab.preset("granite-3b"), vklab.preset("qwen3.6-35b")):
            for row in gate_up_profile(target, spec).itertuples():
                usual_size = vklab.explain(spec, row.tokens, device=recorded_capabilities()[target]).lanes.size
                yield {
                    "target": target,
                    **{name: getattr(row, name) for name in ("weights", "tokens", "engine", "pipeline", *FIGURES)},
                    "per_multiply_add": per_multiply_add(row),
                    "chosen": row.engine != "vklab" or row.subgroup_size == usual_size,
                    "build": row.build.partition(" (")[0] if row.engine == "ggml" else "",  # such as "ggml 1.1.1"
                }


def table_cell(row: Any) -> str:
    text = f"{row.per_multiply_add:.2f}"
    if pd.notna(row.occupancy):
        text += f" ({row.occupancy:.0f}×{row.subgroup_size})"
    if row.spills:
        text += f" with {row.spills} spills"
    return text


def table_lines() -> list[str]:
    """The table in docs/cards.md."""
    rows = pd.read_csv(COMPILED_FILE).query("chosen")
    rows["cell"] = [table_cell(row) for row in rows.itertuples()]
    cells = rows.pivot(index=["target", "engine"], columns=["tokens", "weights"], values="cell")
    cells = cells.fillna("")[[(1, "q8_0"), (1, "q4_k"), (512, "q8_0"), (512, "q4_k")]]
    lines = []
    for target in TARGETS:
        for engine in ("vklab", *BY_NAME, "ggml"):
            if (target, engine) in cells.index:
                heading = f"`{target}`" if engine == "vklab" else ""
                lines.append(f"| {heading} | {engine} | {' | '.join(cells.loc[target, engine])} |")
    return lines


if __name__ == "__main__":
    record_capabilities()
    pd.DataFrame(compiled_rows()).to_csv(COMPILED_FILE, index=False)
    print(*table_lines(), sep="\n")
