"""The tuner's trials and winners on disk. docs/measuring.md describes the files."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from vklab.arguments import check_choice, check_int
from vklab.files import check_writable, replace_file
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import shader_hash
from vklab.kernels.names import VARIANTS, is_user_shader
from vklab.kernels.plan import STAGES
from vklab.kernels.product import next_power_of_two
from vklab.kernels.variant import ProductVariant
from vklab.moe.spec import MAX_TOKENS, MoESpec
from vklab.paths import data_folders

FORMAT_VERSION = 1
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)  # what reading a damaged file may raise

_write_count = 0


def write_count() -> int:
    """How many tunings this process has stored. It tells a layer cheaply that its plans may be out of date."""
    return _write_count


def tuning_path(capabilities: Capabilities) -> Path:
    """One file for each device, driver and state of the shaders, since times hold only for those."""
    return data_folders()[0] / "tuning" / f"{_device_hash(capabilities)}-{shader_hash()}.json"


def tuning_files(capabilities: Capabilities) -> list[Path]:
    """All that were made on this device, with any state of the shaders."""
    pattern = f"tuning/{_device_hash(capabilities)}-*.json"
    return [path for folder in data_folders() for path in folder.glob(pattern)]


def _device_hash(capabilities: Capabilities) -> str:
    return hashlib.sha256(f"{capabilities.name}\n{capabilities.driver}".encode()).hexdigest()[:12]


def shape_key(spec: MoESpec, tokens: int, variant: ProductVariant | None) -> str:
    """A winner serves the batches that round up to the same power of two. `variant` is the one asked for, if any."""
    if variant is None:
        asked = "any"
    elif is_user_shader(variant):
        asked = f"{variant.name}+{variant.digest}"
    else:
        asked = variant.name
    shape = f"experts={spec.experts} top_k={spec.top_k} d_model={spec.d_model} d_ff={spec.d_ff}"
    formats = "/".join(spec.matrix_formats.values())
    return f"{shape} weights={formats} tokens<={next_power_of_two(tokens)} variant={asked}"


def read_tuning(capabilities: Capabilities) -> dict[str, Any]:
    """The file's "shapes": for each key its "winner", if there is one yet, and the "trials" so far."""
    path = tuning_path(capabilities)
    if not os.path.exists(path):
        return {}
    try:
        return _checked_shapes(path.read_bytes())
    except DAMAGE as error:
        raise ValueError(f"The tuning file {path} cannot be used: {error}. Mend it, or move it away.") from None


def earlier_tunings(capabilities: Capabilities) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The files that were made on this device with other shaders, newest first, each with its unchecked "shapes"."""
    paths = set(tuning_files(capabilities)) - {tuning_path(capabilities)}
    for path in sorted(paths, key=os.path.getmtime, reverse=True):
        with suppress(*DAMAGE):
            yield path, dict(_shapes(path.read_bytes()))


@lru_cache(maxsize=16)
def _shapes(data: bytes) -> dict[str, Any]:
    stored = json.loads(data)
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError(f"it has format version {stored['format_version']}, and this vklab reads {FORMAT_VERSION}")
    return stored["shapes"]


@lru_cache(maxsize=4)
def _checked_shapes(data: bytes) -> dict[str, Any]:
    shapes = _shapes(data)
    for key, entry in shapes.items():
        _, _, asked = key.rpartition("variant=")
        if asked == "any" or asked in VARIANTS:  # a user's shader is not at hand to check against
            _check_entry(entry)
    return shapes


def _check_entry(entry: dict[str, Any]) -> None:
    for trial in entry["trials"]:
        _check_candidate(trial["candidate"])
        check_choice("a trial's status", trial["status"], ("ok", "wrong", "failed", "unsupported"))
    if "winner" in entry:
        _check_candidate(entry["winner"])
        check_int("a winner's tokens", entry["winner"]["tokens"], 1, MAX_TOKENS)


def _check_candidate(candidate: dict[str, Any]) -> None:
    check_choice("a variant", candidate["variant"], VARIANTS)
    for stage, tunables in candidate["tunables"].items():
        check_choice("a stage", stage, STAGES)
        VARIANTS[candidate["variant"]].check_tunables(tunables)


def writable_tuning_path(capabilities: Capabilities) -> Path:
    path = tuning_path(capabilities)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return check_writable(path)
    except OSError as error:
        raise type(error)(f"The tuning cannot be stored; set XDG_DATA_HOME to a folder of yours ({error})") from None


def write_tuning(capabilities: Capabilities, key: str, entry: dict[str, Any]) -> None:
    global _write_count
    path = writable_tuning_path(capabilities)
    with FileLock(path.with_suffix(".lock")):  # another notebook may be tuning another shape
        stored = {
            "format_version": FORMAT_VERSION,
            "device": capabilities.name,
            "driver": capabilities.driver,
            "shader_hash": shader_hash(),
            "shapes": read_tuning(capabilities) | {key: entry},
        }
        replace_file(path, json.dumps(stored, indent=1))
    _write_count += 1
