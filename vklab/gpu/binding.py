"""The `vulkan` binding: loaded on first use, with its errors put into words.

The binding does not keep alive what a nested struct or a `pNext` points to. Keep every struct in a variable until
the call that reads it has returned.
"""

import _thread
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from functools import cache, wraps
from itertools import pairwise
from typing import Any

from vklab.errors import DeviceError, Unsupported

INSTALL_HINT = (
    "Start through ./run or conda's environment.yml, which bring their own, or install your system's "
    "(Debian, Ubuntu: apt-get install glslc libvulkan1 mesa-vulkan-drivers vulkan-validationlayers; "
    "Windows, macOS: the Vulkan SDK)."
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
_forked = threading.Event()


def refuse_if_forked() -> None:
    """A forked process has the driver's memory but not its threads, so any work would hang."""
    if _forked.is_set():
        raise Unsupported(
            "Vulkan cannot be used in a process that was forked after its parent had used it. "
            'Start workers with spawn: multiprocessing.get_context("spawn").Pool().'
        )


def _in_words(error: type[Exception], call: str) -> Exception:
    kind, message = _ERRORS.get(error.__name__, (DeviceError, f"{call} failed with {error.__name__}."))
    return kind(message)


def check(result: int, call: str) -> int:
    """Raise for a failed VkResult. It is for calls through `vk.lib`, which take 1 µs where the wrappers take 5."""
    if result < 0:
        raise _in_words(vk.exception_codes.get(result, vk.VkError), call)
    return result


def explained(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of the binding's wrappers, raising our errors in place of its own."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        refuse_if_forked()
        try:
            return function(*arguments)
        except vk.VkError as error:
            raise _in_words(type(error), function.__name__) from None

    return call


def _repeat_lost_interrupts() -> None:
    """Python drops a Ctrl-C that arrives in a finalizer, and both we and the binding run many. Send it again."""
    earlier_hook = sys.unraisablehook

    def interrupt() -> None:
        time.sleep(0.02)  # until the hook has returned, where it would be lost again
        _thread.interrupt_main()

    def hook(lost: Any) -> None:
        if lost.exc_type is KeyboardInterrupt:
            _thread.start_new_thread(interrupt, ())
        else:
            earlier_hook(lost)

    sys.unraisablehook = hook


@cache
def _load_binding() -> Any:
    try:
        import vulkan  # here, so that `import vklab` works without a Vulkan loader
    except OSError:
        raise Unsupported(f"The Vulkan loader was not found. {INSTALL_HINT}") from None
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forked.set)
    _repeat_lost_interrupts()
    return vulkan


class _LazyBinding:
    """Stands for the module `vulkan`. Each name is fetched once, and then is an ordinary attribute."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(_load_binding(), name)
        if name.startswith("vk"):
            value = explained(value)
        setattr(self, name, value)
        return value


vk: Any = _LazyBinding()


def own(owner: object, device: Any, kind: str, handle: Any) -> Any:
    """Destroy `handle`, a Vk<kind> of `device`, when `owner` is collected. Returns the handle."""
    destroy = vk.vkFreeMemory if kind == "DeviceMemory" else getattr(vk, f"vkDestroy{kind}")

    def release() -> None:
        if not _forked.is_set():
            destroy(device, handle, None)
        live_objects[kind] -= 1

    live_objects[kind] += 1
    finalizer = weakref.finalize(owner, release)
    finalizer.atexit = False  # at exit, interrupted work may still be using it
    return handle


def create(owner: object, device: Any, kind: str, **fields: Any) -> Any:
    """Make a Vk<kind> from the fields of its create-info. It lives as long as `owner`."""
    description = getattr(vk, f"Vk{kind}CreateInfo")(**fields)
    handle = getattr(vk, f"vkCreate{kind}")(device, description, None)
    return own(owner, device, kind, handle)


def chain(*structs: Any) -> Any:
    """Link structs by `pNext` and return the first. The caller keeps them all alive."""
    for struct, following in pairwise(structs):
        struct.pNext = vk.ffi.addressof(following)
    return structs[0]


def text(characters: Any) -> str:
    """From a C string."""
    return vk.ffi.string(characters).decode(errors="replace")
