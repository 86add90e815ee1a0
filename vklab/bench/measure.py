"""Check points, time them in turns, and check the timed programs again on another input."""

import os
import pkgutil
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from vklab.arguments import check_choice
from vklab.bench.child import ChildError, Trace
from vklab.bench.engine import Engine, Prepared, Runner
from vklab.bench.limits import device_limits
from vklab.bench.own_engine import OwnEngine, build_ahead
from vklab.bench.point import Point
from vklab.bench.report import Report, script_for
from vklab.bench.sizes import Method
from vklab.bench.timing import figures, gpu_time, take_samples, with_floor, with_gpu_time, work
from vklab.bench.workload import Output, Workload
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device
from vklab.gpu.shader import shader_hash

# The peers are not part of the core, and load on first use.
ENGINES = {
    "vklab": "vklab.bench.own_engine:OwnEngine",
    "ggml": "vklab.llamacpp:Ggml",
    "torch": "vklab.pytorch.engine:Torch",
}
Entry = Point | dict[str, Any]  # a point, or the row of one that cannot exist
_MOST_RIVALS = 12  # each holds its buffers while the others run


def names_a_build(text: str) -> bool:
    """A folder, or text with settings, such as "ggml,backend=cpu"."""
    return bool(re.search(r",\s*\w+=", text)) or os.path.isdir(os.path.expanduser(text))


def find_engine(given: Any) -> Engine:
    """An engine, its name, or a build of ggml as the command line gives it."""
    if isinstance(given, Engine):
        return given
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given not in ENGINES and names_a_build(given)):
        return pkgutil.resolve_name(ENGINES["ggml"]).parse(given)
    check_choice("engine", given, ENGINES)
    return pkgutil.resolve_name(ENGINES[given])()


@dataclass(frozen=True)
class Result:
    row: dict[str, Any]
    ids: np.ndarray | None = None  # the first layer's routing
    report: Report | None = None  # if our kernels or a user's ran in a child process

    @property
    def faulty(self) -> bool:
        return self.row["status"] in ("wrong", "failed")


@dataclass
class _Attempt:
    """A point that is being checked and timed. It is finished once its row has a "status"."""

    point: Point
    engine: Engine
    row: dict[str, Any]
    program: Prepared = field(default_factory=Prepared)
    first: Output = field(default_factory=lambda: Output(np.zeros(0)))
    trace: Trace | None = None

    def end(self, status: str, reason: object) -> None:
        self.row |= {"status": status, "reason": str(reason)}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except (Unsupported, MemoryError) as error:
            self.end("unsupported", str(error) or "The host is out of memory.")
        except (DeviceError, ChildError) as error:
            self.end("failed", error)
        except ValueError as error:  # a user's shader may declare anything, such as a block that nothing is bound to
            if not self.point.policy.user_shaders:
                raise
            self.end("failed", error)


