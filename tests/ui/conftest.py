"""The fixture `lab` drives a real JupyterLab in Chromium, with no network beyond its own server.

def test_lesson(lab):
    page = lab.run("playground.ipynb")
    lab.wait_until_idle(page)
    page.screenshot(path="lesson.png")
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},  # so that cells out of view are drawn too
}


class Lab:
    """`folder` is a copy of notebooks/. `problems` collects script errors and requests to other hosts, all refused."""

    def __init__(self, browser, folder, url, token):
        self.browser, self.folder, self.url, self.token = browser, folder, url, token
        self.problems = []

    def open(self, notebook, width=1500, height=1000, first_script=""):
        """Returns Playwright's page. `first_script` runs in it before JupyterLab does."""
        page = self.browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)
        page.add_init_script(first_script)
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.route(lambda url: url.startswith("http") and not url.startswith(self.url), self._refuse)
        page.goto(f"{self.url}lab/tree/{notebook}?token={self.token}&reset")
        self.wait_until_idle(page)
        return page

    def run(self, notebook, width=1500, height=1000, first_script=""):
        """Open a notebook and start all its cells."""
        page = self.open(notebook, width, height, first_script)
        page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
        page.wait_for_function("document.querySelector('.jp-CodeCell .jp-InputPrompt').innerText.match(/[*\\d]/)")
        return page

    def wait_until_idle(self, page):
        """Until the kernel is there and no cell is running."""
        page.wait_for_function(
            """window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'
            && ![...document.querySelectorAll('.jp-InputPrompt')].some(prompt => prompt.innerText.includes('*'))""",
            polling=100,
        )

    def execute(self, page, code):
        """Run code in the notebook's kernel, and return what it prints."""
        return page.evaluate(
            """async (code) => {
              const running = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({ code });
              let text = "";
              running.onIOPub = ({ content }) => { text += content.text ?? content.evalue ?? "" };
              await running.done;
              return text.trim();
            }""",
            code,
        )

    def leave(self, page):
        """End the page and its kernel."""
        page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        page.close()

    def _refuse(self, route):
        self.problems.append(f"a request to {route.request.url}")
        route.abort()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the browser tests need chromium on the PATH")
    with open_lab(tmp_path_factory.mktemp("lab"), chromium) as lab:
        yield lab


@contextmanager
def open_lab(tmp_path, chromium):
    folder, token = shutil.copytree(NOTEBOOKS, tmp_path / "notebooks"), secrets.token_hex()
    for name, values in SETTINGS.items():
        path = tmp_path / "JUPYTERLAB_SETTINGS_DIR" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    private = (
        "JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR JUPYTERLAB_SETTINGS_DIR JUPYTERLAB_WORKSPACES_DIR"
    )
    environment = os.environ | {name: str(tmp_path / name) for name in private.split()} | {"JUPYTER_TOKEN": token}
    options = (
        "--no-browser --allow-root --ip=127.0.0.1 --port=0 --expose-app-in-browser --LabApp.extension_manager=readonly"
    )
    with (tmp_path / "lab.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options.split()], cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        announcement, deadline = tmp_path / "JUPYTER_RUNTIME_DIR" / f"jpserver-{server.pid}.json", time.time() + 120
        while not (announcement.exists() and announcement.read_text().endswith("}")):
            assert server.poll() is None and time.time() < deadline, (tmp_path / "lab.log").read_text()
            time.sleep(0.1)
        with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
            yield Lab(browser, folder, json.loads(announcement.read_text())["url"], token)
    finally:
        server.terminate()  # it ends its kernels first
        server.wait(60)
