"""The torch engine's layer, on the CPU, against float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from vklab.moe import accuracy, reference
from vklab.moe.routing import make_inputs, make_routers
from vklab.moe.spec import MoESpec
from vklab.moe.weights import random_weights
from vklab.pytorch.runner import TorchLayers

TOLERANCE = 2e-2  # torch rounds everything to bf16's 8 bits
PLAIN = MoESpec(16, 4, 64, 32, "q8_0")
SPECS = {
    "plain": PLAIN,
    "unnormalized": replace(PLAIN, renormalize=False, scale=0.5, selection_bias=True),
    "gpt-oss": replace(
        PLAIN, gating="topk_softmax", router_bias=True, expert_bias=True, activation="swiglu_oai", glu_limit=1.0
    ),
    "sigmoid": replace(PLAIN, gating="sigmoid", selection_bias=True, scale=2.5),
    "groups": replace(PLAIN, gating="sigmoid", selection_bias=True, groups=4, groups_kept=2),
    "late-groups": replace(PLAIN, gating="topk_softmax", selection_bias=True, groups=2, groups_kept=2),
    "clamped": replace(PLAIN, gating="sqrt_softplus", activation="swiglu_clamped", glu_limit=0.5),
    "on-input": replace(PLAIN, weight_on_input=True, expert_bias=True),
    "llama-4": replace(PLAIN, top_k=1, gating="sigmoid", renormalize=False, weight_on_input=True),
    "gemma-4": replace(PLAIN, activation="geglu", expert_scale=True, expert_bias=True),
    "no-gate": replace(PLAIN, activation="relu2", groups=4, groups_kept=2, group_top_k=1),
    "top-1": replace(PLAIN, top_k=1, gating="sigmoid", renormalize=False),
    "top-12": replace(PLAIN, top_k=12),
}


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("tokens", [1, 9])
def test_arithmetic(name, tokens):
    spec = SPECS[name]
    routers = make_routers(spec, "uniform", 2, seed=0)
    x = make_inputs(spec, "uniform", routers[0], tokens, seed=0)
    weights = replace(random_weights(spec), router=routers[0])
    if spec.selection_bias:  # large enough to change the choice
        weights = replace(weights, selection_bias=np.linspace(-0.2, 0.2, spec.experts, dtype=np.float32))
    inputs = torch.tensor(x)
    y, ids, last = (result.numpy() for result in TorchLayers(weights, routers, 2, "cpu")(inputs))

    assert (y.dtype, y.shape, ids.shape) == (np.float32, x.shape, (tokens, spec.top_k))
    assert not accuracy.routing_fault(spec, reference.router_logits(weights, x), weights.selection_bias, ids)
    assert not accuracy.judge(y - x, reference.layer(weights, x, ids), TOLERANCE).fault
    assert not accuracy.judge(last - y, reference.layer(replace(weights, router=routers[1]), y), TOLERANCE).fault
    np.testing.assert_array_equal(inputs.numpy(), x)
