"""A progress bar for work that takes a while."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(iterable: Any = None, delay: float = 2, **options: Any) -> Any:
    """A tqdm bar that appears after `delay` seconds.

    It is text in a notebook too, since a saved widget turns into an error. There it goes to stdout, as stderr is red.
    """
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
    return tqdm(iterable, delay=delay, leave=False, file=stream, **options)
