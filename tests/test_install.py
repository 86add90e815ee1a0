"""The package as a user gets it, in a clean venv outside the checkout, with the machine's driver and glslc."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("a home with spaces")
    run(sys.executable, "-m", "venv", "venv", cwd=home)
    return home


def check_installation(home):
    python = home / "venv/bin/python"
    code = "import vklab.paths, vklab.ui; vklab.ui.Playground; print(vklab.paths.DATA)"
    data = Path(run(python, "-c", code, cwd=home).strip())
    assert data.is_relative_to(home) and (data / "h100.csv").exists() and (data.parent / "playground.ipynb").exists()
    assert " ok " in run(home / "venv/bin/vklab", "bench", "--tokens", "1", "4", cwd=home)


def test_from_a_wheel(home):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", ROOT, cwd=home)
    (wheel,) = home.glob("vklab-*.whl")
    shaders = {f"vklab/{path.relative_to(ROOT).as_posix()}" for path in ROOT.glob("shaders/*/*")}
    assert shaders <= set(zipfile.ZipFile(wheel).namelist())
    run(home / "venv/bin/python", "-m", "pip", "install", "--quiet", "--no-compile", wheel, cwd=home)
    check_installation(home)


def test_from_a_git_url(home):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    run(home / "venv/bin/python", "-m", "pip", "uninstall", "--yes", "--quiet", "vklab", cwd=home)
    run(home / "venv/bin/python", "-m", "pip", "install", "--quiet", "--no-compile", f"git+{ROOT.as_uri()}", cwd=home)
    check_installation(home)
