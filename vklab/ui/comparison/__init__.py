"""Two sides compared, and pasted benchmark output. Charts and widgets load only when they are used."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from vklab.arguments import check_int
from vklab.bench.compare import (
    ROLES,
    Side,
    compare_live,
    compare_saved,
    describe_pair,
    face_each_other,
    make_cases,
    read_side,
    to_comparison,
)
from vklab.bench.engine import Engine
from vklab.files import FilePath, check_path
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.layer import MoELayer
from vklab.kernels.variant import BaseVariant
from vklab.llamacpp.engine import find_ggml
from vklab.llamacpp.readers import read_bench
from vklab.llamacpp.whole_models import compare_models
from vklab.moe.spec import MoESpec
from vklab.results.intervals import Row, welch_estimate
from vklab.ui.comparison.outcome import Comparison

ROUNDS, FEW_ROUNDS = 12, 6  # few for a whole model, and for edited shaders


def __getattr__(name: str) -> Any:
    if name != "PasteBox":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vklab.ui.comparison.paste import PasteBox

    return PasteBox


def compare(
    before: FilePath | pd.DataFrame | BaseVariant | Engine,
    after: FilePath | pd.DataFrame | BaseVariant | Engine | None = None,
    presets: str | MoESpec | MoELayer | Iterable[str | MoESpec | MoELayer] | None = None,
    tokens: int | Iterable[int] | None = None,
    *,
    rounds: int | None = None,
    model: FilePath | MoESpec | None = None,
    llama_bench: str | Sequence[str] | None = None,
    progress: bool = True,
    device: DeviceChoice = None,
    **settings: Any,
) -> Comparison:
    """Is `after` faster than `before`? Returns an outcome with `table`, `markdown` and `chart()`.

    A side is a `Ggml`, a folder with a build of it, "ggml" for the installed one, a variant or a router or its name, or
    "vklab" for the plan's choice. Such sides are checked and timed in turns, `rounds` times, on a layer of each of
    `presets` (names, specs or layers) at each of `tokens`. The defaults suit the device. `settings` are those of
    `sweep`, such as `op`, `weights`, `routing` or `clock`. A side that crashes or is wrong becomes a row that says so.

    With `model`, a GGUF file or a preset, two builds run their own llama-bench, which gets the options `llama_bench`.

    Or both sides are saved: files or tables of results, or llama-bench's output. Then nothing runs, and no device is
    needed. Output of llama-bench that has both sides is given alone.
    """
    live = {"presets": presets, "tokens": tokens, "rounds": rounds, "device": device} | settings
    if model is None and llama_bench is not None:
        raise ValueError("llama_bench needs a model")
    sides = _read_sides(before, after)
    names = sides[0].name, sides[1].name
    if sides[0].saved is not None and sides[1].saved is not None:
        if used := [name for name, value in (live | {"model": model}).items() if value is not None]:
            raise ValueError(f"{used[0]} is for live sides; saved ones are compared whole")
        if (pasted := _is_pasted(sides[0])) != _is_pasted(sides[1]):
            raise ValueError("llama-bench's output cannot be compared with vklab's results")
        return Comparison((compare_pasted if pasted else compare_saved)(sides[0].saved, sides[1].saved), names, None)
    if any(side.saved is not None for side in sides):
        raise ValueError("before and after must both be saved results, or neither: save a sweep of the other side")
    is_edit = any(getattr(side.engine, "shaders", None) for side in sides)
    usual_rounds = FEW_ROUNDS if is_edit or model is not None else ROUNDS
    rounds = check_int("rounds", usual_rounds if rounds is None else rounds, 3, 1000)
    sides, device = face_each_other(*sides), open_device(device)
    if model is None:
        timing = {name: value for name in ("cache", "clock") if (value := settings.pop(name, None))}
        cases = make_cases(presets, tokens, settings, device.capabilities, "edit" if is_edit else "compare")
        return Comparison(compare_live(sides, cases, rounds, device, progress, **timing), names, rounds)
    if used := [name for name in ("presets", "tokens", *settings) if live[name] is not None]:
        raise ValueError(f"{used[0]} is for a single layer. For a model, give llama-bench's own options")
    engines = [find_ggml(side.engine) for side in sides]
    return Comparison(compare_models(engines, model, llama_bench or (), rounds, device, progress), names, rounds)


def _is_pasted(side: Side) -> bool:
    return side.saved is not None and "status" not in side.saved


def _read_sides(before: Any, after: Any) -> list[Side]:
    if after is not None:
        return [_read_side(role, given) for role, given in zip(ROLES, (before, after), strict=True)]
    if not _is_pasted(side := _read_side("before", before)):
        raise ValueError("after is missing; only llama-bench's output can hold both sides")
    return [Side(part["side"].iloc[0], saved=part) for part in split_sides(side.saved)]


def _read_side(role: str, given: Any) -> Side:
    if isinstance(given, pd.DataFrame) and "tool" in given:
        return Side("a table", saved=llama_bench_rows(given))
    if isinstance(given, str) and "\n" in given:
        return Side("a paste", saved=llama_bench_rows(read_bench(given)))
    try:
        return read_side(role, given)
    except ValueError as error:
        if not (isinstance(given, str | os.PathLike) and check_path(role, given).is_file()):
            raise
        try:
            return Side(os.fspath(given), saved=llama_bench_rows(read_bench(given)))
        except ValueError as other:
            raise ValueError(f"{error}\nNor is it llama-bench's output: {other}") from None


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
