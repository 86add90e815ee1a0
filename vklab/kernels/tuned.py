"""The plan, with the tuner's winner where there is one."""

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vklab.errors import DeviceError, Unsupported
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


def tuned_plan(spec: MoESpec, tokens: int, device: Device, policy: Policy, given_repeats: int = 0) -> Plan:
    """The stored winner is used wherever the policy leaves room for it."""
    plan = make_plan(spec, tokens, device.capabilities, policy, given_repeats)
    usual = {usual_size(device.capabilities, on_tiles) for on_tiles in (False, True)}
    if policy.tunables or not policy.fuse_glu or (policy.subgroup_size and usual != {policy.subgroup_size}):
        return plan
    if not tuning_files(device.capabilities):  # which saves reading every shader for its hash
        return plan
    for asked in dict.fromkeys([policy.variant, None]):
        try:
            winner, path = find_winner(spec, plan.tokens, device, asked)
        except ValueError as error:  # a file that cannot be used costs only speed
            warnings.warn(f"{error} Until then the default tiles run.", stacklevel=3)
            break
        if winner and (not policy.variant or policy.variant.name == winner["variant"]):
            with suppress(Unsupported):  # such as for a batch of the same key that it cannot hold
                reason = f"tuned on this device at {winner['tokens']} tokens; see {path}"
                tuned = replace(policy_of(winner, spec, policy), reason=reason)
                return make_plan(spec, tokens, device.capabilities, tuned, given_repeats)
    return plan


def policy_of(candidate: dict[str, Any], spec: MoESpec, policy: Policy) -> Policy:
    """`policy`, with a candidate's "variant" and "tunables"."""
    variant = policy.variant or VARIANTS[candidate["variant"]]
    require(policy.variant or variant.operands == "f32" or "f32" not in spec.formats, "f32 weights keep f32 operands")
    return replace(policy, variant=variant, tunables=candidate.get("tunables", {}))


def find_winner(spec: MoESpec, tokens: int, device: Device, asked: ProductVariant | None) -> tuple[Any, Path]:
    """The winner, or None, and its file.

    One that was found with other shaders is first checked on today's. The outcome is stored, so this happens once.
    """
    key, limits = shape_key(spec, tokens, asked), device.capabilities
    if key in (shapes := read_tuning(limits)):
        return shapes[key].get("winner"), tuning_path(limits)
    checked = device.cache.setdefault("earlier winners", {})  # for when the outcome cannot be stored
    for path, shapes in earlier_tunings(limits):
        if not isinstance(shapes.get(key), dict) or not (winner := shapes[key].get("winner")):
            continue
        if (memo := (key, repr(winner), tuning_path(limits))) not in checked:
            checked[memo] = fault = _fault(spec, device, asked, winner)
            if fault:
                warnings.warn(f"The winner in {path} for {key} is no longer used: {fault}", stacklevel=4)
        with suppress(OSError):
            write_tuning(limits, key, {"trials": []} | ({} if checked[memo] else {"winner": winner}))
        return None if checked[memo] else winner, path
    return None, tuning_path(limits)


def _fault(spec: MoESpec, device: Device, asked: ProductVariant | None, winner: dict[str, Any]) -> str:
    """Run the winner's very pipelines against float64, on few experts, which are no constant of theirs."""
    try:
        policy = policy_of(winner, spec, Policy(asked))
        make_plan(spec, winner["tokens"], device.capabilities, policy)
        if policy.user_shaders:
            return "your own shader is checked only by tuning it again"
        few = replace(spec, experts=min(spec.experts, 3), top_k=min(spec.top_k, 2), groups=1, groups_kept=1)
        plan = make_plan(few, min(winner["tokens"], _CHECKED_TOKENS), device.capabilities, policy)
        check_plan_fits(plan, device)
        weights = random_weights(few)
        x = np.random.default_rng(0).standard_normal((plan.tokens, spec.d_model), np.float32)
        resident = (
            upload_router(device, weights, weights.router),
            upload_experts(device, weights, plan.down.variant.layout),
        )
        with device.queue:
            y = RecordedLayer(device, plan, *resident, residual=False).on_host(x)
        return judge(y, reference.layer(weights, x), plan.tolerance).fault
    except (*DAMAGE, Unsupported, DeviceError) as error:
        return f"{type(error).__name__}: {error}"
