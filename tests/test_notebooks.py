"""Every lesson runs from top to bottom without a network, and shows no error, in a cell or inside a widget."""

import ast
import json
import os
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

import vklab
from vklab import policies
from vklab.gpu.shader import read_shader
from vklab.paths import NOTEBOOKS
from vklab.ui import charts
from vklab.ui.workbench.magics import _PARSER
from vklab.workbench.options import shader_from
from vklab.workbench.review import review

LESSONS = sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
WITHOUT_EXERCISES = [path for path in LESSONS if path.stem != "08_exercises"]  # which fail until they are solved
WITH_CODE = [NOTEBOOKS / "playground.ipynb", *LESSONS]
OFFLINE = """
import sys

def _refuse_network(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        raise RuntimeError("the lessons must run without a network")

sys.addaudithook(_refuse_network)
"""
# After the lesson, the switch goes to the recordings. ipywidgets shows what an observer raises, and goes on.
SWITCH = """
if "lesson" in globals():
    lesson.switch.value = "recorded on an H100"
"""
SIGNS = ("Traceback (most recent call last)", "This failed:", "There is no recording", "wrong, not drawn")
SIGNS += ("Warning: ", "failed, not drawn", "No time to show: wrong", "No time to show: failed")


class Watcher(nbclient.NotebookClient):
    """Sees every message, so also what a widget showed for a while, and what other threads wrote."""

    def process_message(self, message, cell, cell_index):
        content = message["content"]
        state = content.get("data", {}).get("state", {}) if message["msg_type"].startswith("comm") else None
        shown = json.dumps(content if state is None else [state.get(key) for key in ("value", "spec", "outputs")])
        if message["msg_type"] == "error" or '"output_type": "error"' in shown:
            self.problems.append(f"cell {cell_index}: {content.get('ename')}: {content.get('evalue', shown)}")
        self.problems += [f"cell {cell_index}: {shown[shown.index(sign) :][:300]}" for sign in SIGNS if sign in shown]
        return super().process_message(message, cell, cell_index)


def problems(cells, folder, **environment):
    """Cells are numbered from 1."""
    notebook = new_notebook(cells=[new_code_cell(OFFLINE), *cells])
    client = Watcher(notebook, timeout=600, allow_errors=True, resources={"metadata": {"path": folder}})
    client.problems = []
    client.execute(env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment)
    return client.problems


@pytest.mark.slow
@pytest.mark.parametrize("path", WITHOUT_EXERCISES, ids=lambda path: path.stem)
def test_lesson_runs_on_both_settings_of_the_switch(path, tmp_path):
    folder = shutil.copytree(NOTEBOOKS, tmp_path / "notebooks")
    assert problems([*nbformat.read(path, 4).cells, new_code_cell(SWITCH)], folder) == []


def code_of(name):
    return [cell.source for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells if cell.cell_type == "code"]


PUBLIC_MODULES = {
    "vklab": [*vklab.__all__, "policies", "ui"],
    "vklab.policies": policies.__all__,
    "vklab.ui": [*vklab.ui.__all__, "charts", "timeline"],
    "vklab.ui.charts": charts.__all__,
    "vklab.ui.timeline": ["chart", "perfetto"],
}


def private_names(code):
    """The names of vklab that this code imports or reaches with a dot, and that are not public."""
    tree = ast.parse(re.sub(r"(?m)^%.*", "", code))
    used = set()
    modules = {}  # by the name that the code has for each
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                used.add(name)
                modules[alias.asname or alias.name] = name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            name = f"{modules.get(first)}.{rest}"
            if name.rpartition(".")[0] in PUBLIC_MODULES:
                used.add(name)
    public = {f"{module}.{name}" for module, names in PUBLIC_MODULES.items() for name in names}
    return {name for name in used - public if name.startswith("vklab.")}


