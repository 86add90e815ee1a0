"""./run, with stand-ins for uname and micromamba that only note how they are called."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MICROMAMBA = 'echo "$@" >>calls; mkdir -p .env/bin; ln -sf "$(type -P true)" .env/bin/python'


@pytest.mark.parametrize(("system", "adds_a_driver"), [("Darwin arm64", True), ("Linux x86_64", False)])
def test_only_apple_silicon_gets_a_gpu_driver_from_conda(tmp_path, system, adds_a_driver):
    for name in ("run", "environment.yml", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for name, script in {"uname": f"echo {system}", "micromamba": MICROMAMBA}.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    subprocess.run(["./run", "true"], cwd=tmp_path, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, check=True)
    assert ("mesa-kosmickrisp" in (tmp_path / "calls").read_text()) == adds_a_driver
