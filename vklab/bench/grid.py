"""From the axes of a sweep to its points."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vklab.arguments import check_bool, check_choice
from vklab.bench.measure import Entry, find_engine
from vklab.bench.point import FURTHER_SETTINGS, SHAPE_COLUMNS, SPEC_FIELDS, Point, modified, setting_value, trace_id
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.kernels.layer import MoELayer
from vklab.kernels.names import VARIANTS, find
from vklab.kernels.plan import STAGES, Policy
from vklab.moe.routing import PATTERNS
from vklab.moe.spec import MoESpec

# Points that differ only in these are timed in turns.
RIVAL_AXES = ("engine", "variant", "router", "subgroup_size", "fuse_glu", "tunables")
AXES = (*SPEC_FIELDS, "seed", "routing", "op", "shared_input", "tokens", *RIVAL_AXES)  # the slowest to change first
MAX_POINTS = 100_000
_STAGES_OF = {"layer": ("logits", "gate_up", "down"), "mul_mat_id": ("mul_mat_id",), "topk_moe": ()}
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
    return open_device(subject.device if device is None and isinstance(subject, MoELayer) else device)


def axis_values(name: str, value: Any) -> list[Any]:
    """An axis's values. A string is one value, and so are a table of recorded ids and a mapping of tunables."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable) or (name == "routing" and _is_table(value)):
        return [value]
    if not (values := list(itertools.islice(value, MAX_POINTS + 1))):
        raise ValueError(f"{name} has no values")
    return values


def _is_table(value: Any) -> bool:
    """Whether it has two axes, as an array or as nested lists."""
    if isinstance(value, list | tuple):
        return bool(value) and np.ndim(value[0]) == 1
    return getattr(value, "ndim", 0) == 2


def _tunable_grid(tunables: Any) -> list[dict[tuple[str, str], Any]]:
    """From {name: values} or {stage: {name: values}} to every combination, keyed by stage ("" for all) and name."""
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
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _check_count(axes: Mapping[Any, list[Any]]) -> None:
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise ValueError(f"this sweep has {count:,} points, and the limit is {MAX_POINTS:,}")


def _policy(settings: Mapping[str, Any]) -> Policy:
    """The policy, without a variant or router that the op does not use, so that no row names one."""
    op, policy = settings.get("op", "layer"), Policy(subgroup_size=settings.get("subgroup_size"))
    if settings["engine"].name != "vklab":
        return Policy()
    for variant in filter(None, (settings.get("variant"), settings.get("router"))):
        if op in ("layer", variant.op) or variant.digest:  # a user's shader gets a row that says so
            policy = policy.using(variant)
    tunables: dict[str, dict[str, Any]] = {}
    for (stage, name), value in sorted(settings.get("tunables", {}).items()):  # one stage's own come last, and win
        takes_it = not policy.variant or name in policy.variant.tunables
        for each in _STAGES_OF[op] if takes_it else ():
            if stage == each or (not stage and each != "logits"):
                tunables.setdefault(each, {})[name] = value
    fuse_glu = check_bool("fuse_glu", settings.get("fuse_glu", True)) or op != "layer"
    return replace(policy, tunables=tunables, fuse_glu=fuse_glu)


def _resolve(grid: dict[str, list[Any]]) -> None:
    """Turn names into values, and refuse now what would otherwise end the sweep half way."""
    grid["engine"] = [find_engine(each) for each in grid.get("engine", ["vklab"])]
    for axis, op in (("variant", "mul_mat_id" if "router" in grid else None), ("router", "topk_moe")):
        if axis in grid:
            grid[axis] = [find(axis, each, op) for each in grid[axis]]
            if len({each.name for each in grid[axis] if each}) < len({(v.name, v.digest) for v in grid[axis] if v}):
                raise ValueError(f"two of the values of {axis} have the same name")
    for routing in grid.get("routing", []):
        if isinstance(routing, str):
            check_choice("routing", routing, PATTERNS)
    if "tunables" in grid:
        grid["tunables"] = [each for given in grid["tunables"] for each in _tunable_grid(given)]
    asked = grid.get("variant", [None])
    variants = [each for each in asked if each] + [*VARIANTS.values()] * (None in asked)
    for (_, name), value in (item for tunables in grid.get("tunables", []) for item in tunables.items()):
        check_choice("a tunable", name, dict.fromkeys(known for each in variants for known in each.tunables))
        check_choice(name, value, dict.fromkeys(known for each in variants for known in each.tunables.get(name, ())))


def expand(subject: MoESpec | MoELayer, axes: Mapping[str, Any]) -> list[list[Entry]]:
    """The points, in groups that are timed in turns. An impossible shape gives an "unsupported" row instead."""
    if unknown := [name for name in axes if name not in AXES]:
        raise TypeError(f"unexpected argument {unknown[0]!r}; the settings are {', '.join(AXES)}")
    base = point_of(subject)
    if base.weights and (fixed := [name for name in axes if name in _FIXED_IN_A_LAYER]):
        raise ValueError(f"{fixed[0]} is fixed by the layer's own weights; to vary it, sweep layer.spec")
    grid = {name: axis_values(name, axes[name]) for name in AXES if name in axes}
    _resolve(grid)
    _check_count(grid)
    outer = [name for name in grid if name not in RIVAL_AXES]
    inner = [name for name in RIVAL_AXES if name in grid]
    changes_model = [name for name in SPEC_FIELDS if name in grid and name not in (*_FORMATS, "name")]
    is_modified = any(value != getattr(base.spec, name) for name in changes_model for value in grid[name])
    traces = list(dict.fromkeys(filter(None, map(trace_id, grid.get("routing", [])))))
    groups, errors = [], []
    for shared in itertools.product(*(grid[name] for name in outer)):
        settings = dict(zip(outer, shared, strict=True))
        changes = {name: settings.pop(name) for name in SPEC_FIELDS if name in settings}
        routing = settings.pop("routing", "uniform")
        shapeless = replace(base, **settings)
        labels = _labels(changes | settings)
        if is_modified and "name" not in changes:
            labels["model"] = modified(base.spec.name)
        if len(traces) > 1 and trace_id(routing):
            labels["routing"] = f"recorded {traces.index(trace_id(routing)) + 1}"
        group: dict[Any, Entry] = {}
        for own in itertools.product(*(grid[name] for name in inner)):
            rivals = settings | dict(zip(inner, own, strict=True))
            point = replace(shapeless, engine=rivals["engine"], policy=_policy(rivals), labels=labels)
            key = point.engine, repr(point.policy)
            try:
                group[key] = replace(point, spec=replace(base.spec, **changes), routing=routing)
            except ValueError as error:
                errors.append(error)
                shape = {name: changes[name] for name in (*SHAPE_COLUMNS, "weights") if name in changes}
                shape["routing"] = labels.get("routing", routing if isinstance(routing, str) else "recorded")
                group[key] = point.columns() | point.asked() | shape | {"status": "unsupported", "reason": str(error)}
        groups.append(list(group.values()))
    if errors and not any(isinstance(entry, Point) for group in groups for entry in group):
        raise errors[0]
    return groups


def _labels(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Every axis is a column under its own name, even where it has its default."""
    labels = {name: value for name, value in settings.items() if name == "name"}
    return labels | {name: setting_value(name, settings[name]) for name in FURTHER_SETTINGS if name in settings}
