"""The Vulkan instance, the physical devices that it finds, and the validation layer's messages."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from vklab.errors import DeviceError, Unsupported
from vklab.gpu.binding import INSTALL_HINT, chain, text, vk
from vklab.gpu.capabilities import GIB, Capabilities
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
_F16, _F32, _INT8, _INT32 = 0, 1, 3, 5  # of VkComponentTypeKHR
_SUBGROUP_SCOPE = 3  # of VkScopeKHR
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


@cache
def adapters(validate: bool = False) -> tuple[Adapter, ...]:
    """Every physical device, of the instance with the validation layer or of the one without."""
    instance = _instance(validate)
    try:
        handles = list(vk.vkEnumeratePhysicalDevices(instance))
    except DeviceError:  # drivers are installed, but none has a device
        handles = []
    if not handles:
        raise Unsupported(f"No Vulkan driver found a device. {INSTALL_HINT}")
    return tuple(_PhysicalDevice(instance, handle).adapter() for handle in handles)


def has_validation_layer() -> bool:
    return any(layer.layerName == VALIDATION_LAYER for layer in vk.vkEnumerateInstanceLayerProperties())


def main_heap(memory: Any) -> int:
    """The index of the largest device-local heap in a VkPhysicalDeviceMemoryProperties."""

    def rank(index: int) -> tuple[bool, int]:
        heap = memory.memoryHeaps[index]
        return bool(heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT), heap.size

    return max(range(memory.memoryHeapCount), key=rank)


@cache
def _instance(validate: bool) -> Any:
    application = vk.VkApplicationInfo(pApplicationName="vklab", apiVersion=VULKAN_1_3)
    extensions = []
    flags = 0
    # The loader hides a driver that is built on another API, such as a Mac's MoltenVK, unless it is asked for.
    if _PORTABILITY_EXTENSION in _instance_extensions(None):
        extensions.append(_PORTABILITY_EXTENSION)
        flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
    if validate:
        return _validated_instance(application, extensions, flags)
    description = vk.VkInstanceCreateInfo(flags=flags, pApplicationInfo=application, ppEnabledExtensionNames=extensions)
    return vk.vkCreateInstance(description, None)


def _instance_extensions(layer: str | None) -> set[str]:
    return {entry.extensionName for entry in vk.vkEnumerateInstanceExtensionProperties(layer)}


def _validated_instance(application: Any, extensions: list[str], flags: int) -> Any:
    """With synchronization checks. An older layer has no settings by name, and takes these as a feature."""
    switches = vk.ffi.new("VkBool32[]", list(_LAYER_SETTINGS.values()))
    settings = [
        vk.VkLayerSettingEXT(pLayerName=VALIDATION_LAYER, pSettingName=name, valueCount=1, pValues=switches + index)
        for index, name in enumerate(_LAYER_SETTINGS)
    ]
    if "VK_EXT_layer_settings" in _instance_extensions(VALIDATION_LAYER):
        layer_options = vk.VkLayerSettingsCreateInfoEXT(settingCount=len(settings), pSettings=settings)
    else:
        synchronization = vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
        layer_options = vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=[synchronization])
    description = vk.VkInstanceCreateInfo(
        pNext=layer_options,
        flags=flags,
        pApplicationInfo=application,
        ppEnabledLayerNames=[VALIDATION_LAYER],
        ppEnabledExtensionNames=["VK_EXT_debug_utils", *extensions],
    )
    instance = vk.vkCreateInstance(description, None)
    _listen_to(instance)
    return instance


def _listen_to(instance: Any) -> None:
    severities = vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT
    kinds = vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT
    messenger = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=severities, messageType=kinds, pfnUserCallback=_on_message
    )
    create_messenger = vk.vkGetInstanceProcAddr(instance, "vkCreateDebugUtilsMessengerEXT")
    create_messenger(instance, messenger, None)


def _on_message(severity: int, kind: int, data: Any, user_data: Any) -> int:
    for listener in validation_listeners:
        listener(text(data.pMessage))
    return 0


class _PhysicalDevice:
    """The driver's answers about one device, as Vulkan's structs. Those of an extension that it lacks stay zero."""

    def __init__(self, instance: Any, handle: Any) -> None:
        self._instance = instance
        self._handle = handle
        self._extensions = frozenset(
            each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(handle, None)
        )
        self._ask_for_properties()
        self._ask_for_features()
        self._families = vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)

    def _ask_for_properties(self) -> None:
        self._v10 = vk.VkPhysicalDeviceProperties2()
        self._v11 = vk.VkPhysicalDeviceVulkan11Properties()
        self._v12 = vk.VkPhysicalDeviceVulkan12Properties()
        self._v13 = vk.VkPhysicalDeviceVulkan13Properties()
        self._nvidia = vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()
        self._amd = vk.VkPhysicalDeviceShaderCoreProperties2AMD()
        optional = self._present(
            {"VK_NV_shader_sm_builtins": self._nvidia, "VK_AMD_shader_core_properties2": self._amd}
        )
        vk.vkGetPhysicalDeviceProperties2(self._handle, chain(self._v10, self._v11, self._v12, self._v13, *optional))

    def _ask_for_features(self) -> None:
        basic = vk.VkPhysicalDeviceFeatures2()
        self._features = vk.VkPhysicalDeviceVulkan12Features()
        self._matrices = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()
        self._reconvergence = vk.VkPhysicalDeviceShaderSubgroupUniformControlFlowFeaturesKHR()
        optional = self._present({MATRIX_EXTENSION: self._matrices, RECONVERGENCE_EXTENSION: self._reconvergence})
        vk.vkGetPhysicalDeviceFeatures2(self._handle, chain(basic, self._features, *optional))

    def _present(self, structs_by_extension: dict[str, Any]) -> list[Any]:
        return [struct for extension, struct in structs_by_extension.items() if extension in self._extensions]

    def adapter(self) -> Adapter:
        family = self._queue_family()
        capabilities = self._with_matrices(self._capabilities(family))
        if capabilities.is_lavapipe and self._mesa_major() < 26:
            # Lavapipe 22.3 silently leaves its loops after so many turns, and 26.2 does not. Those between may.
            capabilities = replace(capabilities, max_loop_turns=65_535)
        return Adapter(self._handle, capabilities, self._extensions, family, self._obstacle(capabilities))

    def _queue_family(self) -> int:
        """One for compute alone, if there is one."""
        flags = [family.queueFlags for family in self._families]
        computing = [index for index, each in enumerate(flags) if each & vk.VK_QUEUE_COMPUTE_BIT]
        compute_only = [index for index in computing if not flags[index] & vk.VK_QUEUE_GRAPHICS_BIT]
        return (compute_only or computing)[0]

    def _capabilities(self, family: int) -> Capabilities:
        properties = self._v10.properties
        limits = properties.limits
        vendor = _VENDORS.get(properties.vendorID, "")
        memory = vk.vkGetPhysicalDeviceMemoryProperties(self._handle)
        timestamp_bits = self._families[family].timestampValidBits
        return Capabilities(
            name=text(properties.deviceName),
            driver=f"{text(self._v12.driverName)} {text(self._v12.driverInfo)}",
            kind=_KINDS[properties.deviceType],
            vendor=vendor,
            compute_units=self._nvidia.shaderSMCount or self._amd.activeComputeUnitCount or Capabilities.compute_units,
            subgroup_size=self._v11.subgroupSize,
            min_subgroup_size=self._v13.minSubgroupSize,
            max_subgroup_size=self._v13.maxSubgroupSize,
            size_control=bool(self._v13.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT),
            subgroup_ballot=self._subgroups_can(vk.VK_SUBGROUP_FEATURE_BALLOT_BIT),
            subgroup_clustered=self._subgroups_can(vk.VK_SUBGROUP_FEATURE_CLUSTERED_BIT),
            reconverges=bool(self._reconvergence.shaderSubgroupUniformControlFlow),
            half_arithmetic=bool(self._features.shaderFloat16),
            subnormal_halves=bool(self._v12.shaderDenormPreserveFloat16),
            truncates_halves=vendor != "nvidia",  # Vulkan allows either; only NVIDIA's is known to round to nearest
            mixed_dots=bool(self._v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
            shared_bytes=limits.maxComputeSharedMemorySize,
            max_invocations=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            max_subgroups=self._v13.maxComputeWorkgroupSubgroups,
            max_workgroups=limits.maxComputeWorkGroupCount[0],
            max_workgroups_yz=min(limits.maxComputeWorkGroupCount[1], limits.maxComputeWorkGroupCount[2]),
            max_binding_bytes=limits.maxStorageBufferRange,
            max_allocation_bytes=min(self._v11.maxMemoryAllocationSize, 4 * GIB),  # the shaders index with 32 bits
            memory_bytes=memory.memoryHeaps[main_heap(memory)].size,
            timestamp_ns=limits.timestampPeriod if timestamp_bits else 0,
            timestamp_bits=timestamp_bits,
        )

    def _subgroups_can(self, operation: int) -> bool:
        return bool(self._v11.subgroupSupportedOperations & operation)

    def _with_matrices(self, capabilities: Capabilities) -> Capabilities:
        """With the shapes of its cooperative matrices, if our shaders can use them."""
        if not (self._matrices.cooperativeMatrix and capabilities.half_arithmetic):
            return capabilities
        if capabilities.is_lavapipe and capabilities.subgroup_size != 8:  # it offers them, then crashes on them
            return capabilities
        if glslc_lacks(_GLSL_MATRIX_EXTENSION):  # Debian 12's does, and builds all of our other shaders
            _, version = glslc()
            reason = f"glslc ({version}) lacks {_GLSL_MATRIX_EXTENSION}; ./run and environment.yml bring a newer one"
            return replace(capabilities, why_no_matrices=reason)
        capabilities = replace(capabilities, matrix_shapes=_matrix_shapes(self._instance, self._handle, _F16, _F32))
        if not self._features.shaderInt8:
            return capabilities
        return replace(capabilities, byte_matrix_shapes=_matrix_shapes(self._instance, self._handle, _INT8, _INT32))

    def _mesa_major(self) -> int:
        version = re.match(r"Mesa (\d+)", text(self._v12.driverInfo))
        return int(version[1]) if version else 0

    def _obstacle(self, capabilities: Capabilities) -> str:
        if self._v10.properties.apiVersion < VULKAN_1_3:
            return "its driver is older than Vulkan 1.3; update it"
        needed = (vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT, vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT)
        if not all(self._subgroups_can(operation) for operation in needed):
            return "it lacks subgroup arithmetic or shuffles"
        if capabilities.is_lavapipe and capabilities.subgroup_size > 16:
            return (
                "its subgroup operations are silently wrong above 16 lanes; set LP_NATIVE_VECTOR_WIDTH to 512 or less"
            )
        return ""


def _matrix_shapes(instance: Any, handle: Any, operands: int, sums: int) -> tuple[tuple[int, int, int], ...]:
    """(M, N, K) of each cooperative-matrix product with these component types."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"  # the binding's own wrapper leaves sType unset
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance, name.encode()))
    count = vk.ffi.new("uint32_t*")
    query(handle, count, vk.ffi.NULL)
    found = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", count[0])
    for each in found:
        each.sType = vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
    query(handle, count, found)
    return tuple(
        (each.MSize, each.NSize, each.KSize)
        for each in found
        if each.AType == each.BType == operands
        and each.CType == each.ResultType == sums
        and each.scope == _SUBGROUP_SCOPE
        and not each.saturatingAccumulation
    )
