"""Edited shaders in the installed build of ggml: on a target, and in a whole model.

The build's sources are not here. So the checkout has two shaders that do nothing, and is taken to be the source of
ggml's activation and of its norm. Nothing here looks at a result that they give.
"""

import os
import subprocess

import numpy as np
import pytest

import vklab
from vklab.bench.measure import Bench
from vklab.bench.targets import TARGETS
from vklab.cli import main
from vklab.llamacpp.capture import Capture
from vklab.llamacpp.checkout import Checkout, Recipe
from vklab.llamacpp.spirv import workgroup
from vklab.llamacpp.tools import find_tool
from vklab.results.row import Row, Status

pytestmark = pytest.mark.slow
needs_mesa = pytest.mark.skipif(
    not (os.environ.get("VKLAB_MESA_DIR") or os.environ.get("CI")), reason="VKLAB_MESA_DIR is not set"
)

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")
SHADER = """#version 450
layout(local_size_x = LANES) in;
void main() {}
"""
LANES = {"swiglu": 1, "rms_norm": 2}  # so that the two have different code
RECIPES = [Recipe(name, f"{name}.comp", ["-O", f"-DLANES={lanes}"]) for name, lanes in LANES.items()]


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Edits the named shaders, so that their workgroups are 7 deep, and returns the build with those edits."""
    for name in LANES:
        (tmp_path / f"{name}.comp").write_text(SHADER)
    (tmp_path / "vulkan-shaders-gen.cpp").touch()
    git = [find_tool("git"), "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ("init -q", "add -A", "commit -qm unedited"):
        subprocess.run([*git, *command.split()], check=True)

    def identify(checkout, module, candidates):
        for recipe in RECIPES:
            if module.pipeline.startswith(recipe.name):
                return recipe
        return Recipe("other", "other.comp", [])

    monkeypatch.setattr("vklab.llamacpp.checkout._list_recipes", lambda _: RECIPES)
    monkeypatch.setattr(Checkout, "_identify", identify)

    def edit(*names, text="local_size_z = 7"):
        for name in names:
            (tmp_path / f"{name}.comp").write_text(SHADER.replace("LANES", f"LANES, {text}"))
        return vklab.Ggml(shaders=tmp_path)

    return edit


@needs_mesa
@pytest.mark.parametrize("target", TARGETS)
def test_a_target_compiles_the_edit_in_place_of_the_builds_shader(edit, target):
    table = vklab.profile(SPEC, target=target, engine=["ggml", edit("swiglu")])
    stock, edited = (table[table["label"] == label].set_index("pipeline") for label in ("ggml", "ggml, edited"))
    (changed,) = stock.index[stock["machine_code"] != edited["machine_code"]]
    assert changed.startswith("swiglu") and edited.loc[changed, "workgroup"] == (1, 1, 7)
    assert edited.loc[changed, "instructions"] < stock.loc[changed, "instructions"]
    assert edited["build"].str.contains("swiglu.comp edited").all() and table["time_us"].isna().all()


@needs_mesa
def test_a_target_names_an_edit_that_it_did_not_compile(edit, tmp_path, capsys):
    with pytest.raises(vklab.Unsupported, match=r"rms_norm\.comp never ran"):
        vklab.profile(SPEC, target="rx6800", engine=edit("rms_norm"))
    with pytest.raises(vklab.DeviceError, match=r"swiglu\.comp:2: error"):
        vklab.profile(SPEC, target="rx6800", engine=edit("swiglu", text="nonsense"))
    edit("swiglu")
    assert main(["profile", "--target", "rx6800", "--engine", f"ggml,shaders={tmp_path}"]) == 0
    assert "rms_norm.comp never ran" in capsys.readouterr().out


@pytest.mark.parametrize("names", [["swiglu"], ["swiglu", "rms_norm"]], ids=str)
def test_a_whole_model_has_a_verdict_only_if_every_edit_ran_in_a_checked_layer(edit, monkeypatch, names):
    replacements = []
    swap = Capture.swap

    def note_and_swap(capture, module, code):
        replacements.append(code)
        swap(capture, module, code)

    def right_layer_with_the_activation(bench, points):
        activations = [code for code in replacements if workgroup(code, {})[0] == LANES["swiglu"]]
        profile = tuple({"spirv": code} for code in activations) if bench.method.profile else ()
        return [Row(status=Status.OK, error=1e-6, profile=profile)]

    monkeypatch.setattr(Capture, "swap", note_and_swap)
    monkeypatch.setattr(Bench, "measure", right_layer_with_the_activation)
    outcome = vklab.compare("ggml", edit(*names), model=SPEC, llama_bench="-p 0 -n 1 -r 1 -t 1", rounds=3)
    (row,) = outcome.table.itertuples()
    is_unchecked = "rms_norm" in names
    assert (row.verdict == "unchecked") == np.isnan(row.speedup) == ("rms_norm" in row.reason) == is_unchecked
    assert row.after_tokens_per_s > 0 and "swiglu" not in row.reason
