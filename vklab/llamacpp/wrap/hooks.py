"""The Python side of hooks.c, which starts an interpreter in the wrapped program and calls `install`."""

import ctypes
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_uint64, c_void_p
from typing import Any

from vklab.errors import DeviceError, Unsupported
from vklab.llamacpp.wrap.device import DeviceInfo
from vklab.llamacpp.wrap.experts import NewBuffer
from vklab.llamacpp.wrap.launch import inherited_policy
from vklab.llamacpp.wrap.session import Session

_FAILED = 2  # the exit status, as for vklab's other commands


class _NewBufferStruct(ctypes.Structure):
    _fields_ = (("device", POINTER(DeviceInfo)), ("handle", c_uint64), ("size", c_uint64))


# The fields of `vklab_python`, in their order.
_SIGNATURES = {
    "before_allocation": CFUNCTYPE(None, c_void_p, c_void_p),
    "give_up_room": CFUNCTYPE(c_bool, c_void_p),
    "after_allocation": CFUNCTYPE(None, c_void_p, c_void_p, POINTER(_NewBufferStruct), c_uint64),
    "defer_upload": CFUNCTYPE(c_bool, c_void_p, c_void_p, c_uint64),
    "free_buffer": CFUNCTYPE(None, c_void_p),
    "watch": CFUNCTYPE(None, c_void_p, c_bool),
    "rewrite": CFUNCTYPE(None, c_void_p, c_void_p, c_bool),
    "begin": CFUNCTYPE(c_void_p, c_void_p, c_uint64),
    "bind": CFUNCTYPE(None, c_void_p, c_uint64, POINTER(c_uint64 * 3)),
    "free_scheduler": CFUNCTYPE(None, c_void_p),
}

_callbacks: list[Any] = []  # C keeps only their addresses
_lock = threading.RLock()


def install() -> None:
    session = _guarded(Session)(inherited_policy())

    def after_allocation(context: int, buffer: int | None, new_buffers: Any, count: int) -> None:
        structs = [new_buffers[index] for index in range(count)]
        session.after_allocation(
            context, buffer, [NewBuffer(each.device[0], each.handle, each.size) for each in structs]
        )

    def bind(scheduler: int, index: int, buffers: Any) -> None:
        session.bind(scheduler, index, (tuple(buffers[0]), tuple(buffers[1]), tuple(buffers[2])))

    adapters: dict[str, Callable[..., None]] = {"after_allocation": after_allocation, "bind": bind}
    table = (c_void_p * len(_SIGNATURES)).in_dll(ctypes.CDLL(None), "vklab_python")
    for index, (name, signature) in enumerate(_SIGNATURES.items()):
        callback = signature(_guarded(adapters.get(name) or getattr(session, name)))
        _callbacks.append(callback)
        table[index] = ctypes.cast(callback, c_void_p)
    gc.freeze()  # or a request might wait while the collector walks through all the imported modules


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """One thread at a time. An error ends the program: ctypes would go on, with a graph that is half rewritten."""

    def call(*arguments: Any) -> Any:
        try:
            with _lock:
                return function(*arguments)
        except (Unsupported, DeviceError, OSError) as error:
            print(f"vklab: {error}", file=sys.stderr, flush=True)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        os._exit(_FAILED)

    return call
