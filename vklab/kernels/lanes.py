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
        if self.size == self.hardware:
            return "native"
        return "clustered" if self.size < self.hardware else "emulated"

    @property
    def define(self) -> tuple[str, int]:
        return "LANES_MODE", MODES.index(self.mode)

    def workgroup(self, wanted: int) -> int:
        """A workgroup holds at least one whole subgroup."""
        return max(wanted, self.size, self.hardware)

    def constants(self, workgroup: int) -> dict[str, int]:
        """What include/lanes.glsl declares, for a workgroup of at least this size."""
        return {"WORKGROUP": self.workgroup(workgroup), "LANES": self.size, "HARDWARE_LANES": self.hardware}

    def registers(self, capabilities: Capabilities) -> int:
        """The 32-bit values that a lane can hold before the compiler spills or, on GCN, a SIMD holds one subgroup."""
        if capabilities.vendor == "intel":
            return 128 * capabilities.min_subgroup_size // self.hardware
        is_gcn = capabilities.vendor == "amd" and capabilities.min_subgroup_size == 64
        return 128 if is_gcn else 256


def reconvergence(capabilities: Capabilities) -> dict[str, bool]:
    """The defines of include/idle_teams.glsl.

    NVIDIA's driver reconverges without being asked, and the H100's tiles were tuned on shaders that do not ask.
    """
    return {"RECONVERGES": capabilities.reconverges, "ASKS_TO_RECONVERGE": capabilities.vendor != "nvidia"}


def usual_size(capabilities: Capabilities, on_tiles: bool = False) -> int:
    """The subgroup size that a kernel gets when none is asked for."""
    if capabilities.vendor != "intel":
        return capabilities.subgroup_size
    # On Intel a subgroup has the same registers at any size, so the fewer its lanes, the more each can hold.
    sizes = capabilities.native_subgroup_sizes
    return 16 if 16 in sizes and not on_tiles else min(sizes)


def check_subgroup_size(subgroup_size: int | None) -> int | None:
    if subgroup_size is None:
        return None
    size = check_int("subgroup_size", subgroup_size, min(SUBGROUP_SIZES), max(SUBGROUP_SIZES))
    check_choice("subgroup_size", size, SUBGROUP_SIZES)
    return size


def choose_lanes(capabilities: Capabilities, subgroup_size: int | None = None, on_tiles: bool = False) -> Lanes:
    """The size that is asked for, on the device's nearest size; or else the usual one."""
    size = check_subgroup_size(subgroup_size)
    if size is None:
        size = usual_size(capabilities, on_tiles)
        return Lanes(size, size, asked=False)
    native_sizes = capabilities.native_subgroup_sizes
    lanes = Lanes(size, hardware=min(max(size, native_sizes[0]), native_sizes[-1]))
    if lanes.mode == "clustered" and not capabilities.subgroup_clustered:
        raise Unsupported(f"subgroups of {size} need clustered operations, which {capabilities.name} lacks")
    return lanes


def possible_sizes(capabilities: Capabilities) -> list[int]:
    """Those that `choose_lanes` takes on this device."""
    narrowest = 0 if capabilities.subgroup_clustered else capabilities.native_subgroup_sizes[0]
    return [size for size in SUBGROUP_SIZES if size >= narrowest]
