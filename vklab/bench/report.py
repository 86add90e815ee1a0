"""What became of a shader in a child process, and a script that makes it happen again."""

import hashlib
import pickletools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pprint import pformat
from typing import Any

import cloudpickle
import numpy as np

from vklab.bench import child
from vklab.bench.child import Trace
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
from vklab.bench.own_engine import OwnEngine
from vklab.gpu.shader import Edit
from vklab.gpu.shader import Source
from vklab.kernels.names import named
from vklab.workbench.check import run_alone

device = vklab.open_device({device!r}, validate=True)
{definitions}row = {call}
print(row["reason"] or "No fault.")
raise SystemExit(row["status"] in ("wrong", "failed", "fail"))
"""


def watched_device(index: int, validate: bool) -> Device:
    """In a child process: the device, telling the parent of its phases and of the validation layer's messages."""
    device = open_device(index, validate=validate)
    device.phase = child.phase
    validation_listeners.append(child.tell)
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
        seconds = self.trace.seconds
        return ", ".join(f"{phase} {f'{seconds[phase]:.2f} s' if phase in seconds else '-'}" for phase in PHASES)

    def details(self) -> dict[str, str]:
        messages = self.trace.messages
        said = "\n".join(messages) or "no messages" if self.validated else "off"
        return {
            "phase": self.trace.phase or "before any shader was compiled",
            "times": self.times,
            "validation": "see above" if messages and messages[0] in self.fault else said,
            "to reproduce": self.to_reproduce,
        }

    def __str__(self) -> str:
        if not self.fault:
            return f"No fault; {self.times}"
        return "\n".join([self.fault, *(f"  {label}: {text}" for label, text in self.details().items())])


def _definition(variant: BaseVariant) -> str:
    if isinstance(variant, Variant):
        grid = pickletools.optimize(cloudpickle.dumps(variant.grid_function))
        options = ", ".join(f"{name}={getattr(variant, name)!r}" for name in ("layout", "operands", "time_limit_s"))
        source = pformat(variant.source, width=120)
        return f"vklab.Variant({variant.name!r}, {source}, pickle.loads({grid!r}), {variant.tunables!r}, {options})"
    edited = f".edited({variant.name!r}, {pformat(variant.edit, width=120)}, {variant.time_limit_s!r})"
    return f"named()[{variant.original or variant.name!r}]" + edited * bool(variant.edit)


def save_script(device: Device, variants: Sequence[tuple[str, BaseVariant]], call: str) -> str:
    """`call` gives a row. It may use `device`, and the `variants` by the names that come with them."""
    definitions = "".join(f"{name} = {_definition(variant)}\n" for name, variant in variants)
    script = _SCRIPT.format(device=device.name, definitions=definitions, call=call)
    path = Path(cache_folder(), "reports", f"reproduce_{hashlib.sha256(script.encode()).hexdigest()[:10]}.py")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script, encoding="utf-8")
        return str(path)
    return script


def script_for(point: Point, device: Device) -> str:
    """A real layer's weights are not in it: it takes random ones."""
    policy = point.policy
    variants = [(name, each) for name, each in (("variant", policy.variant), ("router", policy.router)) if each]
    settings: dict[str, Any] = {name: getattr(point, name) for name in ("op", "seed", "shared_input")}
    settings |= {name: getattr(policy, name) for name in ("subgroup_size", "fuse_glu", "tunables")}
    settings["routing"] = np.asarray(point.routing).tolist()
    arguments = [repr(point.spec), str(point.tokens), *(f"{name}={value!r}" for name, value in settings.items())]
    arguments += [*(f"{name}={name}" for name, _ in variants), "engine=OwnEngine(in_child=True)", "device=device"]
    return save_script(device, variants, "vklab.measure(\n    " + ",\n    ".join(arguments) + ",\n)")
