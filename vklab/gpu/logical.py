"""A Vulkan logical device and its queue: the part of a device that buffers, pipelines and programs are built on."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vklab.gpu.adapters import MATRIX_EXTENSION, RECONVERGENCE_EXTENSION, STATISTICS_EXTENSION, Adapter, main_heap
from vklab.gpu.binding import chain, check, refuse_if_forked, vk

_WAIT_SLICE_NS = 100_000_000  # a wait holds back Ctrl-C
# Switched on where the device has them. Our shaders need few; the rest are for users' shaders.
_FEATURES = {
    "VkPhysicalDeviceFeatures": "shaderInt16 shaderInt64 shaderFloat64",
    "VkPhysicalDeviceVulkan11Features": "storageBuffer16BitAccess",
    "VkPhysicalDeviceVulkan12Features": "bufferDeviceAddress vulkanMemoryModel vulkanMemoryModelDeviceScope "
    "shaderFloat16 shaderInt8 storageBuffer8BitAccess scalarBlockLayout shaderSubgroupExtendedTypes",
    "VkPhysicalDeviceVulkan13Features": "subgroupSizeControl computeFullSubgroups maintenance4 shaderIntegerDotProduct",
}


class Queue:
    """Runs one submission at a time. Hold it, in a `with`, to use it or to keep other threads out."""

    def __init__(self, device: Any, family: int) -> None:
        self.family, self.handle = family, vk.vkGetDeviceQueue(device, family, 0)
        self._device, self._lock = device, threading.RLock()
        # The fence of a submission that may be running, and its program, which must stay alive until then.
        self.unfinished: tuple[Any, object] | None = None

    def __enter__(self) -> None:
        refuse_if_forked()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def finish(self) -> None:
        """Wait for the last submission."""
        while self.unfinished:
            result = vk.lib.vkWaitForFences(self._device, 1, self.unfinished[0], True, _WAIT_SLICE_NS)
            if check(result, "vkWaitForFences") == vk.VK_SUCCESS:
                self.unfinished = None


class LogicalDevice:
    """`phase` is entered around each "compile", "pipeline creation" and "run", for whoever sets time limits."""

    def __init__(self, adapter: Adapter, validate: bool) -> None:
        self.capabilities, self.validate = adapter.capabilities, validate
        self.has_statistics = STATISTICS_EXTENSION in adapter.extensions
        self._adapter, self.handle = adapter, self._create(adapter)
        self.queue = Queue(self.handle, adapter.queue_family)
        memory = vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle)
        self.memory_types = [entry.propertyFlags for entry in memory.memoryTypes[0 : memory.memoryTypeCount]]
        self.phase: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self.cache: dict[str, Any] = {}  # what other modules make once for a device

    @property
    def name(self) -> str:
        return self.capabilities.name

    def instrument(self, step: Any) -> Any:
        """The step that a program runs in place of this one. A view of the device may add checks to it."""
        return step

    def free_bytes(self) -> int:
        """How much more of the device's memory this process may take now. All of it, if the driver does not say."""
        if "VK_EXT_memory_budget" not in self._adapter.extensions:
            return self.capabilities.memory_bytes
        memory, budget = vk.VkPhysicalDeviceMemoryProperties2(), vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        vk.vkGetPhysicalDeviceMemoryProperties2(self._adapter.handle, chain(memory, budget))
        heap = main_heap(memory.memoryProperties)
        return min(max(budget.heapBudget[heap] - budget.heapUsage[heap], 0), self.capabilities.memory_bytes)

    def _create(self, adapter: Adapter) -> Any:
        offered = [vk.VkPhysicalDeviceFeatures2(), *(getattr(vk, struct)() for struct in list(_FEATURES)[1:])]
        vk.vkGetPhysicalDeviceFeatures2(adapter.handle, chain(*offered))
        basics, *features = (
            getattr(vk, struct)(**{name: getattr(has, name) for name in names.split()})
            for (struct, names), has in zip(_FEATURES.items(), [offered[0].features, *offered[1:]], strict=True)
        )
        extensions = list(adapter.extensions & {"VK_KHR_portability_subset"})  # where it exists, it must be named
        if self.capabilities.reconverges:
            extensions.append(RECONVERGENCE_EXTENSION)
            flow = vk.VkPhysicalDeviceShaderSubgroupUniformControlFlowFeaturesKHR
            features.append(flow(shaderSubgroupUniformControlFlow=True))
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
            pEnabledFeatures=basics,
        )
        return vk.vkCreateDevice(adapter.handle, description, None)
