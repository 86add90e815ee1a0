"""From the axes of a sweep to its points."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vklab.arguments import check_bool, check_choice
from vklab.bench.engine import find_engine
from vklab.bench.measure import Entry
from vklab.bench.ops import LAYER, MUL_MAT_ID, OPS, TOPK_MOE, Operation
from vklab.bench.point import (
    SPEC_FIELDS,
    Point,
    check_routing_size,
    modified,
    routing_name,
    setting_value,
)
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.kernels.layer import MoELayer
from vklab.kernels.names import VARIANTS, find, is_user_shader
from vklab.kernels.plan import STAGES, Policy
from vklab.moe.routing import PATTERNS
from vklab.moe.spec import MoESpec
from vklab.results.row import Row, Status
from vklab.results.table import FURTHER_SETTINGS, SHAPE_COLUMNS

Grid = dict[str, list[Any]]  # each axis with its values
StageTunables = dict[tuple[str, str], Any]  # a value for each stage and name; the stage "" stands for all

KERNEL_AXES = ("variant", "router", "subgroup_size", "fuse_glu", "tunables")  # these choose among vklab's kernels
RIVAL_AXES = ("engine", *KERNEL_AXES)  # points that differ only in these are timed in turns
AXES = (*SPEC_FIELDS, "seed", "routing", "op", "shared_input", "tokens", *RIVAL_AXES)  # the slowest to change first
MAX_POINTS = 100_000
_FORMATS = ("weights", "up_weights", "down_weights")
_FIXED_IN_A_LAYER = (
    *_FORMATS,
    "experts",
    "d_model",
    "d_ff",
    "router_bias",
    "selection_bias",
    "expert_bias",
    "expert_scale",
    "routing",
)


def point_of(subject: MoESpec | MoELayer, tokens: int = 1, **settings: Any) -> Point:
    if isinstance(subject, MoELayer):
        return Point(subject.spec, tokens, weights=subject.weights, **settings)
    return Point(subject, tokens, **settings)


def device_of(subject: object, device: DeviceChoice) -> Device:
    """The device that is asked for, else a layer's own, else the default."""
    if device is None and isinstance(subject, MoELayer):
        return subject.device
    return open_device(device)


def expand(subject: MoESpec | MoELayer, axes: Mapping[str, Any]) -> list[list[Entry]]:
    """The points, in groups that are timed in turns. An impossible shape gives an "unsupported" row instead."""
    base = point_of(subject)
    grid = _make_grid(base, axes)
    shared_axes = {name: values for name, values in grid.items() if name not in RIVAL_AXES}
    groups = [_group(base, grid, settings) for settings in _combinations(shared_axes)]
    entries = [entry for group in groups for entry in group]
    impossible = [entry for entry in entries if isinstance(entry, Row)]
    if len(impossible) == len(entries):
        raise ValueError(impossible[0].reason)
    return groups


def axis_values(name: str, value: Any) -> list[Any]:
    """An axis's values. A string is one value, and so are a table of recorded ids and a mapping of tunables."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [value]
    if name == "routing" and _is_table(value):
        return [value]
    values = list(itertools.islice(value, MAX_POINTS + 1))  # enough to see that there are too many
    if not values:
        raise ValueError(f"{name} has no values")
    return values


def _is_table(value: Any) -> bool:
    """Whether it has two axes, as an array or as nested lists."""
    if not isinstance(value, list | tuple):
        return getattr(value, "ndim", 0) == 2
    if not value:
        return False
    first = value[0]
    if isinstance(first, list | tuple):  # np.ndim would convert all of it
        return not first or np.ndim(first[0]) == 0
    return np.ndim(first) == 1


def _combinations(axes: Mapping[Any, list[Any]]) -> Iterator[dict[Any, Any]]:
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


# The grid. What is wrong with it is refused here, so that a sweep does not end half way.


def _make_grid(base: Point, axes: Mapping[str, Any]) -> Grid:
    """In the order of AXES, with engines and variants in place of their names."""
    for name in axes:
        if name not in AXES:
            raise TypeError(f"unexpected argument {name!r}; the settings are {', '.join(AXES)}")
        if base.weights and name in _FIXED_IN_A_LAYER:
            raise ValueError(f"{name} is fixed by the layer's own weights; to vary it, sweep layer.spec")
    axes = {"engine": base.engine, **axes}
    grid = {name: axis_values(name, axes[name]) for name in AXES if name in axes}

    grid["engine"] = [find_engine(each) for each in grid["engine"]]
    _check_kernels_are_used(grid)
    if "variant" in grid:  # it may also name a router, unless that has an axis of its own
        grid["variant"] = _find_variants("variant", grid["variant"], MUL_MAT_ID.name if "router" in grid else None)
    if "router" in grid:
        grid["router"] = _find_variants("router", grid["router"], TOPK_MOE.name)
    if "tunables" in grid:
        grid["tunables"] = [each for given in grid["tunables"] for each in _tunable_combinations(given)]
        _check_tunables(grid)
    for routing in grid.get("routing", []):
        if isinstance(routing, str):
            check_choice("routing", routing, PATTERNS)
        check_routing_size(routing)
    _check_count(grid)
    return grid


def _check_kernels_are_used(grid: Grid) -> None:
    """Beside vklab, a peer gets one row for all of vklab's kernels. Without vklab, the choice would be dropped."""
    if not all(engine.is_peer for engine in grid["engine"]):
        return
    for name in KERNEL_AXES:
        if any(value not in (None, {}) for value in grid.get(name, [])):
            peer = grid["engine"][0].name
            raise ValueError(f'{name} is for the engine "vklab" only: {peer} chooses its own kernels')


