"""The playground's calls into the kernels and the bench. It needs neither widgets nor charts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from vklab.bench.limits import Limits, device_limits
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.bench.timing import with_floor
from vklab.errors import Unsupported
from vklab.gpu.device import Device, open_device
from vklab.kernels.lanes import choose_lanes, possible_sizes
from vklab.kernels.names import USER_SHADERS, VARIANTS
from vklab.kernels.plan import Policy
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variant import BaseVariant
from vklab.moe.formats import FORMATS
from vklab.moe.presets import PRESETS
from vklab.moe.routing import PATTERNS
from vklab.ui.playground.settings import PEER, PLAN, Budget, Cell, Round, Source


@cache
def live_source(device: Device) -> Source:
    capabilities = device.capabilities
    budget = Budget.of(capabilities.kind, capabilities.memory_bytes)
    modes = {size: choose_lanes(capabilities, size).mode for size in possible_sizes(capabilities)}
    grid: dict[str, list[Any]] = {"model": [*PRESETS], "weights": [*FORMATS], "routing": [*PATTERNS]}
    grid |= {"experts": [1 << n for n in range(1, 10)], "top_k": [1, 2, 3, 4, 6, 8, 12, 16], "subgroup_size": [*modes]}
    grid["tokens"] = [1 << n for n in range(budget.most_tokens.bit_length())]
    return Source(capabilities.label, budget, grid, modes, device)


def kernels(source: Source) -> dict[str, BaseVariant | None]:
    """What can be shown beside the plan's pick: llama.cpp, which is no variant, our variants, and users' shaders."""
    found: dict[str, BaseVariant | None] = {PEER: None, **VARIANTS}
    if source.device:
        return found | USER_SHADERS
    recorded = {name for rows in source.rounds.values() for name in rows}
    return {name: variant for name, variant in found.items() if name in recorded}


def unmeasured(cell: Cell, status: str, reason: str) -> dict[str, Any]:
    return cell._asdict() | {"status": status, "reason": reason}


class Meter:
    """Takes few samples, on the one clock that llama.cpp shares. It keeps the latest weights on the device."""

    def __init__(
        self, index: int, validate: bool, budget: Budget, most_layers: int = 32, profile: bool = False
    ) -> None:
        device, self._budget = open_device(index, validate=validate), budget
        method = method_for(device.capabilities, "live", profile=profile and bool(device.capabilities.timestamp_ns))
        self._bench = Bench(device, replace(method, layers=min(most_layers, method.layers)))

    def limits(self) -> Limits:
        return device_limits(self._bench.device)

    def measure(self, cell: Cell, shown: Mapping[str, BaseVariant | None], limits: Limits | None) -> Round:
        """The plan's row is that of the variant which it picks, with its reasons, the loads and the dispatches."""
        policy = Policy(subgroup_size=cell.subgroup_size)
        try:
            spec = self._budget.spec(cell)
            plan = tuned_plan(spec, cell.tokens, self._bench.device, policy)
        except (ValueError, Unsupported) as error:
            return {name: unmeasured(cell, "unsupported", str(error)) for name in shown}
        variants = {name: variant for name, variant in shown.items() if name != PLAN}
        variants |= {plan.variant: VARIANTS[plan.variant]} if PLAN in shown else {}
        point = Point(spec, cell.tokens, cell.routing)
        points = [
            replace(point, policy=policy.using(each)) if each else replace(point, engine=PEER)
            for each in variants.values()
        ]
        results = dict(zip(variants, self._bench.measure(points), strict=True))
        rows = {name: result.row for name, result in results.items()}
        dispatches = {name: row.pop("profile") for name, row in rows.items() if "profile" in row}
        rows |= {name: with_floor(row, limits) for name, row in rows.items() if limits and row["status"] == "ok"}
        if PLAN in shown:
            ids = results[plan.variant].ids
            loads = [] if ids is None else np.bincount(ids.ravel().clip(0), minlength=spec.experts).tolist()
            rows[PLAN] = rows[plan.variant] | {"why": plan.reason, "plan": plan.lines(), "loads": loads}
            rows[PLAN] |= {"dispatches_of": dispatches} if dispatches else {}
        return rows

    def close(self) -> None:
        self._bench.__exit__()
