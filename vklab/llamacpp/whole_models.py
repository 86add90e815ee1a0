"""Two sides on a whole model, in tokens/s: llama-bench run now in turns, or its pasted tables."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.bench.compare import ROLES, describe_pair, to_comparison
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.errors import DeviceError, Unsupported
from vklab.files import FilePath
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.llamacpp.build import GgmlBuild as Ggml
from vklab.llamacpp.llama_bench import LlamaBench
from vklab.llamacpp.llama_bench import batches_of as batch_of
from vklab.llamacpp.model_file import ModelFile as Model
from vklab.llamacpp.model_file import open_model
from vklab.moe.spec import MoESpec
from vklab.progress import progress_bar
from vklab.results.intervals import Row, paired_estimate, welch_estimate

_USUAL_REPEATS = 5  # llama-bench's default
_SIDES = {"before": "before master main baseline", "after": "after pr patched"}
# All other columns are settings, such as flash_attn, that may tell two rows apart.
_NOT_SETTINGS = (
    "tool table line heading side note banner model test prompt_tokens generated_tokens depth tokens_per_s repeats "
    "stddev_tokens_per_s size_gib params_billions test_time avg_ns stddev_ns samples_ns samples_ts build_number"
)


def _by_case(tables: Sequence[pd.DataFrame]) -> list[dict[tuple[Any, ...], Row]]:
    """Each table's rows by model, test and those settings that vary within a table. Equal rows go by their order."""
    tables = [table.astype(object).where(table.notna(), None) for table in tables]
    texts, keys = [table.fillna("").astype(str) for table in tables], ["model", "test"]
    for name in map(str, texts[0]):
        is_setting = name not in _NOT_SETTINGS.split() and all(name in text for text in texts)
        if is_setting and any((text.groupby(keys)[name].nunique() > 1).any() for text in texts):
            keys.append(name)
    return [
        {
            (named["model"], named["test"], " ".join(f"{key}={named[key]}" for key in keys[2:]), repeat): row
            for row, named, repeat in zip(
                table.to_dict("records"), text.to_dict("records"), text.groupby(keys).cumcount(), strict=True
            )
        }
        for table, text in zip(tables, texts, strict=True)
    ]


def _table(rows: Sequence[Row]) -> pd.DataFrame:
    """`before_us` and `after_us` are for one token."""
    table = to_comparison(rows).assign(op="model", test=[row["test"] for row in rows])
    return table.assign(**{f"{role}_tokens_per_s": 1e6 / table[f"{role}_us"] for role in ROLES})


def llama_bench_rows(rows: pd.DataFrame) -> pd.DataFrame:
    if not (wanted := rows["tool"] == "llama-bench").any():
        raise ValueError("it has no table of llama-bench; other tools' figures cannot be compared")
    return rows[wanted]


def split_sides(rows: Any) -> list[pd.DataFrame]:
    """The two sides or backends of one paste: by their usual names, or else in the order in which they come."""
    if rows["side"].isna().all() and rows["backend"].nunique() == 2:
        rows = rows.assign(side=rows["backend"])
    names = list(rows["side"].dropna().unique())
    if len(names) != 2 or rows["side"].hasnans:
        found = ", ".join([*names, *["rows without a side"] * rows["side"].hasnans])
        raise ValueError(f"a single paste needs exactly two sides, such as before and after, and this has {found}")
    if names[0].lower() in _SIDES["after"].split() or names[1].lower() in _SIDES["before"].split():
        names.reverse()
    return [rows[rows["side"] == name] for name in names]


