"""The verdict on a user's shader: checked under the validation layer and, only if it is right, timed beside ours."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from vklab.arguments import check_choice
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import default_cases, method_for
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.lanes import choose_lanes
from vklab.kernels.names import VARIANTS, named
from vklab.kernels.plan import Policy
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variant import BaseVariant, Router
from vklab.moe.spec import MoESpec
from vklab.workbench.battery import ORDINARY, CaseResult, cases_for
from vklab.workbench.check import Battery
from vklab.workbench.edits import spec_for


@dataclass
class Review:
    place: str  # the device and the subgroup size
    names: tuple[str, str]  # of our variant and the user's
    checks: dict[str, CaseResult] = field(default_factory=dict)  # rows by case, up to the first that failed
    timings: list[dict[str, Any]] = field(default_factory=list)  # our row, then the user's
    warning: str = ""


def _endless_loop(glsl: str) -> str:
    """A warning for a `while (true)` or `for (;;)` with no way out. A driver may drop one, and the check then pass."""
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", lambda comment: "\n" * comment[0].count("\n"), glsl)
    for loop in re.finditer(r"\b(?:while\s*\(\s*true\s*|for\s*\([^;]*;\s*;[^)]*)\)\s*\{", code):
        depths = accumulate((character == "{") - (character == "}") for character in code[loop.end() :])
        length = next((place for place, depth in enumerate(depths) if depth < 0), 0)
        if not re.search(r"\b(break|return)\b", code[loop.end() : loop.end() + length]):
            line = 1 + code.count("\n", 0, loop.start())
            return (
                f"The loop on line {line} cannot end. One driver removes such a loop, and on another it hangs the GPU."
            )
    return ""


def review(
    variant: BaseVariant,
    cases: Sequence[str] = (),
    spec: MoESpec | None = None,
    tokens: int | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice = None,
    weights: str | None = None,
) -> Review:
    """`cases` are hard cases to try after an ordinary input, or "all". `spec` and `tokens` are for the timing.

    The rival is the variant that it was made from, or the plain kernel for one from scratch.
    """
    for case in cases:
        check_choice("case", case, [*cases_for(variant), "all"])
    device, rival = open_device(device), named()[variant.original or "plain"]
    limits, lanes = device.capabilities, choose_lanes(device.capabilities, subgroup_size)
    (usual,), (few, many) = default_cases(limits, "review")
    spec, is_router = spec_for(variant, spec or usual, weights), isinstance(variant, Router)
    alone = is_router and bool(variant.edit and variant.edit.file != "router/logits.comp")
    point = Point(spec, (many if is_router or rival.gather else few) if tokens is None else tokens)
    policy = Policy(VARIANTS["matvec"] if is_router else rival, subgroup_size=subgroup_size)
    outcome = Review(f"{limits.label}; subgroup {lanes.size}, {lanes.mode}", (rival.name, variant.name))
    if source := variant.edit.source if variant.edit else getattr(variant, "source", None):
        outcome.warning = _endless_loop(source.text)
    with Battery(device, subgroup_size, weights) as battery:
        for case in cases_for(variant) if "all" in cases else dict.fromkeys([ORDINARY, *cases]):
            outcome.checks[case] = row = battery.run(case, variant)
            if row.status == "fail" or (case == ORDINARY and row.status != "pass"):
                return outcome
    if variant.edit and not alone:  # both get the original's tiles, so that only the shader differs
        kernels = tuned_plan(spec, point.tokens, device, policy).kernels
        policy = replace(policy, tunables={stage: kernel.tunables for stage, kernel in kernels.items()})
    points = [
        replace(point, op="topk_moe" if alone else "layer", policy=policy.using(each)) for each in (rival, variant)
    ]
    with Bench(device, method_for(limits, "review")) as bench:
        return replace(outcome, timings=[result.row for result in bench.measure(points)])
