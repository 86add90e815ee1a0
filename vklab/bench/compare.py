"""Two sides, row by row: timed now in turns, or paired up from saved results."""

import itertools
import math
import os
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from vklab.arguments import check_int
from vklab.bench.engine import Engine
from vklab.bench.grid import RIVAL_AXES, axis_values, expand
from vklab.bench.measure import Bench, find_engine, names_a_build
from vklab.bench.point import FURTHER_SETTINGS, Point
from vklab.bench.sizes import default_cases, method_for
from vklab.files import check_path
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.kernels.layer import MoELayer
from vklab.kernels.names import find, named
from vklab.kernels.plan import Policy
from vklab.kernels.variant import BaseVariant
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MAX_TOKENS, MoESpec
from vklab.progress import progress_bar
from vklab.results.files import load_results
from vklab.results.intervals import FIGURES, Row, paired_estimate, saved_estimate
from vklab.results.table import check_table, ggml_backends

MAX_ROWS = 1000  # of live sides
ROLES = ("before", "after")
_SHAPE = ["model", "weights", "experts", "top_k", "d_model", "d_ff", "tokens", "routing", "op"]
_RIVALS = ["engine", "backend", "variant", "router", "subgroup_size", "fuse_glu", "tunables"]
_SOURCE = ["device", "driver", "shader_hash", "build", "method"]


@dataclass
class Side:
    """Either the `settings` of a point to time now, or `saved` results."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    saved: pd.DataFrame | None = None

    @property
    def engine(self) -> Engine:
        return find_engine(self.settings.get("engine", "vklab"))


def read_side(role: str, given: Any) -> Side:
    """A name is looked up before a path, so a folder called ggml must be given as "./ggml"."""
    if isinstance(given, pd.DataFrame):
        return Side("a table", saved=check_table(role, given))
    names = ["vklab", "ggml", *named()]
    if isinstance(given, BaseVariant) or (isinstance(given, str) and given in names[2:]):
        return Side((variant := find(role, given)).name, {"policy": Policy().using(variant)})
    if isinstance(given, Engine) or given in names[:2] or (given and names_a_build(os.fspath(check_path(role, given)))):
        engine = find_engine(given)
        return Side(engine.label, {"engine": engine})
    if not (given and (path := check_path(role, given)).exists()):
        raise ValueError(
            f"{role} must be a folder of ggml's libraries, a file of results, or one of {', '.join(names)}; "
            f"{os.fspath(given)!r} is none of these"
        )
    return Side(os.fspath(given), saved=load_results(path))


def face_each_other(before: Side, after: Side) -> list[Side]:
    """If one side has edited shaders, give the other the unedited ones from the same compiler."""
    engines = [before.engine, after.engine]
    wanted = [engines[1].opposite(engines[0]), engines[0].opposite(engines[1])]
    return [
        replace(side, settings=side.settings | {"engine": each})
        for side, each in zip((before, after), wanted, strict=True)
    ]


def _preset(given: Any) -> MoESpec:
    from vklab.models import find_spec  # not part of the core

    return find_spec(given if isinstance(given, os.PathLike) else str(given), "each of presets")


def make_cases(
    presets: Any, tokens: Any, axes: Mapping[str, Any], capabilities: Capabilities, purpose: str
) -> list[list[Point]]:
    """For each set of weights, its points. `axes` are further ones of a sweep."""
    if rivals := [name for name in axes if name in RIVAL_AXES]:
        raise TypeError(f"{rivals[0]} is chosen by the sides, and cannot be given to compare")
    specs: Sequence[MoESpec | MoELayer]
    specs, batches = default_cases(capabilities, purpose)
    if presets is not None:
        given = axis_values("presets", presets)
        specs = [each if isinstance(each, MoESpec | MoELayer) else _preset(each) for each in given]
    batches = batches if tokens is None else axis_values("tokens", tokens)
    check_int("the number of presets times the number of tokens", len(specs) * len(batches), 1, MAX_ROWS)
    batches = list(dict.fromkeys(check_int("tokens", each, 1, MAX_TOKENS) for each in batches))
    entries = [entry for spec in dict.fromkeys(specs) for (entry,) in expand(spec, {"tokens": batches, **axes})]
    check_int("the number of rows", len(entries), 1, MAX_ROWS)
    if impossible := [entry["reason"] for entry in entries if not isinstance(entry, Point)]:
        raise ValueError(impossible[0])
    points = [entry for entry in entries if isinstance(entry, Point)]
    return [
        list(alike)
        for _, alike in itertools.groupby(points, lambda each: (each.spec, id(each.weights), id(each.routing)))
    ]


def describe_pair(pair: Sequence[Row]) -> dict[str, Any]:
    """Each side's origin and status. A side that failed its check gets no time."""
    sides = dict(zip(ROLES, pair, strict=True))
    columns = {f"{role}_{name}": row.get(name) or "" for role, row in sides.items() for name in _SOURCE}
    columns |= {f"{role}_shader_hash": "" for role, row in sides.items() if row.get("engine") in ("ggml", "torch")}
    columns |= {f"{role}_us": row["time_us"] for role, row in sides.items() if row["status"] == "ok"}
    faults = {role: row for role, row in sides.items() if row["status"] != "ok"}
    noted = {role: row for role, row in sides.items() if role in faults or row["reason"]}
    notes = {role: row["reason"] or row["status"] for role, row in noted.items()}
    notes = {"both": notes["after"]} if len(notes) == 2 and len(set(notes.values())) == 1 else notes
    layouts = [str(row["layout"]).partition(" (")[0] for row in pair if row.get("engine") == "ggml"]
    if not faults and len(set(layouts)) == 2:
        notes["each side ran its faster layout"] = " against ".join(layouts)
    columns["reason"] = "; ".join(f"{whose}: {note}" for whose, note in notes.items())
    if faults:
        statuses = [row["status"] for row in faults.values()]
        columns["verdict"] = next((status for status in ("wrong", "failed") if status in statuses), statuses[0])
    return columns


