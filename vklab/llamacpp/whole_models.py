"""Two builds on a whole model, in tokens/s: each one's own llama-bench, run in turns."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pandas as pd

from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.errors import DeviceError, Unsupported
from vklab.files import FilePath
from vklab.gpu.device import Device
from vklab.llamacpp.build import GgmlBuild
from vklab.llamacpp.llama_bench import BenchTest, LlamaBench, batches_of, device_label, open_llama_bench
from vklab.llamacpp.model_file import ModelFile, open_model
from vklab.llamacpp.pasted import to_measurements
from vklab.llamacpp.wrap.launch import check_user_shaders
from vklab.moe.spec import MoESpec
from vklab.progress import progress_bar
from vklab.results.comparison import compare_measurements, compare_pairs
from vklab.results.pairing import UNCHECKED, Measurement, Pair
from vklab.results.row import Status

_WORST_FIRST = (Status.WRONG, Status.FAILED, UNCHECKED, Status.OK)


class _LayerCheck(NamedTuple):
    """What came of running a layer of the model against float64.

    `right_code` is the SPIR-V of each dispatch of a layer that was right. It is known only for a build with edits.
    """

    status: str
    reason: str = ""
    error: float = math.nan
    right_code: tuple[bytes, ...] = ()


@dataclass
class _Contender:
    """One side of the comparison, and what is known of it so far.

    Attributes:
        runs: llama-bench's rows from each round.
        checks: For each batch size, those of the model's kinds of layer.
        fault: Why llama-bench did not run.
    """

    build: GgmlBuild
    program: LlamaBench
    runs: list[pd.DataFrame] = field(default_factory=list)
    checks: dict[int, list[_LayerCheck]] = field(default_factory=dict)
    fault: DeviceError | Unsupported | None = None


def compare_models(
    builds: Sequence[GgmlBuild],
    model: FilePath | MoESpec,
    options: str | Sequence[str],
    rounds: int,
    device: Device,
    progress: bool,
) -> pd.DataFrame:
    """The table of a comparison. `builds` are the two engines, and `options` are llama-bench's."""
    with ExitStack() as stack:
        sides = [_Contender(each, stack.enter_context(open_llama_bench(each, device, options))) for each in builds]
        model_file = stack.enter_context(open_model(model))
        for build in builds:
            if build.moe:
                check_user_shaders(build.moe_policy(), {block.spec for block in model_file.moe_blocks}, device)
        _take_turns(sides, model_file, rounds, progress)

    if any(side.fault for side in sides):
        before, after = (_without_speed(side, model_file) for side in sides)
        return compare_pairs([Pair(before, after)], intervals=1)
    for side in sides:
        _check_layers(side, model_file, device)
    return compare_measurements(*(_measurements(side, model_file) for side in sides))


def _take_turns(sides: list[_Contender], model: ModelFile, rounds: int, progress: bool) -> None:
    """Each round runs both sides, and the other one goes first. A round with a fault is the last."""
    with progress_bar(total=2 * rounds, unit="run", disable=not progress) as bar:
        for number in range(rounds):
            for side in reversed(sides) if number % 2 else sides:
                try:
                    side.runs.append(side.program.run(model.path))
                except (DeviceError, Unsupported) as error:
                    side.fault = error
                bar.update()
            if any(side.fault for side in sides):
                return


def _check_layers(side: _Contender, model: ModelFile, device: Device) -> None:
    """llama-bench never looks at a result, so each side also runs layers of the model's shapes against float64."""
    batches = {tokens for test in side.runs[0].to_dict("records") for tokens in batches_of(test)}
    has_edits = bool(side.program.edited_pipelines)
    if has_edits:
        batches.add(1)  # even in a prompt, the last block runs the pipelines for one token
    side.checks = {tokens: [] for tokens in sorted(batches)}
    with Bench(device, method_for(device.capabilities, "once", profile=has_edits)) as bench:
        for spec, is_exact in dict.fromkeys((block.spec, block.is_exact) for block in model.moe_blocks):
            for tokens, checks in side.checks.items():
                checks += [_check_layer(bench, point, is_exact) for point in _points(side, spec, tokens)]


def _points(side: _Contender, spec: MoESpec, tokens: int) -> list[Point]:
    """The layer on each engine that has run some of the side's blocks."""
    if not side.build.moe:
        return [Point(spec, tokens, engine=side.build)]
    points = [Point(spec, tokens, policy=side.build.moe_policy())]
    has_left_blocks = bool(side.program.remark)
    if has_left_blocks:
        points.append(Point(spec, tokens, engine=replace(side.build, moe=None)))
    return points


def _check_layer(bench: Bench, point: Point, is_exact: bool) -> _LayerCheck:
    (row,) = bench.measure([point])
    if row.status is Status.UNSUPPORTED:
        return _LayerCheck(UNCHECKED, f"its results were not checked: {row.reason}")
    if row.is_faulty:
        return _LayerCheck(row.status, row.reason, row.error)
    remark = "" if is_exact else "layers that vklab cannot read were checked at their shapes, with the usual routing"
    return _LayerCheck(Status.OK, remark, row.error, tuple(dispatch["spirv"] for dispatch in row.profile))


def _unchecked_pipelines(side: _Contender) -> list[str]:
    """The names of those that llama-bench ran with edits, and whose code no right layer had."""
    right_code = {code for checks in side.checks.values() for check in checks for code in check.right_code}
    return sorted({each.pipeline for each in side.program.edited_pipelines if each.code not in right_code})


def _worst_check(side: _Contender, test: BenchTest, model: ModelFile) -> _LayerCheck:
    """Of the checks at this test's batch sizes, with the largest error of them all."""
    checks = [check for tokens in batches_of(test) for check in side.checks[tokens]]
    if not checks:
        return _LayerCheck(UNCHECKED, f"its results were not checked: {model.obstacle}")
    unchecked = _unchecked_pipelines(side)
    if unchecked:
        checks.append(_LayerCheck(UNCHECKED, f"edits also ran in {', '.join(unchecked)}, where nothing checked them"))
    worst = min(checks, key=lambda check: (_WORST_FIRST.index(check.status), not check.reason))
    errors = [check.error for check in checks if not math.isnan(check.error)]
    return worst._replace(error=max(errors, default=math.nan))


def _measurements(side: _Contender, model: ModelFile) -> list[Measurement]:
    """One for each of llama-bench's tests, which come in the same order in every round."""
    tests = side.runs[0].assign(model=model.name)
    measurements = []
    for index, (test, measurement) in enumerate(zip(tests.to_dict("records"), to_measurements(tests), strict=True)):
        check = _worst_check(side, test, model)
        times_us = [1e6 / run["tokens_per_s"].iloc[index] for run in side.runs]
        measurements.append(
            replace(
                measurement,
                status=check.status,
                reason="; ".join(filter(None, [check.reason, side.program.remark])),
                error=check.error,
                time_us=min(times_us),
                round_times_us=times_us,
                device=device_label(test, side.build.backend),
                build=side.program.description,
            )
        )
    return measurements


def _without_speed(side: _Contender, model: ModelFile) -> Measurement:
    case = {"model": model.name, "test": ""}
    if side.fault is None:
        return Measurement(case=case)
    status = Status.FAILED if isinstance(side.fault, DeviceError) else Status.UNSUPPORTED
    return Measurement(case=case, status=status, reason=str(side.fault))
