"""The plan, with the tuner's winner where there is one."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vklab.errors import DeviceError, Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.kernels.lanes import usual_size
from vklab.kernels.layer_steps import check_plan_fits
from vklab.kernels.names import VARIANTS
from vklab.kernels.plan import Plan, Policy, make_plan
from vklab.kernels.product import require
from vklab.kernels.recording import RecordedLayer
from vklab.kernels.resident import upload_experts, upload_router
from vklab.kernels.tuning_file import (
    DAMAGE,
    earlier_tunings,
    read_tuning,
    shape_key,
    tuning_files,
    tuning_path,
    write_tuning,
)
from vklab.kernels.variant import ProductVariant
from vklab.moe import reference
from vklab.moe.accuracy import judge
from vklab.moe.spec import MoESpec
from vklab.moe.weights import random_weights

_CHECKED_TOKENS = 160  # more than the widest tile


class StoredWinner(NamedTuple):
    winner: Any  # "variant", "tunables" and "tokens", as in the tuning file; None if there is none to use
    path: Path
    is_checked: bool = True  # on today's shaders


_WinnerLookup = Callable[[MoESpec, int, Device, ProductVariant | None], StoredWinner]


def tuned_plan(spec: MoESpec, tokens: int, device: Device, policy: Policy, given_repeats: int = 0) -> Plan:
    """The plan to run. A winner that was found with other shaders is checked first."""
    return _plan_with(find_winner, spec, tokens, device, policy, given_repeats)


def previewed_plan(spec: MoESpec, tokens: int, device: Device, policy: Policy) -> Plan:
    """The plan to show. It runs and stores nothing, so its reason says if the winner has yet to be checked."""
    return _plan_with(_peek_winner, spec, tokens, device, policy, given_repeats=0)


def _plan_with(
    look_up: _WinnerLookup, spec: MoESpec, tokens: int, device: Device, policy: Policy, given_repeats: int
) -> Plan:
    capabilities = device.capabilities
    plan = make_plan(spec, tokens, capabilities, policy, given_repeats)
    if not _tunings_apply(policy, capabilities):
        return plan
    # A variant that is asked for takes its own tuning, or else the general one if it won there.
    for asked in dict.fromkeys([policy.variant, None]):
        try:
            winner, path, is_checked = look_up(spec, plan.tokens, device, asked)
        except ValueError as error:  # a file that cannot be used costs only speed
            warnings.warn(f"{error} Until then the default tiles run.", stacklevel=4)
            return plan
        if not winner or (policy.variant and policy.variant.name != winner["variant"]):
            continue
        reason = f"tuned on this device at {winner['tokens']} tokens; see {path}"
        if not is_checked:
            reason += ". That was with other shaders, so it is checked before it first runs"
        with suppress(Unsupported):  # a winner may not fit every batch size that shares its key
            tuned = replace(policy_of(winner, spec, policy), reason=reason)
            return make_plan(spec, tokens, capabilities, tuned, given_repeats)
    return plan


def _tunings_apply(policy: Policy, capabilities: Capabilities) -> bool:
    """Winners hold only for what the tuner timed: a fused GLU, at the usual subgroup size."""
    if policy.tunables or not policy.fuse_glu:
        return False
    usual_sizes = {usual_size(capabilities), usual_size(capabilities, on_tiles=True)}
    if policy.subgroup_size and usual_sizes != {policy.subgroup_size}:
        return False
    return bool(tuning_files(capabilities))  # without any, the shaders need not be read for their hash


def policy_of(candidate: dict[str, Any], spec: MoESpec, policy: Policy) -> Policy:
    """`policy`, with a candidate's "variant" and "tunables"."""
    variant = policy.variant or VARIANTS[candidate["variant"]]
    if not policy.variant and "f32" in spec.formats:
        require(variant.operands == "f32", "f32 weights keep f32 operands")
    return replace(policy, variant=variant, tunables=candidate.get("tunables", {}))


def find_winner(spec: MoESpec, tokens: int, device: Device, asked: ProductVariant | None) -> StoredWinner:
    """One that was found with other shaders is first checked on today's. That happens once: the outcome is stored."""
    capabilities = device.capabilities
    key = shape_key(spec, tokens, asked)
    winner, path, is_checked = _read_winner(capabilities, key)
    if is_checked:
        return StoredWinner(winner, path)
    faults = device.cache.setdefault("faults of earlier winners", {})  # for when the outcome cannot be stored
    identity = (key, repr(winner), tuning_path(capabilities))
    if identity not in faults:
        faults[identity] = _planning_fault(spec, capabilities, asked, winner) or _running_fault(
            spec, device, asked, winner
        )
        if faults[identity]:
            warnings.warn(f"The winner in {path} for {key} is no longer used: {faults[identity]}", stacklevel=5)
    entry = {"trials": []} if faults[identity] else {"trials": [], "winner": winner}
    with suppress(OSError):
        write_tuning(capabilities, key, entry)
    return StoredWinner(entry.get("winner"), path)


def _peek_winner(spec: MoESpec, tokens: int, device: Device, asked: ProductVariant | None) -> StoredWinner:
    stored = _read_winner(device.capabilities, shape_key(spec, tokens, asked))
    if not stored.is_checked and _planning_fault(spec, device.capabilities, asked, stored.winner):
        return stored._replace(winner=None)
    return stored


def _read_winner(capabilities: Capabilities, key: str) -> StoredWinner:
    """From the file for today's shaders, or else from the newest earlier one that has a winner."""
    shapes = read_tuning(capabilities)
    if key in shapes:
        return StoredWinner(shapes[key].get("winner"), tuning_path(capabilities))
    for path, shapes in earlier_tunings(capabilities):
        entry = shapes.get(key)
        if isinstance(entry, dict) and entry.get("winner"):
            return StoredWinner(entry["winner"], path, is_checked=False)
    return StoredWinner(None, tuning_path(capabilities))


def _planning_fault(spec: MoESpec, capabilities: Capabilities, asked: ProductVariant | None, winner: Any) -> str:
    """Why an earlier winner cannot even be tried, such as a tunable that is gone. Empty if it can."""
    try:
        policy = policy_of(winner, spec, Policy(asked))
        plan = make_plan(spec, winner["tokens"], capabilities, policy)
        require(plan.variant == winner["variant"], f"it is for {winner['variant']}")
    except (*DAMAGE, Unsupported) as error:
        return f"{type(error).__name__}: {error}"
    if policy.user_shaders:
        return "your own shader is checked only by tuning it again"
    return ""


def _running_fault(spec: MoESpec, device: Device, asked: ProductVariant | None, winner: dict[str, Any]) -> str:
    """Check the tuned plan against float64. Three experts suffice, as the count is not compiled in."""
    small = replace(spec, experts=min(spec.experts, 3), top_k=min(spec.top_k, 2), groups=1, groups_kept=1)
    try:
        policy = policy_of(winner, spec, Policy(asked))
        plan = make_plan(small, min(winner["tokens"], _CHECKED_TOKENS), device.capabilities, policy)
        check_plan_fits(plan, device)
        weights = random_weights(small)
        router = upload_router(device, weights, weights.router)
        experts = upload_experts(device, weights, plan.down.variant.layout)
        x = np.random.default_rng(0).standard_normal((plan.tokens, spec.d_model), np.float32)
        with device.queue:
            y = RecordedLayer(device, plan, router, experts, residual=False).on_host(x)
    except (*DAMAGE, Unsupported, DeviceError) as error:
        return f"{type(error).__name__}: {error}"
    return judge(y, reference.layer(weights, x), plan.tolerance).fault
