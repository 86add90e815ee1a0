"""The thread that measures. It always works on the newest view, and on one cell at a time."""

import math
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from vklab.bench.child import Child, ChildError
from vklab.errors import DeviceError, Unsupported
from vklab.ui.playground.meter import Meter, unmeasured
from vklab.ui.playground.settings import PLAN, Budget, Cell, Round, View
from vklab.ui.playground.survey import Survey

_QUIET_BLAS = {"OPENBLAS_NUM_THREADS": "1"}  # its idle threads spin after each check, on the cores that are timed
_LONGEST_LOOK_S = 5


class _Superseded(Exception):
    """Nobody wants the answer any more."""


class Worker:
    """Calls `report(survey, problem)` from its own thread, whenever there is something new to draw.

    Cells are measured in a child process, which can be ended where a driver cannot be interrupted. So that a move need
    not wait for the child, its point first gets a quick look in this process, with the child paused. A round in the
    child then replaces that.
    """

    def __init__(self, view: View, report: Callable[[Survey, str], None]) -> None:
        self._report, self._survey = report, Survey.of(view)
        self._wanted: View | None = view  # None once closed
        self._here: Meter | None = None
        self._child: Child | None = None
        self._moved = threading.Event()
        self._moved.set()
        self._thread = threading.Thread(target=self._run, name="vklab-playground", daemon=True)
        self._thread.start()

    def request(self, view: View) -> None:
        """Returns at once. Asking for the same view again only has it reported again."""
        if self._wanted:
            self._wanted = view
            self._moved.set()

    def close(self) -> None:
        self._wanted = None
        self._moved.set()
        self._thread.join()

    def _run(self) -> None:
        while self._moved.wait():
            self._moved.clear()
            view = self._wanted
            if not view or view.source is not self._survey.view.source:
                self._release()
            if not view:
                return
            self._survey = self._survey.moved_to(view)
            try:
                with suppress(_Superseded):
                    self._complete()
            except (Unsupported, DeviceError, ChildError) as error:
                self._report(self._survey, str(error))
            except Exception:  # on a thread, it would be seen by nobody
                self._report(self._survey, traceback.format_exc())

    def _release(self) -> None:
        for each in (self._here, self._child):
            if each:
                each.close()
        self._here = self._child = None

    def _complete(self) -> None:
        self._show_move()
        while (jobs := self._survey.jobs) and not self._moved.is_set():
            cell, names = jobs[0]
            if self._survey.current and not self._survey.limits:
                limits = self._call(None, "limits")
                self._survey = replace(self._survey, limits=limits)
                continue
            rows = self._measure(cell, names)
            self._survey = self._survey.with_round(cell, rows)
            self._report(self._survey, "")

    def _meter_arguments(self) -> tuple[int, bool, Budget]:
        source = self._survey.view.source
        assert source.device
        return source.device.index, source.device.validate, source.budget

    def _show_move(self) -> None:
        """Report the new view and, if it lacks its point and that is quick to get, measure it and report again."""
        survey, view = self._survey, self._survey.view
        self._report(survey, "")
        flops = 6 * math.prod(view.widths) * view.cell.top_k * view.cell.tokens
        if not survey.current and flops <= view.source.budget.quick_flops:
            self._here = self._here or Meter(*self._meter_arguments(), most_layers=4)
            with self._child.paused(_LONGEST_LOOK_S) if self._child else nullcontext():
                rows = self._here.measure(view.cell, {PLAN: None}, survey.limits)
            rows[PLAN] |= {"quick look": rows[PLAN]["status"] == "ok"}
            self._survey = survey.with_round(view.cell, rows)
            self._report(self._survey, "")

    def _measure(self, cell: Cell, names: tuple[str, ...]) -> Round:
        """After a crash each kernel is tried alone, and those that survive are timed in turns again."""
        shown = {name: self._survey.view.kernels.get(name) for name in names}
        try:
            return self._call(cell, "measure", cell, shown, self._survey.limits)
        except ChildError as error:
            alone = {name: self._measure(cell, (name,))[name] for name in names if len(names) > 1}
            failed = {name: row for name, row in alone.items() if row["status"] == "failed"}
            failed = failed or {name: unmeasured(cell, "failed", str(error)) for name in names}
            rest = tuple(name for name in names if name not in failed)
            return failed | (self._measure(cell, rest) if rest else {})

    def _call(self, cell: Cell | None, method: str, *arguments: Any) -> Any:
        """Calls the child's meter, and follows the controls meanwhile. Raises `_Superseded` if they outdate it."""
        give_up_at = math.inf

        def watch() -> None:
            nonlocal give_up_at
            if self._moved.is_set():
                self._moved.clear()
                view, before = self._wanted, self._survey
                if not view or (moved := before.moved_to(view)).rounds is not before.rounds:
                    self._moved.set()
                    raise _Superseded
                self._survey = moved
                if not moved.current or (cell and cell not in view.cells) or set(before.view.ticked) - set(view.ticked):
                    give_up_at = min(give_up_at, time.monotonic() + view.source.budget.patience_s)
                self._show_move()
            if time.monotonic() > give_up_at:
                self._moved.set()
                raise _Superseded

        self._child = self._child or Child(partial(Meter, profile=True), *self._meter_arguments(), env=_QUIET_BLAS)
        answer = self._child.call(method, *arguments, watch=watch)
        if give_up_at < math.inf:  # the quick look may have interrupted its timing
            self._moved.set()
            raise _Superseded
        return answer
