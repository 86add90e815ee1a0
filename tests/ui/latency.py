"""The time from a move of the playground's controls until its worker reports the new point, on the default device.

    ./run python tests/ui/latency.py

Moves are made first while the work before them is still going on, and then once it is done.
"""

import queue
import time
from contextlib import closing
from dataclasses import replace

import vklab
from vklab.ui.playground.meter import kernels, live_origin
from vklab.ui.playground.settings import Cell, View
from vklab.ui.playground.worker import Worker

QWEN = {"model": "qwen3.6-35b", "weights": "q4_k", "experts": 256, "top_k": 8}
GPT_OSS = {"model": "gpt-oss-20b", "weights": "mxfp4", "experts": 32, "top_k": 4}
WHILE_BUSY = [{"tokens": 4}, {"top_k": 6}, QWEN, {"tokens": 16}, {"top_k": 2}, {"routing": "zipf"}, GPT_OSS]
WHEN_DONE = [{"tokens": 32}, {"top_k": 3}]


def main():
    origin, reports = live_origin(vklab.open_device()), queue.Queue()
    cell = Cell("granite-3b", "q8_0", "uniform", 40, 8, 8, origin.native_size)
    view = View(origin, cell, kernels(origin), ("ggml", "matvec", "tiled_sorted"))

    def wait(what, condition):
        start = time.perf_counter()
        while True:
            survey, problem = reports.get(timeout=120)
            assert not problem, problem
            if survey.view == view and condition(survey):
                row = survey.current
                return print(f"{time.perf_counter() - start:6.2f} s  {what}: {row.reason or row.time_us}")

    print(origin.label)
    with closing(Worker(view, lambda *report: reports.put(report))) as worker:
        wait("the first point", lambda survey: survey.current)
        for move in WHILE_BUSY + WHEN_DONE:
            if move in WHEN_DONE:
                worker.request(view)
                wait("  the rest of the view", lambda survey: not survey.jobs)
            time.sleep(2 if move in WHEN_DONE else 0.5)  # as a person would; an idle GPU slows down meanwhile
            worker.request(view := replace(view, cell=view.cell._replace(**move)))
            wait(move, lambda survey: survey.current)


if __name__ == "__main__":
    main()
