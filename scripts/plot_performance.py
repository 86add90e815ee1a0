"""Draw docs/images/performance.png, and print the tables of docs/performance.md, from notebooks/data."""

from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

import altair as alt
import pandas as pd

import vklab
from vklab.paths import DATA
from vklab.results.table import ggml_backends
from vklab.ui import charts

ENGINES = {"": "vklab", "vulkan": "ggml on Vulkan", "cuda": "ggml on CUDA"}
BATCHES = ([1, 2, 4], [8, 9, 32], [128], [512], [4096])


def with_layer_names(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(layer=table["model"] + " " + table["weights"])


def read_all() -> pd.DataFrame:
    return with_layer_names(vklab.load_results(DATA / "h100.csv").query("status == 'ok'"))


def read_results() -> pd.DataFrame:
    """vklab and ggml's two backends, on the layers that all three ran."""
    table = read_all().query("engine != 'torch' and weights != 'q4_0'")
    return table.assign(engine=ggml_backends(table).map(ENGINES))


def cells(results: pd.DataFrame) -> pd.DataFrame:
    """For each layer and batch: the three times, the two speed-ups and vklab's multiple of the floor."""
    table = results.pivot(index=["layer", "tokens"], columns="engine", values="time_us")[[*ENGINES.values()]]
    for backend in ("Vulkan", "CUDA"):
        table[f"speed-up over {backend}"] = table[f"ggml on {backend}"] / table["vklab"]
    table["vklab ÷ floor"] = results.query("engine == 'vklab'").set_index(["layer", "tokens"])["over_floor"]
    return table.loc[results["layer"].unique()]


def line(*values: object) -> str:
    return f"| {' | '.join(map(str, values))} |"


def ratios(values: Iterable[float]) -> list[str]:
    return [f"{value:.2f}×" for value in values]


def cell_lines(table: pd.DataFrame) -> list[str]:
    rows = table.reset_index().to_numpy()
    return [line(*row[:2], *map("{:,.1f}".format, row[2:5]), *ratios(row[5:])) for row in rows]


def summary_lines(table: pd.DataFrame) -> list[str]:
    groups = [table[table.index.isin(batches, level="tokens")] for batches in BATCHES]
    return [line(name, *ratios(geometric_mean(group[name]) for group in groups)) for name in table.columns[3:]]


def lines_by_tokens(values: pd.Series) -> list[str]:
    """From ratios by name and batch: a line for each name, and a column for each batch."""
    names = values.index.unique(level=0)
    table = values.unstack().loc[names].map("{:.2f}".format, na_action="ignore").fillna("")
    return [line(name, *row) for name, row in table.iterrows()]


def marlin_lines() -> list[str]:
    """Marlin's time over vklab's."""
    ours = read_all().query("engine == 'vklab'").set_index(["layer", "tokens"])["time_us"]
    marlin = with_layer_names(pd.read_csv(DATA / "marlin-h100.csv")).set_index(["layer", "tokens"])["marlin_us"]
    return lines_by_tokens(marlin / ours.loc[marlin.index])


def q4_k_lines() -> list[str]:
    """vklab's time in Q4_K over that in Q4_0."""
    times_us = read_all().query("engine == 'vklab'").set_index(["weights", "model", "tokens"])["time_us"].sort_index()
    return lines_by_tokens(times_us.loc["q4_k"] / times_us.loc["q4_0"])


def torch_lines() -> list[str]:
    table = read_all().query("tokens == 4096 and weights != 'q4_0' and engine != 'ggml'")
    times_us = table.pivot_table(index="layer", columns="engine", values="time_us", sort=False)
    return [line(layer, f"{row['vklab']:,.0f}", f"{row['torch']:,.0f}") for layer, row in times_us.iterrows()]


def chart(results: pd.DataFrame) -> alt.ConcatChart:
    panels = []
    for layer, rows in results.groupby("layer", sort=False):
        rows = rows.assign(floor_us=rows["floor_us"].where(rows["engine"] == "vklab"))
        panel = charts.curves(rows, y="time_us", by="engine", floor=True, title=f"{layer}: one layer, recorded")
        panels.append(panel.properties(width=360, height=220))
    return alt.concat(*panels, columns=2)


if __name__ == "__main__":
    results = read_results()
    table = cells(results)
    for lines in (summary_lines(table), cell_lines(table), marlin_lines(), torch_lines(), q4_k_lines()):
        print(*lines, "", sep="\n")
    chart(results).save(Path(__file__).parents[1] / "docs/images/performance.png", ppi=100)