@pytest.mark.parametrize(
    "path", [*sorted(NOTEBOOKS.glob("*.ipynb")), *sorted(NOTEBOOKS.glob("lessons/*.py"))], ids=lambda path: path.name
)
def test_the_notebooks_and_their_helpers_use_only_the_public_api(path):
    if path.suffix == ".py":
        code = path.read_text("utf-8")
    else:
        code = "\n".join(cell for cell in code_of(path.stem) if not cell.startswith("%%"))
    assert private_names(code) == set()


def test_each_way_to_a_private_name_is_noticed():
    code = """
import vklab, vklab.paths
from vklab.gpu.shader import Shader
from vklab.ui import Panel, charts
vklab.sweep(vklab.bench.sizes.SMALL, charts._plot, vklab.ui.palette.INK, charts.show)
"""
    expected = {"paths", "gpu.shader.Shader", "bench", "ui.charts._plot", "ui.palette"}
    assert private_names(code) == {f"vklab.{name}" for name in expected}


def test_the_helpers_shader_includes_none_of_vklabs():
    assert "#include" not in (NOTEBOOKS / "lessons/trace_ballot.comp").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("path", LESSONS[1:8], ids=lambda path: path.stem)
def test_lesson_runs_without_a_vulkan_driver(path, tmp_path):
    folder = shutil.copytree(NOTEBOOKS, tmp_path / "notebooks")
    cells = [*nbformat.read(path, 4).cells, new_code_cell("assert lesson.device is None")]
    no_driver = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "no driver.json"))
    assert problems(cells, folder, **no_driver) == []


AT_ONCE = """
import time
import vklab
from vklab.ui import Playground

playground = Playground()
while playground.results.empty:
    time.sleep(0.1)
assert set(playground.results["status"]) == {{"ok"}}
spec = vklab.MoESpec(4, 2, 64, 64, "q8_0")
assert set(vklab.sweep(spec, {tokens}, path="shared.csv")["status"]) == {{"ok"}}
vklab.tune(spec, {tokens}, budget_s=0.01, variant="matvec")
playground.close()
"""


@pytest.mark.slow
def test_two_notebooks_at_once_share_empty_caches_a_tuning_file_and_results(tmp_path, monkeypatch):
    def run(tokens):
        return problems([new_code_cell(AT_ONCE.format(tokens=tokens))], tmp_path, XDG_CACHE_HOME=str(tmp_path))

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [[1, 4], [2, 8]])) == [[], []]
    assert sorted(vklab.load_results(tmp_path / "shared.csv")["tokens"]) == [1, 2, 4, 8]
    spec = vklab.MoESpec(4, 2, 64, 64, "q8_0")
    assert all("tuned" in vklab.explain(spec, tokens, variant="matvec").reason for tokens in (1, 2, 4, 8))


@pytest.mark.slow
def test_each_kind_of_error_is_noticed(tmp_path):
    sources = [
        "import ipywidgets, sys",
        "1 / 0",
        "with ipywidgets.Output():\n    1 / 0",
        "slider = ipywidgets.IntSlider()\nslider.observe(lambda change: 1 / 0, 'value')\nslider.value = 1",
        "label = ipywidgets.HTML()\nlabel.value = '<b>This failed:</b> no device'\nlabel.value = ''",
        "sys.audit('socket.connect', None, ('127.0.0.1', 0))",  # the event alone: nothing is opened
    ]
    found = problems(map(new_code_cell, sources), tmp_path)
    assert {problem.partition(":")[0] for problem in found} == {f"cell {number}" for number in range(2, 7)}


