"""Notebook 11's figures that need no device."""

import pytest
from ipywidgets import Dropdown
from lessons import cards

import vklab
from vklab.ui import Panel


@pytest.mark.parametrize("target", cards.targets().values())
def test_without_mesa_the_registers_come_from_the_recording(cell_with, tmp_path, monkeypatch, target):
    monkeypatch.setenv("VKLAB_MESA_DIR", str(tmp_path))
    names = {"vklab": vklab, "cards": cards, "Panel": Panel, "Dropdown": Dropdown, "stock": "ggml", "CHECKOUT": None}
    exec(cell_with("11_inside_llama_cpp", "def gate_and_up"), names)
    heading, table, note = names["gate_and_up"](target)
    assert "compiled, not run" in heading and "recording" in note and "VKLAB_MESA_DIR" in note
    assert {"vklab", "ggml"} <= set(table["engine"]) and (table["registers"] > 0).all()
