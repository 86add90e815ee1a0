"""The verdict on a user's shader: checked under the validation layer and, only if it is right, timed beside ours."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vklab.arguments import check_choice
from vklab.bench.measure import Bench
from vklab.bench.ops import LAYER, OPS, TOPK_MOE
from vklab.bench.point import Point
from vklab.bench.sizes import default_cases, method_for
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.kernels.lanes import choose_lanes
from vklab.kernels.names import VARIANTS, named
from vklab.kernels.plan import Policy
from vklab.kernels.standalone import Variant
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variant import BaseVariant, ProductVariant, Router
from vklab.moe.spec import MoESpec
from vklab.results.row import Row
from vklab.workbench.battery import ORDINARY, CaseResult, cases_for
from vklab.workbench.check import Battery
from vklab.workbench.edits import spec_for

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
_LOOP_WITHOUT_CONDITION = re.compile(r"\b(?:while\s*\(\s*true\s*|for\s*\([^;]*;\s*;[^)]*)\)\s*\{")


@dataclass
class Review:
    place: str  # the device and the subgroup size
    names: tuple[str, str]  # of our variant and the user's
    checks: dict[str, CaseResult] = field(default_factory=dict)  # by case, up to the first that failed
    timings: list[Row] = field(default_factory=list)  # our row, then the user's
    warning: str = ""
    validated: bool = True


def review(
    variant: BaseVariant,
    cases: Sequence[str] = (),
    spec: MoESpec | None = None,
    tokens: int | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice = None,
    weights: str | None = None,
) -> Review:
    """Check a user's shader, then time it beside its original or, for one from scratch, beside the plain kernel.

    Args:
        variant: The user's variant or router.
        cases: Hard cases to try after an ordinary input, or ["all"].
        spec: The layer to time. The default suits the device.
        tokens: The batch to time. The default is few for a mat-vec, and many for tiles and routers.
        subgroup_size: By default, the device's own.
        device: A `Device`, an index or part of a name.
        weights: The format to check and time.
    """
    for case in cases:
        check_choice("case", case, [*cases_for(variant), "all"])
    device = open_device(device)
    lanes = choose_lanes(device.capabilities, subgroup_size)
    rival = named()[variant.original or "plain"]
    point = _point_to_time(variant, rival, device, spec, tokens, weights)  # a bad argument is refused before any work
    outcome = Review(
        place=f"{device.capabilities.label}; subgroup {lanes.size}, {lanes.mode}",
        names=(rival.name, variant.name),
        warning=_endless_loop(_glsl_of(variant)),
    )
    cases_to_run = cases_for(variant) if "all" in cases else dict.fromkeys([ORDINARY, *cases])
    with Battery(device, subgroup_size, weights) as battery:
        outcome.validated = battery.validates
        for case in cases_to_run:
            result = battery.run(case, variant)
            outcome.checks[case] = result
            if result.status == "fail" or (case == ORDINARY and result.status != "pass"):
                return outcome
    outcome.timings = _time_both(rival, variant, point, device, subgroup_size)
    return outcome


def _point_to_time(
    variant: BaseVariant,
    rival: BaseVariant,
    device: Device,
    spec: MoESpec | None,
    tokens: int | None,
    weights: str | None,
) -> Point:
    """A whole layer or, for an edit of a router's top-k, that op alone."""
    (usual_spec,), (few, many) = default_cases(device.capabilities, "review")
    is_router = isinstance(variant, Router)
    if tokens is None:
        has_tiles = isinstance(rival, ProductVariant) and rival.gather
        tokens = many if is_router or has_tiles else few
    edits_top_k = is_router and variant.edit and variant.edit.file != "router/logits.comp"
    op = TOPK_MOE if edits_top_k else LAYER
    return Point(spec_for(variant, spec or usual_spec, weights), tokens, op=op.name)


def _time_both(
    rival: BaseVariant, variant: BaseVariant, point: Point, device: Device, subgroup_size: int | None
) -> list[Row]:
    policy = Policy(VARIANTS["matvec"], subgroup_size=subgroup_size)
    if not isinstance(rival, Router):
        policy = policy.using(rival)
    if variant.edit and OPS[point.op].is_layer:  # both get the original's tiles, so that only the shader differs
        kernels = tuned_plan(point.spec, point.tokens, device, policy).kernels
        policy = replace(policy, tunables={stage: kernel.tunables for stage, kernel in kernels.items()})
    with Bench(device, method_for(device.capabilities, "review")) as bench:
        return bench.measure([replace(point, policy=policy.using(each)) for each in (rival, variant)])


def _glsl_of(variant: BaseVariant) -> str:
    """The user's main file."""
    if isinstance(variant, Variant):
        return variant.source.text
    return variant.edit.source.text if variant.edit else ""


def _endless_loop(glsl: str) -> str:
    """A warning for a `while (true)` or `for (;;)` with no way out. A driver may drop one, and the check then pass."""
    code = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), glsl)  # the lines keep their numbers
    for loop in _LOOP_WITHOUT_CONDITION.finditer(code):
        if not re.search(r"\b(break|return)\b", _until_closing_brace(code[loop.end() :])):
            line = 1 + code.count("\n", 0, loop.start())
            return (
                f"The loop on line {line} cannot end. One driver removes such a loop, and on another it hangs the GPU."
            )
    return ""


def _until_closing_brace(code: str) -> str:
    """The body of a block, from the code that follows its opening brace."""
    depth = 1
    for position, character in enumerate(code):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return code[:position]
    return code
