"""Record each target's capabilities, and what its compiler makes of our kernels and of ggml's. See docs/cards.md."""

import json
from contextlib import suppress
from dataclasses import fields, replace

import vklab
from vklab.bench.targets import CAPABILITIES_FILE, TARGETS
from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import Capabilities


class Describer:
    def __init__(self, index: int) -> None:
        self.index = index

    def capabilities(self) -> Capabilities:
        return adapters()[self.index].capabilities


def record_capabilities() -> None:
    """The H100's entry stays as it is, unless this machine has one."""
    stored, devices = json.loads(CAPABILITIES_FILE.read_text(encoding="utf-8")), {}
    for key, target in TARGETS.items():
        with target.child(Describer) as child:
            devices[key] = replace(child.call("capabilities"), name=target.name)
    for key in ("lavapipe", "h100"):
        with suppress(ValueError):
            devices[key] = vklab.open_device(key).capabilities
    for key, found in devices.items():
        values = {each.name: getattr(found, each.name) for each in fields(found)}
        stored[key] = {name: value for name, value in values.items() if value != getattr(Capabilities, name, None)}
    lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in stored.items()]
    CAPABILITIES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    record_capabilities()
