"""SPIR-V, specialized and compiled for one device."""

import struct
from typing import TYPE_CHECKING

from vklab.gpu.binding import create, own, vk
from vklab.gpu.reflection import reflect

if TYPE_CHECKING:
    from vklab.gpu.device import Device

PUSH_BYTES = 128  # what every device offers
_REQUIRE_FULL_SUBGROUPS = 0x2
_CAPTURE_STATISTICS = 0x40


class Pipeline:
    """`constants` are (name, value) pairs; the one named WORKGROUP is also the workgroup's size."""

    def __init__(
        self, device: "Device", spirv: bytes, constants: tuple[tuple[str, float], ...], subgroup_size: int | None
    ) -> None:
        self._device, self.interface = device, reflect(spirv)
        compute, storage = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        bindings = [
            vk.VkDescriptorSetLayoutBinding(binding=slot, descriptorType=storage, descriptorCount=1, stageFlags=compute)
            for slot in {slot for slot, _ in self.interface.buffers.values()}
        ]
        self.set_layout = create(self, device.handle, "DescriptorSetLayout", pBindings=bindings)
        pushed = vk.VkPushConstantRange(stageFlags=compute, size=PUSH_BYTES)
        self.layout = create(
            self, device.handle, "PipelineLayout", pSetLayouts=[self.set_layout], pPushConstantRanges=[pushed]
        )
        module = create(self, device.handle, "ShaderModule", codeSize=len(spirv), pCode=spirv)

        declared = self.interface.constants
        data = b"".join(struct.pack(declared[name][1], value) for name, value in constants)
        data_pointer = vk.ffi.from_buffer(data)
        entries = [
            vk.VkSpecializationMapEntry(constantID=declared[name][0], offset=4 * index, size=4)
            for index, (name, _) in enumerate(constants)
        ]
        specialization = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=len(data), pData=data_pointer)
        required_size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup_size)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=required_size if subgroup_size and device.capabilities.size_control else None,
            flags=_REQUIRE_FULL_SUBGROUPS if subgroup_size else 0,
            stage=compute,
            module=module,
            pName="main",
            pSpecializationInfo=specialization,
        )
        description = vk.VkComputePipelineCreateInfo(
            flags=_CAPTURE_STATISTICS if device.has_statistics else 0, stage=stage, layout=self.layout
        )
        created = vk.vkCreateComputePipelines(device.handle, vk.VK_NULL_HANDLE, 1, [description], None)
        self.handle = own(self, device.handle, "Pipeline", created[0])

    def statistics(self) -> dict[str, int]:
        """What the driver tells of the compiled code, such as its register count. Empty if it tells nothing."""
        if not self._device.has_statistics:
            return {}
        name = "vkGetPipelineExecutableStatisticsKHR"  # the binding's own wrapper leaves sType unset
        query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(self._device.handle, name.encode()))
        executable, count = vk.VkPipelineExecutableInfoKHR(pipeline=self.handle), vk.ffi.new("uint32_t*")
        query(self._device.handle, vk.ffi.addressof(executable), count, vk.ffi.NULL)
        blank = {"sType": vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
        found = vk.ffi.new("VkPipelineExecutableStatisticKHR[]", [blank] * count[0])
        query(self._device.handle, vk.ffi.addressof(executable), count, found)
        integers = (1, 2)  # VkPipelineExecutableStatisticFormatKHR
        return {vk.ffi.string(entry.name).decode(): entry.value.u64 for entry in found if entry.format in integers}
