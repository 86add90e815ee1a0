"""What `import vklab` loads, and that the rest of the package works without either of its wings."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vklab

PACKAGE = Path(vklab.__file__).parent
USE_THE_REST = """
import importlib, sys
from pathlib import Path

import vklab

package = Path(vklab.__file__).parent
assert package.parent == Path.cwd()
for file in package.rglob("*.py"):
    if file.name != "__main__.py":
        parts = file.relative_to(package.parent).with_suffix("").parts
        if "\\nimport torch\\n" not in file.read_text("utf-8"):
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
assert all(hasattr(vklab, name) for name in vklab.__all__)

spec = vklab.MoESpec(4, 2, 96, 96, "q8_0")
table = vklab.sweep(spec, variant="matvec", quick=True)
print(table.status[0], vklab.compare(table, table).table.speedup[0])
try:
    vklab.measure(spec, engine=sys.argv[1])
except ValueError as error:
    print(error)
"""


def test_importing_loads_no_heavy_package():
    heavy = {"torch", "transformers", "altair", "ipywidgets", "IPython"}
    script = f"import sys, vklab; print(*{heavy} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == []


@pytest.mark.parametrize(
    ("title", "engine", "files"),
    [
        ("llama.cpp", "ggml", ["llamacpp", "policies.py", "cli", "__main__.py"]),  # several commands are about it
        ("torch", "torch", ["pytorch"]),
    ],
)
def test_the_rest_works_with_a_wing_deleted(tmp_path, title, engine, files):
    def deleted(folder, names):
        return files if Path(folder) == PACKAGE else []

    shutil.copytree(PACKAGE, tmp_path / "vklab", ignore=deleted)
    for name in ("shaders", "notebooks"):
        (tmp_path / name).symlink_to(PACKAGE.parent / name)
    init = tmp_path / "vklab" / "__init__.py"
    text, count = re.subn(rf"(?s)# The wing for {title}\.\n.*?register_engine\(\w+\)\n", "", init.read_text("utf-8"))
    assert count == 1
    init.write_text(text, "utf-8")

    command = [sys.executable, "-c", USE_THE_REST, engine]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcome, refusal = result.stdout.splitlines()
    assert outcome == "ok 1.0"
    assert f"not {engine!r}" in refusal
