"""A box to paste llama.cpp's benchmark output into."""

import html
import re
import warnings

import altair as alt
import ipywidgets as widgets
import pandas as pd
from IPython.display import DisplayHandle

import vklab
from vklab.files import FilePath, check_path, replace_file
from vklab.ui import charts
from vklab.ui.curve_names import telling_apart
from vklab.ui.palette import colour_scale
from vklab.ui.stills import Part, display_with_still, renew_still
from vklab.ui.view import ChartView

_HINT = "Paste the output of llama-bench, llama-batched-bench, test-backend-ops perf or GGML_VK_PERF_LOGGER=1"
_PAGE_ROWS = 60  # a multiple of 2 to 6, so that a page seldom ends between the sides of a case
_TABLE_CLASSES = "jp-RenderedHTMLCommon tex2jax_ignore mathjax_ignore"
_SHAPE = ["model", "test", "op", "weights", "experts", "top_k", "rows", "cols", "tokens", "sequences"]
_ALWAYS_IN_A_LABEL = ("model", "test", "op", "weights", "tokens")
_NEED_NO_NAME = ("model", "test", "op", "weights", "device", "backend", "heading", "name", "environment", "banner")
_FIGURES = ["tokens_per_s", "time_us", "generation_tokens_per_s", "prompt_tokens_per_s", "flops_per_s"]  # best first
# Every other column is a setting, whichever the tool had.
_NOT_SETTINGS = re.compile(r"case|side|line|table|note|banner|runs|repeats|test_time|samples.*|.*_(s|us|ns|ts)")


class PasteBox:
    """Shows what `read_bench` makes of the text in it, a page at a time, or why it cannot be read.

    Args:
        text: What it holds at first.
        path: A file in which to keep each change of the text. If it exists, the box starts with it, in place of `text`.
    """

    def __init__(self, text: str = "", path: FilePath | None = None) -> None:
        self._path = None if path is None else check_path("path", path).absolute()
        if self._path and self._path.exists():
            text = self._path.read_text(encoding="utf-8")
        self._ordered = pd.DataFrame()
        self._notes = ""  # as HTML
        self._parts: list[Part] = []
        self._stills: list[DisplayHandle] = []

        self.text = widgets.Textarea(text, placeholder=_HINT, rows=9, layout={"width": "98%"})
        self.page = widgets.Dropdown(description="rows")
        self.summary = widgets.HTML(layout={"overflow": "auto", "max_height": "20em"})
        self.view = ChartView()
        self.widget = widgets.VBox([self.text, self.page, self.summary, self.view])
        self._read()
        self._show_page()
        self.text.observe(self._text_changed, "value")
        self.page.observe(self._show_page, "value")

    @property
    def rows(self) -> pd.DataFrame:
        """What is in the box now."""
        return vklab.read_bench(f"{self.text.value}\n```")  # a fence changes nothing, and keeps it from being a path

    def _text_changed(self, change: object) -> None:
        self._notes = self._keep()
        self._read()
        self._show_page()

    def _keep(self) -> str:
        """Write the text to the box's file. Returns a message if that fails."""
        if self._path:
            try:
                replace_file(self._path, self.text.value)
            except (OSError, ValueError) as error:
                return _message(f"This text could not be kept: {error}", "error")
        return ""

    def _read(self) -> None:
        """Read the text, and offer its pages."""
        self._ordered = pd.DataFrame()
        if self.text.value.strip():
            try:
                with warnings.catch_warnings(record=True, action="always") as passed_over:
                    rows = self.rows
            except ValueError as error:
                self._notes += _message(error, "error")
            else:
                self._notes += "".join(_message(warning.message, "warn") for warning in passed_over)
                self._ordered = by_case(rows)
        count = len(self._ordered)
        starts = range(0, max(count, 1), _PAGE_ROWS)
        self.page.options = {f"{start + 1} to {min(start + _PAGE_ROWS, count)} of {count}": start for start in starts}
        self.page.value = 0
        self.page.layout.display = None if count > _PAGE_ROWS else "none"

    def _show_page(self, change: object = None) -> None:
        self._parts = []
        summary = self._notes
        chart = None
        if not self._ordered.empty:
            start = self.page.value or 0  # there is none while the options change
            page = self._ordered[start : start + _PAGE_ROWS]
            count = f"Rows read: {len(self._ordered)}."
            table = _table(page, _settings(self._ordered))
            chart = pasted_chart(page)
            summary += f'<div class="{_TABLE_CLASSES}">{count}{table.to_html(index=False, border=0)}</div>'
            self._parts = [count, table] if chart is None else [count, table, chart]
        self.summary.value = summary
        self.view.draw(chart)
        for still in self._stills:
            renew_still(still, self._parts)

    def _ipython_display_(self) -> None:
        still = display_with_still(self.widget, self._parts)
        if still:
            self._stills.append(still)


