"""Check points, then time them against each other."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vklab.bench.child import ChildError
from vklab.bench.limits import device_limits, dozed_off, eviction, wake
from vklab.bench.peers import Peer, open_peer
from vklab.bench.points import CACHE_BYTES, Method, Point
from vklab.bench.subjects import SUBJECTS, Stock, Subject, mean_active
from vklab.bench.workbench.sandbox import Sandbox
from vklab.bench.workload import Workload
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.compiler import shader_hash
from vklab.gpu.device import Device
from vklab.kernels import drafts
from vklab.kernels.resident import expert_sizes
from vklab.moe import reference
from vklab.moe.accuracy import judge
from vklab.moe.formats import FORMATS

# The peers round more coarsely by design: ggml to int8 activations and f16 sums, torch to bf16.
PEER_TOLERANCE = 3e-2
PEER_NEAR_TIE = 1e-2
_SAMPLES_PER_TURN = 3
_MOST_RIVALS = 12  # each holds its buffers while the others run


@dataclass(frozen=True)
class Result:
    row: dict[str, Any]
    samples_us: tuple[float, ...] = ()
    ids: np.ndarray | None = None  # the first layer's routing

    @property
    def faulty(self) -> bool:
        return self.row["status"] in ("wrong", "failed")


class Bench:
    """Keeps the latest workload on the device, and the peers open, from one call of `measure` to the next."""

    def __init__(self, device: Device, method: Method) -> None:
        self.device, self.method, self.sandbox = device, method, Sandbox(device)
        self._stock: Stock | None = None
        self._peers: dict[tuple[str, Path | None, int], tuple[Peer, object]] = {}  # with what each has loaded

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stock = None
        self.sandbox.close()
        while self._peers:
            self._peers.popitem()[1][0].close()

    def stock(self, point: Point) -> Stock:
        held = self._stock.workload if self._stock else None
        if not (
            held and (held.spec, held.seed) == (point.spec, point.seed) and np.array_equal(held.routing, point.routing)
        ):
            self._stock = None
            workload = Workload(point.spec, point.routing, point.seed, self.method.layers)
            self._stock = Stock(self.device, self.method, workload)
        assert self._stock
        return self._stock

    def measure(self, points: Sequence[Point]) -> list[Result]:
        """The points take turns, so that a drift in the device's speed touches all alike. They share a workload."""
        if any(point.drafts for point in points) and not drafts.sandboxed:
            return self._measure_in_sandbox(points)
        rows = [self.blank_row(point) for point in points]
        subjects: dict[int, Subject] = {}
        for index, point in enumerate(points):
            twins = sum((other.engine, other.ggml_dir) == (point.engine, point.ggml_dir) for other in points[:index])
            try:
                subjects[index] = subject = self.prepare(point, twins)
                subject.read_bytes = subject.layers * work(point, len(np.unique(subject.ids)))[0]
            except (Unsupported, DeviceError, ChildError) as error:
                rows[index] |= _failure(error)
        samples = self._sample({index: each for index, each in subjects.items() if not each.verdict.fault}, rows)
        for index, subject in subjects.items():
            rows[index] |= subject.columns | {"error": subject.verdict.error, "tolerance": subject.verdict.tolerance}
            extra = subject.finish() if index in samples else {}
            if fault := subject.verdict.fault or extra.get("fault"):
                rows[index] |= {"status": "wrong", "reason": fault}
                samples.pop(index, None)
            elif index in samples:
                rows[index] |= extra | {"status": "ok", "method": self.method.describe(subject.layers)}
                rows[index] |= self._figures(points[index], samples[index], rows[index].get("active_experts", 0))
        ids = {index: subject.ids for index, subject in subjects.items()}
        return [Result(row, tuple(samples.get(index, ())), ids.get(index)) for index, row in enumerate(rows)]

    def _measure_in_sandbox(self, points: Sequence[Point]) -> list[Result]:
        """A user's shader takes its rivals along into the child. If anything goes wrong there, it is tried alone."""
        self._stock = None
        report = self.sandbox.measure(points, replace(self.method, floor=False), self.device.validate)
        if not report.fault:
            for point, result in zip(points, report.value, strict=True):
                if result.samples_us:  # now with this process's floor
                    result.row.update(self._figures(point, result.samples_us, result.row.get("active_experts", 0)))
            return report.value
        if len(points) == 1:
            row = report.value[0].row if report.value else self.blank_row(points[0]) | {"status": "failed"}
            return [Result(row | {"reason": str(report)})]
        alone = {index: self.measure([point])[0] for index, point in enumerate(points) if point.drafts}
        settled = {index: result for index, result in alone.items() if result.faulty} or alone
        rest = iter(self.measure([point for index, point in enumerate(points) if index not in settled]))
        return [settled.get(index) or next(rest) for index in range(len(points))]

    def blank_row(self, point: Point) -> dict[str, Any]:
        limits, policy = self.device.capabilities, point.policy
        asked = {"variant": policy.variant, "router": policy.router, "subgroup_size": policy.subgroup_size}
        shaders = "+".join([shader_hash(), *(draft.digest for draft in point.drafts)])
        place = {"device": limits.label, "driver": limits.driver, "shader_hash": shaders}
        return point.columns() | (asked if point.engine == "vklab" else {}) | place | {"reason": ""}

    def prepare(self, point: Point, twin: int = 0) -> Subject:
        if point.engine == "vklab":
            return SUBJECTS[point.op](self.stock(point), point)
        if point.op == "topk_moe" or (point.op, point.engine) == ("mul_mat_id", "torch"):
            raise Unsupported(f"{point.engine} does not run {point.op} alone here")
        if self.method.clock != "wall":
            raise Unsupported(f'{point.engine} can only be timed with clock="wall"')
        return self._prepare_peer(self.stock(point), point, twin)

    def _prepare_peer(self, stock: Stock, point: Point, twin: int) -> Subject:
        workload, layers, key = stock.workload, self.method.layers, (point.engine, point.ggml_dir, twin)
        self.device.check_fits({"the input": 4 * point.tokens * point.spec.d_model}, expert_sizes(point.spec))
        if key not in self._peers or not self._peers[key][0].alive:
            self._peers[key] = open_peer(point.engine, self.device.name, point.ggml_dir), None
        peer, loaded = self._peers[key]
        self._peers[key] = peer, None  # until all has gone well
        if point.op == "layer":
            routers = [workload.routers[stock.layer_index(layer)] for layer in range(layers)]
            if loaded is not workload.weights:
                peer.load_layer(workload.weights, routers, stock.layer_copies)
            x = workload.inputs(point.tokens)
            y, first_ids = peer.prepare_layer(x)
            verdict = workload.judge_layer(y, first_ids, PEER_TOLERANCE, PEER_NEAR_TIE)
            ids = [first_ids, *(reference.choose(point.spec, x @ router.T) for router in routers[1:])]
            self._peers[key] = peer, workload.weights
        else:
            if loaded is not workload.matrices:
                peer.load_mul_mat_id(workload.matrices, stock.copies(workload.matrices.raw.size))
            x, ids, expected = stock.product_case(point)
            verdict = judge(peer.prepare_mul_mat_id(x, ids), expected, PEER_TOLERANCE)
            self._peers[key] = peer, workload.matrices
        columns = {"variant": peer.variant, "build": peer.description, "active_experts": mean_active(ids)}
        return Subject(verdict, columns, ids[0], layers, lambda: 1e6 * peer.run()[0] / layers)

    def _sample(
        self, subjects: dict[int, Subject], rows: list[dict[str, Any]], retries: int = 2
    ) -> dict[int, list[float]]:
        method = self.method
        samples: dict[int, list[float]] = {index: [] for index in subjects}

        def take_turns(count: int, evict: bool) -> None:
            for index in list(samples):
                try:
                    for _ in range(count):
                        if evict and subjects[index].read_bytes < 1.5 * CACHE_BYTES["gpu"]:  # else it evicts itself
                            eviction(self.device).run()
                        samples[index].append(subjects[index].run())
                except (DeviceError, ChildError) as error:
                    rows[index] |= _failure(error)
                    del samples[index]

        if samples:
            wake(self.device)
        start = time.perf_counter()
        while samples and time.perf_counter() - start < method.warm_up_s:
            take_turns(1, evict=False)
        samples = {index: [] for index in samples}
        start = time.perf_counter()
        for taken in range(0, method.samples, _SAMPLES_PER_TURN):
            if taken and time.perf_counter() - start > method.budget_s * len(samples):
                break
            take_turns(min(_SAMPLES_PER_TURN, method.samples - taken), evict=method.cache == "cold")
        if samples and retries and dozed_off(self.device):
            return self._sample({index: subjects[index] for index in samples}, rows, retries - 1)
        return samples

    def _figures(self, point: Point, samples: Sequence[float], active_experts: float) -> dict[str, float]:
        best, low, median, high = map(float, np.percentile(samples, [0, 25, 50, 75]))
        time_us = median if self.method.clock == "device" else best
        moved_bytes, flops = work(point, active_experts)
        figures = {"time_us": time_us, "median_us": median, "best_us": best, "spread": (high - low) / median}
        figures |= {"samples": len(samples), "tokens_per_s": 1e6 * point.tokens / time_us}
        figures |= {"gb_per_s": moved_bytes / time_us / 1e3, "tflop_per_s": flops / time_us / 1e6}
        if self.method.floor and self.device.capabilities.timestamp_ns:
            floor_us = device_limits(self.device).floor_us(point.op, moved_bytes, flops)
            figures |= {"floor_us": floor_us, "over_floor": time_us / floor_us}
        return figures


