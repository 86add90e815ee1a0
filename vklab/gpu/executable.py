"""What the driver tells of a compiled pipeline. It takes bare handles, so that ggml's pipelines can be asked too."""

from typing import Any

from vklab.gpu.binding import vk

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


def statistics(device: Any, pipeline: Any) -> dict[str, int]:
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


def machine_code(device: Any, pipeline: Any) -> str:
    """The last text that the driver kept, or nothing. The pipeline must have been created to capture it."""
    struct_type = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
    entries, fetch = _ask(device, pipeline, "InternalRepresentation", struct_type)
    if not (texts := [entry for entry in entries if entry.isText and entry.dataSize]):
        return ""
    texts[-1].pData = text = vk.ffi.new("char[]", texts[-1].dataSize)
    fetch()
    return vk.ffi.string(text).decode(errors="replace")
