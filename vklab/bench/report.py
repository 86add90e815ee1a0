"""What became of a shader in a child process, and a script that makes it happen again."""

import hashlib
import pickletools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pprint import pformat
from typing import Any

import cloudpickle
import numpy as np

from vklab.bench.child import Trace
from vklab.bench.child_main import phase, tell
from vklab.bench.point import Point
from vklab.gpu.adapters import validation_listeners
from vklab.gpu.device import Device, open_device
from vklab.kernels.standalone import Variant
from vklab.kernels.variant import BaseVariant
from vklab.paths import cache_folder

PHASES = ("compile", "pipeline creation", "run")
_SCRIPT = """\
import pickle

import vklab
from vklab import MoESpec
from vklab.gpu.shader import Edit, Source
from vklab.kernels.names import named
{imports}

device = vklab.open_device({device!r}, validate=True)
{definitions}
row = {call}
print(row.reason or "No fault.")
raise SystemExit(row.status in ("wrong", "failed", "fail"))
"""


def watched_device(index: int, validate: bool) -> Device:
    """In a child process: the device, telling the parent of its phases and of the validation layer's messages."""
    device = open_device(index, validate=validate)
    device.phase = phase
    validation_listeners.append(tell)
    return device


@dataclass(frozen=True)
class Report:
    """A `fault` comes with `to_reproduce`: the path of a script or, if that could not be saved, its text."""

    trace: Trace
    validated: bool
    fault: str = ""
    to_reproduce: str = ""

    @property
    def times(self) -> str:
        parts = []
        for name in PHASES:
            if name in self.trace.seconds:
                parts.append(f"{name} {self.trace.seconds[name]:.2f} s")
            else:
                parts.append(f"{name} -")
        return ", ".join(parts)

    def details(self) -> dict[str, str]:
        return {
            "phase": self.trace.phase or "before any shader was compiled",
            "times": self.times,
            "validation": self._validation(),
            "to reproduce": self.to_reproduce,
        }

    def _validation(self) -> str:
        messages = self.trace.messages
        if messages and messages[0] in self.fault:
            return "see above"
        if not self.validated:
            return "off"
        return "\n".join(messages) or "no messages"

    def __str__(self) -> str:
        if not self.fault:
            return f"No fault; {self.times}"
        return "\n".join([self.fault, *(f"  {label}: {text}" for label, text in self.details().items())])


def script_for(point: Point, device: Device) -> str:
    """A script that measures the point again. A real layer's weights are not in it: it takes random ones."""
    policy = point.policy
    variants = [(axis, each) for axis, each in (("variant", policy.variant), ("router", policy.router)) if each]
    settings: dict[str, Any] = {
        "op": point.op,
        "seed": point.seed,
        "shared_input": point.shared_input,
        "subgroup_size": policy.subgroup_size,
        "fuse_glu": policy.fuse_glu,
        "tunables": policy.tunables,
        "routing": np.asarray(point.routing).tolist(),
    }
    arguments = [
        repr(point.spec),
        str(point.tokens),
        *(f"{name}={value!r}" for name, value in settings.items()),
        *(f"{axis}={axis}" for axis, _ in variants),
        "engine=OwnEngine(in_child=True)",
        "device=device",
    ]
    call = "vklab.measure(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
    return save_script(device, variants, call, imports=["from vklab.bench.own_engine import OwnEngine"])


def save_script(
    device: Device,
    variants: Sequence[tuple[str, BaseVariant]],
    call: str,
    imports: Sequence[str],
) -> str:
    """Returns the script's path or, if it cannot be saved, its text.

    `call` gives something with a `status` and a `reason`. It may use `device`, what the lines in `imports` bring, and
    the `variants` by the names that come with them.
    """
    definitions = "\n".join(f"{name} = {_definition(variant)}" for name, variant in variants)
    script = _SCRIPT.format(imports="\n".join(imports), device=device.name, definitions=definitions, call=call)
    digest = hashlib.sha256(script.encode()).hexdigest()[:10]
    path = Path(cache_folder(), "reports", f"reproduce_{digest}.py")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script, encoding="utf-8")
    except OSError:
        return script
    return str(path)


def _definition(variant: BaseVariant) -> str:
    """An expression that makes the variant again."""
    if isinstance(variant, Variant):
        grid = pickletools.optimize(cloudpickle.dumps(variant.grid_function))
        options = ", ".join(f"{name}={getattr(variant, name)!r}" for name in ("layout", "operands", "time_limit_s"))
        source = pformat(variant.source, width=120)
        return f"vklab.Variant({variant.name!r}, {source}, pickle.loads({grid!r}), {variant.tunables!r}, {options})"
    if not variant.edit:
        return f"named()[{variant.name!r}]"
    edit = pformat(variant.edit, width=120)
    return f"named()[{variant.original!r}].edited({variant.name!r}, {edit}, {variant.time_limit_s!r})"