def to_comparison(rows: Sequence[Row]) -> pd.DataFrame:
    sources = [f"{role}_{name}" for role in ROLES for name in _SOURCE]
    table = pd.DataFrame(list(rows), columns=[*_SHAPE, "setting", *FIGURES, "verdict", "reason", *sources])
    return table.astype(dict.fromkeys(FIGURES, float))


def compare_live(
    sides: Sequence[Side], cases: Sequence[Sequence[Point]], rounds: int, device: Device, progress: bool, **timing: str
) -> pd.DataFrame:
    """`cases` has a list of batches for each model. An interrupt keeps the models that are done."""
    for side, point in itertools.product(sides, itertools.chain(*cases)):
        policy = side.settings.get("policy", Policy())
        if any(point.op not in ("layer", each.op) for each in (policy.variant, policy.router) if each):
            raise ValueError(f"{side.name} has no part in {point.op}")
    clock = "device" if all(side.engine.clock == "device" for side in sides) else "wall"
    method = method_for(device.capabilities, "compare", **{"clock": clock} | timing)
    rows: list[Row] = []
    count = sum(map(len, cases))
    bar = progress_bar(total=count * rounds, unit="round", disable=not progress)
    try:
        with bar, Bench(device, method) as bench:
            for batches in cases:
                history: list[list[list[Row]]] = [[] for _ in batches]  # [batch][round][side]
                for _ in _run_rounds(bench, sides, batches, rounds, history):
                    bar.update()
                rows += [_live_row(pairs, count) for pairs in history]
    except KeyboardInterrupt:
        if not rows:
            raise
        warnings.warn(f"Interrupted: keeping the first {len(rows)} of {count} rows.", stacklevel=3)
    return to_comparison(rows)


def _run_rounds(
    bench: Bench, sides: Sequence[Side], batches: Sequence[Point], rounds: int, history: list[list[list[Row]]]
) -> Iterator[None]:
    """Each round builds and checks both sides anew, and the other one goes first. A batch ends at its first fault."""
    for round, (batch, pairs) in itertools.product(range(rounds), zip(batches, history, strict=True)):
        if not pairs or all(row["status"] == "ok" for row in pairs[-1]):
            order = slice(None, None, -1 if round % 2 else 1)
            results = bench.measure([replace(batch, **side.settings) for side in sides[order]])
            pairs.append([result.row for result in results[order]])
        yield


