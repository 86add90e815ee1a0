"""SPIR-V, specialized and compiled for one device."""

import math
import struct
from typing import Any

import numpy as np

from vklab.errors import Unsupported
from vklab.gpu.binding import create, own, vk
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.reflection import reflect

PUSH_BYTES = 128  # what every device offers
_REQUIRE_FULL_SUBGROUPS = 0x2
_CAPTURE_STATISTICS, CAPTURE_CODE = 0x40, 0x80


def pack(name: str, code: str, value: Any) -> bytes:
    """A constant's value, in the type that the shader declares."""
    try:
        return struct.pack(
            f"<{code}", *(value if len(code) > 1 else [int(value) if type(value) is np.bool_ else value])
        )
    except (struct.error, TypeError, OverflowError):
        kind = f"{len(code)} × {np.dtype(code[0])}" if len(code) > 1 else np.dtype(code)
        raise ValueError(f"the shader declares {name} as {kind}, which {value!r} is not") from None


class Pipeline:
    """`constants` are the names and packed values of specialization constants."""

    def __init__(
        self,
        device: LogicalDevice,
        spirv: bytes,
        constants: tuple[tuple[str, bytes], ...],
        subgroup_size: int | None,
        *,
        flags: int = 0,
    ) -> None:
        self.constants, self.subgroup_size, self._flags = constants, subgroup_size, flags
        self._device, self.spirv, self.interface = device, spirv, reflect(spirv)
        packed = {name: pack(name, "I", size) for name, size in self.interface.workgroup if name} | dict(constants)
        self.workgroup = tuple(
            int.from_bytes(packed[name], "little") if name else size for name, size in self.interface.workgroup
        )
        limits, invocations, asked_size = device.capabilities, math.prod(self.workgroup), subgroup_size
        if len(limits.native_subgroup_sizes) == 1 and invocations > limits.largest_workgroup(subgroup_size):
            asked_size = None  # it gets that size anyway
        if not 0 < invocations <= (limit := limits.largest_workgroup(asked_size)):
            raise Unsupported(f"A workgroup of {self.workgroup} must have from 1 to {limit} invocations.")
        compute, storage = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        bindings = [
            vk.VkDescriptorSetLayoutBinding(binding=slot, descriptorType=storage, descriptorCount=1, stageFlags=compute)
            for slot in self.interface.blocks_by_binding()
        ]
        self.set_layout = create(self, device.handle, "DescriptorSetLayout", pBindings=bindings)
        pushed = vk.VkPushConstantRange(stageFlags=compute, size=PUSH_BYTES)
        self.layout = create(
            self, device.handle, "PipelineLayout", pSetLayouts=[self.set_layout], pPushConstantRanges=[pushed]
        )
        module = create(self, device.handle, "ShaderModule", codeSize=len(spirv), pCode=spirv)

        data = b"".join(value.ljust(8) for value in packed.values())
        data_pointer = vk.ffi.from_buffer(data)
        entries = [
            vk.VkSpecializationMapEntry(constantID=self.interface.constants[name][0], offset=8 * index, size=len(value))
            for index, (name, value) in enumerate(packed.items())
        ]
        specialization = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=len(data), pData=data_pointer)
        required_size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup_size)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=required_size if asked_size and limits.size_control else None,
            flags=_REQUIRE_FULL_SUBGROUPS if subgroup_size and self.workgroup[0] % subgroup_size == 0 else 0,
            stage=compute,
            module=module,
            pName="main",
            pSpecializationInfo=specialization,
        )
        description = vk.VkComputePipelineCreateInfo(
            flags=_CAPTURE_STATISTICS | flags if device.has_statistics else 0, stage=stage, layout=self.layout
        )
        created = vk.vkCreateComputePipelines(device.handle, vk.VK_NULL_HANDLE, 1, [description], None)
        self.handle = own(self, device.handle, "Pipeline", created[0])

    def statistics(self) -> dict[str, int]:
        """What the driver tells of the compiled code, such as its register count. Empty if it tells nothing."""
        return statistics_of(self._device.handle, self.handle) if self._device.has_statistics else {}

    def machine_code(self) -> str:
        """Empty if the driver does not show it. Keeping the text takes time, so it may need a second compilation."""
        if not self._device.has_statistics:
            return ""
        if self._flags & CAPTURE_CODE:
            return machine_code_of(self._device.handle, self.handle)
        return Pipeline(self._device, self.spirv, self.constants, self.subgroup_size, flags=CAPTURE_CODE).machine_code()


# Each driver has its own names: NVIDIA's, RADV's, and those of Mesa's Intel driver.
_FIGURES = {
    "registers": ("Register Count", "VGPRs", "Max live registers"),
    "spills": ("Local Memory Size", "Spilled VGPRs", "Spills", "Spill Count"),
    "shared_bytes": ("Shared Memory Size", "LDS size", "Workgroup Memory Size"),
    "occupancy": ("Subgroups per SIMD",),
    "instructions": ("Instructions", "Instruction Count"),
}


def _ask(device: Any, pipeline: Any, what: str, struct_type: int) -> tuple[Any, Any]:
    """The entries, and a function that fetches them again. There are none if the device lacks the extension."""
    name = f"vkGetPipelineExecutable{what}sKHR"  # the binding's own wrappers leave sType unset
    device = vk.ffi.cast("VkDevice", device)
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))
    if not query:
        return [], lambda: None
    executable = vk.VkPipelineExecutableInfoKHR(pipeline=vk.ffi.cast("VkPipeline", pipeline))
    count = vk.ffi.new("uint32_t*")
    query(device, vk.ffi.addressof(executable), count, vk.ffi.NULL)
    entries = vk.ffi.new(f"VkPipelineExecutable{what}KHR[]", [{"sType": struct_type}] * count[0])

    def fetch() -> None:
        query(device, vk.ffi.addressof(executable), count, entries)

    fetch()
    return entries, fetch


def statistics_of(device: Any, pipeline: Any) -> dict[str, int]:
    """By the driver's own names. The pipeline must have been created to capture them."""
    entries, _ = _ask(device, pipeline, "Statistic", vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR)
    integers = (1, 2)  # VkPipelineExecutableStatisticFormatKHR
    return {vk.ffi.string(entry.name).decode(): entry.value.u64 for entry in entries if entry.format in integers}


def resources(found: dict[str, int]) -> dict[str, int | None]:
    """The figures under one name for all drivers, from `statistics`. NVIDIA's driver leaves rubbish above bit 32."""
    return {
        figure: next((found[name] & 0xFFFFFFFF for name in names if name in found), None)
        for figure, names in _FIGURES.items()
    }


def machine_code_of(device: Any, pipeline: Any) -> str:
    """The last text that the driver kept, or nothing. The pipeline must have been created to capture it."""
    struct_type = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
    entries, fetch = _ask(device, pipeline, "InternalRepresentation", struct_type)
    if not (texts := [entry for entry in entries if entry.isText and entry.dataSize]):
        return ""
    texts[-1].pData = text = vk.ffi.new("char[]", texts[-1].dataSize)
    fetch()
    return vk.ffi.string(text).decode(errors="replace")
