"""The `vulkan` binding: loaded on first use, with its errors put into words.

The binding does not keep alive what a nested struct or a `pNext` points to. Keep every struct in a variable until
the call that reads it has returned.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import cache, wraps
from itertools import pairwise
from typing import Any

from vklab.errors import DeviceError, Unsupported

INSTALL_HINT = (
    "Start through ./run, which brings its own, or install your system's "
    "(Debian, Ubuntu: apt-get install glslc libvulkan1 mesa-vulkan-drivers vulkan-validationlayers)."
)
_OUT_OF_MEMORY = "Use fewer tokens or experts, a smaller weight format, or close other programs."
_ERRORS: dict[str, tuple[type[Exception], str]] = {
    "VkErrorIncompatibleDriver": (Unsupported, f"No Vulkan driver was found. {INSTALL_HINT}"),
    "VkErrorLayerNotPresent": (Unsupported, f"The Vulkan validation layer was not found. {INSTALL_HINT}"),
    "VkErrorOutOfDeviceMemory": (Unsupported, f"The device is out of memory. {_OUT_OF_MEMORY}"),
    "VkErrorOutOfHostMemory": (Unsupported, f"The host is out of memory. {_OUT_OF_MEMORY}"),
    "VkErrorDeviceLost": (
        DeviceError,
        "The device was lost: a shader faulted or ran too long. Restart Python (in Jupyter, the kernel), "
        "and try a smaller size with open_device(validate=True).",
    ),
}

live_objects: Counter[str] = Counter()  # Vulkan objects by kind, for finding leaks


def explained(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except vk.VkError as error:
            name = type(error).__name__
            kind, message = _ERRORS.get(name, (DeviceError, f"{function.__name__} failed with {name}."))
            raise kind(message) from None

    return call


class _Binding:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._module(), name)
        setattr(self, name, explained(value) if name.startswith("vk") else value)
        return getattr(self, name)

    @staticmethod
    @cache
    def _module() -> Any:
        try:
            import vulkan
        except OSError:
            raise Unsupported(f"The Vulkan loader was not found. {INSTALL_HINT}") from None
        return vulkan


vk: Any = _Binding()


def own(owner: object, device: Any, kind: str, handle: Any) -> Any:
    """Destroy `handle`, a Vk<kind> of `device`, when `owner` is collected."""
    destroy = vk.vkFreeMemory if kind == "DeviceMemory" else getattr(vk, f"vkDestroy{kind}")

    def release() -> None:
        destroy(device, handle, None)
        live_objects[kind] -= 1

    live_objects[kind] += 1
    weakref.finalize(owner, release).atexit = False  # at exit, interrupted work may still be using it
    return handle


def create(owner: object, device: Any, kind: str, **fields: Any) -> Any:
    """Make a Vk<kind> from the fields of its create-info. It lives as long as `owner`."""
    description = getattr(vk, f"Vk{kind}CreateInfo")(**fields)
    return own(owner, device, kind, getattr(vk, f"vkCreate{kind}")(device, description, None))


def chain(*structs: Any) -> Any:
    """Link structs by `pNext` and return the first. The caller keeps them all alive."""
    for struct, following in pairwise(structs):
        struct.pNext = vk.ffi.addressof(following)
    return structs[0]


def text(characters: Any) -> str:
    return vk.ffi.string(characters).decode(errors="replace")
