"""Check points, time them in turns, and check the timed programs again on another input."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np

from vklab.bench.child import ChildError, Trace
from vklab.bench.engine import ChildRunner, Engine, Prepared, Runner, find_engine
from vklab.bench.limits import device_limits, forget_limits
from vklab.bench.ops import OPS
from vklab.bench.own_engine import OwnEngine, build_ahead
from vklab.bench.point import Point
from vklab.bench.report import Report, script_for
from vklab.bench.sizes import Method
from vklab.bench.timing import Sampler, gpu_time, with_floor, with_gpu_time, with_times
from vklab.bench.workload import Output, Workload
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device
from vklab.gpu.shader import shader_hash
from vklab.results.row import Row, Status

Entry = Point | Row  # a point, or the row of one that cannot exist
_Item = TypeVar("_Item", bound=Hashable)
_Outcome = TypeVar("_Outcome")
_MOST_RIVALS = 12  # each holds its buffers while the others run


@dataclass
class _Attempt:
    """A point on its way through `Bench`. The later fields are set as it goes, until it `is_done`."""

    point: Point
    engine: Engine
    row: Row
    is_done: bool = False
    trace: Trace | None = None  # if vklab's or a user's kernels run in a child process
    runner: Runner = field(init=False)
    program: Prepared = field(init=False)
    layers: int = field(init=False)
    first_output: Output = field(init=False)

    def end(self, status: Status, reason: object) -> None:
        self.row = replace(self.row, status=status, reason=str(reason))
        self.is_done = True

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Unsupported, MemoryError) as error:
            self.end(Status.UNSUPPORTED, str(error) or "The host is out of memory.")
        except (DeviceError, ChildError) as error:
            self.end(Status.FAILED, error)
        except ValueError as error:  # a user's shader may declare anything, such as a block that nothing is bound to
            if not self.point.policy.user_shaders:
                raise
            self.end(Status.FAILED, error)

    def moved_bytes(self) -> float:
        """What one layer must read and write."""
        point = self.point
        spec = self.engine.as_stored(point.spec)
        return OPS[point.op].moved_bytes(spec, point.tokens, self.row.active_experts, point.shared_input)


class Bench:
    """Turns points into rows. It keeps the latest workload on the device, and child processes open, until it closes."""

    def __init__(self, device: Device, method: Method) -> None:
        self.device = device
        self.method = replace(method, free_bytes=device.free_bytes())
        self._workload: Workload | None = None
        self._runners: dict[tuple[Engine, int], Runner] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._workload = None
        while self._runners:
            _, runner = self._runners.popitem()
            runner.close()

    def run(self, groups: Sequence[Sequence[Entry]]) -> Iterator[Row]:
        """A row for each entry, in order. The points of a group are timed in turns."""
        for group in groups:
            for start in range(0, len(group), _MOST_RIVALS):
                entries = group[start : start + _MOST_RIVALS]
                rows = iter(self.measure([entry for entry in entries if isinstance(entry, Point)]))
                for entry in entries:
                    yield next(rows) if isinstance(entry, Point) else entry

    def measure(self, points: Sequence[Point]) -> list[Row]:
        """A row for each point. They must share a workload, and are timed in turns."""
        return retry_alone(
            points,
            self._measure_together,
            is_faulty=lambda row: row.is_faulty,
            shared_a_process=lambda row: bool(row.phase_times),  # only users' shaders in their child have these
        )

    def workload(self, point: Point) -> Workload:
        if not (self._workload and self._workload.serves(point)):
            workload = Workload(point.spec, point.routing, point.seed, self.method, point.weights)
            workload.inherit(self._workload)
            self._workload = workload
        return self._workload

    def row_for(self, point: Point, shaders: str = "") -> Row:
        """The point's row before it is measured. `shaders` is the hash of ours, if the caller has it already."""
        capabilities = self.device.capabilities
        hashes = [shaders or shader_hash(), *(shader.digest for shader in point.policy.user_shaders)]
        engine = find_engine(point.engine)
        return replace(
            point.row(),
            device=capabilities.label,
            device_kind=capabilities.kind,
            driver=capabilities.driver,
            shader_hash="+".join(hashes),
            build="" if engine.label == engine.name else engine.label,  # until its runner describes it
        )

    def _measure_together(self, points: Sequence[Point]) -> list[Row]:
        shaders = shader_hash()
        attempts = [_Attempt(point, _engine_for(point), self.row_for(point, shaders)) for point in points]
        in_this_process = [attempt.point for attempt in attempts if attempt.engine == OwnEngine()]
        if len(in_this_process) > 1:
            build_ahead(in_this_process, self.device, self.method)

        self._open_runners(attempts)  # all of them first, so that their processes start side by side
        for attempt in _unfinished(attempts):
            with attempt.ending_on_error():
                self._prepare(attempt)
                self._check_first_run(attempt)

        to_time = _unfinished(attempts)
        read_bytes = {attempt.program: attempt.layers * attempt.moved_bytes() for attempt in to_time}
        sampler = Sampler(self.device, self.method, read_bytes)
        sampler.run()
        for attempt in to_time:
            with attempt.ending_on_error():
                if attempt.program in sampler.failures:
                    raise sampler.failures[attempt.program]
                self._check_again(attempt)
                if not attempt.is_done:
                    self._add_times(attempt, sampler.samples_us[attempt.program])

        self._release_runners(attempts)
        return [self._with_report(attempt) for attempt in attempts]

    def _open_runners(self, attempts: Sequence[_Attempt]) -> None:
        """Our kernels share one runner. A peer's runner holds a single point, so each of its points gets its own."""
        peer_runners: Counter[Engine] = Counter()
        for attempt in attempts:
            engine = attempt.engine
            if engine.is_peer:
                peer_runners[engine] += 1
            key = (engine, peer_runners[engine])
            with attempt.ending_on_error():
                engine.check(attempt.point, self.device, self.method)
                self.workload(attempt.point).check_host_memory(attempt.point)
                if key not in self._runners:
                    self._runners[key] = engine.open(self.device, self.method)
                attempt.runner = self._runners[key]

    def _release_runners(self, attempts: Sequence[_Attempt]) -> None:
        """A child process in which a kernel had a fault is ended, since a stray write may have damaged it."""
        damaged = [attempt.runner for attempt in attempts if attempt.trace and attempt.row.is_faulty]
        for runner in self._runners.values():
            if runner in damaged:
                runner.close()
            else:
                runner.release()

    def _prepare(self, attempt: _Attempt) -> None:
        runner = attempt.runner
        runner.load(self.workload(attempt.point))
        try:
            attempt.program = runner.prepare(attempt.point)
        finally:
            if isinstance(runner, ChildRunner) and not attempt.engine.is_peer:
                attempt.trace = runner.child.trace
        attempt.layers = attempt.program.layers
        attempt.row = attempt.row.with_columns(attempt.program.columns)

    def _check_first_run(self, attempt: _Attempt) -> None:
        point = attempt.point
        workload = self.workload(point)
        attempt.program.run()
        output = attempt.program.read()
        attempt.first_output = output
        verdict = workload.judge(point, output, attempt.program.standard)
        attempt.row = replace(attempt.row, error=verdict.error, tolerance=verdict.tolerance)
        if verdict.fault:
            self._end_as_wrong(attempt, verdict.fault)
            return
        if output.ids is not None:
            loads = np.bincount(output.ids.ravel(), minlength=point.spec.experts)
            attempt.row = replace(attempt.row, loads=tuple(loads.tolist()))
        if OPS[point.op].multiplies:
            attempt.row = replace(attempt.row, active_experts=output.active_experts or workload.active_experts(point))

    def _check_again(self, attempt: _Attempt) -> None:
        """After the timing: the last sample's result, and then that of another input, with nothing cleared."""
        program = attempt.program
        workload = self.workload(attempt.point)
        standard = program.standard
        if standard.exact and not np.array_equal(program.read().values, attempt.first_output.values):
            self._end_as_wrong(attempt, "the same input gave other bits in a later run")
            return
        program.feed(workload.inputs(attempt.point, second=True))
        program.run()
        verdict = workload.judge(attempt.point, program.read(), standard, second=True)
        if verdict.fault:
            attempt.row = replace(attempt.row, error=verdict.error)
            self._end_as_wrong(attempt, f"right at first, but wrong on another input after the timing: {verdict.fault}")

    def _end_as_wrong(self, attempt: _Attempt, fault: str) -> None:
        """A profile still lists what a wrong point ran, without the times."""
        attempt.end(Status.WRONG, fault)
        if self.method.profile:
            untimed = [dispatch | {"time_us": np.nan} for dispatch in attempt.program.dispatches()]
            attempt.row = replace(attempt.row, profile=tuple(untimed))

    def _add_times(self, attempt: _Attempt, samples_us: list[float]) -> None:
        """The attempt gets the row only at the end, so that one which fails on the way has no time."""
        point = attempt.point
        program = attempt.program
        op = OPS[point.op]
        capabilities = self.device.capabilities

        described = self.method.describe(attempt.layers)
        if op.is_layer and not self.workload(point).chained:
            described += ", no residual"
        row = replace(attempt.row, status=Status.OK, method=described)
        row = with_times(row, self.method, samples_us, attempt.moved_bytes(), op.flops(point.spec, point.tokens))
        if self.method.stages and capabilities.timestamp_ns:
            row = row.with_columns(program.stages())
        if self.method.profile:
            row = replace(row, profile=tuple(program.dispatches()))
        if self.method.clock == "wall" and capabilities.timestamp_ns and attempt.engine.is_peer:
            row = with_gpu_time(row, gpu_time(self.device, self.method, program), capabilities.on_cpu)
        if self.method.floor and row.device == capabilities.label:  # a peer may run on another device
            row = self._with_floor(row)
        attempt.row = row

    def _with_floor(self, row: Row) -> Row:
        """Before a row is flagged, the limits are measured again, in case the device was busy the first time."""
        if with_floor(row, device_limits(self.device)).is_below_floor:
            forget_limits()
        return with_floor(row, device_limits(self.device))

    def _with_report(self, attempt: _Attempt) -> Row:
        """For kernels in a child process: how long each phase took and, after a fault, how to make it happen again."""
        if not attempt.trace:
            return attempt.row
        report = Report(attempt.trace, self.device.validate)
        row = replace(attempt.row, phase_times=report.times)
        if not row.is_faulty:
            return row
        report = replace(report, fault=row.reason, to_reproduce=script_for(attempt.point, self.device))
        return replace(row, reason=str(report))


