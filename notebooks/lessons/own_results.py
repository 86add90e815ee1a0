"""Notebook 09: your own card beside the H100."""

from pathlib import Path

import altair as alt
import pandas as pd

import vklab
from lessons.switch import DATA
from vklab.ui import charts


def beside_h100(*reports: str | Path) -> alt.LayerChart:
    """The times in files from `vklab report`, beside the H100's for the same model on Vulkan."""
    h100 = vklab.load_results(DATA / "h100.csv").query("model == 'granite-3b' and weights == 'q8_0'")
    h100 = h100[(h100["engine"] == "vklab") | h100["build"].str.contains(", vulkan on ")]
    tables = [vklab.load_results(report) for report in reports]
    tables.append(h100.assign(device=h100["device"] + ", recorded"))
    table = pd.concat(tables, ignore_index=True)
    return charts.curves(table, y="time_us", by="device", dash="engine", title="One layer of granite-3b in Q8_0")