@pytest.mark.parametrize("path", WITH_CODE, ids=lambda path: path.stem)
def test_notebook_is_saved_as_the_publishing_script_leaves_it(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = {kind for output in outputs for kind in output.get("data", [output.output_type])}
    assert kinds <= {"image/png", "text/html", "text/markdown", "text/plain", "stream"}
    assert "image/png" in kinds or path.stem in ("10_workbench", "08_exercises")  # their figures are text
    assert outputs and path.stat().st_size < 400_000 and "widgets" not in notebook.metadata
    assert not any(cell.get("execution_count") for cell in notebook.cells)
    text = json.dumps([{**output, "data": {**output.get("data", {}), "image/png": ""}} for output in outputs])
    assert [sign for sign in (*SIGNS, "/home/", "/tmp/", "/root/", str(NOTEBOOKS.parent)) if sign in text] == []


@pytest.mark.parametrize("path", LESSONS[:7], ids=lambda path: path.stem)
def test_the_glsl_in_a_lesson_is_that_of_the_shaders(path):
    cells = nbformat.read(path, 4).cells
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    quotes = re.findall(r"```cpp\n// shaders/(\S+)\n(.*?)```", prose, re.DOTALL)
    assert len(quotes) == prose.count("```cpp") and (quotes or "#version 460" in str(cells))
    for file, quote in quotes:
        lines = iter(map(str.strip, read_shader(file).splitlines()))  # an iterator, so that their order counts
        assert [line for line in map(str.strip, quote.splitlines()) if line != "// …" and line not in lines] == []
    assert "Next: " in cells[-1].source
    assert all((NOTEBOOKS / name).is_file() for name in re.findall(r"\]\((?!https:)(.+?)\)", prose))


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_each_prediction_is_followed_by_an_answer_to_unfold(path):
    answered = r"\*\*Predict(?:.+\n)+\n<details><summary>Answer</summary>\n\n(?:.+\n)+\n</details>"
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "markdown":
            assert len(re.findall(answered, cell.source)) == len(re.findall(r"\bPredict\b", cell.source)), cell.source


def test_the_course_gives_every_notebook_a_time_and_the_readme_agrees():
    def steps(text):
        rows = re.findall(r"^\| \[.+?\]\((?:notebooks/)?(\w+\.ipynb)\).*? \| (\d+) \|", text, re.MULTILINE)
        return [(name, int(minutes)) for name, minutes in rows]

    course = steps("\n".join(cell.source for cell in nbformat.read(NOTEBOOKS / "course.ipynb", 4).cells))
    assert {name for name, _ in course} == {path.name for path in WITH_CODE}
    assert sum(minutes for _, minutes in course[:3]) == 45
    assert steps((NOTEBOOKS.parent / "README.md").read_text("utf-8")) == course


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["00_first_kernel", "08_exercises", "09_bring_your_own", "10_workbench", "11_inside_llama_cpp"]
)
def test_a_cell_that_needs_a_device_says_so_in_one_line(name, tmp_path):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    folder = shutil.copytree(NOTEBOOKS, tmp_path / "notebooks")
    client = nbclient.NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": folder}})
    no_driver = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "no driver.json"))
    client.execute(env=os.environ | no_driver)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    complaints = ["\n".join(output.traceback) for output in outputs if output.output_type == "error"]
    complaints += [output.text.strip() for output in outputs if output.get("name") == "stderr"]
    assert len(complaints) >= 3
    causes = "No Vulkan driver|FileNotFoundError.*results.csv"  # the second: a chart of what a sweep could not write
    assert [text for text in complaints if "\n" in text.strip() or not re.search(causes, text)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reduce", "unpack", "ballot"])
def test_an_exercise_fails_as_it_stands_and_its_solution_passes_every_case(name):
    (cell,) = [each for each in code_of("08_exercises") if each.startswith(f"%%shader {name} ")]
    line, skeleton = cell.removeprefix("%%shader ").split("\n", 1)
    solution = (NOTEBOOKS / "solutions" / f"{name}.comp").read_text("utf-8")
    given = [line for line in skeleton.splitlines() if not re.match(r" *// \d\.", line)]
    assert set(given) < set(solution.splitlines())
    options = _PARSER.parse_args(shlex.split(line))
    failed = review(shader_from(options, name, skeleton + "\n"), weights=options.weights)
    assert [row.status for row in failed.checks.values()] == ["fail"] and not failed.timings
    assert [*failed.checks.values()][-1].mismatch  # it compiles and runs
    passed = review(shader_from(options, name, solution), ["all"], weights=options.weights)
    assert {case: row.reason for case, row in passed.checks.items() if row.status == "fail"} == {}
    assert [row.status for row in passed.timings] == ["ok", "ok"]
