"""Make docs/images/playground.png. Do it on an idle machine: the picture shows timings.

./run python tests/ui/screenshot.py
"""

import shutil
import tempfile
from pathlib import Path

from conftest import NOTEBOOKS, open_lab

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), shutil.which("chromium")) as lab:
        page = lab.run("00_playground.ipynb", width=1700)
        done = "document.querySelector('.vklab-status')?.innerText.startsWith('Done')"
        page.wait_for_function(done, polling=1000, timeout=600_000)
        page.wait_for_timeout(1000)
        page.locator(".vklab-playground").screenshot(path=NOTEBOOKS.parent / "docs" / "images" / "playground.png")
