"""The thread that measures. It always works on the newest view, and on one cell at a time."""

import math
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from vklab.bench.child import Child, ChildError
from vklab.bench.measure import retry_alone
from vklab.errors import DeviceError, Unsupported
from vklab.results.row import Row, Status
from vklab.ui.playground.meter import Meter
from vklab.ui.playground.settings import PLAN, Budget, Cell, Gap, Round, View
from vklab.ui.playground.survey import Job, Survey

_QUIET_BLAS = {"OPENBLAS_NUM_THREADS": "1"}  # its idle threads spin after each check, on the cores that are timed
_LONGEST_LOOK_S = 5


class _Superseded(Exception):
    """The controls have moved, and the measurement under way is of no use."""


class Worker:
    """Calls `report(survey, problem)` from its own thread, whenever there is something new to draw.

    Cells are measured in a child process, which can be ended where a driver cannot be interrupted. So that a move need
    not wait for the child, its point first gets a quick look in this process, with the child paused. A round in the
    child then replaces that.
    """

    def __init__(self, view: View, report: Callable[[Survey, str], None]) -> None:
        self._report = report
        self._survey = Survey.of(view)
        self._wanted: View | None = view  # None once closed
        self._quick_meter: Meter | None = None
        self._child: Child | None = None
        self._is_floor_rechecked = False
        self._give_up_at = math.inf  # by time.monotonic; finite once the child's work has been outdated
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
            if not view or view.origin is not self._survey.view.origin:
                self._release_device()
            if not view:
                return
            self._survey = self._survey.moved_to(view)
            if not self._survey.limits:  # another device, or "Measure again"
                self._is_floor_rechecked = False
            try:
                self._complete_survey()
            except _Superseded:
                continue
            except (Unsupported, DeviceError, ChildError) as error:
                self._report(self._survey, str(error))
            except Exception:  # on a thread, it would be seen by nobody
                self._report(self._survey, traceback.format_exc())

    def _release_device(self) -> None:
        if self._quick_meter:
            self._quick_meter.close()
            self._quick_meter = None
        if self._child:
            self._child.close()
            self._child = None

    def _complete_survey(self) -> None:
        self._show_move()
        while self._survey.jobs and not self._moved.is_set():
            # The survey is read only after each call, since the controls may have changed it meanwhile.
            if self._survey.current and not self._survey.limits:
                limits = self._call_child(None, "limits")
                self._survey = replace(self._survey, limits=limits)
                continue
            job = self._survey.jobs[0]
            new_round = self._measure(job)
            if not self._is_floor_rechecked and any(row.is_below_floor for row in new_round.rows.values()):
                self._recheck_floor()
            else:
                self._survey = self._survey.with_round(job.cell, new_round)
                self._report(self._survey, "")

    def _recheck_floor(self) -> None:
        """The device may have been busy when its limits were measured. So measure them again, once, and start anew."""
        limits = self._call_child(None, "limits", True)
        self._is_floor_rechecked = True
        self._survey = Survey(self._survey.view, limits=limits)

    def _meter_arguments(self) -> tuple[int, bool, Budget]:
        origin = self._survey.view.origin
        assert origin.device
        return origin.device.index, origin.device.validate, origin.budget

    def _show_move(self) -> None:
        """Report the new view and, if it lacks its point and that is quick to get, measure it and report again."""
        survey = self._survey
        view = survey.view
        self._report(survey, "")
        flops = 2 * 3 * math.prod(view.widths) * view.cell.top_k * view.cell.tokens  # of gate, up and down
        if survey.current or flops > view.origin.budget.quick_flops:
            return
        if not self._quick_meter:
            self._quick_meter = Meter(*self._meter_arguments(), most_layers=4)
        child_paused = self._child.paused(_LONGEST_LOOK_S) if self._child else nullcontext()
        with child_paused:
            look = self._quick_meter.measure(view.cell, {PLAN: None}, survey.limits)
        self._survey = survey.with_round(view.cell, replace(look, is_quick_look=look.rows[PLAN].is_ok))
        self._report(self._survey, "")

    def _measure(self, job: Job) -> Round:
        """If the child crashes, only the kernels that crash it alone are marked as failed."""
        latest = Round()

        def measure_together(kernels: Sequence[str]) -> list[Row]:
            nonlocal latest
            shown = {name: self._survey.view.kernels.get(name) for name in kernels}
            try:
                latest = self._call_child(job.cell, "measure", job.cell, shown, self._survey.limits)
            except ChildError as error:
                return [Gap(status=Status.FAILED, reason=str(error)) for _ in kernels]
            return [latest.rows[name] for name in kernels]

        rows = retry_alone(job.kernels, measure_together, lambda row: isinstance(row, Gap) and row.is_faulty)
        return replace(latest, rows=latest.rows | dict(zip(job.kernels, rows, strict=True)))

    def _call_child(self, cell: Cell | None, method: str, *arguments: Any) -> Any:
        """Call the child's meter, and follow the controls meanwhile. `cell` is the one that the call measures."""
        if not self._child:
            self._child = Child(partial(Meter, profile=True), *self._meter_arguments(), env=_QUIET_BLAS)
        self._give_up_at = math.inf
        answer = self._child.call(method, *arguments, watch=partial(self._watch_controls, cell))
        if self._give_up_at < math.inf:  # a quick look may have interrupted its timing
            self._start_over()
        return answer

    def _watch_controls(self, measured_cell: Cell | None) -> None:
        """While the child works: show each move, and give up on the child if a move has outdated its work."""
        if self._moved.is_set():
            self._moved.clear()
            self._follow_move(measured_cell)
        if time.monotonic() > self._give_up_at:
            self._start_over()

    def _follow_move(self, measured_cell: Cell | None) -> None:
        view = self._wanted
        if not view:
            self._start_over()
        before = self._survey
        after = before.moved_to(view)
        if after.rounds is not before.rounds:  # another device, or an edited shader
            self._start_over()
        self._survey = after
        is_out_of_view = measured_cell is not None and measured_cell not in view.cells
        is_unticked = any(name not in view.ticked for name in before.view.ticked)
        if not after.current or is_out_of_view or is_unticked:
            self._give_up_at = min(self._give_up_at, time.monotonic() + view.origin.budget.patience_s)
        self._show_move()

    def _start_over(self) -> NoReturn:
        self._moved.set()
        raise _Superseded
