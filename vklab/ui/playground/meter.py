"""The playground's calls into the kernels and the bench. It needs neither widgets nor charts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from vklab.bench.engine import ENGINES
from vklab.bench.limits import Limits, device_limits, forget_limits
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
from vklab.results.row import Status
from vklab.ui.playground.settings import PLAN, Budget, Cell, Gap, Origin, Round

PEERS = tuple(name for name, engine in ENGINES.items() if engine.is_peer and engine.on_vulkan)


@cache
def live_origin(device: Device) -> Origin:
    capabilities = device.capabilities
    budget = Budget.of(capabilities.kind, capabilities.memory_bytes)
    modes = {size: choose_lanes(capabilities, size).mode for size in possible_sizes(capabilities)}
    grid: dict[str, list[Any]] = {
        "model": list(PRESETS),
        "weights": list(FORMATS),
        "routing": list(PATTERNS),
        "experts": [2, 4, 8, 16, 32, 64, 128, 256, 512],
        "top_k": [1, 2, 3, 4, 6, 8, 12, 16],
        "tokens": [2**power for power in range(budget.most_tokens.bit_length())],
        "subgroup_size": list(modes),
    }
    return Origin(capabilities.label, budget, grid, modes, PEERS, device)


def kernels(origin: Origin) -> dict[str, BaseVariant | None]:
    """What can be shown beside the plan's pick: the peers, our variants and, on a device, the user's shaders."""
    known: dict[str, BaseVariant | None] = {**dict.fromkeys(origin.peers), **VARIANTS}
    if origin.device:
        return known | USER_SHADERS
    recorded = {name for each in origin.rounds.values() for name in each.rows} - {PLAN}
    retired = sorted(recorded - set(known))  # variants of the release that made the recording
    return {name: known.get(name) for name in [*known, *retired] if name in recorded}


class Meter:
    """Takes few samples, on the one clock that all engines share. It keeps the latest weights on the device."""

    def __init__(
        self, index: int, validate: bool, budget: Budget, most_layers: int = 32, profile: bool = False
    ) -> None:
        device = open_device(index, validate=validate)
        method = method_for(device.capabilities, "live", profile=profile and bool(device.capabilities.timestamp_ns))
        self._bench = Bench(device, replace(method, layers=min(most_layers, method.layers)))
        self._budget = budget

    def limits(self, afresh: bool = False) -> Limits:
        if afresh:
            forget_limits()
        return device_limits(self._bench.device)

    def measure(self, cell: Cell, shown: Mapping[str, BaseVariant | None], limits: Limits | None) -> Round:
        """The plan's row is that of the variant which it picks, so that one is measured too."""
        policy = Policy(subgroup_size=cell.subgroup_size)
        try:
            spec = self._budget.spec(cell)
            plan = tuned_plan(spec, cell.tokens, self._bench.device, policy)
        except (ValueError, Unsupported) as error:
            return Round(dict.fromkeys(shown, Gap(status=Status.UNSUPPORTED, reason=str(error))))

        variants = {name: variant for name, variant in shown.items() if name != PLAN}
        if PLAN in shown:
            variants[plan.variant] = VARIANTS[plan.variant]
        point = Point(spec, cell.tokens, cell.routing)
        points = [
            replace(point, policy=policy.using(variant)) if variant else replace(point, engine=name)
            for name, variant in variants.items()
        ]
        rows = {}
        for name, row in zip(variants, self._bench.measure(points), strict=True):
            rows[name] = with_floor(row, limits) if limits and row.is_ok else row
        if PLAN in shown:
            rows[PLAN] = rows[plan.variant]
        return Round(rows, plan.reason, tuple(plan.lines()))

    def close(self) -> None:
        self._bench.close()
