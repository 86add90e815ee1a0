"""A box to paste llama.cpp's benchmark output into."""

import html
import re
import warnings

import altair as alt
import ipywidgets as widgets
import pandas as pd

import vklab
from vklab.ui import charts
from vklab.ui.palette import colour_scale
from vklab.ui.stills import display_with_still
from vklab.ui.view import ChartView

_HINT = "Paste the output of llama-bench, llama-batched-bench, test-backend-ops perf or GGML_VK_PERF_LOGGER=1"
_MOST_CASES = 60
_MOST_ROWS = 600
_SHAPE = ["model", "test", "op", "weights", "experts", "top_k", "rows", "cols", "tokens", "sequences"]
_ALWAYS_IN_A_LABEL = ("model", "test", "op", "weights", "tokens")
_NEED_NO_NAME = ("model", "test", "op", "weights", "device", "backend", "heading", "name", "environment", "banner")
_FIGURES = ["tokens_per_s", "time_us", "generation_tokens_per_s", "prompt_tokens_per_s", "flops_per_s"]  # best first
# Every other column is a setting, whichever the tool had.
_NOT_SETTINGS = re.compile(r"side|line|table|note|banner|runs|repeats|test_time|samples.*|.*_(s|us|ns|ts)")


class PasteBox:
    """Shows what `read_bench` makes of the text in it, or why it cannot be read.

    Args:
        text: What it holds at first.
    """

    def __init__(self, text: str = "") -> None:
        self.text = widgets.Textarea(text, placeholder=_HINT, rows=9, layout={"width": "98%"})
        self.summary = widgets.HTML(layout={"overflow": "auto", "max_height": "20em"})
        self.view = ChartView()
        self.widget = widgets.VBox([self.text, self.summary, self.view])
        self.text.observe(self._refresh, "value")
        self._refresh()

    @property
    def rows(self) -> pd.DataFrame:
        """What is in the box now."""
        return vklab.read_bench(f"{self.text.value}\n```")  # a fence changes nothing, and keeps it from being a path

    def _refresh(self, change: object = None) -> None:
        self.summary.value, chart = self._read()
        self.view.draw(chart)

    def _read(self) -> tuple[str, alt.Chart | None]:
        """The summary's HTML, and the chart."""
        if not self.text.value.strip():
            return "", None
        try:
            with warnings.catch_warnings(record=True, action="always") as passed_over:
                rows = self.rows
        except ValueError as error:
            return _message(error, "error"), None
        notes = "".join(_message(warning.message, "warn") for warning in passed_over)
        return notes + _summary(rows), pasted_chart(rows)

    def _ipython_display_(self) -> None:
        display_with_still(self.widget, [self.view.spec] if self.view.spec else [])


def pasted_chart(rows: pd.DataFrame) -> alt.Chart | None:
    """A dot for each row of `read_bench`: the speeds of whole models if there are any, else those of operations."""
    figure = next((name for name in _FIGURES if name in rows and (rows[name] > 0).any()), None)
    if figure is None:
        return None
    drawn = _first_cases(rows[rows[figure] > 0])
    data = drawn[["case", "side", "line"]].assign(figure=drawn[figure])
    spans_a_decade = data["figure"].max() > 10 * data["figure"].min()
    dots = charts.plot(data).mark_point(filled=True, size=80)
    chart = dots.encode(
        alt.X("figure:Q", **charts.axis(drawn[figure], log=spans_a_decade)),
        alt.Y("case:N", sort=None, title=None).axis(labelLimit=520),
        alt.Color("side:N", title=None, scale=colour_scale(data["side"])),
        alt.Shape("side:N", title=None).scale(domain=list(data["side"].unique())),
        tooltip=charts.tooltips(data, data.columns),
    )
    note = f"{len(drawn)} of {len(rows)} rows, not measured here"
    return charts.frame(chart, drawn[["device"]], "Pasted figures", note, width=380, height=26 * data["case"].nunique())


def _summary(rows: pd.DataFrame) -> str:
    columns = ["line", "side", *_settings(rows), *_FIGURES, "note"]
    shown = rows.loc[_first_cases(rows).index].reindex(columns=columns).dropna(axis=1, how="all")
    cells = shown.astype(object).fillna("").map(_as_text)
    count = f"Rows read: {len(rows)}"
    if len(shown) < len(rows):
        count += f"; {len(shown)} are shown, those with a before and an after first"
    table = cells.to_html(index=False, border=0)
    return f'<div class="jp-RenderedHTMLCommon tex2jax_ignore mathjax_ignore">{count}.{table}</div>'


def _message(text: object, kind: str) -> str:
    return f'<p class="tex2jax_ignore" style="color: var(--jp-{kind}-color0)">{html.escape(str(text))}</p>'


def _as_text(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _settings(rows: pd.DataFrame) -> list[str]:
    """The columns that say what was measured: the usual ones, and every other that varies."""
    usual = [name for name in (*_SHAPE, "device") if name in rows and rows[name].notna().any()]
    others = [name for name in rows.columns if name not in usual and not _NOT_SETTINGS.fullmatch(name)]
    settings = usual + [name for name in others if _varies(rows[name]) and not _is_same_in_all_banners(rows, name)]
    # A whole banner is long, so it is shown only where nothing else differs.
    return settings + charts.telling_apart(rows[[*settings, "banner"]].astype(str), settings, ["banner"])


def _varies(column: pd.Series) -> bool:
    return column.astype(str).nunique(dropna=False) > 1


def _is_same_in_all_banners(rows: pd.DataFrame, name: str) -> bool:
    """A feature of the device has gaps wherever the banner has, which is no reason to show it."""
    return rows[name].isna().equals(rows["banner"].isna()) and not _varies(rows[name].dropna())


def _first_cases(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows to show, each with its `case`. A case's sides stand together, and cases with several come first."""
    rows = rows.assign(side=rows["side"].astype(object).fillna("pasted"))
    rows = rows.assign(case=_case_labels(rows))
    cases = rows.groupby("case", sort=False)
    order = pd.DataFrame({"has_one_side": cases["side"].transform("nunique") == 1, "case": cases.ngroup()})
    rows = rows.loc[order.sort_values(["has_one_side", "case"], kind="stable").index]
    return rows[rows["case"].isin(rows["case"].unique()[:_MOST_CASES])].head(_MOST_ROWS)


def _case_labels(rows: pd.DataFrame) -> list[str]:
    settings = _settings(rows)
    named = [name for name in settings if name in _ALWAYS_IN_A_LABEL]
    # Within one side, so that a heading or a commit which only marks the side does not split a pair.
    needed = charts.telling_apart(rows[["side", *settings]].astype(str), ["side", *named], settings)
    shown = [name for name in settings if name in named or name in needed or (name in _SHAPE and _varies(rows[name]))]
    labels = []
    for _, row in rows[shown].astype(object).iterrows():
        words = [
            _as_text(value) if name in _NEED_NO_NAME else f"{name}={_as_text(value)}"
            for name, value in row.dropna().items()
        ]
        labels.append(", ".join(words))
    return labels
