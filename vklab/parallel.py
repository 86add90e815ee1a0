"""Spread work that releases the GIL (numpy, glslc, the driver's compiler) over the cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 16


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results, in order. An error cancels the calls that have not started."""
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    is_interrupted = False
    try:
        return list(pool.map(function, items))
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        # Ctrl-C does not wait for the calls that are running: a compile can take seconds.
        pool.shutdown(wait=not is_interrupted, cancel_futures=True)
