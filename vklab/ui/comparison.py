"""A comparison as Markdown and as a chart, and a box to paste benchmark output into.

`import vklab` imports this module, so altair and ipywidgets are imported only where they are used.
"""

import html
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from vklab.arguments import check_int
from vklab.bench.compare import CONFIDENCE, MARGIN, ROLES, compare_live, compare_saved, make_cases, read_side
from vklab.bench.readers import read_bench
from vklab.files import FilePath
from vklab.gpu.device import DeviceChoice, open_device
from vklab.moe.spec import MoESpec

if TYPE_CHECKING:
    import altair as alt

ROUNDS = 12
_MOST_DRAWN = 60  # pasted rows


def compare(
    before: FilePath | pd.DataFrame,
    after: FilePath | pd.DataFrame,
    presets: str | MoESpec | Iterable[str | MoESpec] | None = None,
    tokens: int | Iterable[int] | None = None,
    *,
    rounds: int | None = None,
    progress: bool = True,
    device: DeviceChoice = None,
) -> "Comparison":
    """Is `after` faster than `before`? Returns an outcome with `table`, `markdown` and `chart()`.

    A side is a folder of ggml's libraries, "ggml" for the installed ones, the name of a variant or a router, or "vklab"
    for the plan's choice. Such sides are checked and timed in turns, `rounds` times, on a layer of each of `presets`
    (names or specs) at each of `tokens`. The defaults suit the device. A side that crashes or is wrong becomes a row
    that says so.

    Or both sides are files or tables of results. Then nothing runs, and no device is needed.
    """
    sides = [read_side(role, given) for role, given in zip(ROLES, (before, after), strict=True)]
    names = sides[0].name, sides[1].name
    if sides[0].saved is not None and sides[1].saved is not None:
        if any(value is not None for value in (presets, tokens, rounds, device)):
            raise ValueError("presets, tokens, rounds and device are for live sides; saved ones are compared whole")
        return Comparison(compare_saved(sides[0].saved, sides[1].saved), names, None)
    if any(side.saved is not None for side in sides):
        raise ValueError("before and after must both be saved results, or neither: save a sweep of the other side")
    rounds = check_int("rounds", ROUNDS if rounds is None else rounds, 3, 1000)
    device = open_device(device)
    cases = make_cases(presets, tokens, device.capabilities)
    return Comparison(compare_live(sides, cases, rounds, device, progress), names, rounds)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` returns. It prints as its Markdown, and a notebook shows that and the chart.

    Attributes:
        table: A row for each case. `speedup` is `before_us` ÷ `after_us`, so above 1 is faster.
        rounds: None for saved results.
    """

    table: pd.DataFrame
    names: tuple[str, str]
    rounds: int | None

    @property
    def markdown(self) -> str:
        """Ready to paste into a pull request."""
        lines = [f"- **{title}**: {_escape(text)}" for title, text in self._banner()]
        lines += ["", "| model | weights | tokens | before (µs) | after (µs) | speed-up | interval | verdict |"]
        lines += ["|---|---|--:|--:|--:|--:|:-:|---|"]
        notes: dict[str, int] = {}
        for label, row in zip(self._models(), self.table.to_dict("records"), strict=True):
            verdict = _escape(row["verdict"]) if row["verdict"] == "within noise" else f"**{_escape(row['verdict'])}**"
            if row["reason"]:
                verdict += f" (note {notes.setdefault(row['reason'], len(notes) + 1)})"
            cells = [_escape(label), _escape(row["weights"]), str(row["tokens"])]
            cells += [_figure(row[f"{role}_us"]) for role in ROLES]
            if pd.notna(row["speedup"]):
                cells += [f"{_ratio(row['speedup'])}×", f"{_ratio(row['speedup_low'])} – {_ratio(row['speedup_high'])}"]
            lines.append(f"| {' | '.join([*cells, '', ''][:7])} | {verdict} |")
        lines += [part for reason, number in notes.items() for part in ("", f"Note {number}, {_escape(reason)}")]
        timing = f"{self.rounds} interleaved rounds, each checked against float64"
        timing = timing if self.rounds else "Saved runs, not interleaved: the intervals allow for drift between them"
        return "\n".join(lines) + (
            f"\n\nSpeed-up is before ÷ after. {timing}. The intervals hold together with {CONFIDENCE:.0%} confidence; "
            f"faster or slower needs the whole interval more than {MARGIN:.0%} from 1.\n"
        )

    def chart(self) -> "alt.LayerChart":
        """Each speed-up with its interval, as an altair chart. A row without one shows only its verdict."""
        import altair as alt

        from vklab.ui.charts import frame
        from vklab.ui.palette import FAIL, GREY, INK, PASS

        table = self.table[["speedup", "speedup_low", "speedup_high", "verdict", "before_us", "after_us"]]
        cases = zip(self._models(), self.table["weights"], self.table["tokens"], strict=True)
        table = table.assign(case=[f"{model} {weights}, batch {tokens}" for model, weights, tokens in cases])
        ends = [1 / 1.1, 1.1, *table["speedup"].dropna()]
        reach = [min(ends) / 4, max(ends) * 4]  # an interval that says nothing must not squeeze the others
        table = table.assign(low=table["speedup_low"].clip(*reach), high=table["speedup_high"].clip(*reach))
        ends += [*table["low"].dropna(), *table["high"].dropna()]
        scale = alt.Scale(type="log", domain=[min(ends), max(ends)], nice=False, padding=10)
        axis = alt.Axis(format="~g", gridColor="#eee", values=_ticks(min(ends), max(ends)))
        title = "speed-up: before ÷ after (right of 1 is faster)"
        colours = {"faster": PASS, "slower": FAIL, "within noise": GREY}
        colours |= {verdict: INK for verdict in table["verdict"] if verdict not in colours}
        rows = alt.Chart(_inline(table)).encode(
            y=alt.Y("case:N", sort=list(table["case"]), title=None, axis=alt.Axis(labelLimit=320)),
            color=alt.Color("verdict:N", scale=alt.Scale(domain=[*colours], range=[*colours.values()]), legend=None),
            tooltip=[alt.Tooltip(f"{name}:Q", format=",.4~g") for name in table.columns if table[name].dtype == float],
        )
        layers = [
            alt.Chart({"values": [{"speedup": 1}]}).mark_rule(color=INK).encode(x="speedup:Q"),
            rows.mark_rule(strokeWidth=3).encode(alt.X("low:Q", scale=scale, axis=axis, title=title), x2="high:Q"),
            rows.mark_circle(size=80, opacity=1).encode(x="speedup:Q"),
            rows.mark_text(align="left", dx=8, fontWeight="bold").encode(x=alt.value("width"), text="verdict:N"),
        ]
        devices = pd.DataFrame({"device": [name for role in ROLES for name in self._values(role, "device")]})
        heading = f"{self.names[1]} (after) against {self.names[0]} (before)"
        return frame(alt.LayerChart(layer=layers), devices, heading, width=420, height=26 * len(table))

    def __repr__(self) -> str:
        return self.markdown

    def _ipython_display_(self) -> None:
        from IPython.display import Markdown, display

        from vklab.ui.charts import show

        display(Markdown(self.markdown), show(self.chart()))

    def _values(self, role: str, name: str) -> list[str]:
        return [value for value in self.table[f"{role}_{name}"].unique() if value]

    def _banner(self) -> list[tuple[str, str]]:
        """What the sides have in common is said once."""
        own = {role: [name] for role, name in zip(ROLES, self.names, strict=True)}
        common = []
        for name in ("device", "driver", "method"):
            before, after = ("; ".join(self._values(role, name)) for role in ROLES)
            if before and after and before != after:
                own["before"].append(before)
                own["after"].append(after)
            elif before or after:
                common.append((name, before or after))
        for role in ROLES:
            own[role] += self._values(role, "build") + [f"shaders {each}" for each in self._values(role, "shader_hash")]
        return common + [(role, "; ".join(parts)) for role, parts in own.items()]

    def _models(self) -> list[str]:
        """Each row's model, with whatever else it takes to tell the row from the others."""
        table = self.table
        labels = table["model"].astype(str)
        for name in ("experts", "top_k", "d_model", "d_ff"):
            varies = table.groupby("model")[name].transform("nunique") > 1
            labels = labels.mask(varies, labels + f" {name}=" + table[name].astype(str))
        for name, usual in {"routing": "uniform", "op": "layer", "setting": ""}.items():
            labels = labels.mask(~table[name].isin([usual, ""]), labels + " " + table[name].astype(str))
        repeats = table.assign(label=labels).groupby(["label", "weights", "tokens"]).cumcount()
        return [f"{label} ({repeat + 1})" if repeat else label for label, repeat in zip(labels, repeats, strict=True)]


def _escape(text: str) -> str:
    """One line that Markdown shows as it is. A zero-width space keeps @name and #12 from notifying anybody."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"([@#])(?=\w)", "\\1\u200b", html.escape(text, quote=False))


def _figure(value: float) -> str:
    return "" if pd.isna(value) else f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def _ratio(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 1000 else f"{value:.2g}"


def _ticks(low: float, high: float) -> list[float]:
    if high / low < 3:  # these lie around 1
        parts = 20 if high / low < 1.5 else 5
        return [step / parts for step in range(1, 3 * parts) if low <= step / parts <= high]
    steps = (1, 1.5, 2, 3, 5, 7) if high / low < 10 else (1, 2, 5) if high / low < 300 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [step * 10.0**power for power in powers for step in steps if low <= step * 10.0**power <= high]


def _inline(table: pd.DataFrame) -> dict[str, Any]:
    return {"values": json.loads(table.to_json(orient="records"))}


def pasted_chart(rows: pd.DataFrame) -> "alt.Chart | None":
    """A dot for each row of `read_bench`: the speeds of whole models if there are any, else the times of operations."""
    import altair as alt

    from vklab.ui.charts import TITLES, frame
    from vklab.ui.palette import colour_scale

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
    scale = alt.Scale(type="log", nice=False, padding=20) if wide else alt.Scale(zero=True)
    axis = alt.Axis(format=",~g", gridColor="#eee", tickCount=5)
    dots = alt.Chart(_inline(data)).mark_point(filled=True, size=80)
    chart = dots.encode(
        x=alt.X("figure:Q", title=TITLES[figures[0]], scale=scale, axis=axis),
        y=alt.Y("case:N", sort=None, title=None, axis=alt.Axis(labelLimit=360)),
        color=alt.Color("side:N", title=None, scale=colour_scale(sides)),
        shape=alt.Shape("side:N", title=None, scale=alt.Scale(domain=list(sides.unique()))),
        tooltip=["case:N", "side:N", "figure:Q", "line:O"],
    )
    note = f"{len(drawn)} of {len(rows)} rows, not measured here"
    return frame(chart, drawn[["device"]], "Pasted figures", note, width=380, height=26 * len(set(cases)))


class PasteBox:
    """Shows what `read_bench` makes of the text in it, or why it cannot be read."""

    def __init__(self, text: str = "") -> None:
        import ipywidgets as widgets

        from vklab.ui.view import ChartView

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
        from IPython.display import display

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
