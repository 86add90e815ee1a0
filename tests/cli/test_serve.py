import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import vklab
from tests.helpers import ROOT
from vklab.cli import main


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, capsys):
    (file := tmp_path / "notes.txt").write_text("mine")
    assert main(["lab", str(file)]) == 2
    assert re.search(r"FOLDER .*folder.*notes\.txt", capsys.readouterr().err)
    assert main(["lab", str(tmp_path / "new"), "--port", "70000"]) == 2
    assert re.search("--port .*65535", capsys.readouterr().err)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "mine"


@contextmanager
def served(tmp_path, *command, program=(sys.executable, "-m", "vklab")):
    """Gives the server's address, the token, the whole address that the command prints, and the process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    private = {name: str(tmp_path / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")}
    environment = {name: value for name, value in os.environ.items() if name != "JUPYTER_TOKEN"} | private
    environment |= {"JUPYTER_PORT": str(port), "BROWSER": "true"}
    options = ["--no-browser", f"--port={port}"] if command else []
    command, log = [*program, *command, *options], tmp_path / "server.log"
    with log.open("w") as file:
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=file, stderr=file)
    try:
        deadline = time.time() + 120
        while not (found := re.search(r"(http://127\.0\.0\.1:\d+/)\S*\?token=(\w+)\n", log.read_text())):
            assert server.poll() is None and time.time() < deadline, log.read_text()
            time.sleep(0.1)
        yield *found.groups(), found[0].strip(), psutil.Process(server.pid)
    finally:
        server.terminate()
        server.wait(60)


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return response.read().decode()


@pytest.mark.slow
def test_lab_serves_the_working_copy_behind_a_token(tmp_path):
    with served(tmp_path, "lab", "my lab") as (url, token, printed, _):
        assert printed.startswith(f"{url}lab/tree/playground.ipynb?")
        (tmp_path / "my lab" / "mine.txt").write_text("mine")
        listing = get(f"{url}api/contents?token={token}")
        assert "mine.txt" in listing and "04_naive_to_fast.ipynb" in listing
        with pytest.raises(urllib.error.HTTPError, match="403"):
            get(f"{url}api/contents")


@pytest.mark.slow
def test_run_prints_the_playgrounds_address_and_shows_the_whole_checkout(tmp_path):
    root = tmp_path / "checkout"
    for name in ("notebooks", "shaders"):
        shutil.copytree(ROOT / name, root / name)
    described = [shutil.copy(ROOT / name, root) for name in ("environment.yml", "pyproject.toml")]
    (root / ".env").mkdir()  # an environment that counts as built, so that the script takes Python from the PATH
    stamped = f"{root}\n".encode() + b"".join(Path(each).read_bytes() for each in described)
    (root / ".env/vklab-stamp").write_bytes(subprocess.check_output("cksum", input=stamped))
    with served(tmp_path, program=[shutil.copy(ROOT / "run", root)]) as (url, token, printed, _):
        assert printed.startswith(f"{url}lab/tree/notebooks/playground.ipynb?")
        assert "naive.comp" in get(f"{url}api/contents/shaders/matvec?token={token}")


@pytest.mark.slow
def test_demo_fills_the_screen_without_code_and_ends_the_kernel_of_a_page_that_is_left(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the browser tests need chromium on the PATH")
    with (
        served(tmp_path, "demo", "--theme=dark") as (url, token, _, server),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        page.route(lambda address: address.startswith("http") and not address.startswith(url), lambda to: to.abort())
        page.goto(f"{url}?token={token}", timeout=120_000)
        expect(page.locator(".vklab-headline")).to_contain_text("pass", timeout=120_000)
        assert not re.search(r"import Playground|Shift\+Enter", page.inner_text("body"))
        expect(page.locator(".vklab-main svg")).to_have_css("filter", re.compile("invert"), timeout=120_000)
        for width, height, least_font in ((1920, 1080, 18), (1280, 720, 12)):
            page.set_viewport_size({"width": width, "height": height})
            box = page.locator(".vklab-page").bounding_box()
            assert box["width"] > 0.9 * width and 0.9 * height < box["y"] + box["height"] <= height
            font = page.locator(".vklab-page").evaluate("page => parseFloat(getComputedStyle(page).fontSize)")
            assert font >= least_font
        with page.expect_download(timeout=120_000) as download:
            page.get_by_role("button", name="Download CSV").click()
        assert set(vklab.load_results(download.value.path())["status"]) == {"ok"}

        processes = server.children(recursive=True)
        page.goto(f"{url}login")
        assert processes and psutil.wait_procs(processes, timeout=50)[1] == []  # sooner than an idle kernel is culled
        page.context.clear_cookies()
        page.goto(url)
        assert page.url.startswith(f"{url}login")
