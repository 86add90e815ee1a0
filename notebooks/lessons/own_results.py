"""Notebook 09: charts of your own files of results."""

from pathlib import Path

import altair as alt
import pandas as pd

import vklab
from lessons.switch import DATA
from lessons.verdicts import ok_rows
from vklab.ui import charts

# Columns that can differ between two measurements of one point, besides the figures themselves.
_KERNEL = ["variant", "router", "fuse_glu", "subgroup_size", "tunables"]
_DETAILS = ["subgroup_mode", "dispatches", "barriers", "registers", "samples", "method", "reason"]
_STATE = ["point_id", "shader_hash", "driver"]


def by_device(table: pd.DataFrame) -> alt.LayerChart:
    """Each device's curve. Where a point was measured again, as after `vklab.tune`, an earlier and a later one.

    The earlier curve has each point's first row, and the later its last. A point that was measured once is on both.
    """
    parts = [table[table["status"] != "ok"]]  # the chart counts these in its subtitle
    for _, rows in ok_rows(table).groupby("device", sort=False):
        point = _point_columns(rows)
        if rows.duplicated(point).any():
            parts.append(rows.drop_duplicates(point, keep="first").assign(run="earlier"))
            parts.append(rows.drop_duplicates(point, keep="last").assign(run="later"))
        else:
            parts.append(rows)
    runs = pd.concat(parts, ignore_index=True).drop(columns=_STATE, errors="ignore")
    return charts.curves(runs, by="device", dash="run" if "run" in runs else None)


def _point_columns(rows: pd.DataFrame) -> list[str]:
    """The columns that say what was asked for, among one device's rows."""
    settings = rows.select_dtypes(exclude="float").columns
    point = [column for column in settings if column not in _KERNEL + _DETAILS + _STATE]
    for column in _KERNEL:
        values_at_each_point = rows.groupby(point, dropna=False)[column].apply(frozenset)
        if values_at_each_point.nunique() == 1:  # it was swept, or never changes; otherwise the plan chose it
            point.append(column)
    return point


def beside_h100(*reports: str | Path) -> alt.LayerChart:
    """The times in files from `vklab report`, beside the H100's for the same model on Vulkan."""
    h100 = vklab.load_results(DATA / "h100.csv").query("model == 'granite-3b' and weights == 'q8_0'")
    h100 = h100[(h100["engine"] == "vklab") | h100["build"].str.contains(", vulkan on ")]
    tables = [vklab.load_results(report) for report in reports]
    tables.append(h100.assign(device=h100["device"] + ", recorded"))
    table = pd.concat(tables, ignore_index=True)
    return charts.curves(table, y="time_us", by="device", dash="engine", title="One layer of granite-3b in Q8_0")