def _find_variants(axis: str, given: list[Any], op: str | None) -> list[Any]:
    """The variants for these values; None stays None. Rows record only a variant's name, so no two may share one."""
    variants = [find(axis, each, op) for each in given]
    by_name: dict[str, Any] = {}
    for variant in filter(None, variants):
        if by_name.setdefault(variant.name, variant) is not variant:
            raise ValueError(f"two of the values of {axis} have the same name, {variant.name!r}")
    return variants


def _tunable_combinations(tunables: Any) -> list[StageTunables]:
    """From {name: values} or {stage: {name: values}}."""
    if not isinstance(tunables, Mapping | None):
        raise TypeError(f"tunables must map names to values, such as {{'workgroup': [32, 64]}}, not {tunables!r}")
    axes: dict[tuple[str, str], list[Any]] = {}
    for key, given in (tunables or {}).items():
        if isinstance(given, Mapping):
            check_choice("a stage of tunables", key, STAGES)
            axes |= {(key, name): axis_values(name, values) for name, values in given.items()}
        else:
            axes["", key] = axis_values(key, given)
    _check_count(axes)
    return list(_combinations(axes))


def _check_tunables(grid: Grid) -> None:
    """Some variant of the sweep must have each tunable, and take its value."""
    asked = grid.get("variant", [None])
    variants = [variant for variant in asked if variant]
    if None in asked:  # the plan may pick any of ours
        variants += VARIANTS.values()
    choices: dict[str, list[Any]] = {}
    for variant in variants:
        for name, values in variant.tunables.items():
            choices.setdefault(name, []).extend(values)
    for tunables in grid["tunables"]:
        for (_, name), value in tunables.items():
            check_choice("a tunable", name, choices)
            check_choice(name, value, dict.fromkeys(choices[name]))


def _check_count(axes: Mapping[Any, list[Any]]) -> None:
    count = math.prod(len(values) for values in axes.values())
    if count > MAX_POINTS:
        raise ValueError(f"this sweep has {count:,} points, and the limit is {MAX_POINTS:,}")


# Its points.


def _group(base: Point, grid: Grid, settings: Mapping[str, Any]) -> list[Entry]:
    """The rivals that share these settings. Those that would run the same kernels count once."""
    changes = {name: value for name, value in settings.items() if name in SPEC_FIELDS}
    routing = settings.get("routing", base.routing)
    point_settings = {name: value for name, value in settings.items() if name not in changes and name != "routing"}
    # A bad value among these raises. An impossible shape only gives an "unsupported" row, in `_with_shape`.
    template = replace(base, **point_settings)
    template = replace(template, labels=_labels(base.spec, grid, settings))

    group: dict[Any, Entry] = {}
    for rival in _combinations({name: grid[name] for name in RIVAL_AXES if name in grid}):
        policy = Policy() if rival["engine"].is_peer else _policy(OPS[template.op], rival)
        point = replace(template, engine=rival["engine"], policy=policy)
        group[point.engine, repr(policy)] = _with_shape(point, changes, routing)
    return list(group.values())


def _with_shape(point: Point, changes: Mapping[str, Any], routing: Any) -> Entry:
    try:
        return replace(point, spec=replace(point.spec, **changes), routing=routing)
    except ValueError as error:
        shape = {name: changes[name] for name in (*SHAPE_COLUMNS, "weights") if name in changes}
        shape["routing"] = point.labels.get("routing", routing_name(routing))
        return replace(point.row(), status=Status.UNSUPPORTED, reason=str(error), **shape)


def _labels(spec: MoESpec, grid: Grid, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Every axis is a column under its own name, even where it has its default."""
    labels = {name: setting_value(name, settings[name]) for name in FURTHER_SETTINGS if name in settings}
    if "name" in settings:
        labels["name"] = settings["name"]
    elif _changes_model(spec, grid):  # for all rows, so that they stay one curve
        labels["model"] = modified(spec.name)

    recordings = [routing for routing in grid.get("routing", []) if not isinstance(routing, str)]
    if len(recordings) > 1:
        for number, recording in enumerate(recordings, start=1):
            if recording is settings["routing"]:
                labels["routing"] = f"recorded {number}"
    return labels


def _changes_model(spec: MoESpec, grid: Grid) -> bool:
    """Another weight format is still the same model."""
    names = [name for name in grid if name in SPEC_FIELDS and name not in _FORMATS]
    return any(value != getattr(spec, name) for name in names for value in grid[name])


def _policy(op: Operation, rival: Mapping[str, Any]) -> Policy:
    """The rival's choice of kernels. One that the op does not use is left out, so that no row names it."""
    policy = Policy(subgroup_size=rival.get("subgroup_size"))
    for variant in filter(None, (rival.get("variant"), rival.get("router"))):
        if op.uses(variant) or is_user_shader(variant):  # a user's shader stays, and its row says that it has no part
            policy = policy.using(variant)
    fuse_glu = check_bool("fuse_glu", rival.get("fuse_glu", True))
    if op is LAYER:
        policy = replace(policy, fuse_glu=fuse_glu)
    return replace(policy, tunables=_tunables_by_stage(op, policy, rival.get("tunables", {})))


def _tunables_by_stage(op: Operation, policy: Policy, given: StageTunables) -> dict[str, dict[str, Any]]:
    """A variant gets only the tunables that it has. One that names no stage goes to every stage but the logits."""
    tunables: dict[str, dict[str, Any]] = {}
    for (given_stage, name), value in sorted(given.items()):  # "" sorts first, so a stage's own value wins
        if policy.variant and name not in policy.variant.tunables:
            continue
        for stage in op.tunable_stages:
            if given_stage == stage or (not given_stage and stage != "logits"):
                tunables.setdefault(stage, {})[name] = value
    return tunables