def retry_alone(
    items: Sequence[_Item],
    run_together: Callable[[Sequence[_Item]], list[_Outcome]],
    is_faulty: Callable[[_Outcome], bool],
    shared_a_process: Callable[[_Outcome], bool] = lambda outcome: True,
) -> list[_Outcome]:
    """An outcome for each item. Where several share a process, a fault of one may be another's doing.

    So after a fault each of those is run alone, and then the rest together again, without those that were faulty.
    """
    outcomes = dict(zip(items, run_together(items), strict=True))
    suspects = [item for item in items if shared_a_process(outcomes[item])]
    if len(suspects) > 1 and any(is_faulty(outcomes[item]) for item in suspects):
        for item in suspects:
            (outcomes[item],) = run_together([item])
        culprits = [item for item in suspects if is_faulty(outcomes[item])]
        settled = culprits or suspects  # those that fail only together keep what they gave alone
        rest = [item for item in items if item not in settled]
        if rest:
            outcomes |= zip(rest, retry_alone(rest, run_together, is_faulty, shared_a_process), strict=True)
    return [outcomes[item] for item in items]


def _engine_for(point: Point) -> Engine:
    """Users' shaders may hang the driver, so they run only in a child process."""
    engine = find_engine(point.engine)
    if isinstance(engine, OwnEngine) and point.policy.user_shaders:
        return replace(engine, in_child=True)
    return engine


def _unfinished(attempts: Sequence[_Attempt]) -> list[_Attempt]:
    return [attempt for attempt in attempts if not attempt.is_done]
