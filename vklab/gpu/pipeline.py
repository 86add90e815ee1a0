"""SPIR-V, specialized and compiled for one device, and what the driver tells of the result."""

import math
import struct
from typing import Any

import numpy as np

from vklab.errors import Unsupported
from vklab.gpu.addresses import with_addresses
from vklab.gpu.binding import create, own, text, vk
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.reflection import PUSH_BYTES, reflect

CAPTURE_CODE = 0x80  # of VkPipelineCreateFlags, like the next
_CAPTURE_STATISTICS = 0x40
_REQUIRE_FULL_SUBGROUPS = 0x2  # of VkPipelineShaderStageCreateFlags
_INTEGER_FORMATS = (1, 2)  # of VkPipelineExecutableStatisticFormatKHR
_CONSTANT_BYTES = 8  # the room for each specialization constant
# Each driver has its own names: NVIDIA's, RADV's, and those of Mesa's Intel driver.
_NAMES_OF_FIGURES = {
    "registers": ("Register Count", "VGPRs", "Max live registers"),
    "spills": ("Local Memory Size", "Spilled VGPRs", "Spills", "Spill Count"),
    "shared_bytes": ("Shared Memory Size", "LDS size", "Workgroup Memory Size"),
    "occupancy": ("Subgroups per SIMD",),
    "instructions": ("Instructions", "Instruction Count"),
}


def pack(name: str, code: str, value: Any) -> bytes:
    """A constant's value, in the type that the shader declares. `code` has a `struct` code for each component."""
    is_vector = len(code) > 1
    if isinstance(value, np.bool_):
        value = bool(value)
    components = value if is_vector else [value]
    try:
        return struct.pack(f"<{code}", *components)
    except (struct.error, TypeError, OverflowError):
        kind = f"{len(code)} × {np.dtype(code[0])}" if is_vector else np.dtype(code)
        raise ValueError(f"the shader declares {name} as {kind}, which {value!r} is not") from None


class Pipeline:
    """A compute pipeline, with its layout.

    Args:
        constants: The name and the packed value of each specialization constant that is given.
        subgroup_size: The size to require, or None to leave it to the driver.
        needs_descriptors: Leave the SPIR-V as it is, even on a device that `passes_addresses`.
        flags: Further VkPipelineCreateFlags, such as CAPTURE_CODE.
    """

    def __init__(
        self,
        device: LogicalDevice,
        spirv: bytes,
        constants: tuple[tuple[str, bytes], ...],
        subgroup_size: int | None,
        needs_descriptors: bool = False,
        *,
        flags: int = 0,
    ) -> None:
        self._device = device
        self._flags = flags
        self.spirv = spirv
        self.constants = constants
        self.subgroup_size = subgroup_size
        self._needs_descriptors = needs_descriptors
        by_address = device.passes_addresses and not needs_descriptors
        self._module, self.interface = with_addresses(spirv) if by_address else (spirv, reflect(spirv))
        # The workgroup's size is a second constant with the same id but a default of its own, so it is always given.
        axes = self.interface.workgroup
        values = {name: pack(name, "I", default) for name, default in axes if name} | dict(constants)
        self.workgroup = tuple(int.from_bytes(values[name], "little") if name else default for name, default in axes)
        required_size = self._size_to_require()
        self._check_workgroup(required_size)
        self._create_layouts()
        self.handle = self._compile(values, required_size)

    def statistics(self) -> dict[str, int]:
        """What the driver tells of the compiled code, such as its register count. Empty if it tells nothing."""
        if not self._device.has_statistics:
            return {}
        return statistics_of(self._device.handle, self.handle)

    def compiled_subgroup_size(self) -> int | None:
        """The size that was required, or else the driver's choice if it tells."""
        if self.subgroup_size or not self._device.has_statistics:
            return self.subgroup_size
        return subgroup_size_of(self._device.handle, self.handle)

    def machine_code(self) -> str:
        """Empty if the driver does not show it. Keeping the text takes time, so it may need a second compilation."""
        if not self._device.has_statistics:
            return ""
        if self._flags & CAPTURE_CODE:
            return machine_code_of(self._device.handle, self.handle)
        arguments = self.spirv, self.constants, self.subgroup_size, self._needs_descriptors
        return Pipeline(self._device, *arguments, flags=CAPTURE_CODE).machine_code()

    def _size_to_require(self) -> int | None:
        limits = self._device.capabilities
        if not limits.size_control:
            return None
        # Requiring a size limits the subgroups in a workgroup. A device with only one size gives that unasked.
        is_too_large = math.prod(self.workgroup) > limits.largest_workgroup(self.subgroup_size)
        if is_too_large and len(limits.native_subgroup_sizes) == 1:
            return None
        return self.subgroup_size

    def _check_workgroup(self, required_size: int | None) -> None:
        limit = self._device.capabilities.largest_workgroup(required_size)
        if not 0 < math.prod(self.workgroup) <= limit:
            raise Unsupported(f"A workgroup of {self.workgroup} must have from 1 to {limit} invocations.")

    def _create_layouts(self) -> None:
        device = self._device.handle
        bindings = [
            vk.VkDescriptorSetLayoutBinding(
                binding=binding,
                descriptorType=vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                descriptorCount=1,
                stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            )
            for binding in self.interface.blocks_by_binding()
        ]
        self.set_layout = create(self, device, "DescriptorSetLayout", pBindings=bindings)
        pushed = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=PUSH_BYTES)
        self.layout = create(
            self, device, "PipelineLayout", pSetLayouts=[self.set_layout], pPushConstantRanges=[pushed]
        )

    def _compile(self, values: dict[str, bytes], required_size: int | None) -> Any:
        device = self._device.handle
        data = vk.ffi.from_buffer(b"".join(value.ljust(_CONSTANT_BYTES) for value in values.values()))
        entries = [
            vk.VkSpecializationMapEntry(
                constantID=self.interface.constants[name].spec_id, offset=_CONSTANT_BYTES * index, size=len(value)
            )
            for index, (name, value) in enumerate(values.items())
        ]
        specialization = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=len(data), pData=data)
        size_request = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=required_size)
        has_full_subgroups = self.subgroup_size and self.workgroup[0] % self.subgroup_size == 0
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=size_request if required_size else None,
            flags=_REQUIRE_FULL_SUBGROUPS if has_full_subgroups else 0,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=create(self, device, "ShaderModule", codeSize=len(self._module), pCode=self._module),
            pName="main",
            pSpecializationInfo=specialization,
        )
        flags = (_CAPTURE_STATISTICS | self._flags) if self._device.has_statistics else 0
        description = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
        created = vk.vkCreateComputePipelines(device, vk.VK_NULL_HANDLE, 1, [description], None)
        return own(self, device, "Pipeline", created[0])


