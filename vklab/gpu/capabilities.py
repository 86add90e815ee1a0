"""What a device can do, as plain data: a plan for any device can be made on any other."""

from dataclasses import dataclass

MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Capabilities:
    """A device's limits and features. The defaults describe a modest GPU without matrix units."""

    name: str
    driver: str = ""
    kind: str = "discrete"  # or "integrated", "virtual", "cpu", "other"
    subgroup_size: int = 32  # when a pipeline asks for none
    min_subgroup_size: int = 32
    max_subgroup_size: int = 32
    size_control: bool = True  # a pipeline may ask for any size in that range
    subgroup_ballot: bool = True
    subgroup_clustered: bool = True
    subnormal_halves: bool = True  # a shader may ask for subnormal f16 numbers to be kept
    matrix_shapes: tuple[tuple[int, int, int], ...] = ()  # (M, N, K) of f16 cooperative matrices with f32 sums
    fragment_order: tuple[int, ...] = ()  # where the elements of 16×8×16 matrices lie, if known: see fragments.py
    compute_units: int = 32  # a guess where the driver does not say
    shared_bytes: int = 32_768
    max_invocations: int = 1024
    max_subgroups: int = 1024  # in a workgroup, if its pipeline asks for a subgroup size
    max_workgroups: int = 65_535  # along x
    max_workgroups_yz: int = 65_535
    max_loop_turns: int = 1 << 62  # of all an invocation's loops together
    max_binding_bytes: int = 4 * GIB - 1
    max_allocation_bytes: int = 2 * GIB
    memory_bytes: int = 8 * GIB
    timestamp_ns: float = 1.0  # 0 without timestamps
    timestamp_bits: int = 64  # after these, the clock starts again from 0
    vendor: str = ""  # "amd", "intel", "nvidia" or "apple", if it is one of them
    mixed_dots: bool = False  # dot products of signed with unsigned bytes are fast: on AMD, from RDNA3 on
    truncates_halves: bool = False  # packHalf2x16 may round towards zero
    reconverges: bool = True  # a subgroup's lanes meet again after a branch, even if other subgroups have left
    half_arithmetic: bool = False  # shaders may compute in f16
    byte_matrix_shapes: tuple[tuple[int, int, int], ...] = ()  # as matrix_shapes, for int8 with 32-bit sums
    why_no_matrices: str = "the device has no f16 cooperative matrices"  # applies while matrix_shapes is empty

    @property
    def native_subgroup_sizes(self) -> tuple[int, ...]:
        """The sizes that the hardware runs, narrowest first."""
        if not self.size_control:
            return (self.subgroup_size,)
        sizes = (1, 2, 4, 8, 16, 32, 64, 128)
        return tuple(size for size in sizes if self.min_subgroup_size <= size <= self.max_subgroup_size)

    def largest_workgroup(self, subgroup_size: int | None) -> int:
        """The most invocations for a pipeline that asks for this subgroup size, or for none."""
        if not (subgroup_size and self.size_control):
            return self.max_invocations
        return min(self.max_invocations, self.max_subgroups * subgroup_size)

    @property
    def on_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_lavapipe(self) -> bool:
        return self.name.startswith("llvmpipe")

    @property
    def sinks_loads(self) -> bool:
        """Whether the compiler delays loads to save registers. shaders/include/common.glsl has the remedy."""
        return self.vendor == "nvidia"

    @property
    def prefers_addresses(self) -> bool:
        """Whether a block is quicker to reach by address than through a descriptor: see addresses.py."""
        return self.vendor == "nvidia"

    @property
    def label(self) -> str:
        """The name to print beside a figure."""
        if self.is_lavapipe:
            return f"lavapipe, on the CPU: {self.name}"
        return f"{self.name}, on the CPU" if self.on_cpu else self.name
