"""Check points, then time them against each other."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from vklab.bench.child import ChildError
from vklab.bench.limits import device_limits
from vklab.bench.points import Method, Point
from vklab.bench.stock import Stock
from vklab.bench.subjects import SUBJECTS, Subject
from vklab.bench.timing import figures, sample, with_floor
from vklab.bench.workbench.sandbox import Sandbox
from vklab.bench.workload import Workload
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.compiler import shader_hash
from vklab.gpu.device import Device
from vklab.kernels.variants import op_of
from vklab.peers.peer import Peer

_MOST_RIVALS = 12  # each holds its buffers while the others run


@dataclass(frozen=True)
class Result:
    row: dict[str, Any]
    ids: np.ndarray | None = None  # the first layer's routing

    @property
    def faulty(self) -> bool:
        return self.row["status"] in ("wrong", "failed")


class Bench:
    """Keeps the latest workload on the device, and the peers open, from one call of `measure` to the next."""

    def __init__(self, device: Device, method: Method) -> None:
        self.device, self.method, self.sandbox = device, method, Sandbox(device)
        self._stock: Stock | None = None
        self._peers: dict[tuple[str, Path | None, int], Peer] = defaultdict(Peer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stock = None
        self.sandbox.close()
        while self._peers:
            self._peers.popitem()[1].close()

    def stock(self, point: Point) -> Stock:
        if not (self._stock and self._stock.workload.serves(point.spec, point.routing, point.seed)):
            self._stock = Stock(
                self.device, self.method, Workload(point.spec, point.routing, point.seed, self.method.layers)
            )
        return self._stock

    def measure(self, points: Sequence[Point]) -> list[Result]:
        """The points take turns, so that a drift in the device's speed touches all alike. They share a workload."""
        needs_child = any(point.drafts for point in points) and not self.device.watcher
        results = self._measure_in_sandbox(points) if needs_child else self._measure_here(points)
        if not (self.method.floor and self.device.capabilities.timestamp_ns):
            return results
        return [
            replace(each, row=with_floor(each.row, device_limits(self.device))) if each.row["status"] == "ok" else each
            for each in results
        ]

    def blank_row(self, point: Point) -> dict[str, Any]:
        limits, policy = self.device.capabilities, point.policy
        asked = {"variant": policy.variant, "router": policy.router, "subgroup_size": policy.subgroup_size}
        shaders = "+".join([shader_hash(), *(draft.digest for draft in point.drafts)])
        place = {"device": limits.label, "driver": limits.driver, "shader_hash": shaders}
        return point.columns() | (asked if point.engine == "vklab" else {}) | place | {"reason": ""}

    def failed(self, point: Point, error: Exception) -> Result:
        status = "unsupported" if isinstance(error, Unsupported) else "failed"
        return Result(self.blank_row(point) | {"status": status, "reason": str(error)})

    def _measure_here(self, points: Sequence[Point]) -> list[Result]:
        subjects: dict[Point, Subject] = {}
        results: dict[Point, Result] = {}
        twins: Counter[tuple[str, Path | None]] = Counter()  # a build that meets itself needs a second process
        for point in points:
            twins[build := (point.engine, point.ggml_dir)] += 1
            prepare = SUBJECTS[point.op] if point.engine == "vklab" else self._peers[*build, twins[build]].subject
            try:
                if idle := [each.name for each in point.drafts if point.op not in ("layer", op_of(each.name))]:
                    raise Unsupported(f"{idle[0]} has no part in {point.op}")
                subjects[point] = prepare(self.stock(point), point)
            except (Unsupported, DeviceError, ChildError) as error:
                results[point] = self.failed(point, error)
        sample(self.device, self.method, {point: each for point, each in subjects.items() if not each.verdict.fault})
        return [results.get(point) or self._result(point, subjects[point]) for point in points]

    def _result(self, point: Point, subject: Subject) -> Result:
        if subject.failure:
            return self.failed(point, subject.failure)
        verdict = subject.verdict
        row = self.blank_row(point) | subject.columns | {"error": verdict.error, "tolerance": verdict.tolerance}
        later = {} if verdict.fault else subject.finish()
        if fault := verdict.fault or later.get("fault"):
            return Result(row | {"status": "wrong", "reason": fault}, subject.ids)
        row |= later | {"status": "ok", "method": self.method.describe(subject.layers)}
        return Result(row | figures(point, self.method, subject.samples_us, row.get("active_experts", 0)), subject.ids)

    def _measure_in_sandbox(self, points: Sequence[Point]) -> list[Result]:
        """A user's shader takes its rivals along into the child. If anything goes wrong there, it is tried alone."""
        self._stock = None
        report = self.sandbox.measure(points, replace(self.method, floor=False), self.device.validate)
        if not report.fault:
            return report.value
        if len(points) == 1:
            row = report.value[0].row if report.value else self.blank_row(points[0]) | {"status": "failed"}
            return [Result(row | {"reason": str(report)})]
        alone = {point: self.measure([point])[0] for point in points if point.drafts}
        settled = {point: result for point, result in alone.items() if result.faulty} or alone
        rest = [point for point in points if point not in settled]
        settled |= zip(rest, self.measure(rest), strict=True)
        return [settled[point] for point in points]


def run_groups(bench: Bench, groups: Sequence[Sequence[Point | dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    """A row for each entry, in order."""
    for group in groups:
        for start in range(0, len(group), _MOST_RIVALS):
            entries = group[start : start + _MOST_RIVALS]
            results = iter(bench.measure([entry for entry in entries if isinstance(entry, Point)]))
            yield from [next(results).row if isinstance(entry, Point) else entry for entry in entries]
