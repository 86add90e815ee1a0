"""An object in a process of its own, for work that may crash, hang or need another environment."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import cloudpickle
import psutil

from vklab.bench import reaper

# Not multiprocessing's own start-up, which would run a user's script again. The answers get stdout to themselves.
_START = (
    "import os, sys; answers = os.dup(1); os.dup2(2, 1); sys.path[:] = sys.argv[1:]; "
    f"from {__name__} import _serve; _serve(answers)"
)
# A Ctrl-C between calls is not meant for the child.
_APART: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_TAIL_BYTES, _MOST_MESSAGES, _POLL_S = 4000, 3, 0.01


class ChildError(RuntimeError):
    """The child process has ended: it crashed or ran out of time."""


@dataclass
class Trace:
    """How far the child has come. It outlives a crash."""

    phase: str = ""  # the latest to begin
    since: float | None = None  # by time.monotonic, while that phase lasts
    seconds: dict[str, float] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)  # the first few

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.since if self.since else 0

    def note(self, kind: str, text: str) -> None:
        if kind == "message":
            self.messages = [*self.messages, text][:_MOST_MESSAGES]
        elif kind == "begin":
            self.phase, self.since = text, time.monotonic()
        elif self.since:
            self.seconds[self.phase], self.since = self.seconds.get(self.phase, 0) + self.elapsed_s, None


class Child:
    """Makes `factory(*args)` in a fresh interpreter, and calls methods of the result there, one at a time.

    An exception there is raised again here, and the child lives on. A crash, a time limit or Ctrl-C during a call ends
    it, as do `close()`, garbage collection and the death of this process. The next call then starts another.

    Args:
        env: Environment variables to add to this process's own.
        launcher: A command that starts the interpreter.

    Attributes:
        starts: How many processes it has started.
        echo: After each call, pass on to stderr what the child has written.
        trace: What the child has told through `phase` and `tell`.
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        *args: Any,
        env: Mapping[str, str] | None = None,
        launcher: Sequence[str | Path] = (),
    ) -> None:
        self._recipe, self._env, self._launcher = (factory, args), env or {}, launcher
        self.starts, self.trace, self.echo = 0, Trace(), False
        self._release: Any = None

    @property
    def alive(self) -> bool:
        return bool(self._release and self._release.alive and self._process.poll() is None)

    @property
    def ready(self) -> bool:
        """Whether `factory` has run, so that a call would not have to wait for it."""
        return self.alive and (self._made or not self._answers.empty())

    def start(self) -> None:
        """Returns at once. It does nothing if the child is alive."""
        if self.alive:
            return
        self.close()
        recipe = cloudpickle.dumps(self._recipe)
        with ExitStack() as resources:
            folder = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._log = Path(folder, "output")
            with self._log.open("ab") as log:
                self._process = process = subprocess.Popen(
                    [*self._launcher, sys.executable, "-u", "-c", _START, *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env={**os.environ, "TMPDIR": folder, **self._env},  # a killed child cannot tidy up
                    **_APART,
                )
            self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
            self._answers: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
            resources.callback(self._requests.put, None)
            resources.callback(_kill, process)
            command = [sys.executable, "-P", reaper.__file__, str(process.pid), folder]
            resources.callback(_kill, subprocess.Popen(command, stdin=subprocess.PIPE, **_APART))
            threading.Thread(target=_exchange, args=(process, self._requests, self._answers), daemon=True).start()
            self._requests.put(recipe)
            self._made, self.starts, self._echoed_bytes = False, self.starts + 1, 0
            self._release = weakref.finalize(self, _release, os.getpid(), resources.pop_all())

    def call(
        self,
        method: str,
        *args: Any,
        timeout_s: float | None = None,
        phase_limit_s: float | None = None,
        watch: Callable[[], None] | None = None,
    ) -> Any:
        """The result of the object's `method(*args)`. `watch` is called meanwhile, and may raise to end the child."""
        request = cloudpickle.dumps((method, args))
        self.start()
        start = time.monotonic()

        def answer() -> tuple[str, Any]:
            while True:
                with suppress(queue.Empty):
                    kind, value = self._answers.get(timeout=_POLL_S)
                    if kind == "ended":
                        raise self._ending(self._cause_of_death())
                    if kind in ("result", "error"):
                        return kind, value
                    self.trace.note(kind, value)
                if watch:
                    watch()
                if phase_limit_s and self.trace.elapsed_s > phase_limit_s:
                    raise ChildError(f"Stopped at the time limit of {phase_limit_s:g} s. Is there an endless loop?")
                if timeout_s and time.monotonic() > start + timeout_s:
                    raise self._ending(f"was stopped after {timeout_s:g} s")

        try:
            if not self._made and (outcome := answer())[0] == "error":
                self.close()
            else:
                self._made = True
                self._requests.put(request)
                outcome = answer()
        except BaseException:  # the work may never finish
            self.trace.note("end", "")
            self.close()
            raise
        if self.echo and self.alive:
            with self._log.open("rb") as log:
                log.seek(self._echoed_bytes)
                print(log.read().decode(errors="replace"), end="", file=sys.stderr)
                self._echoed_bytes = log.tell()
        if outcome[0] == "error":
            raise outcome[1]
        return outcome[1]

    @contextmanager
    def paused(self, at_most_s: float) -> Iterator[None]:
        """Keep the child and its descendants off the device. The limit is in case they hold a lock of the driver's."""
        if not self.alive:
            yield
            return
        resume = partial(reaper.on_tree, self._process.pid, psutil.Process.resume)
        timer = threading.Timer(at_most_s, resume)
        timer.start()
        try:
            reaper.on_tree(self._process.pid, psutil.Process.suspend)
            yield
        finally:
            timer.cancel()
            resume()

    def output(self) -> str:
        """The end of what the child has written to stdout and stderr."""
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - _TAIL_BYTES, 0))
            return log.read().decode(errors="replace").strip()

    def close(self) -> None:
        if self._release:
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
        if status >= 1 << 31:  # an exception on Windows, such as 0xC0000005 for a stray access
            return f"died (0x{status:X})"
        return f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"

    def _ending(self, what: str) -> ChildError:
        message = f"The child process {what}."
        if self.trace.phase and not self.trace.since:
            message += " That was after the phase had ended, as a stray write can cause."
        return ChildError(message + (f" Its last output:\n{output}" if (output := self.output()) else ""))


