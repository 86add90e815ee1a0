"""Notebook 09 in a real JupyterLab, with a user's own files, pastes and mistakes."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
PRODUCT = "MUL_MAT_ID(type_a=q8_0,type_b=f32,n_mats=8,n_used=2,b=1,m=128,n={},k=256): 10 runs - {} us/run\n"
BANNER = "ggml_vulkan: 0 = A card with a long name (radv) | uma: 0 | warp size: 64 | matrix cores: {}\n"
SPEED = "| model | backend | test | t/s |\n|-|-|-|-|\n| a model with a long name | Vulkan | tg128 | {} ± 0.05 |\n\n"


def save_copy(lab, name, **values):
    """A copy of the notebook, in which the names in capitals have these values."""
    notebook = nbformat.read(lab.folder / "09_bring_your_own.ipynb", 4)
    for cell in notebook.cells:
        for variable, value in values.items():
            cell.source = re.sub(rf"(?m)^{variable} = .*", f"{variable} = {value}", cell.source)
    nbformat.write(notebook, lab.folder / name)


def run_cell(lab, page, text):
    """Click the cell that holds this text, press Ctrl+Enter, and wait for it."""
    cell = page.locator(".jp-CodeCell", has=page.locator(".jp-InputArea", has_text=text))
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    expect(cell.locator(".jp-InputPrompt")).to_contain_text(re.compile(r"\d"), timeout=120_000)
    return cell


def test_it_takes_saved_results_and_its_charts_need_no_earlier_cell(lab):
    recorded = "'data/h100.csv'"
    save_copy(lab, "own.ipynb", **{"BEFORE, AFTER": f"{recorded}, {recorded}", "FILES": f"['results.csv', {recorded}]"})
    page = lab.run("own.ipynb")
    lab.wait_until_idle(page)
    expect(page.locator(".jp-OutputArea", has_text="Saved runs").first).to_be_visible()
    assert lab.execute(page, "print(*set(timed['routing']), *set(timed['status']), len(table))") == "own router ok 6"
    lab.leave(page)

    page = lab.open("own.ipynb")  # with a new kernel
    curves = run_cell(lab, page, "FILES =").locator(".vklab-chart")
    expect(curves).to_contain_text(re.compile("(?=.*gpt-oss-20b)(?=.*tiny)"), timeout=60_000)
    lab.leave(page)
    page = lab.open("own.ipynb")
    expect(run_cell(lab, page, "REPORTS =").locator(".vklab-chart")).to_contain_text("H100", timeout=60_000)
    lab.leave(page)


def test_a_mistyped_model_gives_one_line(lab):
    save_copy(lab, "typo.ipynb", MODEL="'ibm-granite/granit'")
    page = lab.open("typo.ipynb")
    lab.execute(page, "import os; os.environ['HF_HUB_OFFLINE'] = '1'")
    run_cell(lab, page, "%xmode")
    output = run_cell(lab, page, "MODEL =").locator(".jp-OutputArea")
    (line,) = output.inner_text().strip().splitlines()
    assert "ibm-granite/granit" in line
    lab.leave(page)


def test_a_paste_is_shown_whole_and_outlasts_its_kernel(lab):
    save_copy(lab, "paste.ipynb")
    page = lab.open("paste.ipynb", 1280, 720)
    cell = run_cell(lab, page, "PasteBox(")
    box = cell.locator("textarea")
    box.fill("".join(PRODUCT.format(tokens, 1000 + tokens) for tokens in range(1, 225)))
    cell.get_by_label("rows", exact=True).select_option(label="181 to 224 of 224")
    expect(cell.get_by_role("cell", name="1224")).to_be_visible(timeout=60_000)
    expect(cell.locator(".vklab-chart")).to_contain_text("tokens=224")

    pasted = BANNER.format("KHR_coopmat") + SPEED.format(125.82) + BANNER.format("none") + SPEED.format(95.1)
    box.fill(pasted)
    right_edge = box.bounding_box()["x"] + box.bounding_box()["width"]
    for text in ("125.82 ± 0.05", "KHR_coopmat"):
        place = cell.get_by_role("cell", name=text).bounding_box()
        assert place["x"] + place["width"] < right_edge
    expect(cell.locator(".vklab-still")).to_contain_text("125.82", timeout=60_000)
    page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
    lab.leave(page)

    page = lab.open("paste.ipynb", 1280, 720)
    still = page.locator(".jp-CodeCell", has_text="PasteBox(").locator(".vklab-still")
    expect(still.get_by_role("cell", name="125.82 ± 0.05")).to_be_visible(timeout=60_000)
    expect(run_cell(lab, page, "PasteBox(").locator("textarea")).to_have_value(pasted, timeout=60_000)
    lab.leave(page)
    (lab.folder / "pasted.txt").unlink()