def compare_pasted(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """From the rows of `read_bench`."""
    for role, table in zip(ROLES, (before, after), strict=True):
        if table["side"].nunique() > 1:
            raise ValueError(f"{role} has several sides of its own: give it alone, as the only side")
    sides = _by_case([before, after])
    if not (shared := sides[0].keys() & sides[1].keys()):
        raise ValueError("before and after have no row in common; rows pair up by model, test and varying settings")
    rows = []
    for key in sides[0] | sides[1]:
        pair = [side.get(key, {}) for side in sides]
        row = {"model": key[0], "test": key[1], "setting": key[2]} | describe_pair(
            [*map(_pasted_side, pair, pair[::-1])]
        )
        if "verdict" not in row and not all(each["stddev_tokens_per_s"] and each["repeats"] != 1 for each in pair):
            row |= {"verdict": "not comparable", "reason": "without a ± from several repeats, noise is unknown"}
        elif "verdict" not in row:
            spreads = [each["stddev_tokens_per_s"] / each["tokens_per_s"] for each in pair]
            repeats = [each["repeats"] or _USUAL_REPEATS for each in pair]
            row |= welch_estimate(row["before_us"], row["after_us"], spreads, repeats, len(shared))
        rows.append(row)
    return _table(rows)


def _pasted_side(row: Row, other: Row) -> Row:
    if not row.get("tokens_per_s"):
        return {"status": "missing", "reason": row.get("note") or "it has no such row"}
    shown = ("backend", "build_commit", "device", *_NOT_SETTINGS.split())
    differing = [f"{name}={row[name]}" for name in row if name not in shown and other.get(name, row[name]) != row[name]]
    build = " ".join([*(str(row[name]) for name in shown[:2] if row.get(name)), *differing])
    reason = "" if row["repeats"] else f"taken as llama-bench's default of {_USUAL_REPEATS} repeats"
    return {
        "status": "ok",
        "reason": reason,
        "time_us": 1e6 / row["tokens_per_s"],
        "device": row["device"],
        "build": build,
    }


def compare_models(
    engines: Sequence[Ggml],
    model: FilePath | MoESpec,
    options: str | Sequence[str],
    rounds: int,
    device: Device,
    progress: bool,
) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as scratch:
        programs = [LlamaBench(engine, device, options, Path(tempfile.mkdtemp(dir=scratch))) for engine in engines]
        with open_model(model) as found:
            return _take_turns(engines, programs, found, rounds, device, progress)


def _take_turns(
    engines: Sequence[Ggml], programs: list[LlamaBench], model: Model, rounds: int, device: Device, progress: bool
) -> pd.DataFrame:
    """Each round runs both sides' llama-bench, and the other one goes first."""
    runs: list[list[pd.DataFrame]] = [[], []]
    faults: list[Row] = [{}, {}]
    checks: dict[tuple[int, int], Row] = {}  # by side and batch
    with progress_bar(total=2 * rounds, unit="run", disable=not progress) as bar:
        for turn in range(2 * rounds):
            side = (turn + turn // 2) % 2
            try:
                runs[side].append(programs[side].run(model.path))
            except (DeviceError, Unsupported) as error:
                faults[side] = {
                    "status": "failed" if isinstance(error, DeviceError) else "unsupported",
                    "reason": str(error),
                }
            if turn == 1 and not any(faults):
                batches = {tokens for test in runs[0][0].to_dict("records") for tokens in batch_of(test)}
                checks = _check_layers(engines, model, sorted(batches), device)
            if turn and any(faults):
                break
            bar.update()
    if any(faults):
        pair = [fault or {"status": "ok", "reason": "", "time_us": None} for fault in faults]
        return _table([{"model": model.name, "test": "", "setting": ""} | describe_pair(pair)])
    rows, cases = [], _by_case([run.assign(model=model.name) for side in runs for run in side])
    for key in cases[0]:
        times_us = [[1e6 / case[key]["tokens_per_s"] for case in side] for side in (cases[:rounds], cases[rounds:])]
        pair = []
        for side, program in enumerate(programs):
            test = cases[side * rounds][key]
            worst = min(
                (checks[side, tokens] for tokens in batch_of(test)),
                key=lambda row: (row["status"] == "ok", not row["reason"]),
            )
            reason = "; ".join(filter(None, [worst["reason"], program.remark]))
            where = {"device": _device_label(test, engines[side]), "build": program.description}
            pair.append({"status": worst["status"], "reason": reason, "time_us": min(times_us[side])} | where)
        row = {"model": model.name, "test": key[1], "setting": key[2]} | describe_pair(pair)
        rows.append(row if "verdict" in row else row | paired_estimate(times_us[0], times_us[1], len(cases[0])))
    return _table(rows)


def _device_label(test: Row, engine: Ggml) -> str:
    on_cpu = engine.backend == "cpu"
    return Capabilities(test["cpu_info" if on_cpu else "device"] or "", kind="cpu" if on_cpu else "other").label


def _check_layers(
    engines: Sequence[Ggml], model: Model, batches: list[int], device: Device
) -> dict[tuple[int, int], Row]:
    """llama-bench never looks at a result, so each side first runs layers of the model's shapes against float64."""
    unchecked = {"status": "unchecked", "reason": f"its results were not checked: {model.obstacle}"}
    found: dict[tuple[int, int], Row] = {
        (side, tokens): unchecked if model.obstacle else {"status": "ok", "reason": ""}
        for side in (0, 1)
        for tokens in batches
    }
    with Bench(device, method_for(device.capabilities, "once")) as bench:
        for spec in dict.fromkeys(block.spec for block in model.moe_blocks):
            for (side, tokens), so_far in found.items():
                (result,) = bench.measure([Point(spec, tokens, engine=engines[side])])
                if result.faulty:
                    found[side, tokens] = result.row
                elif result.row["status"] != "ok" and so_far["status"] == "ok":
                    found[side, tokens] = {
                        "status": "unchecked",
                        "reason": f"its results were not checked: {result.row['reason']}",
                    }
    return found
