"""The thread that measures. It always works on the newest settings, and on one point at a time."""

import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

from vklab.bench.child import ChildError
from vklab.bench.measure import Result
from vklab.errors import DeviceError, Unsupported
from vklab.ui.playground.remote import Remote, Superseded, quick_bench
from vklab.ui.playground.settings import PEER, Settings
from vklab.ui.playground.survey import Job, Survey


@dataclass(frozen=True)
class Progress:
    survey: Survey
    activity: str = ""  # empty when nothing is left to do
    problem: str = ""  # why the work stopped


class Worker:
    """Calls `report` from its own thread, between measurements, whenever there is something new to draw.

    Points run in child processes, which a move can end: one for vklab's kernels, and one for the peer, so that it
    need not start as often. The point that the sliders name does not wait for a child to start: it then runs here.
    """

    def __init__(self, settings: Settings, report: Callable[[Progress], None]) -> None:
        self._report, self._survey, self._activity = report, Survey(settings), ""
        self._wanted: Settings | None = settings  # None once closed
        self._woken = threading.Event()
        self._woken.set()
        self._thread = threading.Thread(target=self._run, name="vklab-playground", daemon=True)
        self._thread.start()

    def request(self, settings: Settings) -> None:
        """Returns at once. Asking for the same settings again only has them reported again."""
        if self._wanted:
            self._wanted = settings
            self._woken.set()

    def close(self) -> None:
        self._wanted = None
        self._woken.set()
        self._thread.join()

    def _run(self) -> None:
        while self._wanted:
            device = self._wanted.device
            with ExitStack() as resources:
                self._bench = resources.enter_context(quick_bench(device))
                self._own = resources.enter_context(closing(Remote(device, self._superseded)))
                self._peer = resources.enter_context(closing(Remote(device, self._superseded)))
                while self._woken.wait():
                    self._woken.clear()
                    if not (wanted := self._wanted) or wanted.device is not device:
                        self._woken.set()
                        break
                    self._survey = self._survey.moved_to(wanted)
                    try:
                        with suppress(Superseded):
                            self._complete()
                    except (ValueError, Unsupported, DeviceError, ChildError) as error:
                        self._report(Progress(Survey(wanted), problem=str(error)))
                    except Exception:  # on a thread, it would be seen by nobody
                        self._report(Progress(Survey(wanted), problem=traceback.format_exc()))

    def _complete(self) -> None:
        while not self._woken.is_set():
            survey, jobs = self._survey, self._survey.jobs()
            if not jobs:
                return self._announce("")
            kernel, tokens = job = jobs[0]
            if not survey.limits and kernel != survey.current_job[0]:
                self._announce("Measuring the device's limits, for the floor and the roofline")
                limits = self._own.call("limits")
                self._survey = replace(self._survey, limits=limits)
                continue
            starting = " (llama.cpp first compiles its shaders, which can take a minute)" * (job == (PEER, 1))
            self._announce(f"Measuring {kernel} at batch {tokens}{starting}; {len(jobs)} points to go")
            result = self._measure(job)
            self._survey = self._survey.with_result(job, result)

    def _announce(self, activity: str) -> None:
        self._activity = activity
        self._report(Progress(self._survey, activity))

    def _measure(self, job: Job) -> Result:
        settings = self._survey.settings
        point = settings.point(*job)
        quick = point.spec.flops(point.tokens) <= settings.budget.quick_flops
        if job == self._survey.current_job and quick and not self._own.ready:
            return self._bench.measure([point])[0]
        try:
            return (self._peer if job[0] == PEER else self._own).call("measure", point)
        except ChildError as error:
            return self._bench.failed(point, error)

    def _superseded(self) -> bool:
        """Asked while a child works. A move to a point that is already on the curves need not stop it."""
        if not self._woken.is_set():
            return False
        self._woken.clear()
        if (wanted := self._wanted) and wanted.with_peer >= self._survey.settings.with_peer:
            moved = self._survey.moved_to(wanted)
            if wanted.same_curves(self._survey.settings) and moved.current:
                self._survey = moved
                self._announce(self._activity)
                return False
        self._woken.set()
        return True
