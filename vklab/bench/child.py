"""An object in a process of its own, for work that may crash, hang or need another environment."""

import os
import pickle
import resource
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

import numpy as np

from vklab.arguments import check_float

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"
_LENGTH = struct.Struct("Q")
_TAIL_BYTES = 4000


class ChildError(RuntimeError):
    """The child process has ended: it crashed, ran out of time, was interrupted or was closed."""


class ChildTimeout(ChildError):
    """A call ran past its time limit, and the child process was killed."""


class Child:
    """Runs `factory(*args)` in a fresh interpreter, and calls methods of the result there.

    `factory`, arguments and results must be picklable, and not defined in `__main__`, which the child never imports.
    An exception in a method is raised again here, and the child lives on. A crash, a time limit or Ctrl-C during a
    call ends the child, as do `close()`, garbage collection and the death of this process.

    Args:
        env: Environment variables to add to this process's own.
        timeout_s: The limit for starting up and running `factory`.
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        *args: Any,
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> None:
        self._lock = threading.Lock()
        self._ending = "was closed"
        with ExitStack() as resources:
            self._log = resources.enter_context(tempfile.TemporaryFile())
            self._channel, far_end = socket.socketpair()
            resources.enter_context(self._channel)
            with far_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _START, str(far_end.fileno()), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[far_end.fileno()],
                    env={**os.environ, **(env or {})},
                    start_new_session=True,  # a Ctrl-C between calls is not meant for the child
                )
            resources.callback(_kill, self._process)
            self._release = weakref.finalize(self, resources.pop_all().close)
        try:
            self._exchange("start-up", (factory, args), timeout_s)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> Any:
        """The result of the object's `method(*args, **kwargs)`. Calls from several threads take turns."""
        return self._exchange(f"{method}()", (method, args, kwargs), timeout_s)

    @property
    def alive(self) -> bool:
        return self._release.alive and self._process.poll() is None

    def output(self) -> str:
        """The end of what the child has written to stdout and stderr. Empty once it is closed."""
        if self._log.closed:
            return ""
        start = max(os.fstat(self._log.fileno()).st_size - _TAIL_BYTES, 0)
        return os.pread(self._log.fileno(), _TAIL_BYTES, start).decode(errors="replace").strip()

    def close(self) -> None:
        """End the child at once, even in the middle of another thread's call."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, task: str, request: Any, timeout_s: float | None) -> Any:
        limit_s = None if timeout_s is None else check_float("timeout_s", timeout_s, above=0)
        parts = _pack(request)
        with self._lock:
            if not self._release.alive:
                raise ChildError(f"{task} cannot run: the child process {self._ending}")
            deadline = None if limit_s is None else time.monotonic() + limit_s
            try:
                _send(self._channel, parts, deadline)
                parts = _receive(self._channel, deadline)
            except TimeoutError:
                raise ChildTimeout(self._end(f"was stopped after {limit_s:g} s in {task}")) from None
            except (EOFError, OSError):
                raise ChildError(self._end(f"{self._cause_of_death()} in {task}")) from None
            except BaseException:  # half a message may be under way, and the work may never finish
                self._end(f"was stopped by an interrupt in {task}")
                raise
        result, error = _unpack(parts)
        if error is not None:
            raise error
        return result

    def _cause_of_death(self) -> str:
        if not self._release.alive:
            return "was closed"
        try:
            status = self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"

    def _end(self, ending: str) -> str:
        """Close, and describe what happened."""
        self._ending, output = ending, self.output()
        self.close()
        return f"The child process {ending}." + (f" Its last output:\n{output}" if output else "")


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
    if process.stdin:
        process.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # a driver can hold a killed process; subprocess reaps it later
        process.wait(timeout=2)


def _pack(message: Any) -> list[memoryview]:
    """The pickle, then the memory of each array in it, uncopied."""
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    return [memoryview(pickled), *(array.raw() for array in arrays)]


def _unpack(parts: list[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _wait_until(channel: socket.socket, deadline: float | None) -> None:
    channel.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-6))


def _send(channel: socket.socket, parts: list[memoryview], deadline: float | None = None) -> None:
    lengths = b"".join(map(_LENGTH.pack, [len(parts), *map(len, parts)]))
    for part in (memoryview(lengths), *parts):
        _wait_until(channel, deadline)
        channel.sendall(part)


def _receive(channel: socket.socket, deadline: float | None = None) -> list[memoryview]:
    def read(length: int) -> memoryview:
        part = missing = np.empty(length, np.uint8).data  # unlike a bytearray, not cleared first
        while len(missing):
            _wait_until(channel, deadline)
            if not (count := channel.recv_into(missing)):
                raise EOFError
            missing = missing[count:]
        return part

    (parts,) = _LENGTH.unpack(read(_LENGTH.size))
    return [read(length) for (length,) in _LENGTH.iter_unpack(read(parts * _LENGTH.size))]


def _pack_error(error: Exception) -> list[memoryview]:
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:  # it would not arrive as itself
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the child process:\n{trace}")
    return _pack((None, error))


def _exit_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written to stdin: this returns when the parent is gone
    os.killpg(0, signal.SIGKILL)


def _serve(descriptor: int) -> None:
    """The child's main loop. The first request makes the object, and the rest call it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not leave gigabytes in the user's folder
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    made: list[Any] = []

    def answer(parts: list[memoryview]) -> list[memoryview]:
        try:
            if made:
                method, args, kwargs = _unpack(parts)
                return _pack((getattr(made[0], method)(*args, **kwargs), None))
            factory, args = _unpack(parts)
            made.append(factory(*args))
            return _pack((None, None))
        except Exception as error:
            return _pack_error(error)

    with suppress(EOFError, ConnectionError):
        while True:
            _send(channel, answer(_receive(channel)))
