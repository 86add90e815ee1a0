"""tiled_f16 adds up products in f16, so its range and its error need tests that the matrix kernels do not."""

from dataclasses import replace

import numpy as np
import pytest

import vklab
from tests.helpers import exact_product, relative_error
from vklab.bench.targets import recorded_capabilities

CARDS, GRANITE = recorded_capabilities(), vklab.preset("granite-3b")


@pytest.fixture
def halves(device):
    if not device.capabilities.half_arithmetic:
        pytest.skip("the device has no f16 arithmetic")
    return device


@pytest.mark.parametrize(
    "format",
    ["q8_0", *(pytest.param(each, marks=pytest.mark.slow) for each in ("f16", "bf16", "q4_k", "mxfp4", "q4_0"))],
)
def test_the_largest_operands_of_one_sign_do_not_overflow(halves, format):
    weight = 1.5 if format == "mxfp4" else 1.98  # just below a power of two, as is the input
    w, x = vklab.quantize(np.full((1, 16, 256), 2**14 * weight), format), np.full((3, 256), 1.9999, np.float32)
    ids = np.zeros((3, 1), int)
    y = vklab.mul_mat_id(w, x, ids, "tiled_f16", device=halves)
    assert relative_error(y, exact_product(w, x, ids)) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "tile_tokens"), [("swiglu", 4), ("swiglu_oai", 32), ("relu2", 16)])
def test_a_gpus_tiles(halves, activation, tile_tokens):
    spec, view = vklab.MoESpec(3, 2, 512, 256, "q4_k", activation=activation), halves.claiming(kind="discrete")
    row = vklab.measure(spec, 61, variant="tiled_f16", tunables={"tile_tokens": tile_tokens}, quick=True, device=view)
    assert row.status == "ok" and row.error < 1.5e-3


def test_the_plan_takes_it_on_a_gpu_without_matrix_units_where_packed_f16_is_known_to_pay():
    def choice(card, tokens=512, spec=GRANITE):
        return vklab.explain(spec, tokens, device=CARDS[card]).variant

    assert [choice("rx6800", tokens) for tokens in (1, 32, 512)] == ["matvec_fused", "tiled_f16", "tiled_f16"]
    plain_nvidia = replace(CARDS["h100"], matrix_shapes=(), fragment_order=(), half_arithmetic=True)
    assert vklab.explain(GRANITE, 512, device=plain_nvidia).variant == "tiled_f16"
    assert choice("rx6800", spec=replace(GRANITE, weights="f32")) == choice("rx580") == "tiled_sorted"
    assert "only on AMD" in vklab.explain(GRANITE, 512, device=CARDS["a770"]).rejected["tiled_f16"]
