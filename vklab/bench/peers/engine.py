"""What the peers' engines share, on the child's side: the clock."""

import time
from collections.abc import Callable


def clock(submit: Callable[[], None]) -> float:
    start = time.perf_counter()
    submit()
    return time.perf_counter() - start


class Engine:
    """Has the methods of `Peer`, with arguments already checked. Each `prepare_…` also returns its variant."""

    submit: Callable[[], None] | None = None  # computes the prepared batch, and waits for it

    def run(self, repeats: int) -> list[float]:
        if self.submit is None:
            raise RuntimeError("run needs prepare_layer or prepare_mul_mat_id first")
        return [clock(self.submit) for _ in range(repeats)]
