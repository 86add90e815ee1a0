"""What a `Child` runs in its own process: it answers the parent's requests, and reports on the work as it goes."""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

LENGTH_BYTES = 8  # each request starts with its length
METHOD = Ellipsis  # the answer for an attribute that is a method; it stays itself when pickled

_answers: BinaryIO
_sending = threading.Lock()


class Objects:
    """What the parent can reach, by number: 0 is what its factory made, and the rest are results that it had kept."""

    def __init__(self, made: Any) -> None:
        self._objects = [made]

    def get(self, number: int, name: str) -> Any:
        value = getattr(self._objects[number], name)
        return METHOD if callable(value) else value

    def call(self, number: int, method: str, args: tuple[Any, ...]) -> Any:
        return getattr(self._objects[number], method)(*args)

    def call_and_keep(self, method: str, args: tuple[Any, ...]) -> int:
        self._objects.append(self.call(0, method, args))
        return len(self._objects) - 1

    def drop_kept(self) -> None:
        del self._objects[1:]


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


def serve(answers_descriptor: int) -> None:
    """The first request makes the object, and the rest use it."""
    global _answers
    _answers = os.fdopen(answers_descriptor, "wb")
    _forbid_core_files()
    requests = sys.stdin.buffer
    objects = None
    while length := int.from_bytes(requests.read(LENGTH_BYTES), "little"):
        try:
            function, args = pickle.loads(requests.read(length))
            if objects is None:
                objects = Objects(function(*args))
                _send("result", None)
            else:
                _send("result", function(objects, *args))
        except Exception as error:
            _send_error(error)
    os._exit(0)  # the parent is gone


def _forbid_core_files() -> None:
    """A crash must not leave gigabytes in the user's folder. Windows writes no such files."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _send(kind: str, value: Any) -> None:
    data = pickle.dumps((kind, value), protocol=5)
    with _sending:
        _answers.write(data)
        _answers.flush()


def _send_error(error: Exception) -> None:
    where = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:  # it would not arrive as itself
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the child process:\n{where}")
    _send("error", error)
