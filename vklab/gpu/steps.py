"""The steps that a program is made of, and the pipelines that its dispatches need."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from vklab.gpu.buffer import Buffer
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.pipeline import Pipeline, pack
from vklab.gpu.reflection import PUSH_BYTES, Interface, reflect
from vklab.gpu.shader import Shader, compile_shader
from vklab.parallel import parallel_map

POISON = 0xFFFFFFFF  # NaN as f32 and as f16, −1 as an id
_KEPT_PIPELINES = 256

_noted_files: list[set[str]] = []  # one for each `noting_shader_files` that is open


@dataclass(frozen=True)
class Dispatch:
    """Run a shader on a `grid` of workgroups: a count, or up to three.

    `values` gives specialization constants, push constants and storage blocks by their names in the GLSL. The shader
    must declare every one of them; from `offered` it takes only those that it declares. A block may be None if the
    shader will not touch it. A buffer given to a push constant is passed by address, for reading.

    A shader with the push constant `first_workgroup` may have more workgroups along x than the device allows. It is
    then dispatched in pieces. `work` roughly counts the operations of a dispatch that may run for long.
    `needs_descriptors` keeps addresses.py from rewriting the shader.
    """

    stage: str
    shader: Shader
    grid: int | tuple[int, ...]
    values: Mapping[str, Any]
    subgroup_size: int | None = None
    offered: Mapping[str, Any] = field(default_factory=dict)
    work: float = 0
    needs_descriptors: bool = False

    @property
    def counts(self) -> tuple[int, ...]:
        """The workgroups along x, y and z."""
        given = self.grid if isinstance(self.grid, tuple) else (self.grid,)
        return (*given, 1, 1)[:3]

    def arguments(self, interface: Interface) -> dict[str, Any]:
        """The values for a shader with this interface. A constant that has none keeps its default."""
        declared = interface.names
        unknown = sorted(self.values.keys() - declared)
        if unknown:
            raise ValueError(
                f"{self.shader.title} does not declare {', '.join(unknown)}; "
                f"it declares {', '.join(sorted(declared)) or 'nothing'}"
            )
        given = {name: value for name, value in {**self.offered, **self.values}.items() if name in declared}
        missing = sorted(declared - {*interface.constants, *given, "first_workgroup"})
        if missing:
            raise ValueError(f"{self.shader.title} declares {', '.join(missing)}, for which there is no value")
        for names in interface.blocks_by_binding().values():
            check_one_value(names, given)
        return given


def check_one_value(blocks: Sequence[str], values: Mapping[str, Any]) -> None:
    """Blocks on one binding get one buffer, so a second value would take the place of the first."""
    if any(values[name] is not values[blocks[0]] for name in blocks):
        raise ValueError(
            f"{' and '.join(blocks)} have the same binding, but different arrays. Give each a binding of its own"
        )


@dataclass(frozen=True)
class Fill:
    """Set every 32-bit word of `target`."""

    target: Buffer
    word: int = POISON


@dataclass(frozen=True)
class Copy:
    """Copy as many bytes as the smaller of the two has."""

    source: Buffer
    target: Buffer


@dataclass(frozen=True)
class Timestamp:
    """Note the time at which every earlier step has finished."""


@dataclass(frozen=True)
class Barrier:
    """Make the next step wait for all earlier ones, even if it shares no buffer with them."""


Step = Dispatch | Fill | Copy | Timestamp | Barrier


def push_constants(interface: Interface, arguments: Mapping[str, Any]) -> bytes:
    """The block of push constants, as the shader lays it out."""
    data = bytearray(PUSH_BYTES)
    for name, (offset, code) in interface.pushed.items():
        value = arguments[name]
        if isinstance(value, Buffer) and code == "Q":
            value = value.address
        packed = pack(name, code, value)
        if offset + len(packed) > PUSH_BYTES:
            raise ValueError(f"the push constant {name} lies past the limit of {PUSH_BYTES} bytes")
        data[offset : offset + len(packed)] = packed
    for name, offset in interface.addresses.items():
        if arguments[name]:
            struct.pack_into("Q", data, offset, arguments[name].address)
    return bytes(data)


def recipe(step: Dispatch, spirv: bytes) -> tuple[Any, ...]:
    """All that the driver is given to compile: the arguments of `Pipeline`."""
    interface = reflect(spirv)
    given = step.arguments(interface)
    constants = [
        (name, pack(name, code, given[name])) for name, (_, code) in interface.constants.items() if name in given
    ]
    return spirv, tuple(constants), step.subgroup_size, step.needs_descriptors


def pipeline_cache(device: LogicalDevice) -> Callable[[tuple[Any, ...]], Pipeline]:
    """From a recipe to its pipeline. The device keeps the latest, and shares them with its views."""
    if "pipelines" not in device.cache:
        device.cache["pipelines"] = lru_cache(_KEPT_PIPELINES)(lambda each: Pipeline(device, *each))
    return device.cache["pipelines"]


def build_pipelines(device: LogicalDevice, dispatches: Sequence[Dispatch]) -> list[Pipeline]:
    """The pipeline of each dispatch. New ones are compiled side by side."""
    if not dispatches:
        return []
    shaders = list({step.shader for step in dispatches})
    note_shaders(shaders)
    with device.phase("compile"):
        spirv = dict(zip(shaders, parallel_map(compile_shader, shaders), strict=True))
    recipes = [recipe(step, spirv[step.shader]) for step in dispatches]
    distinct = list(set(recipes))
    with device.phase("pipeline creation"):
        built = dict(zip(distinct, parallel_map(pipeline_cache(device), distinct), strict=True))
    return [built[each] for each in recipes]


def note_shaders(shaders: Sequence[Shader]) -> None:
    """Tell every open `noting_shader_files` of these."""
    for files in _noted_files:
        files.update(file for shader in shaders for file in shader.files())


@contextmanager
def noting_shader_files() -> Iterator[set[str]]:
    """Collect the files of the shaders that this process makes programs of. A child's need `note_shaders`."""
    files: set[str] = set()
    _noted_files.append(files)
    try:
        yield files
    finally:
        _noted_files.pop()