def _live_row(pairs: Sequence[Sequence[Any]], rows: int) -> Row:
    first = pairs[-1][0]
    usual = Point(PRESETS[first["model"]]).columns() if first["model"] in PRESETS else {}
    setting = " ".join(f"{name}={first[name]}" for name in FURTHER_SETTINGS if name in first and name not in usual)
    last = [
        row | {"layout": statistics.mode(pair[side].get("variant") for pair in pairs)}
        for side, row in enumerate(pairs[-1])
    ]
    row = {name: first[name] for name in _SHAPE} | {"setting": setting} | describe_pair(last)
    if "verdict" in row:
        return row
    return row | paired_estimate([pair[0]["time_us"] for pair in pairs], [pair[1]["time_us"] for pair in pairs], rows)


def compare_saved(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """Rows pair up by shape. Engine, variant and the like count only where a side has several for one shape."""
    tables = [_pairable(role, table) for role, table in zip(ROLES, (before, after), strict=True)]
    keys = list(_SHAPE)
    for name in [*FURTHER_SETTINGS, *_RIVALS]:
        if any((table.groupby(keys)[name].nunique() > 1).any() for table in tables):
            keys.append(name)
    indexed = [_by_key(role, table, keys) for role, table in zip(ROLES, tables, strict=True)]
    if not (shared := indexed[0].keys() & indexed[1].keys()):
        raise ValueError(f"before and after have no point in common; rows pair up by {', '.join(keys)}")
    rows = []
    for key in indexed[0] | indexed[1]:
        pair = [side.get(key, {"status": "missing", "reason": "it has no such row"}) for side in indexed]
        named = dict(zip(keys, key[:-1], strict=True))
        setting = [f"{name}={named[name]}" for name in keys[len(_SHAPE) :] if named[name] != ""]
        row = named | {"setting": " ".join(setting)} | describe_pair(pair)
        if "verdict" not in row:
            methods = [f"{side['timed_clock']} clock, {side['timed_cache']} cache" for side in pair]
            if methods[0] == methods[1]:
                row |= saved_estimate(pair[0], pair[1], len(shared))
            else:
                row |= {"verdict": "not comparable", "reason": f"before: {methods[0]}; after: {methods[1]}"}
        rows.append(row)
    return to_comparison(rows)


def _pairable(role: str, table: pd.DataFrame) -> pd.DataFrame:
    if "point_id" in table:  # a resumed sweep tries a crash again
        table = table[~(table["point_id"].notna() & table.duplicated("point_id", keep="last"))]
    if not table.loc[table["status"] == "ok", "time_us"].between(0, math.inf, "neither").all():
        raise ValueError(f'{role} has a row with the status "ok" whose time_us is not a positive number')
    is_peer = table["engine"].isin(["ggml", "torch"])  # it chooses its own variant, so rows are not paired by that
    variants = table["variant"]
    table = table.assign(layout=variants, variant=variants.mask(is_peer, ""), backend=ggml_backends(table))
    gaps = dict.fromkeys(_SHAPE + _RIVALS, "") | FURTHER_SETTINGS
    table = table.reindex(columns=list(dict.fromkeys([*table.columns, *gaps])))
    return table.assign(
        **{name: table[name].astype(object).where(table[name].notna(), gap) for name, gap in gaps.items()}
    )


def _by_key(role: str, table: pd.DataFrame, keys: list[str]) -> dict[tuple[Any, ...], Row]:
    """Rows that no column tells apart, such as repeated runs, pair up in their order."""
    for name in _SOURCE[:4]:
        if (table[table[name] != ""].groupby(keys)[name].nunique() > 1).any():
            raise ValueError(
                f"{role} has the same point with more than one {name}. Read it with vklab.load_results, keep the rows "
                f"of one {name}, and compare that table"
            )
    rows = zip(table.to_dict("records"), table.groupby(keys).cumcount(), strict=True)
    return {(*(row[name] for name in keys), repeat): row for row, repeat in rows}
