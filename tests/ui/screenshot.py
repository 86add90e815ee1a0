"""Make docs/images/playground.png, from the recorded device.

./run python tests/ui/screenshot.py
"""

import shutil
import tempfile
from pathlib import Path

from conftest import NOTEBOOKS, open_lab

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), shutil.which("chromium")) as lab:
        page = lab.run("playground.ipynb", width=1720, height=880)
        page.get_by_label("device", exact=True).select_option(label="Recorded on an H100")
        page.wait_for_selector(".vklab-main :text('recorded on')")
        page.wait_for_timeout(2000)  # for the other charts
        page.locator(".vklab-playground").screenshot(path=NOTEBOOKS.parent / "docs" / "images" / "playground.png")
