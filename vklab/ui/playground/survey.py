"""What has been measured of a view, and what is worth measuring next."""

import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import pandas as pd

from vklab.bench.limits import Limits
from vklab.results.row import Row, Status
from vklab.results.table import to_table
from vklab.results.ties import uncertainty
from vklab.ui.playground.settings import PLAN, Cell, Gap, Round, View

_NOT_RECORDED = Gap(status=Status.UNSUPPORTED, word="not recorded", reason="the recording lacks this point")


class Job(NamedTuple):
    """Kernels to time in turns."""

    cell: Cell
    kernels: tuple[str, ...]


class CurvePoint(NamedTuple):
    kernel: str
    x: int
    row: Row


@dataclass(frozen=True)
class Survey:
    """The rounds measured so far. It never changes, so that one thread can draw it while another makes the next.

    A new round replaces all that was known of its cell, so any two times of one cell were taken in turns.
    """

    view: View
    rounds: dict[Cell, Round] = field(default_factory=dict)
    limits: Limits | None = None

    @classmethod
    def of(cls, view: View) -> "Survey":
        return cls(view, view.origin.rounds, view.origin.limits)

    def moved_to(self, view: View) -> "Survey":
        """The rounds hold until the device changes, the user asks to measure again, or a user's shader is edited."""
        if view.origin is not self.view.origin or view.attempt != self.view.attempt:
            return Survey.of(view)
        is_edited = any(view.kernels.get(name) is not variant for name, variant in self.view.kernels.items())
        return Survey(view, {} if is_edited else self.rounds, self.limits)

    def with_round(self, cell: Cell, new_round: Round) -> "Survey":
        return replace(self, rounds=self.rounds | {cell: new_round})

    def round(self, cell: Cell) -> Round:
        return self.rounds.get(cell) or Round()

    def row(self, cell: Cell, kernel: str) -> Row | None:
        """The kernel's result, or a gap that says why it will have none. None if it is still to come."""
        origin = self.view.origin
        mode = origin.modes[cell.subgroup_size]
        if kernel in origin.peers and mode != "native":
            return Gap(status=Status.UNSUPPORTED, word="not run", reason=f"it has no {mode} subgroups")
        rows = self.round(cell).rows
        if kernel in rows:
            return rows[kernel]
        if not origin.device:
            return self._cut_off(cell, kernel) or _NOT_RECORDED
        if kernel == PLAN and cell == self.view.cell:  # the headline is measured, however slow
            return None
        return self._cut_off(cell, kernel)

    def _cut_off(self, cell: Cell, kernel: str) -> Gap | None:
        """A kernel is not tried on more work than that on which it failed or was very slow."""
        for top_k, tokens in product(self.view.values("top_k"), self.view.values("tokens")):
            if top_k > cell.top_k or tokens > cell.tokens:
                continue
            lighter = self.round(cell._replace(top_k=top_k, tokens=tokens)).rows.get(kernel)
            if not lighter:
                continue
            where = f"at batch {tokens}, top {top_k}"
            if lighter.status is Status.FAILED:
                return Gap(status=Status.FAILED, word="cut off", reason=f"it failed {where}: {lighter.reason}")
            if 2 * lighter.time_us > self.view.origin.budget.run_us:  # the next batch is twice as large
                reason = f"too slow to go on: {lighter.time_us / 1e3:.0f} ms {where}"
                return Gap(status=Status.UNSUPPORTED, word="cut off", reason=reason, lighter_us=lighter.time_us)
        return None

    def timed(self, cell: Cell) -> dict[str, Row]:
        """The rows on show that are right, and so have a time."""
        rows = {name: self.row(cell, name) for name in self.view.shown if name in self.round(cell).rows}
        return {name: row for name, row in rows.items() if row and row.is_ok}

    @property
    def current(self) -> Row | None:
        """The plan's row at the sliders' own setting."""
        return self.row(self.view.cell, PLAN)

    @cached_property
    def jobs(self) -> list[Job]:
        """What is left to measure, the most urgent first."""
        jobs = []
        for cell, kernels in self._wanted():
            known = self.round(cell)
            missing = [name for name in kernels if not self.row(cell, name)]
            if missing or known.is_quick_look:
                # The known rows are timed again, in turns with the missing ones.
                jobs.append(Job(cell, tuple(name for name in kernels if name in missing or name in known.rows)))
        return list(dict.fromkeys(jobs))

    def _wanted(self) -> list[Job]:
        """In order: the current point, vklab's curves through it, and last the peers, which are slow to start.

        Before the peers, a GPU also measures where a move of the batch or top_k would land.
        """
        view = self.view
        ours = tuple(name for name in view.shown if name not in view.origin.peers)
        wanted = []
        if not self.current:
            wanted.append(Job(view.cell, (PLAN,)))
        wanted += [Job(cell, ours) for cell in (view.cell, *view.over(view.x))]
        if view.origin.device and not view.origin.device.capabilities.on_cpu:
            wanted += [Job(cell, (PLAN,)) for cell in (*view.over("top_k"), *view.over("tokens"))]
        wanted += [Job(cell, view.shown) for cell in (view.cell, *view.cells)]
        return list(dict.fromkeys(wanted))

    def along(self, axis: str, kernels: tuple[str, ...]) -> list[CurvePoint]:
        """Each kernel's curve through the current cell, in order."""
        points = []
        for kernel, cell in product(kernels, self.view.over(axis)):
            row = self.row(cell, kernel)
            if row:
                points.append(CurvePoint(kernel, getattr(cell, axis), row))
        return points

    @cached_property
    def table(self) -> pd.DataFrame:
        """The measured points on show, each once, as rows of a sweep. The column `plans_pick` marks the plan's."""
        measured = []
        for cell in self.view.cells:
            rows = self.round(cell).rows
            pick = rows[PLAN].variant if PLAN in rows else ""
            for name in dict.fromkeys([pick, *self.view.ticked]):
                row = self.row(cell, name) if name in rows else None
                if row and not isinstance(row, Gap):
                    measured.append(row.columns() | {"plans_pick": name == pick})
        return to_table(measured)

    @property
    def noise(self) -> float:
        """The typical uncertainty of the times on show. Three points are too few to tell."""
        values = [uncertainty(row) for cell in self.view.cells for row in self.timed(cell).values()]
        return statistics.median(values) if len(values) > 3 else 0
