"""Seeded draws over shapes, formats, routing and subgroup sizes."""

import numpy as np
import pytest

import vklab
from vklab.kernels.lanes import SUBGROUP_SIZES
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import random_quantized
from vklab.moe.spec import GATINGS
from vklab.workbench.battery import Trial
from vklab.workbench.battery.products import check_product
from vklab.workbench.battery.routers import check_router

hypothesis = pytest.importorskip("hypothesis")  # a bare GPU host may lack it
given, st = hypothesis.given, pytest.importorskip("hypothesis.strategies")
QUICK = hypothesis.settings(max_examples=10, derandomize=True, deadline=None, database=None)


@QUICK
@given(st.data(), st.integers(1, 300), st.integers(1, 40), st.sampled_from(GATINGS), st.booleans())
def test_any_router(device, data, experts, tokens, gating, renormalize):
    trial = Trial(device, data.draw(st.sampled_from(["fused", "chain"])), data.draw(st.sampled_from(SUBGROUP_SIZES)))
    logits = np.round(3 * trial.normal(tokens, experts), 1)  # with ties
    check_router(trial, logits, data.draw(st.integers(1, experts)), gating=gating, renormalize=renormalize)


@QUICK
@given(st.data(), st.sampled_from(list(FORMATS)), st.integers(1, 9), st.integers(8, 90), st.integers(1, 40))
def test_any_product(device, data, format, experts, rows, tokens):
    size = data.draw(st.sampled_from(SUBGROUP_SIZES))
    trial = Trial(
        device, data.draw(st.sampled_from(vklab.variants("mul_mat_id", device=device, subgroup_size=size))), size
    )
    cols, top_k = FORMATS[format].block * data.draw(st.integers(1, max(2, 160 // FORMATS[format].block))), 3
    ids = np.minimum(trial.rng.zipf(data.draw(st.sampled_from([1.2, 3])), (tokens, top_k)), experts) - 1
    x = trial.normal(*data.draw(st.sampled_from([(tokens, cols), (tokens, top_k, cols)])))
    check_product(trial, random_quantized(trial.rng, (experts, rows, cols), format, 1), x, ids)
