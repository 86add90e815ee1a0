"""Spread work that releases the GIL (numpy, glslc, the driver's compiler) over the cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        results = list(pool.map(function, items))
    except BaseException as error:
        pool.shutdown(wait=not isinstance(error, KeyboardInterrupt), cancel_futures=True)  # a compile takes seconds
        raise
    pool.shutdown()
    return results
