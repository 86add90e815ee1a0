"""Draw docs/images/performance.png, and print the tables of docs/performance.md, from notebooks/data."""

from pathlib import Path

import altair as alt
import pandas as pd

import vklab
from vklab.paths import DATA
from vklab.ui import charts
from vklab.ui.playground import recording
from vklab.ui.playground.settings import Cell


def read_results() -> pd.DataFrame:
    table = vklab.load_results(DATA / "h100.csv").query("status == 'ok'")
    return table.assign(layer=table["model"] + " " + table["weights"])


def table_lines(results: pd.DataFrame) -> list[str]:
    lines = []
    for layer, rows in results.groupby("layer", sort=False):
        times = rows.pivot(index="tokens", columns="engine", values="time_us")
        floors = rows[rows["engine"] == "vklab"].set_index("tokens")["floor_us"]
        for tokens, row in times.iterrows():
            cells = [f"{row[engine]:,.1f}" for engine in ("vklab", "ggml", "torch")]
            ratios = [f"{row['ggml'] / row['vklab']:.2f}×", f"{row['vklab'] / floors[tokens]:.2f}"]
            lines.append(f"| {layer} | {tokens} | {' | '.join(cells + ratios)} |")
    return lines


def recorded_lines() -> list[str]:
    source = recording.load(recording.recordings()["Recorded on an H100"])
    batches = source.grid["tokens"]
    rounds = [source.rounds[Cell("granite-3b", "q8_0", "uniform", 40, 8, tokens, 32)] for tokens in batches]
    ours, theirs = ([rows[engine]["time_us"] for rows in rounds] for engine in ("vklab", "ggml"))
    lines = {
        "tokens": map(str, batches),
        "---": ["--:"] * len(batches),
        "vklab": map("{:.1f}".format, ours),
        "ggml": map("{:.1f}".format, theirs),
        "speed-up": [f"{their / our:.2f}×" for our, their in zip(ours, theirs, strict=True)],
    }
    return [f"| {name} | {' | '.join(cells)} |" for name, cells in lines.items()]


def chart(results: pd.DataFrame) -> alt.ConcatChart:
    panels = []
    for layer, rows in results.groupby("layer", sort=False):
        rows = rows.assign(floor_us=rows["floor_us"].where(rows["engine"] == "vklab"))
        panel = charts.curves(rows, y="time_us", by="engine", floor=True, title=f"{layer}: one layer, recorded")
        panels.append(panel.properties(width=360, height=240))
    return alt.concat(*panels, columns=2)


if __name__ == "__main__":
    print(*recorded_lines(), "", *table_lines(read_results()), sep="\n")
    chart(read_results()).save(Path(__file__).parents[1] / "docs/images/performance.png", ppi=100)
