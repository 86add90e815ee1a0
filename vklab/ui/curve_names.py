"""Which rows of a table of results lie on one curve, and what to call each curve."""

from collections.abc import Iterable
from dataclasses import fields

import pandas as pd

from vklab.moe.spec import MoESpec
from vklab.results.table import COLUMNS

SPEC = tuple(entry.name for entry in fields(MoESpec) if entry.name != "name")
# Rows are joined into a curve only if they agree in what is computed, and in what computes and times it.
WORK = ("model", *SPEC, "tokens", "routing", "trace", "seed", "op", "shared_input", "cache", "device")
_SETUP = ("engine", "subgroup_size", "build", "driver", "timed_cache", "timed_clock")
_PLANNED = ("variant", "router", "fuse_glu", "tunables", "method", "kernel")  # these may change along one curve
_SETTING_TYPES = ("string", "integer", "boolean", "categorical")  # a further column of floats is taken for a figure
_RUN = "measured"


def name_curves(rows: pd.DataFrame, x: str, y: str, given: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """The rows to draw, and the columns that a label needs beside `given`, so that no curve joins different settings.

    Where a point is there twice, an earlier and a later curve result. A point that is there once is on both.
    """
    rows = _with_shader_versions(rows.reset_index(drop=True))
    needed = []
    if x not in SPEC and "model" not in (x, *given):
        needed += telling_apart(rows, [], ["model"])
    fixed = [name for name in WORK + _SETUP if name not in (x, "model")]
    needed += telling_apart(rows, given + needed, fixed)

    # What may change along a curve is named only where two rows would otherwise share a place on it.
    may_change = [*_chosen_columns(rows, x, given + needed), *_further_settings(rows)]
    if x in SPEC:  # a preset is renamed where its shape is changed
        may_change.insert(0, "model")
    needed += telling_apart(rows, [x, *given, *needed], [name for name in may_change if name != y])
    needed += telling_apart(rows, given + needed, ["shader_hash"])

    if not group_numbers(rows, [x, *given, *needed]).duplicated().any():
        return rows, needed
    # A kernel that the plan picked says nothing about the run, even where it gives the colour.
    settings = [name for name in given + needed + fixed if name not in _PLANNED]
    settings += [name for name in _chosen_columns(rows, x, settings) if name in given + needed]
    return _in_runs(rows, group_numbers(rows, [x, *settings]), group_numbers(rows, settings)), [*needed, _RUN]


def _further_settings(rows: pd.DataFrame) -> list[str]:
    further = [name for name in rows.columns if name not in (*COLUMNS, *_PLANNED, "point_id")]
    return [name for name in further if pd.api.types.infer_dtype(rows[name]) in _SETTING_TYPES]


def _chosen_columns(rows: pd.DataFrame, x: str, curve_columns: list[str]) -> list[str]:
    """Those of _PLANNED that may tell rivals apart. The others changed because the plan did, between two sweeps."""
    planned = [name for name in _PLANNED if name in rows]
    if "point_id" not in rows:  # only a sweep's file is known to be in the order of measuring
        return planned
    if _rivals_are_neighbours(rows, x, curve_columns):
        return planned
    curves = group_numbers(rows, curve_columns)
    swept = []
    for name in planned:
        values_at_each_place = rows[name].astype(str).groupby([curves, rows[x]]).agg(frozenset)
        if values_at_each_place.groupby(level=0).nunique().max() == 1:
            swept.append(name)
    return swept


def _rivals_are_neighbours(rows: pd.DataFrame, x: str, curve_columns: list[str]) -> bool:
    """Whether rows that share a place come from one sweep, which finishes each piece of work before the next.

    A single place shows nothing, since a later sweep may have begun where the first one ended.
    """
    work = group_numbers(rows, [x, *WORK])
    stretches = (work != work.shift()).cumsum()
    by_place = stretches.groupby(group_numbers(rows, [x, *curve_columns]))
    return by_place.nunique().max() == 1 and (by_place.size() > 1).sum() > 1


def _in_runs(rows: pd.DataFrame, places: pd.Series, curves: pd.Series) -> pd.DataFrame:
    """Each run's curve has each place's latest row up to then. Curves without a repeated place stay as they are."""
    earlier_rows = places.groupby(places).cumcount()
    parts = []
    for _, own_counts in earlier_rows.groupby(curves):
        runs = own_counts.max() + 1
        for run in range(runs):
            so_far = own_counts.index[own_counts <= run]
            latest = places[so_far].drop_duplicates(keep="last").index
            parts.append(rows.loc[latest].assign(**{_RUN: _run_name(run, runs)}))
    return pd.concat(parts, ignore_index=True)


def _run_name(run: int, runs: int) -> str:
    if runs == 1:
        return "once"
    if runs == 2:
        return ("earlier", "later")[run]
    return f"no. {run + 1}"


def _with_shader_versions(rows: pd.DataFrame) -> pd.DataFrame:
    """Put words in place of each `shader_hash`. A user's shader, whose hash follows ours, has versions of its own."""
    if "shader_hash" not in rows or "variant" not in rows:
        return rows
    hashes = rows["shader_hash"].astype(str)
    own_shaders = rows["variant"].where(hashes.str.contains("+", regex=False), "")
    versions = pd.Series("", rows.index)
    for _, own_hashes in hashes.groupby([group_numbers(rows, ["device", "engine"]), own_shaders]):
        distinct = own_hashes.unique()
        if len(distinct) > 1:
            names = {each: f"{_run_name(number, len(distinct))} shaders" for number, each in enumerate(distinct)}
            versions.update(own_hashes.map(names))
    return rows.assign(shader_hash=versions)


def group_numbers(rows: pd.DataFrame, columns: Iterable[str]) -> pd.Series:
    """A number for each row, the same where they agree in all of these columns that the table has."""
    present = [column for column in dict.fromkeys(columns) if column in rows]
    return rows.groupby(present, dropna=False).ngroup() if present else pd.Series(0, rows.index)


def telling_apart(rows: pd.DataFrame, given: Iterable[str], candidates: Iterable[str]) -> list[str]:
    """Each of `candidates` that tells rows apart which `given` and the candidates before it do not."""
    given = list(given)
    found: list[str] = []
    for column in dict.fromkeys(candidates):
        if group_numbers(rows, [*given, *found, column]).nunique() > group_numbers(rows, [*given, *found]).nunique():
            found.append(column)
    return found


def labels(rows: pd.DataFrame, columns: list[str]) -> list[str]:
    """Each row's values in these columns. A number has its column's name in front."""
    words: list[list[str]] = [[] for _ in rows.index]
    for column in columns:
        for label, value in zip(words, rows[column], strict=True):
            if pd.isna(value) or value == "":
                continue
            label.append(value if isinstance(value, str) else f"{column}={str(value).removesuffix('.0')}")
    return [", ".join(label) for label in words]
