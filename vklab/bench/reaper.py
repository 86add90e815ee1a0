"""A small process that kills a child process when their common parent dies.

The child cannot watch for that itself: code that hangs while it holds the GIL, as in loading a library, stops all its
threads. This file runs as a script, and imports nothing of vklab.
"""

import shutil
import sys
from collections.abc import Callable
from contextlib import suppress

import psutil


def on_tree(process: psutil.Process | int, action: Callable[[psutil.Process], None]) -> None:
    """Act on a process and its descendants, as far as they still exist."""
    with suppress(psutil.Error):
        root = psutil.Process(process) if isinstance(process, int) else process
        for each in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                action(each)


def kill_tree(process: psutil.Process | int) -> None:
    on_tree(process, psutil.Process.kill)


if __name__ == "__main__":
    with suppress(psutil.Error):
        child = psutil.Process(int(sys.argv[1]))  # it will not be mistaken for a later process with the same id
        sys.stdin.read()  # nothing is ever written: this returns when the parent is gone
        kill_tree(child)
        shutil.rmtree(sys.argv[2], ignore_errors=True)
