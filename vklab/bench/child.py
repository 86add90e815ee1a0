"""An object in a process of its own, for work that may crash, hang or need another environment."""

import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

# Not multiprocessing's own start-up, which would run a user's script again.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"
_TAIL_BYTES = 4000
POLL_S = 0.01


class ChildError(RuntimeError):
    """The child process has ended: it crashed, ran out of time, was interrupted or was closed."""


class Child:
    """Starts `factory(*args)` in a fresh interpreter, and calls methods of the result there, one at a time.

    `factory`, arguments and results must be picklable, and not defined in `__main__`, which the child never imports.
    An exception there is raised again here, and the child lives on. A crash, a time limit or Ctrl-C during a call
    ends the child, as do `close()`, garbage collection and the death of this process.

    Args:
        env: Environment variables to add to this process's own.

    Attributes:
        note: What the child last passed to `notify`. It outlives a crash.
    """

    def __init__(self, factory: Callable[..., Any], *args: Any, env: Mapping[str, str] | None = None) -> None:
        self.note: Any = None
        self._started = False
        with ExitStack() as resources:
            scratch = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._log = resources.enter_context(tempfile.TemporaryFile())
            self._channel, far_end = map(resources.enter_context, Pipe())
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(far_end.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                env={**os.environ, "TMPDIR": scratch, **(env or {})},  # a killed child cannot tidy up
                start_new_session=True,  # a Ctrl-C between calls is not meant for the child
            )
            resources.callback(_kill, self._process)
            far_end.close()
            self._channel.send((factory, args))
            self._release = weakref.finalize(self, resources.pop_all().close)

    @property
    def alive(self) -> bool:
        return self._release.alive and self._process.poll() is None

    def is_ready(self, wait_s: float = 0) -> bool:
        """Whether `factory` has run, so that a call would not have to wait for it."""
        return self._started or self._channel.poll(wait_s)

    def call(
        self, method: str, *args: Any, timeout_s: float | None = None, watch: Callable[[], None] | None = None
    ) -> Any:
        """The result of the object's `method(*args)`. `watch` is called meanwhile, and may raise to end the child."""
        if not self._release.alive:
            raise ChildError("The child process has ended.")
        request, start = pickle.dumps((method, args), protocol=5), time.monotonic()

        def answer() -> tuple[str, Any]:
            while True:
                if self._channel.poll(POLL_S):
                    kind, value = self._channel.recv()
                    if kind != "note":
                        return kind, value
                    self.note = value
                elif watch:
                    watch()
                if timeout_s and time.monotonic() > start + timeout_s:
                    raise self._ending(f"was stopped after {timeout_s:g} s")

        try:
            if not self._started and (outcome := answer())[0] == "error":
                self.close()
            else:
                self._started = True
                self._channel.send_bytes(request)
                outcome = answer()
        except (EOFError, OSError):
            raise self._ending(self._cause_of_death()) from None
        except BaseException:  # half a message may be under way, and the work may never finish
            self.close()
            raise
        if outcome[0] == "error":
            raise outcome[1]
        return outcome[1]

    def output(self) -> str:
        """The end of what the child has written to stdout and stderr."""
        start = max(os.fstat(self._log.fileno()).st_size - _TAIL_BYTES, 0)
        return os.pread(self._log.fileno(), _TAIL_BYTES, start).decode(errors="replace").strip()

    def close(self) -> None:
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"

    def _ending(self, what: str) -> ChildError:
        output = self.output()
        self.close()
        return ChildError(f"The child process {what}." + (f" Its last output:\n{output}" if output else ""))


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
    if process.stdin:
        process.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # a driver can hold a killed process; subprocess reaps it later
        process.wait(timeout=0.5)


# The rest runs in the child.
_parent: Connection
_sending = threading.Lock()


def notify(note: Any) -> None:
    """Tell the parent how far the call has come."""
    _send("note", note)


def _send(kind: str, value: Any) -> None:
    with _sending:
        _parent.send((kind, value))


def _send_error(error: Exception) -> None:
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:  # it would not arrive as itself
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the child process:\n{trace}")
    _send("error", error)


def _exit_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written to stdin: this returns when the parent is gone
    os.killpg(0, signal.SIGKILL)


def _serve(descriptor: int) -> None:
    """The first request makes the object, and the rest call it."""
    global _parent
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not leave gigabytes in the user's folder
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)
    _parent, made = Connection(descriptor), None
    while True:
        request = _parent.recv_bytes()
        try:
            work, args = pickle.loads(request)
            del request  # it may hold gigabytes
            if made is None:
                made = work(*args)
                _send("result", None)
            else:
                _send("result", getattr(made, work)(*args))
        except Exception as error:
            _send_error(error)
