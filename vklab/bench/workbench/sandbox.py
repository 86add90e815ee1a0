"""The caller's side: it watches the child, ends it at the time limit, and turns any ending into a report."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pprint import pformat
from typing import Any, Self

import numpy as np

from vklab.bench.child import Child, ChildError
from vklab.bench.points import Method, Point
from vklab.bench.workbench.report import Report, Trace
from vklab.cache import cache_folder
from vklab.gpu.adapters import has_validation_layer
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.drafts import DRAFTS, TIME_LIMIT_S, Draft

_LATE = "\nThat was after the phase had ended, as a stray write can cause."
_HOST_LIMIT_S = 1800  # for a whole task, with its float64 reference, in case a stray write has left it stuck
_SCRIPT = """\
import numpy as np

from vklab import MoESpec
from vklab.bench.points import Method, Point
from vklab.bench.workbench.sandbox import Sandbox
from vklab.gpu.compiler import Edit
from vklab.kernels.drafts import Draft
from vklab.kernels.plan import Policy

{drafts}with Sandbox({device!r}, time_limit_s={limit_s!r}) as sandbox:
    report = sandbox.{call}
print(report)
raise SystemExit(1 if report.fault else 0)
"""


def _station(index: int) -> object:
    from vklab.bench.workbench.station import Station  # it imports the modules that import this one

    return Station(index)


def _spell(point: Point) -> str:
    given = {each.name: getattr(point, each.name) for each in fields(point) if each.init and each.name != "ggml_dir"}
    return f"Point({', '.join(f'{name}={_plain(value)!r}' for name, value in given.items())})"


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


class Sandbox:
    """A child process on `device`. It starts when needed, and afresh after any fault, which may have spoilt its memory.

    The time limit is that of the drafts at hand, unless one is given.
    """

    def __init__(self, device: DeviceChoice, time_limit_s: float | None = None) -> None:
        self._device, self._time_limit_s = open_device(device), time_limit_s
        self._child: Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def run_case(self, case: str, variant: str, subgroup_size: int | None = None) -> Report:
        """The value is the battery's row, with a "mismatch" if it failed."""
        arguments, drafts = (case, variant, subgroup_size), [DRAFTS[variant]] if variant in DRAFTS else []
        return self._do("run_case", arguments, drafts, True, f"run_case{arguments!r}")

    def measure(self, points: Sequence[Point], method: Method, validate: bool = True) -> Report:
        """The value is what `Bench.measure` gives."""
        drafts = list(dict.fromkeys(draft for point in points for draft in point.drafts))
        call = f"measure(\n        [{', '.join(map(_spell, points))}],\n        {method!r},\n    )"
        return self._do("measure", (points, method), drafts, validate, call)

    def _do(self, task: str, arguments: tuple[Any, ...], drafts: list[Draft], validate: bool, call: str) -> Report:
        limit_s = self._time_limit_s or max((draft.time_limit_s for draft in drafts), default=TIME_LIMIT_S)
        value, fault, trace = self._watch(limit_s, task, arguments, drafts, validate and has_validation_layer())
        if not fault:
            return Report(value, trace)
        trace.end_phase()
        self.close()
        registered = "".join(f"{pformat(draft, width=120)}.register()\n\n" for draft in drafts)
        script = _SCRIPT.format(drafts=registered, device=self._device.name, limit_s=limit_s, call=call)
        path = cache_folder() / "reports" / f"reproduce_{hashlib.sha256(script.encode()).hexdigest()[:10]}.py"
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(script, encoding="utf-8")
            return Report(value, trace, fault, script, str(path))
        return Report(value, trace, fault, script)

    def _watch(self, limit_s: float, *request: Any) -> tuple[Any, str, Trace]:
        if not (self._child and self._child.alive):
            self._child = Child(_station, self._device.index)
        child = self._child
        child.note = Trace()

        def keep_time() -> None:
            if child.note.elapsed_s > limit_s:
                raise ChildError(f"Stopped at the time limit of {limit_s:g} s. Is there an endless loop?")

        try:
            value, fault = child.call("do", *request, timeout_s=_HOST_LIMIT_S, watch=keep_time)
            return value, fault, child.note
        except ChildError as error:
            late = child.note.phase and not child.note.since
            return None, f"{error}{_LATE if late else ''}", child.note
        except Exception as error:  # a draft may declare anything, such as a block that nothing is bound to
            return None, f"{type(error).__name__}: {error}", child.note
