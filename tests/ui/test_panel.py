"""A lesson's panel in JupyterLab."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect

CELL = """
from ipywidgets import Dropdown, IntSlider
from vklab.ui import Panel

Panel(lambda name, size: [f"{name} at {size}"], name=Dropdown(options=["one", "two", "many"]), size=IntSlider(5))
"""


@pytest.mark.slow
def test_the_keyboard_works_its_lists_and_sliders(lab):
    notebook = new_notebook(cells=[new_code_cell(CELL), new_code_cell("")])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, lab.folder / "keys.ipynb")
    page = lab.run("keys.ipynb")
    panel = page.locator(".vklab-lesson")
    expect(panel).to_contain_text("one at 5", timeout=120_000)
    lab.wait_until_idle(page)

    panel.locator("select").focus()
    for key, text in [("ArrowDown", "two at 5"), ("m", "many at 5")]:  # for JupyterLab, m makes the cell Markdown
        page.keyboard.press(key)
        expect(panel).to_contain_text(text, timeout=20_000)
    panel.get_by_role("slider").focus()
    for key, text in [("ArrowRight", "many at 6"), ("ArrowUp", "many at 7"), ("ArrowDown", "many at 6")]:
        page.keyboard.press(key)
        expect(panel).to_contain_text(text, timeout=20_000)
    assert not lab.problems
