"""Draw docs/images/performance.png, and print the table of docs/performance.md, from notebooks/data/h100.csv."""

from pathlib import Path

import altair as alt
import pandas as pd

import vklab
from vklab.paths import DATA
from vklab.ui import charts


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


def chart(results: pd.DataFrame) -> alt.ConcatChart:
    panels = []
    for layer, rows in results.groupby("layer", sort=False):
        rows = rows.assign(floor_us=rows["floor_us"].where(rows["engine"] == "vklab"))
        panel = charts.curves(rows, y="time_us", by="engine", floor=True, title=f"{layer}: one layer, recorded")
        panels.append(panel.properties(width=360, height=240))
    return alt.concat(*panels, columns=2)


if __name__ == "__main__":
    print("\n".join(table_lines(read_results())))
    chart(read_results()).save(Path(__file__).parents[1] / "docs/images/performance.png", ppi=100)
