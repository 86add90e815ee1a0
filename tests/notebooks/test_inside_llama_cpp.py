"""Notebook 11's figures that need no device."""

import pytest
from ipywidgets import Dropdown
from lessons import cards, whole_models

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


@pytest.mark.parametrize("model", whole_models.models())
def test_each_recorded_speed_is_drawn_over_the_stock_backends(recorded, words, model):
    parts = list(whole_models.recorded(model))
    assert "recorded on" in words(parts) and "random weights" in words(parts)
    speeds = recorded("models").query("model == @model and unit == 'tokens/s'").set_index(["test", "engine"])["value"]
    (bars,) = parts[1].to_dict()["datasets"].values()
    assert len(bars) == len(speeds)
    for bar in bars:
        assert bar["ratio"] == pytest.approx(speeds[bar["test"], bar["engine"]] / speeds[bar["test"], "vulkan"])
