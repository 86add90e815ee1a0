"""A box to paste llama.cpp's benchmark output into."""

import html
import re
import warnings

import altair as alt
import ipywidgets as widgets
import pandas as pd

from vklab.llamacpp.readers import read_bench
from vklab.ui import charts
from vklab.ui.palette import colour_scale
from vklab.ui.stills import display_with_still
from vklab.ui.view import ChartView

_MOST_CASES = 60
_FIRST = ["model", "test", "op", "weights", "experts", "top_k", "rows", "cols", "tokens", "sequences", "device"]
_FIGURES = ["tokens_per_s", "time_us", "generation_tokens_per_s", "prompt_tokens_per_s", "flops_per_s"]
# Every other column is a setting, whichever the tool had.
_NOT_SETTINGS = re.compile(r"side|line|table|note|banner|runs|repeats|test_time|samples.*|.*_(s|us|ns|ts)")


def _settings(rows: pd.DataFrame) -> list[str]:
    """The columns that say what was measured: the usual ones, and every other that varies."""
    others = [name for name in rows.columns if name not in _FIRST and not _NOT_SETTINGS.fullmatch(name)]
    varying = [name for name in others if rows[name].astype(str).nunique(dropna=False) > 1]
    return [name for name in _FIRST if name in rows and rows[name].notna().any()] + varying


def _paired(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with a label of their `case`. A case's sides stand together, and cases with several sides come first."""
    settings = _settings(rows)
    sides = rows["side"].astype(object).fillna("pasted")
    texts = rows[settings].astype(str).assign(side=sides)
    named = [name for name in ("model", "test", "op", "weights", "tokens") if name in settings]
    # Within one side, so that a heading or a commit which only marks the side does not split a pair.
    needed = charts.telling_apart(texts, ["side", *named], settings)
    shown = [name for name in settings if name in named + needed or (name in _FIRST[:-1] and texts[name].nunique() > 1)]
    rows = rows.assign(side=sides, case=charts.labels(rows, shown))
    cases = rows.groupby("case", sort=False)
    order = pd.DataFrame({"lone": cases["side"].transform("nunique") == 1, "case": cases.ngroup()})
    return rows.loc[order.sort_values(["lone", "case"], kind="stable").index]


def _first_cases(paired: pd.DataFrame) -> pd.DataFrame:
    return paired[paired["case"].isin(paired["case"].unique()[:_MOST_CASES])].head(10 * _MOST_CASES)


def pasted_chart(rows: pd.DataFrame) -> alt.Chart | None:
    """A dot for each row of `read_bench`: the speeds of whole models if there are any, else those of operations."""
    figures = [name for name in _FIGURES if name in rows and (rows[name] > 0).any()]
    if not figures:
        return None
    drawn = _first_cases(_paired(rows[rows[figures[0]] > 0]))
    data = drawn[["case", "side", "line"]].assign(figure=drawn[figures[0]])
    wide = data["figure"].max() > 10 * data["figure"].min()
    dots = charts.plot(data).mark_point(filled=True, size=80)
    chart = dots.encode(
        alt.X("figure:Q", **charts.axis(drawn[figures[0]], log=wide)),
        alt.Y("case:N", sort=None, title=None).axis(labelLimit=520),
        alt.Color("side:N", title=None, scale=colour_scale(data["side"])),
        alt.Shape("side:N", title=None).scale(domain=list(data["side"].unique())),
        tooltip=charts.tooltips(data, data.columns),
    )
    note = f"{len(drawn)} of {len(rows)} rows, not measured here"
    return charts.frame(chart, drawn[["device"]], "Pasted figures", note, width=380, height=26 * data["case"].nunique())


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
            with warnings.catch_warnings(record=True, action="always") as passed_over:
                rows = self.rows if self.text.value.strip() else None
        except ValueError as error:
            rows, self.summary.value = None, _message(error, "error")
        else:
            notes = "".join(_message(warning.message, "warn") for warning in passed_over)
            self.summary.value = "" if rows is None else notes + _summary(rows)
        self.view.draw(None if rows is None else pasted_chart(rows))

    def _ipython_display_(self) -> None:
        display_with_still(self.widget, [self.view.spec] if self.view.spec else [])


def _message(text: object, kind: str) -> str:
    return f'<p class="tex2jax_ignore" style="color: var(--jp-{kind}-color0)">{html.escape(str(text))}</p>'


def _summary(rows: pd.DataFrame) -> str:
    first = rows.loc[_first_cases(_paired(rows)).index]
    shown = first.reindex(columns=["line", "side", *_settings(rows), *_FIGURES, "note"]).dropna(axis=1, how="all")
    cells = shown.astype(object).fillna("").map(lambda value: str(value).removesuffix(".0"))
    more = f"; {len(shown)} are shown, those with a before and an after first" if len(rows) > len(shown) else ""
    text = f"Rows read: {len(rows)}{more}.{cells.to_html(index=False, border=0)}"
    return f'<div class="jp-RenderedHTMLCommon tex2jax_ignore mathjax_ignore">{text}</div>'
