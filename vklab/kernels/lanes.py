"""Subgroups of any size on any device: the Python side of shaders/include/lanes.glsl."""

from dataclasses import dataclass, field

from vklab.arguments import check_choice, check_int
from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities

SUBGROUP_SIZES = (4, 8, 16, 32, 64, 128)
MODES = ("native", "clustered", "emulated")  # the shaders number these by position


@dataclass(frozen=True)
class Lanes:
    size: int  # what the shader sees
    hardware: int  # what the device runs
    asked: bool = field(default=True, compare=False)  # otherwise a kernel may take a size that suits it better

    @property
    def mode(self) -> str:
        return "native" if self.size == self.hardware else "clustered" if self.size < self.hardware else "emulated"

    @property
    def define(self) -> tuple[str, int]:
        return "LANES_MODE", MODES.index(self.mode)

    def constants(self, workgroup: int) -> dict[str, int]:
        """What include/lanes.glsl declares, for a workgroup of at least this size."""
        return {"WORKGROUP": self.workgroup(workgroup), "LANES": self.size, "HARDWARE_LANES": self.hardware}

    def registers(self, limits: Capabilities) -> int:
        """The 32-bit values that a lane can hold before the compiler spills or, on GCN, a SIMD holds one subgroup."""
        if limits.vendor == "intel":
            return 128 * limits.min_subgroup_size // self.hardware
        return 128 if limits.vendor == "amd" and limits.min_subgroup_size == 64 else 256

    def workgroup(self, wanted: int) -> int:
        """A workgroup holds at least one whole subgroup."""
        return max(wanted, self.size, self.hardware)


def reconvergence(capabilities: Capabilities) -> dict[str, bool]:
    """The defines of include/idle_teams.glsl.

    NVIDIA's driver reconverges without being asked, and the H100's tiles were tuned on shaders that do not ask.
    """
    return {"RECONVERGES": capabilities.reconverges, "ASKS_TO_RECONVERGE": capabilities.vendor != "nvidia"}


def usual_size(capabilities: Capabilities, on_tiles: bool = False) -> int:
    """On Intel a subgroup has the same registers at any size, so the fewer its lanes, the more each can hold."""
    if capabilities.vendor != "intel":
        return capabilities.subgroup_size
    sizes = capabilities.native_subgroup_sizes
    return 16 if 16 in sizes and not on_tiles else sizes[0]


def check_subgroup_size(subgroup_size: int | None) -> int | None:
    if subgroup_size is None:
        return None
    size = check_int("subgroup_size", subgroup_size, SUBGROUP_SIZES[0], SUBGROUP_SIZES[-1])
    check_choice("subgroup_size", size, SUBGROUP_SIZES)
    return size


def choose_lanes(capabilities: Capabilities, subgroup_size: int | None = None, on_tiles: bool = False) -> Lanes:
    if subgroup_size is None:
        return Lanes(size := usual_size(capabilities, on_tiles), size, asked=False)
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
