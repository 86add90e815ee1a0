"""The examples of each page run in order, as a reader would type them, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from vklab.cli import make_parser
from vklab.gpu.shader import read_shader

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# An example that needs a model, a build or hardware of the reader's own stands under <!-- not run: why -->.
EXAMPLE = re.compile(r"(?<!-->\n)^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
READERS_FILES = {
    "mine.comp": read_shader("matvec/naive.comp"),
    "scratch.comp": read_shader("matvec/plain.comp"),
    "perf.txt": "MUL_MAT_ID(type_a=q8_0,type_b=f32,n_mats=8,n_used=2,b=1,m=64,n=2,k=64): 9 runs - 2.00 us/run",
}


def commands(text):
    """The arguments of each `vklab` command, in a block or in the prose."""
    found = re.findall(r"(?:^|`)(?:\./run )?vklab ([a-z][^`\n]*)", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(command, comments=True) for command in found]


EXAMPLES = {page.name: found for page in PAGES if (found := EXAMPLE.findall(page.read_text("utf-8")))}
RELEASED = {
    f"{page} of {path.parent.name}": examples
    for path in ROOT.glob("tests/release/*/examples.json")
    for page, examples in json.loads(path.read_text("utf-8")).items()
    if list(map(tuple, examples)) != EXAMPLES.get(page)
}


@pytest.mark.slow
@pytest.mark.parametrize("examples", (EXAMPLES | RELEASED).values(), ids=EXAMPLES | RELEASED)
def test_the_examples_run(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    for name, text in READERS_FILES.items():
        Path(name).write_text(text)
    for language, example in examples:
        for words in commands(example) if language == "sh" else []:
            done = subprocess.run([sys.executable, "-m", "vklab", *words], capture_output=True, text=True)
            assert done.returncode == 0, f"{words}\n{done.stdout}{done.stderr}"
    script = "\n".join(example for language, example in examples if language == "python")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_exists_with_its_options(page):
    text = page.read_text("utf-8")
    quoted = "\n".join(re.findall(r"```sh.*?```|`[^`\n]+`", text, re.DOTALL))
    for words in commands(quoted):
        assert make_parser().parse_args(words).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_table_of_main_loops_is_that_of_the_recording():
    lines = runpy.run_path(str(ROOT / "scripts/record_cards.py"))["table_lines"]()
    assert len(lines) == 29 and "\n".join(lines) in (ROOT / "docs/cards.md").read_text("utf-8")


def test_the_published_figures_are_those_of_the_recorded_run():
    script = runpy.run_path(str(ROOT / "scripts/plot_performance.py"))
    cells, page = script["cells"](script["read_results"]()), (ROOT / "docs/performance.md").read_text("utf-8")
    lines, summary = script["cell_lines"](cells), script["summary_lines"](cells)
    assert len(lines) == 44 and "\n".join(lines) in page and "\n".join(summary) in page
    for name, count in [("marlin_lines", 5), ("torch_lines", 4), ("q4_k_lines", 3)]:
        assert len(script[name]()) == count and "\n".join(script[name]()) in page


@pytest.mark.parametrize("model", ["granite-3b", "gpt-oss-20b", "qwen3.6-35b"])
def test_the_headline_is_that_of_the_recorded_models(model):
    values = pd.read_csv(ROOT / "notebooks/data/h100-models.csv").set_index(["model", "test", "engine"])["value"]
    cells = []
    for test in ("pp512", "pp16", "tg64"):
        ours, vulkan, cuda = (values[model, test, engine] for engine in ("vklab", "vulkan", "cuda"))
        cells.append(f"{ours:,.0f} ({ours / vulkan:.2f}×, {ours / cuda:.2f}×)")
    assert f"| {model} | {' | '.join(cells)} |" in (ROOT / "README.md").read_text("utf-8")
