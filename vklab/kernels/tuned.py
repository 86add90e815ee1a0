"""The tuner's winners on disk, and the plan that uses them."""

import hashlib
import json
import os
import warnings
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from vklab.arguments import check_choice, check_int
from vklab.files import check_writable, replace_file
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.compiler import shader_hash
from vklab.kernels.drafts import DRAFTS
from vklab.kernels.plan import STAGES, Plan, Policy, make_plan
from vklab.kernels.variants import VARIANTS, check_tunables
from vklab.moe.spec import MAX_TOKENS, MoESpec
from vklab.paths import user_folder

FORMAT_VERSION = 1


def tuning_path(capabilities: Capabilities) -> Path:
    """One file for each device, driver and state of the shaders: a change in any starts afresh, and loses nothing."""
    folder = user_folder("XDG_DATA_HOME", ".local/share") / "tuning"
    identity = hashlib.sha256(f"{capabilities.name}\n{capabilities.driver}".encode()).hexdigest()[:12]
    return folder / f"{identity}-{shader_hash()}.json"


def shape_key(spec: MoESpec, tokens: int, variant: str | None) -> str:
    """A winner serves the batches that round up to the same power of two. `variant` is the one asked for, if any."""
    shape = f"experts={spec.experts} top_k={spec.top_k} d_model={spec.d_model} d_ff={spec.d_ff}"
    batches = f"tokens<={1 << (tokens - 1).bit_length()}"
    source = f"+{DRAFTS[variant].digest}" if variant in DRAFTS else ""  # an edit outdates its trials
    return f"{shape} weights={'/'.join(spec.formats)} {batches} variant={variant or 'any'}{source}"


def read_tuning(capabilities: Capabilities) -> dict[str, Any]:
    """The file's "shapes": for each key its "winner", if there is one yet, and the "trials" so far."""
    path = tuning_path(capabilities)
    if not os.path.exists(path):
        return {}
    try:
        return _parse(path.read_bytes())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The tuning file {path} cannot be used: {error}. Mend it, or move it away.") from None


def _check_candidate(candidate: dict[str, Any]) -> None:
    check_choice("a variant", candidate["variant"], VARIANTS)
    for stage, tunables in candidate["tunables"].items():
        check_choice("a stage", stage, STAGES)
        check_tunables(VARIANTS[candidate["variant"]], tunables)


@lru_cache(maxsize=4)
def _parse(data: bytes) -> dict[str, Any]:
    stored = json.loads(data)
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError(f"it has format version {stored['format_version']}, and this vklab reads {FORMAT_VERSION}")
    for key, entry in stored["shapes"].items():
        asked = key.rpartition("variant=")[2]
        if asked != "any" and (asked not in VARIANTS or asked in DRAFTS):
            continue  # a user's shader, whose name may mean another by now
        for trial in entry["trials"]:
            _check_candidate(trial["candidate"])
            check_choice("a trial's status", trial["status"], ("ok", "wrong", "failed", "unsupported"))
        if "winner" in entry:
            _check_candidate(entry["winner"])
            check_int("a winner's tokens", entry["winner"]["tokens"], 1, MAX_TOKENS)
    return stored["shapes"]


def stored_winners(capabilities: Capabilities) -> dict[str, Any]:
    """By key. A file that cannot be used costs only speed, so it gets a warning."""
    try:
        return {key: entry["winner"] for key, entry in read_tuning(capabilities).items() if "winner" in entry}
    except ValueError as error:
        warnings.warn(f"{error} Until then the default tiles run.", stacklevel=4)
        return {}


def writable_tuning_path(capabilities: Capabilities) -> Path:
    try:
        (path := tuning_path(capabilities)).parent.mkdir(parents=True, exist_ok=True)
        return check_writable(path)
    except OSError as error:
        raise type(error)(f"The tuning cannot be stored; set XDG_DATA_HOME to a folder of yours ({error})") from None


def write_tuning(capabilities: Capabilities, key: str, entry: dict[str, Any]) -> None:
    path = writable_tuning_path(capabilities)
    header = {"device": capabilities.name, "driver": capabilities.driver, "shader_hash": shader_hash()}
    with FileLock(path.with_suffix(".lock")):  # another notebook may be tuning another shape
        stored = {"format_version": FORMAT_VERSION, **header, "shapes": read_tuning(capabilities) | {key: entry}}
        replace_file(path, json.dumps(stored, indent=1))


def tuned_plan(spec: MoESpec, tokens: int, capabilities: Capabilities, policy: Policy) -> Plan:
    """The plan, with this device's stored winner wherever the policy leaves room for it."""
    plan = make_plan(spec, tokens, capabilities, policy)
    if policy.tunables or not policy.fuse_glu or plan.lanes.size != capabilities.subgroup_size:
        return plan
    winners = stored_winners(capabilities)
    for asked in (policy.variant, None):
        winner = winners.get(shape_key(spec, plan.tokens, asked))
        if winner and policy.variant in (None, winner["variant"]):
            reason = f"tuned on this device at {winner['tokens']} tokens; see {tuning_path(capabilities)}"
            tuned = replace(policy, variant=winner["variant"], tunables=winner["tunables"], reason=reason)
            return make_plan(spec, tokens, capabilities, tuned)
    return plan
