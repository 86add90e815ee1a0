"""Which graphs count as a MoE block. They are built with the real ggml, and never run."""

import ctypes
import sys
from contextlib import ExitStack
from dataclasses import replace

import cloudpickle
import numpy as np
import pytest

import vklab
from vklab.bench.child import Child
from vklab.llamacpp.build import find_libraries
from vklab.llamacpp.graph import Backend, Graph, TensorStore
from vklab.llamacpp.library import Library
from vklab.llamacpp.moe_graph import Projection, RouterTensors, add_layer
from vklab.llamacpp.wrap.graphs import GraphSurveyor
from vklab.llamacpp.wrap.tensors import GraphStruct, Node, RunningGgml
from vklab.models.families import FAMILIES
from vklab.moe.presets import PRESETS
from vklab.moe.weights import random_weights

SMALL = {"experts": 16, "top_k": 2, "d_model": 32, "d_ff": 64, "weights": "f16"}
PLAIN = vklab.MoESpec(**SMALL)


class LlamaGraph(Graph):
    def keep(self, tensor):
        """`add_layer` marks the logits as an output, which llama.cpp does not."""


class Surveys:
    """Lives in a child process, since ggml's symbols become global there."""

    def __init__(self):
        libraries = find_libraries(backend="cpu")
        ctypes.CDLL(str(libraries[0]), ctypes.RTLD_GLOBAL)
        self.backend = Backend(Library(libraries, "cpu"), "cpu")
        self.ggml = RunningGgml()

    def survey(self, spec, change=None, merged=False):
        """The specs that are recognized, and the reasons against the rest. The graph is first seen unchanged."""
        weights = random_weights(spec)
        with ExitStack() as owner:
            store = TensorStore(self.backend, owner, 32)
            add = store.add_optional
            router = RouterTensors(add(weights.router), add(weights.router_bias), add(weights.selection_bias))
            pairs = [(weights.gate, weights.gate_bias), (weights.up, weights.up_bias)]
            if merged:
                pairs = [(np.hstack([weights.gate.dequantize(), weights.up.dequantize()]), None)]
            gate_up = [Projection(add(matrix), add(bias), None) for matrix, bias in pairs if matrix is not None]
            down = Projection(add(weights.down), add(weights.down_bias), add(weights.expert_scale))
            x = add(np.zeros((3, spec.d_model)))
            store.upload()
            graph = LlamaGraph(self.backend, owner, 256)
            add_layer(graph, spec, router, gate_up, down, x, residual=True)
            addresses = GraphStruct.from_address(graph._graph).node_addresses
            surveyor = GraphSurveyor(self.ggml)
            survey = surveyor.survey(addresses())
            if change:
                nodes = [Node.from_address(address) for address in addresses().tolist()]
                CHANGES[change](graph, {self.ggml.op_of(node): node for node in nodes})
                survey = surveyor.survey(addresses())
            return [block.weights.spec for block in survey.blocks], survey.refusals


def set_param(op, index, value):
    def change(graph, nodes):
        nodes[op].op_params[index] = value if isinstance(value, int) else int(np.float32(value).view(np.int32))

    return change


def route_by_table(graph, nodes):
    ids = nodes["MUL_MAT_ID"].source(2)
    ids.sources[0] = 0


def read_other_slot(graph, nodes):
    nodes["VIEW"].view_offset = 0


# Each gets the last node of every op.
CHANGES = {
    "a temperature": set_param("SOFT_MAX", 0, 0.5),
    "the worst experts": set_param("ARGSORT", 0, 0),
    "another floor for the sum": set_param("CLAMP", 0, 0.5),
    "gate and up swapped": set_param("SWIGLU", 1, 1),
    "one slot twice": read_other_slot,
    "reglu": set_param("SWIGLU", 0, 0),
    "hash routing": route_by_table,
    "a reader of the scores": lambda graph, nodes: graph.append(graph.sqr(nodes["SOFT_MAX"].address)),
    "a reader of the experts": lambda graph, nodes: graph.append(graph.cont(nodes["MUL_MAT_ID"].sources[0])),
    "logits that are an output": lambda graph, nodes: Graph.keep(graph, nodes["MUL_MAT"].address),
}


@pytest.fixture(scope="module")
def surveys():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with Child(Surveys) as child:
        yield lambda *arguments: child.call("survey", *arguments, timeout_s=60)


def arithmetic_of_every_model():
    for name, preset in PRESETS.items():
        groups = {"groups": 4, "groups_kept": 2} if preset.groups > 1 else {}
        yield pytest.param(replace(preset, **SMALL, **groups, up_weights=None, down_weights=None), id=name)
    for family in FAMILIES:
        yield pytest.param(replace(PLAIN, **(family.spec | family.gguf_spec)), id=family.model_types[0])


@pytest.mark.parametrize("spec", list(arithmetic_of_every_model()))
def test_the_spec_is_read_from_the_ops(surveys, spec):
    (found,), refusals = surveys(spec)
    assert not refusals
    for field in ("scale", "glu_limit", "glu_alpha"):  # a graph holds them as f32
        assert getattr(found, field) == pytest.approx(getattr(spec, field))
        found = replace(found, **{field: getattr(spec, field)})
    assert found == replace(spec, name="custom", shared_experts=0)


def test_gate_and_up_may_be_merged(surveys):
    assert surveys(PLAIN, None, True) == ([PLAIN.with_formats("f32", "f32", "f16")], [])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("a temperature", "ops"),
        ("the worst experts", "ops"),
        ("another floor for the sum", "ops"),
        ("gate and up swapped", "ops"),
        ("one slot twice", "ops"),
        ("reglu", "activation"),
        ("hash routing", "hash routing"),
        ("a reader of the scores", "something else reads"),
        ("a reader of the experts", "something else reads"),
        ("logits that are an output", "something else reads"),
    ],
)
def test_any_other_graph_is_left(surveys, change, reason):
    found, (refusal,) = surveys(PLAIN, change)
    assert not found
    assert reason in refusal