def _exchange(process: Any, requests: queue.SimpleQueue, answers: queue.SimpleQueue) -> None:
    """The pipes have a thread to themselves, since a child that hangs blocks whoever reads or writes them."""
    with suppress(Exception), process.stdin, process.stdout:
        while request := requests.get():
            process.stdin.write(len(request).to_bytes(8, "little") + request)
            process.stdin.flush()
            del request  # it may hold gigabytes
            while (message := pickle.load(process.stdout))[0] not in ("result", "error"):
                answers.put(message)
            answers.put(message)
    answers.put(("ended", None))


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        reaper.kill_tree(process.pid)
    with suppress(subprocess.TimeoutExpired):  # a driver can hold a killed process; subprocess reaps it later
        process.wait(timeout=0.5)
    if process.stdin and not process.stdout:  # the reaper's
        process.stdin.close()


def _release(owner_pid: int, resources: ExitStack) -> None:
    if os.getpid() == owner_pid:  # not in a fork
        resources.close()


# The rest runs in the child.
_answers: BinaryIO
_sending = threading.Lock()


def _send(kind: str, value: Any) -> None:
    data = pickle.dumps((kind, value), protocol=5)
    with _sending:
        _answers.write(data)
        _answers.flush()


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Tell the parent that a phase with a time limit begins, and that it ends."""
    _send("begin", name)
    try:
        yield
    finally:
        _send("end", name)


def tell(message: str) -> None:
    """Send the parent a message at once, since a crash may follow."""
    _send("message", message)


def _send_error(error: Exception) -> None:
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:  # it would not arrive as itself
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the child process:\n{trace}")
    _send("error", error)


def _serve(answers: int) -> None:
    """The first request makes the object, and the rest call it."""
    global _answers
    if sys.platform != "win32":  # Windows writes no core files
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not leave gigabytes in the user's folder
    _answers, requests, made = os.fdopen(answers, "wb"), sys.stdin.buffer, None
    while size := int.from_bytes(requests.read(8), "little"):
        try:
            work, args = pickle.loads(requests.read(size))
            if made is None:
                made = work(*args)
                _send("result", None)
            else:
                _send("result", getattr(made, work)(*args))
        except Exception as error:
            _send_error(error)
    os._exit(0)  # the parent is gone
