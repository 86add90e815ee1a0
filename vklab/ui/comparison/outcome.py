"""The outcome of a comparison, as Markdown for a pull request."""

import html
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from vklab.bench.compare import ROLES
from vklab.results.intervals import CONFIDENCE, MARGIN, TELLING, shown_verdict

if TYPE_CHECKING:
    import altair as alt

_TIMINGS = {  # by whether the rows are of whole models, and whether they are live
    (False, True): "Speed-up is before ÷ after. {} interleaved rounds, each checked against float64",
    (
        False,
        False,
    ): "Speed-up is before ÷ after. Saved runs, not interleaved: the intervals allow for drift between them",
    (
        True,
        True,
    ): "Speed-up is after ÷ before. {} interleaved runs of llama-bench; MoE layers are checked against float64",
    (
        True,
        False,
    ): "Speed-up is after ÷ before. Pasted runs, unchecked: the intervals come from their ±, and omit drift",
}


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
        keys, unit, figure = (
            (["test"], "t/s", "tokens_per_s") if self._of_models else (["weights", "tokens"], "µs", "us")
        )
        lines += [
            "",
            f"| model | {' | '.join(keys)} | before ({unit}) | after ({unit}) | speed-up | interval | verdict |",
        ]
        lines += [f"|---|---|{'--:|' * (len(keys) + 2)}:-:|---|"]
        notes: dict[str, int] = {}
        for label, row in zip(self._models(), self.table.to_dict("records"), strict=True):
            verdict = shown_verdict(row) if row["verdict"] == "within noise" else f"**{_escape(row['verdict'])}**"
            if row["reason"]:
                verdict += f" (note {notes.setdefault(row['reason'], len(notes) + 1)})"
            cells = [_escape(label), *(_escape(str(row[key])) for key in keys)]
            cells += [_figure(row[f"{role}_{figure}"]) for role in ROLES]
            if pd.notna(row["speedup"]):
                cells += [f"{_ratio(row['speedup'])}×", f"{_ratio(row['speedup_low'])} – {_ratio(row['speedup_high'])}"]
            lines.append(f"| {' | '.join([*cells, '', ''][: len(keys) + 5])} | {verdict} |")
        lines += [part for reason, number in notes.items() for part in ("", f"Note {number}, {_escape(reason)}")]
        timing = _TIMINGS[self._of_models, bool(self.rounds)].format(self.rounds)
        wide = f" Inconclusive is within noise, but with room for a change of {TELLING:.0%}." * (
            "inconclusive" in self._verdicts()
        )
        return "\n".join(lines) + (
            f"\n\n{timing}. The intervals hold together with {CONFIDENCE:.0%} confidence; "
            f"faster or slower needs the whole interval more than {MARGIN:.0%} from 1.{wide}\n"
        )

    def chart(self) -> "alt.LayerChart":
        """Each speed-up with its interval, as an altair chart. A row without one shows only its verdict."""
        from vklab.ui.comparison.chart import speedups

        form, rows = (
            "{0}, {1[test]}" if self._of_models else "{0} {1[weights]}, batch {1[tokens]}",
            self.table.to_dict("records"),
        )
        cases = [form.format(model, row) for model, row in zip(self._models(), rows, strict=True)]
        table = self.table.assign(case=cases, verdict=self._verdicts())
        devices = [name for role in ROLES for name in self._values(role, "device")]
        return speedups(table, f"{self.names[1]} (after) against {self.names[0]} (before)", devices)

    def __repr__(self) -> str:
        return self.markdown

    def _ipython_display_(self) -> None:
        from IPython.display import Markdown, display

        from vklab.ui.charts import show

        display(Markdown(self.markdown), show(self.chart()))

    @property
    def _of_models(self) -> bool:
        return "test" in self.table

    def _verdicts(self) -> list[str]:
        return [shown_verdict(row) for row in self.table.to_dict("records")]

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
        for role, name in zip(ROLES, self.names, strict=True):
            builds = [each for each in self._values(role, "build") if each != name]  # a refused row has only the name
            if builds and all(part in f"{role} {builds[0]}" for part in name.split(", ")):
                own[role].remove(name)  # the build says all of it
            own[role] += builds + [f"shaders {each}" for each in self._values(role, "shader_hash")]
        return common + [(role, "; ".join(parts)) for role, parts in own.items()]

    def _models(self) -> list[str]:
        """Each row's model, with whatever else it takes to tell the row from the others."""
        table = self.table
        labels = table["model"].astype(str)
        for name in ("experts", "top_k", "d_model", "d_ff"):
            varies = table.groupby("model")[name].transform("nunique") > 1
            labels = labels.mask(varies, labels + f" {name}=" + table[name].astype(str))
        for name, usual in {"routing": "uniform", "op": "model" if self._of_models else "layer", "setting": ""}.items():
            labels = labels.mask(
                table[name].notna() & ~table[name].isin([usual, ""]), labels + " " + table[name].astype(str)
            )
        repeats = (
            table.assign(label=labels)
            .groupby(["label", *(["test"] if self._of_models else ["weights", "tokens"])])
            .cumcount()
        )
        return [f"{label} ({repeat + 1})" if repeat else label for label, repeat in zip(labels, repeats, strict=True)]


def _escape(text: str) -> str:
    """One line that Markdown shows as it is. A zero-width space keeps @name and #12 from notifying anybody."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"([@#])(?=\w)", "\\1\u200b", html.escape(text, quote=False))


def _figure(value: float) -> str:
    return "" if pd.isna(value) else f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def _ratio(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 1000 else f"{value:.2g}"