def run_groups(bench: Bench, groups: Sequence[Sequence[Point | dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    """A row for each entry, in order."""
    for group in groups:
        for start in range(0, len(group), _MOST_RIVALS):
            entries = group[start : start + _MOST_RIVALS]
            results = iter(bench.measure([entry for entry in entries if isinstance(entry, Point)]))
            yield from [next(results).row if isinstance(entry, Point) else entry for entry in entries]


def _failure(error: Exception) -> dict[str, str]:
    return {"status": "unsupported" if isinstance(error, Unsupported) else "failed", "reason": str(error)}


def work(point: Point, active_experts: float) -> tuple[float, float]:
    """The bytes that must cross the memory bus, and the operations that must be done."""
    spec, tokens = point.spec, point.tokens
    if point.op == "topk_moe":
        return 4 * tokens * (spec.experts + 2 * spec.top_k), 0
    if point.op == "mul_mat_id":
        weights, pairs = spec.d_ff * spec.d_model, tokens * spec.top_k
        activations = (tokens if point.shared_input else pairs) * spec.d_model + pairs * spec.d_ff
        return active_experts * FORMATS[spec.weights].bytes_for(weights) + 4 * activations, 2 * pairs * weights
    if point.engine == "torch":
        spec = replace(spec, weights="bf16", up_weights=None, down_weights=None)
    return active_experts * spec.expert_bytes + 4 * spec.d_model * (spec.experts + 2 * tokens), spec.flops(tokens)
