"""A draft's verdict: checked under the validation layer and, only if it is right, timed beside its original."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vklab.arguments import check_choice
from vklab.bench.bench import Bench
from vklab.bench.points import Method, Point
from vklab.bench.workbench.cases import ORDINARY, cases_for
from vklab.bench.workbench.report import Report
from vklab.bench.workbench.sources import spec_for
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.drafts import DRAFTS
from vklab.kernels.lanes import choose_lanes
from vklab.kernels.plan import Policy
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variants import ROUTERS, VARIANTS
from vklab.moe.presets import preset
from vklab.moe.spec import MoESpec


@dataclass
class Review:
    place: str  # the device and the subgroup size
    names: tuple[str, str]  # of the original and the draft
    checks: dict[str, Report] = field(default_factory=dict)  # by case, up to the first that failed
    timings: list[dict[str, Any]] = field(default_factory=list)  # the original's row, then the draft's


def review(
    name: str,
    cases: Sequence[str] = (),
    spec: MoESpec | None = None,
    tokens: int | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice = None,
) -> Review:
    """`cases` are hard cases to try after an ordinary input, or "all". `spec` and `tokens` are for the timing."""
    for case in cases:
        check_choice("case", case, [*cases_for(name), "all"])
    device, draft = open_device(device), DRAFTS[name]
    limits, lanes = device.capabilities, choose_lanes(device.capabilities, subgroup_size)
    on_cpu = limits.kind == "cpu"
    spec = spec_for(name, spec or (MoESpec(16, 4, 256, 256, "q8_0") if on_cpu else preset("granite-1b")))
    if tokens is None:
        tokens = 4 if name in VARIANTS and not VARIANTS[name].gather else 64 if on_cpu else 512
    alone = name in ROUTERS and draft.edit.file != "router/logits.comp"
    point = Point(spec, tokens, op="topk_moe" if alone else "layer")
    policy = Policy("matvec" if name in ROUTERS else draft.original, subgroup_size=subgroup_size)
    outcome = Review(f"{limits.label}; subgroup {lanes.size}, {lanes.mode}", (draft.original, name))
    with Bench(device, Method.suited_to(limits, stages=False, floor=False)) as bench:
        for case in cases_for(name) if "all" in cases else dict.fromkeys([ORDINARY, *cases]):
            outcome.checks[case] = report = bench.sandbox.run_case(case, name, subgroup_size)
            if report.fault or (case == ORDINARY and report.value["status"] != "pass"):
                return outcome
        if not alone:  # both get the original's tiles, so that only the shader differs
            kernels = tuned_plan(spec, tokens, limits, policy).kernels
            policy = replace(policy, tunables={stage: kernel.tunables for stage, kernel in kernels.items()})
        results = bench.measure([replace(point, policy=policy.naming(each)) for each in outcome.names])
    return replace(outcome, timings=[result.row for result in results])
