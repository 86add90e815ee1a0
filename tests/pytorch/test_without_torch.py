"""What the wing says where torch is missing, and to bad arguments."""

import sys
from types import SimpleNamespace

import pytest

import vklab
from vklab.bench.sizes import Method
from vklab.gpu.capabilities import Capabilities
from vklab.pytorch.engine import Torch


def test_the_engine_needs_cuda():
    device = SimpleNamespace(name="Voodoo2", capabilities=Capabilities("Voodoo2"))
    with pytest.raises(vklab.Unsupported, match="CUDA"):
        Torch().open(device, Method()).ask("describe")


def test_the_implementation_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "vklab.pytorch.experts", raising=False)
    with pytest.raises(vklab.Unsupported, match="pip install torch 'transformers"):
        vklab.experts_implementation()


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"weights": "q4"}, ValueError, "weights.*'q4'"),
        ({"weights": "q3_k"}, ValueError, r"q3_k.*encoder=vklab\.Ggml"),
        ({"weights": "q3_k", "encoder": "ggml"}, TypeError, "encoder.*'ggml'"),
        ({"encoder": vklab.Ggml()}, ValueError, "encoder needs weights"),
        ({"variant": "fastest"}, ValueError, "variant.*'fastest'"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, kind, words):
    with pytest.raises(kind, match=words):
        vklab.experts_implementation(**arguments)
