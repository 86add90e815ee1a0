"""A progress bar for work that takes a while."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(iterable: Any = None, **options: Any) -> Any:
    """It is text in a notebook too, since a saved widget turns into an error. There stderr would be shown in red."""
    return tqdm(iterable, delay=2, leave=False, file=sys.stdout if "ipykernel" in sys.modules else None, **options)