# The rest takes bare handles, so that another library's pipelines can be asked too.


def statistics_of(device: Any, pipeline: Any) -> dict[str, int]:
    """By the driver's own names. The pipeline must have been created to capture them."""
    query = _ExecutableQuery(device, pipeline, "Statistic", vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR)
    return {text(entry.name): entry.value.u64 for entry in query.entries if entry.format in _INTEGER_FORMATS}


def resources(statistics: dict[str, int]) -> dict[str, int | None]:
    """The main figures under one name for all drivers. One that the driver does not give is None."""
    figures: dict[str, int | None] = {}
    for figure, names in _NAMES_OF_FIGURES.items():
        given = [statistics[name] for name in names if name in statistics]
        figures[figure] = given[0] & 0xFFFFFFFF if given else None  # NVIDIA's driver leaves rubbish above bit 32
    return figures


def subgroup_size_of(device: Any, pipeline: Any) -> int | None:
    """The size that the driver compiled for, if it tells."""
    name = "vkGetPipelineExecutablePropertiesKHR"
    device = vk.ffi.cast("VkDevice", device)
    get_properties = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))
    if not get_properties:
        return None
    info = vk.VkPipelineInfoKHR(pipeline=vk.ffi.cast("VkPipeline", pipeline))
    first = vk.VkPipelineExecutablePropertiesKHR()
    get_properties(device, vk.ffi.addressof(info), vk.ffi.new("uint32_t*", 1), vk.ffi.addressof(first))
    return first.subgroupSize or None


def machine_code_of(device: Any, pipeline: Any) -> str:
    """The last text that the driver kept, or nothing. The pipeline must have been created to capture it."""
    struct_type = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
    query = _ExecutableQuery(device, pipeline, "InternalRepresentation", struct_type)
    texts = [entry for entry in query.entries if entry.isText and entry.dataSize]
    if not texts:
        return ""
    characters = vk.ffi.new("char[]", texts[-1].dataSize)
    texts[-1].pData = characters
    query.fetch()
    return text(characters)


class _ExecutableQuery:
    """A call of vkGetPipelineExecutable<what>sKHR. There are no `entries` if the device lacks the extension."""

    def __init__(self, device: Any, pipeline: Any, what: str, struct_type: int) -> None:
        name = f"vkGetPipelineExecutable{what}sKHR"  # the binding's own wrappers leave sType unset
        self._device = vk.ffi.cast("VkDevice", device)
        self._function = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(self._device, name.encode()))
        self._executable = vk.VkPipelineExecutableInfoKHR(pipeline=vk.ffi.cast("VkPipeline", pipeline))
        self._count = vk.ffi.new("uint32_t*")
        self.entries: Any = []
        if not self._function:
            return
        self._function(self._device, vk.ffi.addressof(self._executable), self._count, vk.ffi.NULL)
        self.entries = vk.ffi.new(f"VkPipelineExecutable{what}KHR[]", self._count[0])
        for entry in self.entries:
            entry.sType = struct_type
        self.fetch()

    def fetch(self) -> None:
        """Fill the entries, and whatever they point to."""
        self._function(self._device, vk.ffi.addressof(self._executable), self._count, self.entries)
