"""An object in a process of its own, for work that may crash, hang or need another environment.

This is the parent's side. child_main.py is what the child runs.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import cloudpickle
import psutil

from vklab.bench import child_main, reaper
from vklab.bench.child_main import LENGTH_BYTES, METHOD, Objects

# multiprocessing's own start-up would run a user's script again. Before anything can print, stdout is set aside for the
# answers, and all other output goes to stderr.
_START = (
    "import os, sys; answers = os.dup(1); os.dup2(2, 1); sys.path[:] = sys.argv[1:]; "
    f"from {child_main.__name__} import serve; serve(answers)"
)
# A Ctrl-C between calls must not reach the child.
_OWN_PROCESS_GROUP: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_OUTPUT_TAIL_BYTES = 4000
_MOST_MESSAGES = 3
_POLL_S = 0.01


class ChildError(RuntimeError):
    """The child process has ended: it crashed or ran out of time."""


@dataclass
class Trace:
    """How far the child has come. It outlives a crash."""

    phase: str = ""  # the latest to begin
    since: float | None = None  # by time.monotonic, while that phase lasts
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    messages: list[str] = field(default_factory=list)  # the first few

    @property
    def elapsed_s(self) -> float:
        """In the phase that is under way."""
        if self.since is None:
            return 0
        return time.monotonic() - self.since

    def note(self, kind: str, text: str) -> None:
        """Take in a "begin", an "end" or a "message" from the child."""
        if kind == "begin":
            self.phase = text
            self.since = time.monotonic()
        elif kind == "end":
            self.end_phase()
        elif len(self.messages) < _MOST_MESSAGES:
            self.messages.append(text)

    def end_phase(self) -> None:
        if self.since is not None:
            self.seconds[self.phase] = self.seconds.get(self.phase, 0) + self.elapsed_s
            self.since = None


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
        self.starts = 0
        self.echo = False
        self.trace = Trace()
        self._recipe = (factory, args)
        self._env = env or {}
        self._launcher = launcher
        self._finalizer: weakref.finalize | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return bool(self._finalizer and self._finalizer.alive and self._process.poll() is None)

    @property
    def ready(self) -> bool:
        """Whether `factory` has run, so that a call would not have to wait for it."""
        return self.alive and (self._is_made or not self._answers.empty())

    def start(self) -> None:
        """Returns at once. It does nothing if the child is alive."""
        if self.alive:
            return
        self.close()
        recipe = cloudpickle.dumps(self._recipe)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._is_made = False
        self._echoed_bytes = 0
        with ExitStack() as resources:
            self._launch(resources)
            pipes = (self._process, self._requests, self._answers)
            threading.Thread(target=_exchange, args=pipes, daemon=True).start()
            self._requests.put(recipe)
            self.starts += 1
            self._finalizer = weakref.finalize(self, _close_unless_forked, os.getpid(), resources.pop_all())

    def _launch(self, resources: ExitStack) -> None:
        """Start the child and its reaper. A killed child cannot tidy up, so its TMPDIR is a folder of ours."""
        folder = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._log = Path(folder, "output")
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*self._launcher, sys.executable, "-u", "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "TMPDIR": folder, **self._env},
                **_OWN_PROCESS_GROUP,
            )
        resources.callback(self._requests.put, None)  # ends the thread of `_exchange`
        resources.callback(_kill, self._process)

        command = [sys.executable, "-P", reaper.__file__, str(self._process.pid), folder]
        reaper_process = subprocess.Popen(command, stdin=subprocess.PIPE, **_OWN_PROCESS_GROUP)
        assert reaper_process.stdin
        resources.callback(reaper_process.stdin.close)
        resources.callback(_kill, reaper_process)

    def close(self) -> None:
        if self._finalizer:
            self._finalizer()

    def call(
        self,
        method: str,
        *args: Any,
        timeout_s: float | None = None,
        phase_limit_s: float | None = None,
        watch: Callable[[], None] | None = None,
    ) -> Any:
        """The result of the object's `method(*args)`. `watch` is called meanwhile, and may raise to end the child."""
        return self.request(Objects.call, (0, method, args), timeout_s, phase_limit_s, watch)

    def call_and_keep(
        self, method: str, *args: Any, timeout_s: float | None = None, phase_limit_s: float | None = None
    ) -> "Proxy":
        """Like `call`, but the result stays in the child until `drop_kept`. The limits hold for its methods too."""
        number = self.request(Objects.call_and_keep, (method, args), timeout_s, phase_limit_s)
        return Proxy(self, number, timeout_s, phase_limit_s)

    def drop_kept(self, timeout_s: float | None = None) -> None:
        self.request(Objects.drop_kept, (), timeout_s)

    def request(
        self,
        action: Callable[..., Any],
        args: tuple[Any, ...],
        timeout_s: float | None = None,
        phase_limit_s: float | None = None,
        watch: Callable[[], None] | None = None,
    ) -> Any:
        """Have the child run `action`, a method of `Objects`."""
        request = cloudpickle.dumps((action, args))
        self.start()
        wait = partial(self._wait_for_answer, time.monotonic(), timeout_s, phase_limit_s, watch)
        try:
            if not self._is_made:
                kind, value = wait()
                if kind == "error":
                    raise value
                self._is_made = True
            self._requests.put(request)
            kind, value = wait()
        except BaseException:  # the work may never finish
            self.trace.end_phase()
            self.close()
            raise
        if self.echo:
            self._echo_output()
        if kind == "error":
            raise value
        return value

    def _wait_for_answer(
        self, start: float, timeout_s: float | None, phase_limit_s: float | None, watch: Callable[[], None] | None
    ) -> tuple[str, Any]:
        """A "result" or an "error", with its value."""
        while True:
            with suppress(queue.Empty):
                kind, value = self._answers.get(timeout=_POLL_S)
                if kind in ("result", "error"):
                    return kind, value
                if kind == "ended":
                    raise self._error(self._cause_of_death())
                self.trace.note(kind, value)
            if watch:
                watch()
            if phase_limit_s and self.trace.elapsed_s > phase_limit_s:
                raise ChildError(f"Stopped at the time limit of {phase_limit_s:g} s. Is there an endless loop?")
            if timeout_s and time.monotonic() > start + timeout_s:
                raise self._error(f"was stopped after {timeout_s:g} s")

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
            log.seek(max(self._log.stat().st_size - _OUTPUT_TAIL_BYTES, 0))
            return log.read().decode(errors="replace").strip()

    def _echo_output(self) -> None:
        with self._log.open("rb") as log:
            log.seek(self._echoed_bytes)
            print(log.read().decode(errors="replace"), end="", file=sys.stderr)
            self._echoed_bytes = log.tell()

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status >= 1 << 31:  # an exception on Windows, such as 0xC0000005 for a stray access
            return f"died (0x{status:X})"
        if status < 0:
            return f"died ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def _error(self, what_happened: str) -> ChildError:
        message = f"The child process {what_happened}."
        if self.trace.phase and not self.trace.since:
            message += " That was after the phase had ended, as a stray write can cause."
        output = self.output()
        if output:
            message += f" Its last output:\n{output}"
        return ChildError(message)


