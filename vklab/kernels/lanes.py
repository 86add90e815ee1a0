"""Subgroups of any size on any device: the Python side of shaders/include/lanes.glsl."""

from dataclasses import dataclass

from vklab.arguments import check_choice, check_int
from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities

SUBGROUP_SIZES = (4, 8, 16, 32, 64, 128)
MODES = ("native", "clustered", "emulated")  # the shaders number these by position


@dataclass(frozen=True)
class Lanes:
    size: int  # what the shader sees
    hardware: int  # what the device runs

    @property
    def mode(self) -> str:
        return "native" if self.size == self.hardware else "clustered" if self.size < self.hardware else "emulated"

    @property
    def define(self) -> tuple[str, int]:
        return "LANES_MODE", MODES.index(self.mode)

    def constants(self, workgroup: int) -> dict[str, int]:
        """What include/lanes.glsl declares, for a workgroup of at least this size."""
        return {"WORKGROUP": self.workgroup(workgroup), "LANES": self.size, "HARDWARE_LANES": self.hardware}

    def workgroup(self, wanted: int) -> int:
        """A workgroup holds at least one whole subgroup."""
        return max(wanted, self.size, self.hardware)


def choose_lanes(capabilities: Capabilities, subgroup_size: int | None = None) -> Lanes:
    if subgroup_size is None:
        return Lanes(capabilities.subgroup_size, capabilities.subgroup_size)
    size = check_int("subgroup_size", subgroup_size, SUBGROUP_SIZES[0], SUBGROUP_SIZES[-1])
    check_choice("subgroup_size", size, SUBGROUP_SIZES)
    sizes = capabilities.native_subgroup_sizes
    lanes = Lanes(size, min(max(size, sizes[0]), sizes[-1]))
    if lanes.mode == "clustered" and not capabilities.subgroup_clustered:
        raise Unsupported(f"subgroups of {size} need clustered operations, which {capabilities.name} lacks")
    return lanes


def possible_sizes(capabilities: Capabilities) -> list[int]:
    narrowest = 0 if capabilities.subgroup_clustered else capabilities.native_subgroup_sizes[0]
    return [size for size in SUBGROUP_SIZES if size >= narrowest]
