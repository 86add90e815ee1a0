"""What the peers' engines share, on the child's side: the clock."""

import time
from collections.abc import Callable


def clock(submit: Callable[[], None]) -> float:
    start = time.perf_counter()
    submit()
    return time.perf_counter() - start


class Engine:
    """Load weights, prepare a batch, then run it.

    `load_layer(weights, routers, copies)` uploads a chain in which layer i has `routers[i]` and copy `i % copies`.
    `prepare_layer(x)` builds x += moe(x) for each, and returns the first layer's output, its ids and the variant.
    """

    submit: Callable[[], None] | None = None  # computes the prepared batch, and waits for it

    def run(self) -> float:
        """The wall seconds of one submission."""
        if self.submit is None:
            raise RuntimeError("run needs prepare_layer or prepare_mul_mat_id first")
        return clock(self.submit)
