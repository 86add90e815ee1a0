import json
import re
from dataclasses import replace

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

import vklab
from tests.helpers import NOTEBOOKS, read_shader
from vklab.kernels.names import USER_SHADERS
from vklab.results.row import Row, Status
from vklab.ui.workbench import magics
from vklab.workbench.battery import CaseResult
from vklab.workbench.exercises import EXERCISES
from vklab.workbench.review import Review

NAIVE = read_shader("matvec/naive.comp")


@pytest.fixture
def shell(monkeypatch, tmp_path):
    """`shell.run(cell)` gives the cell's last output, by MIME type."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell, outputs = InteractiveShell.instance(), []
    shell.run_line_magic("load_ext", "vklab.ui.workbench")
    render = magics.render
    monkeypatch.setattr(magics, "render", lambda review: outputs.append(render(review)) or outputs[-1])

    def run(cell):
        outputs.clear()
        with capture_output():
            shell.run_cell(cell).raise_error()
        return outputs[-1] if outputs else None

    shell.run, shell.rl_next_input = run, None
    yield shell
    InteractiveShell.clear_instance()


def test_a_compile_error_names_the_line_of_the_cell(shell):
    cell = "%%shader mine --from naive\n" + NAIVE.replace("    store_output(", "    if (row <b> 1) store_output(")
    line = 1 + cell[: cell.index("<b>")].count("\n")
    output = shell.run(cell)
    assert f"cell:{line}: error: 'b' : undeclared identifier" in output["text/plain"]
    assert f"{line} | if (row <b> 1)" in output["text/plain"]
    assert "<b>" not in output["text/html"] and "µs" not in output["text/plain"]


@pytest.mark.slow
def test_a_file_is_made_checked_and_never_overwritten(shell, tmp_path):
    path = tmp_path / "my kernel.comp"
    cell = f'%shader mine --from naive --file "{path}"'
    assert re.search(r"naive +[\d,.]+ µs.*\nmine +[\d,.]+ µs", shell.run(cell)["text/plain"])
    assert path.read_text() == NAIVE
    path.write_text(edited := NAIVE.replace("row % 16 < 8", "row % 16 < 7"))
    output = shell.run(cell)
    assert "rows: 7, 23, 39" in output["text/plain"] and "µs" not in output["text/plain"]
    assert "<svg" in output["text/html"] and path.read_text() == edited
    shell.run("%shader mine --forget")
    assert not USER_SHADERS


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%shader", "--time-limit"),
        ("%shader mine", "give either --from"),
        ("%shader mine --from nave", r"one of naive.*'nave'"),
        ("%shader mine --from naive --case tie", r"case .*one of.*'tie'"),
        ("%shader mine --from naive --tokens 0", r"tokens .*from 1\b.* 0"),
        ("%shader mine --from naive --file no/folder.comp", "No such file"),
        ("%shader naive --forget", "to forget"),
        ("%%shader mine --from naive --file x\nvoid main() {}", "go with %shader"),
        ("%exercise 5", "1, 2, 3, 4"),
    ],
)
def test_a_mistaken_command_says_why_and_leaves_the_cell(shell, cell, message):
    with pytest.raises(UsageError, match=message):
        shell.run(cell)
    assert shell.rl_next_input is None and not USER_SHADERS


@pytest.mark.slow
@pytest.mark.parametrize("number", EXERCISES)
def test_an_exercise_fails_before_and_passes_after_the_notebooks_solution(shell, number):
    exercise = EXERCISES[number]
    before = shell.run(f"%exercise {number}")["text/plain"]
    assert "✓ ordinary input" in before and f"✗ {exercise.case}" in before and "values are wrong" in before
    after = shell.run(shell.rl_next_input.replace(exercise.wrong, exercise.right))["text/plain"]
    assert f"✓ {exercise.case}" in after and "✗" not in after
    assert not USER_SHADERS


@pytest.mark.parametrize("number", EXERCISES)
def test_an_exercise_still_applies_and_its_solution_is_in_the_notebook(number):
    exercise = EXERCISES[number]
    ours = exercise.source.replace(exercise.wrong, exercise.right)
    assert ours.count(exercise.right) == 1 and exercise.source.count(exercise.wrong) == 1
    cells = json.loads((NOTEBOOKS / "10_workbench.ipynb").read_text())["cells"]
    answer = next(cell["source"] for cell in cells if cell["id"] == f"answer-{number}")
    faulty, mended = ({line.strip() for line in text.splitlines()} for text in (exercise.source, ours))
    assert {line[2:].strip() for line in answer if line.startswith("- ")} == faulty - mended != set()
    assert {line[2:].strip() for line in answer if line.startswith("+ ")} == mended - faulty


@pytest.mark.slow
def test_a_loop_that_the_driver_removes_is_pointed_out(shell):
    command = "%%shader mine --from naive --device lavapipe --time-limit 10\n"
    cell = command + NAIVE.replace("void main() {", "void main() {\n    while (true) { /* break */ }")
    line = 1 + cell[: cell.index("while (true)")].count("\n")
    assert shell.run(cell)["text/plain"].startswith(f"⚠ The loop on line {line} cannot end")
    forgetful = NAIVE.replace("step++", "").replace("void main() {", "void main() {\nfor (;;) { if (true) { break; } }")
    output = shell.run(command + forgetful)["text/plain"]
    assert "⚠" not in output and ("a forgotten step++" in output or "time limit" in output)  # as the driver decides


@pytest.mark.slow
def test_the_command_spares_the_rest_of_its_cell_in_jupyterlab(lab):
    source = "%load_ext vklab.ui.workbench\nmine = 1\n%shader mine --from plain"
    notebook = json.loads((lab.folder / "10_workbench.ipynb").read_text("utf-8"))
    notebook["cells"] = [notebook["cells"][1] | {"source": source}]
    (lab.folder / "shared.ipynb").write_text(json.dumps(notebook))
    page = lab.run("shared.ipynb")
    cells = page.locator(".jp-CodeCell .cm-content")
    cells.filter(has_text="%%shader mine --from plain").wait_for()
    assert cells.first.inner_text() == source
    lab.leave(page)


@pytest.mark.slow
def test_the_notebook_fills_its_cells_in_jupyterlab(lab):
    page = lab.run("10_workbench.ipynb")
    lab.wait_until_idle(page)
    assert page.locator(".jp-CodeCell .cm-content", has_text="%%shader").count() == 6
    outputs = page.locator(".jp-OutputArea")
    assert outputs.filter(has_text="the time of naive").count() == 1
    assert outputs.filter(has_text="values are wrong").locator("svg[role=img]").count() == 4
    colours = "cell => new Set([...cell.querySelectorAll('span')].map(span => getComputedStyle(span).color)).size"
    assert page.locator(".cm-content", has_text="%%shader mine").evaluate(colours) == 1
    assert page.locator(".cm-content", has_text="import vklab").evaluate(colours) > 1
    assert not lab.problems


@pytest.mark.slow
def test_a_cell_holds_a_kernel_from_scratch(shell):
    shell.run('%shader mine --grid "rows / WORKGROUP, tokens * top_k" --tunable WORKGROUP=32,64')
    assert "buffer Weights" in shell.rl_next_input and USER_SHADERS["mine"].tunables == {"WORKGROUP": (32, 64)}
    assert "the time of plain" in shell.run(shell.rl_next_input)["text/plain"]
    assert "values are wrong" in shell.run(shell.rl_next_input.replace("= sum;", "= -sum;"))["text/plain"]


@pytest.mark.parametrize(("over_floor", "has_verdict"), [(3.0, True), (0.5, False)])
def test_a_time_below_the_floor_is_never_called_faster(over_floor, has_verdict):
    ours = Row(op="layer", status=Status.OK, time_us=100, median_us=100, spread=0.01, over_floor=10)
    ours = replace(ours, experts=4, top_k=2, d_model=64, d_ff=64, weights="f32", tokens=1)
    mine = replace(ours, time_us=30, median_us=30, over_floor=over_floor)
    checks = {"any": CaseResult("mul_mat_id", "any", "mine", "pass")}
    text = magics.render(Review("here", ("naive", "mine"), checks, [ours, mine]))["text/plain"]
    assert ("0.30×" in text) == has_verdict
    assert ("below the floor" in text) != has_verdict


@pytest.mark.parametrize(("option", "status"), [("", "ok"), ("--weights f32", "unsupported")])
def test_a_cells_kernel_is_never_given_blocks_that_it_cannot_read(shell, monkeypatch, device, option, status):
    monkeypatch.setattr(magics, "review", lambda *_: Review("here", ("plain", "mine")))
    shell.run(f'%shader mine --grid "rows / 64, tokens * top_k" {option}')
    spec = vklab.MoESpec(4, 2, 64, 64, "q8_0")
    row = vklab.sweep(spec, 2, variant="mine", op="mul_mat_id", quick=True, device=device, progress=False).iloc[0]
    assert row.status == status, row.reason
