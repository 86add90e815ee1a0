"""The tuner's winners on disk, and the plan that uses them."""

import hashlib
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from vklab.gpu.capabilities import Capabilities
from vklab.gpu.compiler import shader_hash
from vklab.kernels.plan import Plan, Policy, make_plan
from vklab.moe.spec import MoESpec

FORMAT_VERSION = 1


def tuning_path(capabilities: Capabilities) -> Path:
    """One file for each device, driver and state of the shaders: a change in any starts afresh, and loses nothing."""
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "vklab" / "tuning"
    identity = hashlib.sha256(f"{capabilities.name}\n{capabilities.driver}".encode()).hexdigest()[:12]
    return folder / f"{identity}-{shader_hash()}.json"


def shape_key(spec: MoESpec, tokens: int, variant: str | None) -> str:
    """A winner serves the batches that round up to the same power of two. `variant` is the one asked for, if any."""
    shape = f"experts={spec.experts} top_k={spec.top_k} d_model={spec.d_model} d_ff={spec.d_ff}"
    batches = f"tokens<={1 << (tokens - 1).bit_length()}"
    return f"{shape} weights={'/'.join(spec.formats)} {batches} variant={variant or 'any'}"


def read_tuning(capabilities: Capabilities) -> dict[str, Any]:
    """The file's "shapes": for each key its "winner", if there is one yet, and the "trials" so far."""
    path = tuning_path(capabilities)
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        version, shapes = stored["format_version"], dict(stored.get("shapes", {}))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The tuning file {path} is damaged ({error}). Mend it, or move it away.") from None
    if version != FORMAT_VERSION:
        raise ValueError(f"The tuning file {path} has format version {version}. Upgrade vklab, or move it away.")
    return shapes


def write_tuning(capabilities: Capabilities, key: str, entry: dict[str, Any]) -> None:
    path = tuning_path(capabilities)
    header = {"device": capabilities.name, "driver": capabilities.driver, "shader_hash": shader_hash()}
    stored = {"format_version": FORMAT_VERSION, **header, "shapes": read_tuning(capabilities) | {key: entry}}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as draft:
        json.dump(stored, draft, indent=1)
    os.replace(draft.name, path)


def tuned_plan(spec: MoESpec, tokens: int, capabilities: Capabilities, policy: Policy) -> Plan:
    """The plan, with this device's stored winner wherever the policy leaves room for it."""
    plan = make_plan(spec, tokens, capabilities, policy)
    if policy.tunables or not policy.fuse_glu or plan.lanes.size != capabilities.subgroup_size:
        return plan
    stored = read_tuning(capabilities)
    for asked in (policy.variant, None):
        winner = stored.get(shape_key(spec, plan.tokens, asked), {}).get("winner")
        if winner and policy.variant in (None, winner["variant"]):
            reason = f"tuned on this device at {winner['tokens']} tokens; see {tuning_path(capabilities)}"
            tuned = replace(policy, variant=winner["variant"], tunables=winner["tunables"], reason=reason)
            return make_plan(spec, tokens, capabilities, tuned)
    return plan
