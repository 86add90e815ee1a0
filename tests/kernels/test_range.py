"""Very small and very large numbers, which the f16 kernels bring into range by powers of two."""

import numpy as np
import pytest

import vklab
from tests.helpers import exact_product, relative_error

F16_VARIANTS = ["tiled_f16", "coopmat", "coopmat_stream", "coopmat_direct"]


@pytest.fixture(params=F16_VARIANTS)
def variant(request, device):
    if request.param not in vklab.variants("mul_mat_id", device=device):
        pytest.skip(f"this device cannot run {request.param}")
    return request.param


@pytest.mark.parametrize(
    ("format", "weight_size", "input_size"),
    [
        ("bf16", 1e-3, 1e-30),
        ("bf16", 1e-30, 1e-3),
        ("bf16", 1e-17, 1e-17),
        ("bf16", 1e17, 1e17),
        ("bf16", 1e-35, 1e20),
        ("bf16", 5e37, 1e-28),
        ("mxfp4", 1.5e34, 1e-25),  # the largest scale that is taken
    ],
)
def test_a_product_near_the_ends_of_f32(device, variant, format, weight_size, input_size):
    rng = np.random.default_rng(0)
    weights = vklab.quantize(weight_size * rng.standard_normal((2, 64, 64)), format)
    x = (input_size * rng.standard_normal((4, 64))).astype(np.float32)
    ids = np.array([[0, 1]] * 4)
    expected = exact_product(weights, x, ids)
    assert relative_error(vklab.mul_mat_id(weights, x, ids, variant=variant, device=device), expected) < 2e-3


def test_a_layer_whose_output_is_near_1e_minus_30(device, variant):
    layer = vklab.MoELayer.random(vklab.MoESpec(4, 2, 64, 64, "bf16"), device=device)
    x = (1e-14 * np.random.default_rng(0).standard_normal((4, 64))).astype(np.float32)
    expected = layer.reference(x)
    assert 1e-31 < np.abs(expected).mean() < 1e-29
    assert relative_error(layer(x, variant=variant), expected) < 2e-3
