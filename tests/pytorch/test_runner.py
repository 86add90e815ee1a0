"""The torch engine's layer, on the CPU, against float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.specs import SPECS
from vklab.moe import accuracy, reference
from vklab.moe.routing import make_inputs, make_routers
from vklab.moe.weights import random_weights
from vklab.pytorch.runner import TorchLayers

TOLERANCE = 2e-2  # torch rounds everything to bf16's 8 bits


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