def pasted_chart(rows: pd.DataFrame) -> alt.Chart | None:
    """A dot for each row of `by_case`: the speeds of whole models if there are any, else those of operations."""
    figure = next((name for name in _FIGURES if name in rows and (rows[name] > 0).any()), None)
    if figure is None:
        return None
    drawn = rows[rows[figure] > 0]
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
    note = f"{len(drawn)} of the table's {len(rows)} rows, not measured here"
    return charts.frame(chart, drawn[["device"]], "Pasted figures", note, width=380, height=26 * data["case"].nunique())


def _table(page: pd.DataFrame, settings: list[str]) -> pd.DataFrame:
    """Text to show. The figures come first, and then what varies, so that a narrow window still has them."""
    varying = [name for name in settings if _varies(page[name])]
    constant = [name for name in settings if name not in varying]
    shown = page.reindex(columns=["line", "side", *_FIGURES, "note", *varying, *constant]).dropna(axis=1, how="all")
    cells = shown.astype(object).fillna("").map(_as_text)
    if "stddev_tokens_per_s" in page and "tokens_per_s" in cells:
        deviations = page["stddev_tokens_per_s"].dropna()
        cells.loc[deviations.index, "tokens_per_s"] += deviations.map(lambda value: f" ± {_as_text(value)}")
    return cells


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
    return settings + telling_apart(rows[[*settings, "banner"]].astype(str), settings, ["banner"])


def _varies(column: pd.Series) -> bool:
    return column.astype(str).nunique(dropna=False) > 1


def _is_same_in_all_banners(rows: pd.DataFrame, name: str) -> bool:
    """A feature of the device has gaps wherever the banner has, which is no reason to show it."""
    return rows[name].isna().equals(rows["banner"].isna()) and not _varies(rows[name].dropna())


def by_case(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of `read_bench`, each with its `case`. A case's sides stand together, and cases with several lead."""
    rows = rows.assign(side=rows["side"].astype(object).fillna("pasted"))
    rows = rows.assign(case=_case_labels(rows))
    cases = rows.groupby("case", sort=False)
    order = pd.DataFrame({"has_one_side": cases["side"].transform("nunique") == 1, "case": cases.ngroup()})
    return rows.loc[order.sort_values(["has_one_side", "case"], kind="stable").index].reset_index(drop=True)


def _case_labels(rows: pd.DataFrame) -> list[str]:
    settings = _settings(rows)
    named = [name for name in settings if name in _ALWAYS_IN_A_LABEL]
    # Within one side, so that a heading or a commit which only marks the side does not split a pair.
    needed = telling_apart(rows[["side", *settings]].astype(str), ["side", *named], settings)
    shown = [name for name in settings if name in named or name in needed or (name in _SHAPE and _varies(rows[name]))]
    labels = []
    for _, row in rows[shown].astype(object).iterrows():
        words = [
            _as_text(value) if name in _NEED_NO_NAME else f"{name}={_as_text(value)}"
            for name, value in row.dropna().items()
        ]
        labels.append(", ".join(words))
    return labels
