"""A Vulkan logical device and its queue: the part of a device that buffers, pipelines and programs are built on."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vklab.gpu.adapters import MATRIX_EXTENSION, RECONVERGENCE_EXTENSION, STATISTICS_EXTENSION, Adapter, main_heap
from vklab.gpu.binding import chain, check, refuse_if_forked, vk

_WAIT_SLICE_NS = 100_000_000  # Ctrl-C is held back during a wait, so wait in slices
_PORTABILITY_SUBSET = "VK_KHR_portability_subset"
# Switched on where the device has them. Our shaders need few; the rest are for users' shaders.
_FEATURES_1_0 = ("shaderInt16", "shaderInt64", "shaderFloat64")
_FEATURES_1_1 = ("storageBuffer16BitAccess",)
_FEATURES_1_2 = (
    "bufferDeviceAddress",
    "vulkanMemoryModel",
    "vulkanMemoryModelDeviceScope",
    "shaderFloat16",
    "shaderInt8",
    "storageBuffer8BitAccess",
    "scalarBlockLayout",
    "shaderSubgroupExtendedTypes",
)
_FEATURES_1_3 = ("subgroupSizeControl", "computeFullSubgroups", "maintenance4", "shaderIntegerDotProduct")


class Queue:
    """Runs one submission at a time. Hold it, in a `with`, to use it or to keep other threads out."""

    def __init__(self, device: Any, family: int, handle: Any) -> None:
        self.family = family
        self.handle = handle
        # The fence of a submission that may be running, and its program, which must stay alive until then.
        self.unfinished: tuple[Any, object] | None = None
        self._device = device
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        refuse_if_forked()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def finish(self) -> None:
        """Wait for the last submission."""
        while self.unfinished:
            fence, _ = self.unfinished
            result = vk.lib.vkWaitForFences(self._device, 1, fence, True, _WAIT_SLICE_NS)
            if check(result, "vkWaitForFences") == vk.VK_SUCCESS:
                self.unfinished = None


class LogicalDevice:
    """A VkDevice with one queue.

    Attributes:
        validate: Whether it runs under the validation layer.
        has_statistics: Whether the driver tells of compiled pipelines, such as their register counts.
        passes_addresses: Whether kernels reach their blocks by address. addresses.py has the reasons.
        memory_types: The property flags of each memory type.
        phase: Entered around each "compile", "pipeline creation" and "run", for whoever sets time limits.
        cache: What other modules make once for a device.
    """

    def __init__(self, adapter: Adapter, validate: bool) -> None:
        self._adapter = adapter
        self.capabilities = adapter.capabilities
        self.validate = validate
        self.has_statistics = STATISTICS_EXTENSION in adapter.extensions
        self.passes_addresses = self.capabilities.prefers_addresses and not validate
        self.handle = self._create(adapter)
        self.queue = Queue(self.handle, adapter.queue_family, self._get_queue(adapter.queue_family))
        memory = vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle)
        self.memory_types = [entry.propertyFlags for entry in memory.memoryTypes[0 : memory.memoryTypeCount]]
        self.phase: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self.cache: dict[str, Any] = {}

    @property
    def name(self) -> str:
        """As the driver gives it."""
        return self.capabilities.name

    def instrument(self, step: Any) -> Any:
        """The step that a program runs in place of this one. `IndexCheckingDevice` adds its checks here."""
        return step

    def free_bytes(self) -> int:
        """How much more of the device's memory this process may take now. All of it, if the driver does not say."""
        if "VK_EXT_memory_budget" not in self._adapter.extensions:
            return self.capabilities.memory_bytes
        memory = vk.VkPhysicalDeviceMemoryProperties2()
        budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        vk.vkGetPhysicalDeviceMemoryProperties2(self._adapter.handle, chain(memory, budget))
        heap = main_heap(memory.memoryProperties)
        left_bytes = max(budget.heapBudget[heap] - budget.heapUsage[heap], 0)
        return min(left_bytes, self.capabilities.memory_bytes)

    def _get_queue(self, family: int) -> Any:
        return vk.vkGetDeviceQueue(self.handle, family, 0)

    def _create(self, adapter: Adapter) -> Any:
        basic_features, *features = _core_features(adapter)
        extensions = []
        if _PORTABILITY_SUBSET in adapter.extensions:  # where it exists, it must be named
            extensions.append(_PORTABILITY_SUBSET)
        if self.capabilities.reconverges:
            extensions.append(RECONVERGENCE_EXTENSION)
            features.append(
                vk.VkPhysicalDeviceShaderSubgroupUniformControlFlowFeaturesKHR(shaderSubgroupUniformControlFlow=True)
            )
        if self.capabilities.matrix_shapes:
            extensions.append(MATRIX_EXTENSION)
            features.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True))
        if self.has_statistics:
            extensions.append(STATISTICS_EXTENSION)
            features.append(vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(pipelineExecutableInfo=True))
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=adapter.queue_family, queueCount=1, pQueuePriorities=[1.0])
        description = vk.VkDeviceCreateInfo(
            pNext=chain(*features),
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=extensions,
            pEnabledFeatures=basic_features,
        )
        return vk.vkCreateDevice(adapter.handle, description, None)


def _core_features(adapter: Adapter) -> list[Any]:
    """The structs of Vulkan 1.0 to 1.3, with those features switched on that we want and the device has."""
    v10 = vk.VkPhysicalDeviceFeatures2()
    v11 = vk.VkPhysicalDeviceVulkan11Features()
    v12 = vk.VkPhysicalDeviceVulkan12Features()
    v13 = vk.VkPhysicalDeviceVulkan13Features()
    vk.vkGetPhysicalDeviceFeatures2(adapter.handle, chain(v10, v11, v12, v13))

    def offered(struct: Any, names: tuple[str, ...]) -> dict[str, int]:
        return {name: getattr(struct, name) for name in names}

    return [
        vk.VkPhysicalDeviceFeatures(**offered(v10.features, _FEATURES_1_0)),
        vk.VkPhysicalDeviceVulkan11Features(**offered(v11, _FEATURES_1_1)),
        vk.VkPhysicalDeviceVulkan12Features(**offered(v12, _FEATURES_1_2)),
        vk.VkPhysicalDeviceVulkan13Features(**offered(v13, _FEATURES_1_3)),
    ]
