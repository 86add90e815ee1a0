"""Every lesson runs from top to bottom without a network, and shows no error, in a cell or inside a widget."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbclient
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

import vklab
from vklab.paths import NOTEBOOKS

LESSONS = sorted(NOTEBOOKS.glob("0[1-9]*.ipynb"))
OFFLINE = """
import sys

def _refuse_network(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        raise RuntimeError("the lessons must run without a network")

sys.addaudithook(_refuse_network)
"""
# After the lesson, the switch goes to the recordings. ipywidgets shows what an observer raises, and goes on.
SWITCH = """
import gc
from vklab.ui.lessons.source import RECORDED, Source

for _switch in [each for each in gc.get_objects() if type(each) is Source]:
    _switch.value = RECORDED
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
@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_lesson_runs_on_both_settings_of_the_switch(path, tmp_path):
    folder = shutil.copytree(NOTEBOOKS, tmp_path / "notebooks")
    assert problems([*nbformat.read(path, 4).cells, new_code_cell(SWITCH)], folder) == []


def code_of(name):
    return [cell.source for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells if cell.cell_type == "code"]


RELEASED = {
    f"{name} of {path.parent.name}": cells
    for path in Path(__file__).parent.glob("release/*/notebooks.json")
    for name, cells in json.loads(path.read_text("utf-8")).items()
    if cells != code_of(name)
}


@pytest.mark.slow
@pytest.mark.parametrize("cells", RELEASED.values(), ids=RELEASED)
def test_a_users_copy_of_a_released_notebook_runs(cells, tmp_path):
    assert problems(map(new_code_cell, [*cells, SWITCH]), tmp_path) == []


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


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_is_saved_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    assert [cell.id for cell in notebook.cells if cell.get("outputs") or cell.get("execution_count")] == []
