"""The cells of lesson 07 that need transformers, on a small model."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from small_models import PLAIN, language_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vklab.paths import NOTEBOOKS

TEXT = " ".join(map(str, np.random.default_rng(0).integers(32, size=40)))


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """The names that its cells define. `own_cells` holds those for a student's own text."""
    monkeypatch.syspath_prepend(NOTEBOOKS)
    monkeypatch.chdir(tmp_path)
    stored = json.loads((NOTEBOOKS / "07_quality.ipynb").read_bytes())["cells"]
    cells = ["".join(cell["source"]) for cell in stored if cell["cell_type"] == "code"]
    names = {"own_cells": [cell for cell in cells if "if TEXT is None" in cell]}
    for cell in cells:
        if "Lesson()" in cell or "def load(" in cell or "def measure_quality(" in cell:
            exec(cell, names)
    return names


def saved(folder, model_type):
    torch.manual_seed(0)
    model = language_model(model_type, PLAIN | dict(initializer_range=0.15))
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss"])
def test_torch_and_the_kernels_measure_the_same(notebook, tmp_path, model_type):
    model = saved(tmp_path, model_type)
    by_torch, by_kernels = (
        pd.DataFrame(notebook["measure_quality"](tmp_path, TEXT, ["q4_0", "f32"], [3, 2], 4, device))
        for device in (None, notebook["lesson"].device)
    )
    np.testing.assert_allclose(by_kernels[["loss", "kl"]], by_torch[["loss", "kl"]], rtol=2e-3, atol=1e-6)
    rows = by_torch.set_index(["weights", "top_k"])
    unchanged = rows.loc[("f32", 3)]
    ids = torch.tensor([[int(word) for word in TEXT.split()]])
    assert unchanged["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)
    assert (unchanged["tokens"], unchanged["same_top"]) == (39, 1)
    assert abs(unchanged["kl"]) < 1e-6  # a transposed copy is summed in another order
    assert (rows["kl"].drop(("f32", 3)) > 1e-4).all()


def test_a_students_own_text_is_measured_and_its_routing_saved(notebook, tmp_path):
    model = saved(tmp_path, "granitemoe")
    notebook["MODEL"] = str(tmp_path)
    for cell in notebook["own_cells"]:
        exec(cell.replace("TEXT = None", f"TEXT = {TEXT!r}"), notebook)
    assert notebook["mine"]["top_k"].tolist() == [8, 4]

    chosen = []
    router = model.model.layers[2].block_sparse_moe.router
    router.register_forward_hook(lambda module, inputs, outputs: chosen.append(outputs[2]))
    model(notebook["windows"][0][None])
    trace = np.load("captured-ids.npy")
    assert trace.shape == (3, 40, 3)
    np.testing.assert_array_equal(trace[2], chosen[0])


def test_an_empty_text_and_a_model_without_the_interface_are_refused(notebook, tmp_path):
    saved(tmp_path, "llama")
    for text, words in [("", "two tokens"), (TEXT, "LlamaForCausalLM has no experts")]:
        with pytest.raises(ValueError, match=words):
            list(notebook["measure_quality"](tmp_path, text, ["q4_0"], [2], 1, None))
