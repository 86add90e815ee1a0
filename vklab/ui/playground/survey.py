"""What has been measured of a view, what is worth measuring next, and what the figures allow one to say."""

import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from vklab.bench.limits import Limits
from vklab.results.table import to_table
from vklab.results.ties import spread
from vklab.ui.playground.meter import unmeasured
from vklab.ui.playground.settings import PEER, PLAN, Cell, Round, Row, View

Job = tuple[Cell, tuple[str, ...]]  # kernels to time in turns


@dataclass(frozen=True)
class Survey:
    """It never changes, so that one thread can draw it while another makes the next.

    A new round replaces all that was known of its cell, so any two times of one cell were taken in turns.
    """

    view: View
    rounds: dict[Cell, Round] = field(default_factory=dict)
    limits: Limits | None = None

    @classmethod
    def of(cls, view: View) -> "Survey":
        return cls(view, view.source.rounds, view.source.limits)

    def moved_to(self, view: View) -> "Survey":
        """The rounds hold until the device changes or a user's shader is edited."""
        if (view.source, view.attempt) != (self.view.source, self.view.attempt):
            return Survey.of(view)
        edited = any(view.kernels.get(name) is not variant for name, variant in self.view.kernels.items())
        return Survey(view, {} if edited else self.rounds, self.limits)

    def with_round(self, cell: Cell, rows: Round) -> "Survey":
        return replace(self, rounds=self.rounds | {cell: rows})

    def row(self, cell: Cell, kernel: str) -> Row | None:
        """The kernel's result, or a row that says why it will have none. None if it is still to come."""
        if row := self.rounds.get(cell, {}).get(kernel):
            return row
        if (kernel, cell) == (PLAN, self.view.cell) and self.view.source.device:
            return None
        for top_k in self.view.values("top_k"):
            for tokens in self.view.values("tokens"):
                lighter = self.rounds.get(cell._replace(top_k=top_k, tokens=tokens), {}).get(kernel)
                if lighter and top_k <= cell.top_k and tokens <= cell.tokens:
                    where = f"at batch {tokens}, top {top_k}"
                    if lighter["status"] == "failed":
                        return unmeasured(cell, "cut off", f"it failed {where}: {lighter['reason']}")
                    if 2 * lighter.get("time_us", 0) > self.view.source.budget.run_us:
                        return unmeasured(
                            cell, "cut off", f"too slow to go on: {lighter['time_us'] / 1e3:.0f} ms {where}"
                        )
        return None if self.view.source.device else unmeasured(cell, "not recorded", "the recording lacks this point")

    def right(self, cell: Cell) -> Round:
        """The rows on show that have a time."""
        rows = self.rounds.get(cell, {})
        return {name: rows[name] for name in self.view.shown if name in rows and rows[name]["status"] == "ok"}

    @property
    def current(self) -> Row | None:
        return self.row(self.view.cell, PLAN)

    @cached_property
    def jobs(self) -> list[Job]:
        """In order: the current point, vklab's curves through it, and last the slow-starting llama.cpp.

        Before llama.cpp, a GPU also measures where a move of the batch or top_k would land.
        """
        view = self.view
        ours = tuple(name for name in view.shown if name != PEER)
        wanted: list[Job] = [] if self.current else [(view.cell, (PLAN,))]
        wanted += [(cell, ours) for cell in (view.cell, *view.over(view.x))]
        if view.source.device and not view.source.device.capabilities.on_cpu:
            wanted += [(cell, (PLAN,)) for cell in (*view.over("top_k"), *view.over("tokens"))]
        wanted += [(cell, view.shown) for cell in (view.cell, *view.cells)]
        jobs = []
        for cell, names in dict.fromkeys(wanted):
            rows = {name: self.row(cell, name) for name in names}
            if missing := [name for name, row in rows.items() if not row or row.get("quick look")]:
                known = [name for name in names if name in self.rounds.get(cell, {})]
                jobs.append((cell, tuple(name for name in names if name in missing + known)))
        return list(dict.fromkeys(jobs))

    def along(self, axis: str, kernels: tuple[str, ...]) -> list[Row]:
        """Each kernel's rows through the current cell, in order, with their "kernel" and their place "x"."""
        found = ((name, cell, self.row(cell, name)) for name in kernels for cell in self.view.over(axis))
        return [row | {"kernel": name, "x": getattr(cell, axis)} for name, cell, row in found if row]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The measured points on show, each once, as rows of a sweep."""
        rows: list[Row] = []
        for cell in self.view.cells:
            found = self.rounds.get(cell, {})
            names = [found.get(PLAN, {}).get("variant"), *self.view.ticked]
            rows += [found[name] for name in dict.fromkeys(names) if name in found and "engine" in found[name]]
        return to_table(rows)

    @property
    def noise(self) -> float:
        """The typical spread of the points on show."""
        spreads = [spread(row) for cell in self.view.cells for row in self.right(cell).values()]
        return statistics.median(spreads) if len(spreads) > 3 else 0
