"""The time from letting go of a slider to the new point on the page, in real JupyterLab.

    ./run python tests/ui/latency.py

The caches start empty, so the first round compiles shaders and builds pipelines, and the later ones do not.
"""

import os
import random
import shutil
import statistics
import tempfile
from pathlib import Path

from conftest import open_lab

ROUNDS = 4
# Each slider goes away from the default shape and comes back, as shares of its length.
MOVES = {"experts": (0.3, 0.44), "top k": (0.2, 0.47), "batch": (1.0, 0.375), "subgroup": (0.4, 0.2)}
STOPWATCH = """() => {
  const view = document.querySelector('.vklab-throughput');
  const point = () => view.querySelector('[aria-label^="your setting"]')?.getAttribute('aria-label');
  let start, before;
  addEventListener('mouseup', () => { start = performance.now(); before = point(); window.seconds = 0 }, true);
  new MutationObserver(() => {
    if (!window.seconds && point() !== before) window.seconds = (performance.now() - start) / 1000;
  }).observe(view, { childList: true });
}"""


def main():
    pauses = random.Random(0)  # so that moves land at different moments of the work in the background
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = str(Path(folder, "cache"))
        print(f"load before: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
        with open_lab(Path(folder), shutil.which("chromium")) as lab:
            page = lab.run("00_playground.ipynb")
            page.wait_for_selector(".vklab-errors svg")
            page.evaluate(STOPWATCH)
            seconds = {label: [] for label in MOVES}
            for label, share in [(label, share) for label, shares in MOVES.items() for share in shares] * ROUNDS:
                page.wait_for_timeout(pauses.uniform(500, 4000))
                lab.drag(page, label, share)
                seconds[label].append(page.wait_for_function("window.seconds", polling=200).json_value())
        for label, (first, *later) in seconds.items():
            print(
                f"{label:<9} first {first:.2f} s; then median {statistics.median(later):.2f}, most {max(later):.2f} s"
            )


if __name__ == "__main__":
    main()
