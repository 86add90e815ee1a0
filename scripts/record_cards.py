"""Record each target's capabilities, and what its compiler makes of our kernels and of ggml's. See docs/cards.md."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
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
    stored, devices = json.loads(CAPABILITIES_FILE.read_text(encoding="utf-8")), {}
    for key, target in TARGETS.items():
        with target.child(lambda index: SimpleNamespace(describe=lambda: adapters()[index].capabilities)) as child:
            devices[key] = replace(child.call("describe"), name=target.name)
    for key in ("lavapipe", "h100"):
        with suppress(ValueError):
            devices[key] = vklab.open_device(key).capabilities
    for key, found in devices.items():
        stored[key] = {name: each for name, each in asdict(found).items() if each != getattr(Capabilities, name, None)}
    lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in stored.items()]
    CAPABILITIES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def loops(machine_code: str) -> list[list[str]]:
    """The instructions of each loop in RADV's or Intel's listing, an outer loop before its inner ones."""
    labels, code, ends = {}, list[str](), {}
    for line in machine_code.splitlines():
        if label := re.match(r"(BB\d+|LABEL\d+):", line):
            labels[label[1]] = len(code)
        elif repeated := re.match(r"\s*\(then repeated (\d+) times", line):
            code += code[-1:] * int(repeated[1])
        elif line.strip() and not re.match(r"\s*(START|END|;|/\*|.*MsgDesc)", line):
            code.append(line)
            if (jump := re.search(r"(?:branch\S*|while.*JIP:)\s+(\w+)", line)) and jump[1] in labels:
                ends[labels[jump[1]]] = len(code)
    return [code[start:end] for start, end in sorted(ends.items())]


def per_multiply_add(row: Any) -> float:
    """The main loop's instructions, over the multiply-adds that a lane does in one turn of it."""
    kinds = (
        ("v_wmma", 16 * 16 * 16 / row.subgroup_size),
        ("dpas", 8 * 16 * 16 / row.subgroup_size),
        ("v_dot4|dp4a", 4),
        (r"v_(fmac|mac|fma|fma_mix|mad)_f32|\bmad\(", 1),
    )
    for pattern, each in kinds:
        counted = [
            (sum(bool(re.search(pattern, line)) for line in loop), len(loop)) for loop in loops(row.machine_code)
        ]
        count, length = max(counted, key=lambda pair: pair[0])
        if count:
            work = count * each
            break
    constants = dict(pair.split("=") for pair in row.constants.split())
    if "IN_FLIGHT" in constants:  # ours are counted exactly, without the multiply-adds that dequantize
        work = 32 * int(constants["IN_FLIGHT"]) * int(constants["MATRICES"])
    elif "RUN_TOKENS" in constants:
        work = (128 if row.engine == "tiled_int8" else 64) * int(constants["TILE_TOKENS"])
    elif row.engine == "coopmat_int8":
        work = 64 * 32 * int(constants["GROUP_STRIPS"]) * int(constants["TILE_TOKENS"]) / int(constants["WORKGROUP"])
    return round(length / work, 3)


def compiled_rows() -> Iterator[dict[str, Any]]:
    """The gate and up kernel: the plan's at each subgroup size of the card, those in BY_NAME, and ggml's."""
    for target in TARGETS:
        limits = recorded_capabilities()[target]
        for spec in map(vklab.preset, ("granite-3b", "qwen3.6-35b")):
            sizes = list(limits.native_subgroup_sizes)
            table = vklab.profile(spec, [1, 512], target=target, engine=["vklab", "ggml"], subgroup_size=sizes)
            for name in BY_NAME:
                with suppress(vklab.Unsupported):
                    other = vklab.profile(spec, 512, target=target, variant=name)
                    table = pd.concat([table, other.assign(engine=name, label=name)])
            products = table[(table["stage"] == "gate_up") & ~table["pipeline"].str.startswith("add_id")]
            for row in products.drop_duplicates("label").itertuples():
                usual = vklab.explain(spec, row.tokens, device=limits).lanes.size
                yield {
                    "target": target,
                    **{name: getattr(row, name) for name in ("weights", "tokens", "engine", "pipeline", *FIGURES)},
                    "per_multiply_add": per_multiply_add(row),
                    "chosen": row.engine != "vklab" or row.subgroup_size == usual,
                }


def table_lines() -> list[str]:
    """The table in docs/cards.md."""
    rows = pd.read_csv(COMPILED_FILE).query("chosen")
    rows["cell"] = [
        f"{row.per_multiply_add:.2f}"
        + (f" ({row.occupancy:.0f}×{row.subgroup_size})" if pd.notna(row.occupancy) else "")
        + f" with {row.spills} spills" * bool(row.spills)
        for row in rows.itertuples()
    ]
    cells = rows.pivot(index=["target", "engine"], columns=["tokens", "weights"], values="cell")
    cells = cells.fillna("")[[(tokens, weights) for tokens in (1, 512) for weights in ("q8_0", "q4_k")]]
    return [
        f"| {f'`{target}`' * (engine == 'vklab')} | {engine} | {' | '.join(cells.loc[target, engine])} |"
        for target in TARGETS
        for engine in ("vklab", *BY_NAME, "ggml")
        if (target, engine) in cells.index
    ]


if __name__ == "__main__":
    record_capabilities()
    pd.DataFrame(compiled_rows()).to_csv(COMPILED_FILE, index=False)
    print(*table_lines(), sep="\n")
