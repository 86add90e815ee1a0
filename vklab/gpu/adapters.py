"""The Vulkan instance, the physical devices that it finds, and the validation layer's messages."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from vklab.errors import DeviceError, Unsupported
from vklab.gpu.binding import INSTALL_HINT, chain, text, vk
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import glslc, glslc_lacks

VULKAN_1_3 = 1 << 22 | 3 << 12
VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
STATISTICS_EXTENSION = "VK_KHR_pipeline_executable_properties"
RECONVERGENCE_EXTENSION = "VK_KHR_shader_subgroup_uniform_control_flow"
_GLSL_MATRIX_EXTENSION = "GL_KHR_cooperative_matrix"
_PORTABILITY_EXTENSION = "VK_KHR_portability_enumeration"
_VENDORS = {0x1002: "amd", 0x8086: "intel", 0x10DE: "nvidia", 0x106B: "apple"}
_KINDS = ("other", "integrated", "discrete", "virtual", "cpu")  # by VkPhysicalDeviceType
_F16, _F32, _INT8, _INT32, _SUBGROUP_SCOPE = 0, 1, 3, 5, 3  # of VkComponentTypeKHR and VkScopeKHR
_LAYER_SETTINGS = {"validate_sync": True, "syncval_shader_accesses_heuristic": True, "enable_message_limit": False}

validation_messages: list[str] = []  # one list for the process, as the binding allows one callback
validation_listeners: list[Callable[[str], None]] = [validation_messages.append]


@dataclass(frozen=True)
class Adapter:
    """A physical device, not yet opened."""

    handle: Any
    capabilities: Capabilities
    extensions: frozenset[str]
    queue_family: int
    obstacle: str  # why vklab cannot use it; empty if it can


def has_validation_layer() -> bool:
    return any(layer.layerName == VALIDATION_LAYER for layer in vk.vkEnumerateInstanceLayerProperties())


def _on_message(severity: int, kind: int, data: Any, user_data: Any) -> int:
    for listener in validation_listeners:
        listener(text(data.pMessage))
    return 0


def _instance_extensions(layer: str | None) -> set[str]:
    return {entry.extensionName for entry in vk.vkEnumerateInstanceExtensionProperties(layer)}


@cache
def _instance(validate: bool) -> Any:
    application = vk.VkApplicationInfo(pApplicationName="vklab", apiVersion=VULKAN_1_3)
    # The loader hides a driver that is built on another API, such as a Mac's MoltenVK, unless it is asked for.
    extensions = list(_instance_extensions(None) & {_PORTABILITY_EXTENSION})
    flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0
    basics = {"flags": flags, "pApplicationInfo": application}
    if not validate:
        return vk.vkCreateInstance(vk.VkInstanceCreateInfo(ppEnabledExtensionNames=extensions, **basics), None)
    switches = vk.ffi.new("VkBool32[]", list(_LAYER_SETTINGS.values()))
    settings = [
        vk.VkLayerSettingEXT(pLayerName=VALIDATION_LAYER, pSettingName=name, valueCount=1, pValues=switches + index)
        for index, name in enumerate(_LAYER_SETTINGS)
    ]
    layer_settings = vk.VkLayerSettingsCreateInfoEXT(settingCount=len(settings), pSettings=settings)
    synchronization = [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    older_settings = vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=synchronization)
    description = vk.VkInstanceCreateInfo(
        pNext=layer_settings if "VK_EXT_layer_settings" in _instance_extensions(VALIDATION_LAYER) else older_settings,
        ppEnabledLayerNames=[VALIDATION_LAYER],
        ppEnabledExtensionNames=["VK_EXT_debug_utils", *extensions],
        **basics,
    )
    instance = vk.vkCreateInstance(description, None)
    messenger = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=_on_message,
    )
    vk.vkGetInstanceProcAddr(instance, "vkCreateDebugUtilsMessengerEXT")(instance, messenger, None)
    return instance


@cache
def adapters(validate: bool = False) -> tuple[Adapter, ...]:
    instance = _instance(validate)
    try:
        handles = list(vk.vkEnumeratePhysicalDevices(instance))
    except DeviceError:  # drivers are installed, but none has a device
        handles = []
    if not handles:
        raise Unsupported(f"No Vulkan driver found a device. {INSTALL_HINT}")
    return tuple(_describe(instance, handle) for handle in handles)


def _matrix_shapes(instance: Any, handle: Any, operands: int, sums: int) -> tuple[tuple[int, int, int], ...]:
    # The binding's own wrapper leaves sType unset.
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance, name.encode()))
    count = vk.ffi.new("uint32_t*")
    query(handle, count, vk.ffi.NULL)
    blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    found = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    query(handle, count, found)
    wanted = operands, operands, sums, sums, _SUBGROUP_SCOPE, False
    return tuple(
        (each.MSize, each.NSize, each.KSize)
        for each in found
        if (each.AType, each.BType, each.CType, each.ResultType, each.scope, each.saturatingAccumulation) == wanted
    )


def _mesa_major(v12: Any) -> int:
    """Lavapipe 22.3 silently leaves its loops after 65,535 turns, and 26.2 does not. Those between are not trusted."""
    version = re.match(r"Mesa (\d+)", text(v12.driverInfo))
    return int(version[1]) if version else 0


def main_heap(memory: Any) -> int:
    """The index of the largest heap on the device."""
    heaps, local = memory.memoryHeaps, vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT
    return max(range(memory.memoryHeapCount), key=lambda index: (heaps[index].flags & local, heaps[index].size))


def _describe(instance: Any, handle: Any) -> Adapter:
    extensions = frozenset(entry.extensionName for entry in vk.vkEnumerateDeviceExtensionProperties(handle, None))
    basics, v11, v12, v13 = (
        vk.VkPhysicalDeviceProperties2(),
        vk.VkPhysicalDeviceVulkan11Properties(),
        vk.VkPhysicalDeviceVulkan12Properties(),
        vk.VkPhysicalDeviceVulkan13Properties(),
    )
    nvidia, amd = vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV(), vk.VkPhysicalDeviceShaderCoreProperties2AMD()
    vendors = {"VK_NV_shader_sm_builtins": nvidia, "VK_AMD_shader_core_properties2": amd}
    present = [struct for extension, struct in vendors.items() if extension in extensions]
    vk.vkGetPhysicalDeviceProperties2(handle, chain(basics, v11, v12, v13, *present))
    features, f12 = vk.VkPhysicalDeviceFeatures2(), vk.VkPhysicalDeviceVulkan12Features()
    matrix = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()
    flow = vk.VkPhysicalDeviceShaderSubgroupUniformControlFlowFeaturesKHR()
    optional = {MATRIX_EXTENSION: matrix, RECONVERGENCE_EXTENSION: flow}
    present = [struct for extension, struct in optional.items() if extension in extensions]
    vk.vkGetPhysicalDeviceFeatures2(handle, chain(features, f12, *present))
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)
    computing = [index for index, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    family = min(computing, key=lambda index: bool(families[index].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT))

    limits, name = basics.properties.limits, text(basics.properties.deviceName)
    lavapipe = name.startswith("llvmpipe")
    # At other widths lavapipe advertises cooperative matrices, then crashes on them.
    has_matrices = matrix.cooperativeMatrix and f12.shaderFloat16 and not (lavapipe and v11.subgroupSize != 8)
    operations, vendor = v11.subgroupSupportedOperations, _VENDORS.get(basics.properties.vendorID, "")
    capabilities = Capabilities(
        name=name,
        driver=f"{text(v12.driverName)} {text(v12.driverInfo)}",
        kind=_KINDS[basics.properties.deviceType],
        subgroup_size=v11.subgroupSize,
        min_subgroup_size=v13.minSubgroupSize,
        max_subgroup_size=v13.maxSubgroupSize,
        size_control=bool(v13.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT),
        subgroup_ballot=bool(operations & vk.VK_SUBGROUP_FEATURE_BALLOT_BIT),
        subgroup_clustered=bool(operations & vk.VK_SUBGROUP_FEATURE_CLUSTERED_BIT),
        subnormal_halves=bool(v12.shaderDenormPreserveFloat16),
        matrix_shapes=_matrix_shapes(instance, handle, _F16, _F32) if has_matrices else (),
        byte_matrix_shapes=_matrix_shapes(instance, handle, _INT8, _INT32) if has_matrices and f12.shaderInt8 else (),
        half_arithmetic=bool(f12.shaderFloat16),
        compute_units=nvidia.shaderSMCount or amd.activeComputeUnitCount or Capabilities.compute_units,
        shared_bytes=limits.maxComputeSharedMemorySize,
        max_invocations=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        max_subgroups=v13.maxComputeWorkgroupSubgroups,
        max_workgroups=limits.maxComputeWorkGroupCount[0],
        max_workgroups_yz=min(limits.maxComputeWorkGroupCount[1], limits.maxComputeWorkGroupCount[2]),
        max_loop_turns=65_535 if lavapipe and _mesa_major(v12) < 26 else Capabilities.max_loop_turns,
        max_binding_bytes=limits.maxStorageBufferRange,
        max_allocation_bytes=min(v11.maxMemoryAllocationSize, 1 << 32),  # the shaders index with 32 bits
        memory_bytes=memory.memoryHeaps[main_heap(memory)].size,
        timestamp_ns=limits.timestampPeriod if families[family].timestampValidBits else 0,
        timestamp_bits=families[family].timestampValidBits,
        vendor=vendor,
        mixed_dots=bool(v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
        truncates_halves=vendor != "nvidia",  # Vulkan allows either, and only NVIDIA's is known to round to nearest
        reconverges=bool(flow.shaderSubgroupUniformControlFlow),
    )
    obstacle = ""
    if basics.properties.apiVersion < VULKAN_1_3:
        obstacle = "its driver is older than Vulkan 1.3; update it"
    elif ~operations & (vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT):
        obstacle = "it lacks subgroup arithmetic or shuffles"
    elif lavapipe and v11.subgroupSize > 16:
        obstacle = (
            "its subgroup operations are silently wrong above 16 lanes; set LP_NATIVE_VECTOR_WIDTH to 512 or less"
        )
    return Adapter(handle, _within_compiler(capabilities), extensions, family, obstacle)


def _within_compiler(capabilities: Capabilities) -> Capabilities:
    """Without the matrix units, if glslc cannot compile for them. Debian 12's builds all of our other shaders."""
    if not (capabilities.matrix_shapes and glslc_lacks(_GLSL_MATRIX_EXTENSION)):
        return capabilities
    _, version = glslc()
    reason = f"glslc ({version}) lacks {_GLSL_MATRIX_EXTENSION}; ./run and environment.yml bring a newer one"
    return replace(capabilities, matrix_shapes=(), byte_matrix_shapes=(), why_no_matrices=reason)