class Proxy:
    """Stands in for an object that a child has kept. Its attributes are read there, and its methods are called there.

    Its calls are noted in the `trace` that the child had when the object was made, so each point has its own.
    """

    def __init__(self, child: Child, number: int, timeout_s: float | None, phase_limit_s: float | None) -> None:
        self._child = child
        self._number = number
        self._limits_s = (timeout_s, phase_limit_s)
        self._process_number = child.starts
        self._trace = child.trace

    def __getattr__(self, name: str) -> Any:
        value = self._request(Objects.get, name)
        if value is not METHOD:
            return value

        def method(*args: Any) -> Any:
            return self._request(Objects.call, name, args)

        return method

    def _request(self, action: Callable[..., Any], *args: Any) -> Any:
        if not self._child.alive or self._child.starts != self._process_number:
            raise ChildError("The child process has ended.")
        self._child.trace = self._trace
        return self._child.request(action, (self._number, *args), *self._limits_s)


def _exchange(process: Any, requests: queue.SimpleQueue, answers: queue.SimpleQueue) -> None:
    """The pipes have a thread to themselves, since a child that hangs blocks whoever reads or writes them."""
    with suppress(Exception), process.stdin, process.stdout:
        while request := requests.get():
            process.stdin.write(len(request).to_bytes(LENGTH_BYTES, "little") + request)
            process.stdin.flush()
            del request  # it may hold gigabytes
            kind = ""
            while kind not in ("result", "error"):
                kind, value = pickle.load(process.stdout)
                answers.put((kind, value))
    answers.put(("ended", None))


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        reaper.kill_tree(process.pid)
    with suppress(subprocess.TimeoutExpired):  # a driver can hold a killed process; subprocess reaps it later
        process.wait(timeout=0.5)


def _close_unless_forked(owner_pid: int, resources: ExitStack) -> None:
    if os.getpid() == owner_pid:
        resources.close()