class Bench:
    """Keeps the latest workload on the device, and child processes open, from one call of `measure` to the next."""

    def __init__(self, device: Device, method: Method) -> None:
        self.device, self.method = device, replace(method, free_bytes=device.free_bytes())
        self._workload: Workload | None = None
        self._runners: dict[tuple[Engine, int], Runner] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workload = None
        while self._runners:
            self._runners.popitem()[1].close()

    def workload(self, point: Point) -> Workload:
        if not (self._workload and self._workload.serves(point)):
            workload = Workload(point.spec, point.routing, point.seed, self.method, point.weights)
            workload.inherit(self._workload)
            self._workload = workload
        return self._workload

    def blank_row(self, point: Point, shaders: str = "") -> dict[str, Any]:
        """`shaders` is their hash, if the caller has it already."""
        limits = self.device.capabilities
        shaders = "+".join([shaders or shader_hash(), *(each.digest for each in point.policy.user_shaders)])
        place = {"device": limits.label, "driver": limits.driver, "shader_hash": shaders, "device_kind": limits.kind}
        if (label := getattr(point.engine, "label", point.engine_name)) != point.engine_name:
            place["build"] = label  # until the engine describes itself
        return point.columns() | point.asked() | place | {"reason": ""}

    def failed(self, point: Point, error: Exception) -> Result:
        status = "unsupported" if isinstance(error, Unsupported) else "failed"
        return Result(self.blank_row(point) | {"status": status, "reason": str(error)})

    def measure(self, points: Sequence[Point]) -> list[Result]:
        """The points must share a workload. Users' shaders share one child; after a fault, each is retried alone."""
        results = dict(zip(points, self._measure_together(points), strict=True))
        in_child = [point for point in points if results[point].report]
        if len(in_child) > 1 and any(results[point].faulty for point in in_child):
            alone = {point: self._measure_together([point])[0] for point in in_child}
            results = {point: result for point, result in alone.items() if result.faulty} or alone
            rest = [point for point in points if point not in results]
            results |= zip(rest, self.measure(rest), strict=True)
        return [results[point] for point in points]

    def _measure_together(self, points: Sequence[Point]) -> list[Result]:
        shaders = shader_hash()
        attempts = [_Attempt(point, self._engine(point), self.blank_row(point, shaders)) for point in points]
        if len(here := [each.point for each in attempts if each.engine == OwnEngine()]) > 1:
            build_ahead(here, self.device, self.method)
        uses: Counter[Engine] = Counter()
        runners = []
        for attempt in attempts:
            uses[attempt.engine] += not attempt.engine.prepares_many  # each side needs its own process
            with attempt.guarded():
                runners.append((attempt, self._runner(attempt, (attempt.engine, uses[attempt.engine]))))
        for attempt, runner in runners:  # their processes have been starting side by side
            with attempt.guarded():
                self._prepare(attempt, runner)
        right = [attempt for attempt in attempts if "status" not in attempt.row]
        read_bytes = {each.program: work(each.point, each.row.get("active_experts", 0))[0] for each in right}
        for attempt, samples in zip(right, take_samples(self.device, self.method, read_bytes).values(), strict=True):
            with attempt.guarded():
                if isinstance(samples, Exception):
                    raise samples
                self._finish(attempt, samples)
        results = [self._result(attempt) for attempt in attempts]
        spoilt = {
            each.engine for each, result in zip(attempts, results, strict=True) if result.report and result.faulty
        }
        for (engine, _), runner in self._runners.items():
            runner.close() if engine in spoilt else runner.release()  # a stray write may have damaged the child
        return results

    @staticmethod
    def _engine(point: Point) -> Engine:
        engine = find_engine(point.engine)
        return replace(engine, in_child=True) if isinstance(engine, OwnEngine) and point.policy.user_shaders else engine

    def _runner(self, attempt: _Attempt, key: tuple[Engine, int]) -> Runner:
        attempt.engine.check(attempt.point, self.device, self.method)
        self.workload(attempt.point).check_host_memory(attempt.point)
        if key not in self._runners:
            self._runners[key] = attempt.engine.open(self.device, self.method)
        return self._runners[key]

    def _prepare(self, attempt: _Attempt, runner: Runner) -> None:
        point, workload = attempt.point, self.workload(attempt.point)
        runner.load(workload)
        try:
            attempt.program = program = runner.prepare(point)
        finally:
            attempt.trace = runner.trace
        attempt.row |= program.description.columns
        program.run()
        attempt.first = program.read()
        verdict = workload.judge(point, attempt.first, program.description.standard)
        attempt.row |= {"error": verdict.error, "tolerance": verdict.tolerance}
        if verdict.fault:
            attempt.end("wrong", verdict.fault)
        elif point.op != "topk_moe":
            attempt.row["active_experts"] = attempt.first.active_experts or workload.active_experts(point)

    def _finish(self, attempt: _Attempt, samples_us: list[float]) -> None:
        point, program, workload = attempt.point, attempt.program, self.workload(attempt.point)
        about, limits = program.description, self.device.capabilities
        if about.standard.exact and not np.array_equal(program.read().values, attempt.first.values):
            return attempt.end("wrong", "the same input gave other bits in a later run")
        program.feed(workload.inputs(point, second=True))
        program.run()
        if (verdict := workload.judge(point, program.read(), about.standard, second=True)).fault:
            attempt.row["error"] = verdict.error
            return attempt.end("wrong", f"right at first, but wrong on another input after the timing: {verdict.fault}")
        if self.method.stages and limits.timestamp_ns:
            attempt.row |= program.stages()
        if self.method.profile:
            attempt.row["profile"] = program.dispatches()
        method = self.method.describe(about.layers) + ", no residual" * (point.op == "layer" and not workload.chained)
        attempt.row |= figures(point, self.method, samples_us, attempt.row.get("active_experts", 0))
        attempt.row |= {
            "status": "ok",
            "method": method,
            "timed_clock": self.method.clock,
            "timed_cache": self.method.cache,
        }
        if self.method.clock == "wall" and limits.timestamp_ns:
            attempt.row = with_gpu_time(attempt.row, gpu_time(self.device, self.method, program), limits.on_cpu)
        if self.method.floor and attempt.row["device"] == limits.label:
            attempt.row = self._with_floor(attempt.row)

    def _with_floor(self, row: dict[str, Any]) -> dict[str, Any]:
        """Before a row is flagged, the limits are measured again, in case the device was busy the first time."""
        cold = self.method.cache == "cold"
        if with_floor(row, device_limits(self.device), cold)["reason"] != row["reason"]:
            device_limits.cache_clear()
        return with_floor(row, device_limits(self.device), cold)

    def _result(self, attempt: _Attempt) -> Result:
        result = Result(attempt.row, attempt.first.ids)
        if not (attempt.trace and isinstance(attempt.engine, OwnEngine)):
            return result
        if not result.faulty:
            return replace(result, report=Report(attempt.trace, self.device.validate))
        report = Report(
            attempt.trace, self.device.validate, attempt.row["reason"], script_for(attempt.point, self.device)
        )
        return Result(attempt.row | {"reason": str(report)}, attempt.first.ids, report)


def run_groups(bench: Bench, groups: Sequence[Sequence[Entry]]) -> Iterator[dict[str, Any]]:
    """A row for each entry, in order."""
    for group in groups:
        for start in range(0, len(group), _MOST_RIVALS):
            entries = group[start : start + _MOST_RIVALS]
            results = iter(bench.measure([entry for entry in entries if isinstance(entry, Point)]))
            yield from [next(results).row if isinstance(entry, Point) else entry for entry in entries]
