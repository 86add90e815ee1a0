"""A box to paste llama.cpp's benchmark output into."""

import html

import altair as alt
import ipywidgets as widgets
import pandas as pd
from IPython.display import display

from vklab.peers.readers import read_bench
from vklab.ui import vega
from vklab.ui.charts import TITLES, frame
from vklab.ui.palette import colour_scale
from vklab.ui.view import ChartView

_MOST_DRAWN = 60


def pasted_chart(rows: pd.DataFrame) -> alt.Chart | None:
    """A dot for each row of `read_bench`: the speeds of whole models if there are any, else the times of operations."""
    figures = [name for name in ("tokens_per_s", "time_us") if name in rows and (rows[name] > 0).any()]
    if not figures:
        return None
    drawn = rows[rows[figures[0]] > 0].head(_MOST_DRAWN)
    names = ["model", "test", "op", "weights", "tokens", "sequences"]
    others = ["device", "backend", "flash_attn", "n_gpu_layers", "fusion", "experts", "top_k", "rows", "cols"]
    others += ["prompt_tokens", "generated_tokens"] * ("test" not in rows)
    names += [name for name in others if name in drawn and drawn[name].nunique(dropna=False) > 1]
    cases = [
        " ".join(value if isinstance(value, str) else f"{name}={value}" for name, value in row.dropna().items())
        for _, row in drawn.reindex(columns=names).astype(object).iterrows()
    ]
    sides = drawn["side"].astype(object).fillna("pasted")
    data = pd.DataFrame({"case": cases, "side": sides, "figure": drawn[figures[0]], "line": drawn["line"]})
    wide = data["figure"].max() > 10 * data["figure"].min()
    scale = {"type": "log", "nice": False, "padding": 20} if wide else {"zero": True}
    axis = {"format": ",~g", "gridColor": "#eee", "tickCount": 5}
    chart = vega.layer(
        data,
        {"type": "point", "filled": True, "size": 80},
        list(data.columns),
        x=vega.number("figure", title=TITLES[figures[0]], scale=scale, axis=axis),
        y=vega.name("case", sort=None, title=None, axis={"labelLimit": 360}),
        color=vega.name("side", title=None, scale=colour_scale(sides)),
        shape=vega.name("side", title=None, scale={"domain": list(sides.unique())}),
    )
    note = f"{len(drawn)} of {len(rows)} rows, not measured here"
    return frame(chart, drawn[["device"]], "Pasted figures", note, width=380, height=26 * len(set(cases)))


class PasteBox:
    """Shows what `read_bench` makes of the text in it, or why it cannot be read."""

    def __init__(self, text: str = "") -> None:
        hint = "Paste the output of llama-bench, llama-batched-bench, test-backend-ops perf or GGML_VK_PERF_LOGGER=1"
        self.text = widgets.Textarea(text, placeholder=hint, rows=9, layout={"width": "98%"})
        self.summary, self.view = widgets.HTML(layout={"overflow": "auto", "max_height": "20em"}), ChartView()
        self.text.observe(self._refresh, "value")
        self.widget = widgets.VBox([self.text, self.summary, self.view])
        self._refresh()

    @property
    def rows(self) -> pd.DataFrame:
        """What is in the box now."""
        return read_bench(f"{self.text.value}\n```")  # a fence changes nothing, and keeps it from being a path

    def _refresh(self, change: object = None) -> None:
        try:
            rows = self.rows if self.text.value.strip() else None
        except ValueError as error:
            rows, self.summary.value = None, f'<p style="color: var(--jp-error-color1)">{html.escape(str(error))}</p>'
        else:
            self.summary.value = "" if rows is None else _summary(rows)
        self.view.draw(None if rows is None else pasted_chart(rows))

    def _ipython_display_(self) -> None:
        display(self.widget)


def _summary(rows: pd.DataFrame) -> str:
    names = ["line", "device", "side", "model", "test", "sequences", "tokens_per_s", "op", "weights", "experts"]
    names += ["top_k", "rows", "cols", "tokens", "time_us", "note"]
    shown = rows.reindex(columns=names).dropna(axis=1, how="all")
    table = shown.head(_MOST_DRAWN).astype(object).fillna("").to_html(index=False, border=0)
    more = f"; the first {_MOST_DRAWN} are shown" if len(rows) > _MOST_DRAWN else ""
    return (
        f'<div class="jp-RenderedHTMLCommon tex2jax_ignore mathjax_ignore">Rows read: {len(rows)}{more}.{table}</div>'
    )
