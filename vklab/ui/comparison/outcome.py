"""The outcome of a comparison, as Markdown for a pull request."""

import html
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from vklab.bench.compare import ROLES
from vklab.bench.intervals import CONFIDENCE, MARGIN

if TYPE_CHECKING:
    import altair as alt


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
        from vklab.ui.comparison.chart import speedups

        cases = zip(self._models(), self.table["weights"], self.table["tokens"], strict=True)
        table = self.table.assign(case=[f"{model} {weights}, batch {tokens}" for model, weights, tokens in cases])
        devices = [name for role in ROLES for name in self._values(role, "device")]
        return speedups(table, f"{self.names[1]} (after) against {self.names[0]} (before)", devices)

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
