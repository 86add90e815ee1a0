import gc
import os
import select
import signal
import subprocess
import sys
import threading
from importlib import import_module

import numpy as np
import pytest

from vklab.bench.child import Child, ChildError
from vklab.bench.child_main import phase, tell


def python(**options):
    """A child whose methods are Python's built-in functions."""
    return Child(import_module, "builtins", **options)


def pid_of(child):
    return child.call("eval", "__import__('os').getpid()")


def assert_gone(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.fixture(scope="module")
def shared():
    with python(env={"VKLAB_TEST_WORD": "größe"}) as child:
        yield child


def test_the_object_keeps_its_state():
    with Child(list, [3, 1]) as child:
        child.call("append", 2)
        child.call("sort")
        assert child.call("copy") == [1, 2, 3]


def test_a_proxy_reaches_a_kept_result_until_its_process_ends():
    with python() as child:
        number, words = child.call_and_keep("complex", 3, 4), child.call_and_keep("list", "ba")
        words.sort()
        assert (number.imag, words.copy()) == (4, ["a", "b"])
        child.close()
        child.start()
        with pytest.raises(ChildError, match="ended"):
            words.copy()


def test_the_environment_is_added_to(shared):
    environment = shared.call("eval", "dict(__import__('os').environ)")
    assert (environment["VKLAB_TEST_WORD"], environment["PATH"]) == ("größe", os.environ["PATH"])
    assert "VKLAB_TEST_WORD" not in os.environ


def test_arrays_of_any_layout_go_there_and_back(shared):
    large = np.arange(6_000_000, dtype=np.float32).reshape(2000, -1)
    arrays = [large, large.T, large[::7, ::3], np.empty((0, 4)), np.frombuffer(b"read-only", np.uint8)]
    for sent, received in zip(arrays, shared.call("list", arrays), strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)


def test_exceptions_arrive_and_the_child_lives_on(shared):
    with pytest.raises(ValueError, match="invalid literal") as caught:
        shared.call("int", "many")
    assert "In the child process" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="Local: unpicklable"):
        shared.call("exec", "class Local(Exception): pass\nraise Local('unpicklable')", {})
    with pytest.raises(TypeError, match="pickle"):
        shared.call("memoryview", b"a result that cannot travel")
    with pytest.raises(TypeError, match="pickle"):
        shared.call("id", threading.Lock())
    assert shared.call("abs", -2, timeout_s=60) == 2


def test_printing_does_not_disturb_the_answers(shared):
    assert shared.call("print", "noise" * 100_000 + "end") is None
    assert shared.output().endswith("noiseend")


def test_the_trace_outlives_a_crash_and_a_watcher_can_end_the_call():
    def watch():
        if watched.trace.phase == "begun":
            raise LookupError

    crashing, watched = python(), python()
    with pytest.raises(ChildError, match="Abort"):
        crashing.call("exec", "tell('so far'); __import__('os').abort()", {"tell": tell})
    pid = pid_of(watched)
    with pytest.raises(LookupError):
        watched.call("exec", "with phase('begun'):\n  while True: pass", {"phase": phase}, watch=watch)
    assert crashing.trace.messages == ["so far"]
    assert_gone(pid)


def test_a_failing_factory_raises():
    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        Child(import_module, "no_such_module").call("anything")


@pytest.mark.parametrize(("end", "cause"), [("os.abort()", "Abort"), ("sys.exit(3)", "status 3")])
def test_a_crash_is_reported_with_the_last_output(end, cause):
    child = python()
    with pytest.raises(ChildError, match=rf"(?s){cause}.*last words"):
        child.call("exec", f"import os, sys; os.write(2, b'\\xff last words'); {end}")
    assert not child.alive
    assert (child.call("abs", -1), child.starts) == (1, 2)


def test_a_time_limit_ends_the_child():
    child = python()
    pid = pid_of(child)
    child.call("print", "about to hang")
    with pytest.raises(ChildError, match=r"(?s)after 0\.1 s.*about to hang"):
        child.call("exec", "while True: pass", timeout_s=0.1)
    assert_gone(pid)


def test_a_paused_child_answers_only_once_the_pause_or_its_limit_is_over():
    with python() as child:
        with child.paused(60):  # not started yet
            pid = pid_of(child)
        with child.paused(60):
            assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
        assert child.call("abs", -1, timeout_s=30) == 1
        with child.paused(0.1):
            assert child.call("abs", -2, timeout_s=30) == 2
        assert child.starts == 1


def test_close_and_garbage_collection_end_the_child():
    closed, dropped = python(), python()
    pids = pid_of(closed), pid_of(dropped)
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    for pid in pids:
        assert_gone(pid)


def run_script(tmp_path, body):
    """In a script without a `__main__` guard."""
    script = tmp_path / "script.py"
    script.write_text(f"import importlib, os, signal\nfrom vklab.bench.child import Child\n{body}")
    return subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60, start_new_session=True)


def test_ctrl_c_ends_only_a_child_that_is_in_a_call(tmp_path):
    body = """
signal.signal(signal.SIGINT, signal.default_int_handler)
idle, busy = (Child(importlib.import_module, "builtins") for _ in range(2))
try:
    busy.call("exec", f"import os\\nos.killpg({os.getpgrp()}, {signal.SIGINT:d})\\nwhile True: pass")
except KeyboardInterrupt:
    print(busy.alive, idle.call("abs", -5))
"""
    assert run_script(tmp_path, body).stdout == "False 5\n"


@pytest.mark.parametrize("hang", ["while True: pass", "__import__('ctypes').PyDLL(None).sleep(600)"])
def test_a_busy_child_dies_with_its_parent_even_if_it_holds_the_gil(tmp_path, hang):
    os.mkfifo(fifo := tmp_path / "held by the child")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    work = f"import os\nheld = open({str(fifo)!r}, 'w')\nos.kill(os.getppid(), 9)\n{hang}"
    result = run_script(tmp_path, f"Child(importlib.import_module, 'builtins').call('exec', {work!r})")
    assert result.returncode == -signal.SIGKILL
    assert select.select([reader], [], [], 60)[0] and os.read(reader, 1) == b""
    os.close(reader)


def test_a_killed_child_leaves_no_temporary_files():
    with python() as child:
        folder = child.call("eval", "__import__('tempfile').mkdtemp()")
        assert os.path.isdir(folder)
    assert not os.path.exists(folder)
