"""The kernels on bytes lose no more than rounding the activations must, and run only when asked for."""

from dataclasses import replace

import numpy as np
import pytest

import vklab
from tests.helpers import exact_product, relative_error
from vklab.bench.targets import recorded_capabilities

SPEC = vklab.MoESpec(8, 2, 256, 256, "q8_0")
KERNELS = ["tiled_int8", "coopmat_int8"]


def skip_without_matrices(variant, device, format="q8_0"):
    span = 16 if format == "q6_k" else 32
    if variant == "coopmat_int8" and not any(k <= span for _, _, k in device.capabilities.byte_matrix_shapes):
        pytest.skip(f"the device has no matrices of bytes that span {span} columns or fewer")


def rounded_as_in_ggml(x):
    """To 127 steps of the largest magnitude among each 32 values."""
    blocks = x.reshape(-1, 32).astype(np.float64)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.rint(blocks / step) * step).reshape(x.shape)


@pytest.mark.parametrize("format", ["q8_0", "q6_k", "q4_k", "mxfp4"])
@pytest.mark.parametrize("variant", KERNELS)
def test_the_only_error_is_that_of_the_rounded_activations(device, format, variant):
    skip_without_matrices(variant, device, format)
    rng = np.random.default_rng(0)
    w, ids = vklab.quantize(rng.standard_normal((3, 40, 512)), format), rng.integers(3, size=(21, 2))
    x = rng.standard_t(3, (21, 512)).astype(np.float32)
    y = vklab.mul_mat_id(w, x, ids, variant, device=device)
    exact, rounded = (exact_product(w, each, ids) for each in (x, rounded_as_in_ggml(x)))
    assert relative_error(y, rounded) < 1e-5 < 1e-3 < relative_error(y, exact)


@pytest.mark.parametrize("tile_tokens", [4, 16])
@pytest.mark.parametrize("vendor", ["", "intel"])  # the two load their weights early and late
@pytest.mark.slow
def test_a_gpus_tiles(device, tile_tokens, vendor):
    view, tunables = device.claiming(kind="discrete", vendor=vendor), {"tile_tokens": tile_tokens}
    row = vklab.measure(SPEC, 37, variant="tiled_int8", tunables=tunables, quick=True, device=view)
    assert row.status == "ok" and 1e-3 < row.error < 1.5e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    "tunables", [dict(tile_tokens=32, tile_rows=128, subgroups=4), dict(tile_tokens=64, tile_rows=32, subgroups=2)]
)
def test_several_matrices_for_each_subgroup(device, tunables):
    skip_without_matrices("coopmat_int8", device, "q4_1")
    spec = vklab.MoESpec(3, 2, 320, 192, "q4_1", expert_bias=True)
    row = vklab.measure(spec, 75, variant="coopmat_int8", tunables=tunables, quick=True, device=device)
    assert row.status == "ok" and 1e-3 < row.error < 1.5e-2


def test_they_are_listed_only_when_asked_for(device):
    usual = vklab.variants("mul_mat_id", device=device)
    able = KERNELS if device.capabilities.byte_matrix_shapes else ["tiled_int8"]
    assert vklab.variants("mul_mat_id", device=device, int8=True) == [*usual, *able]


@pytest.mark.parametrize("variant", KERNELS)
def test_no_plan_picks_them_and_floats_are_refused(variant):
    for limits in recorded_capabilities().values():
        reason = vklab.explain(vklab.preset("granite-3b"), 512, device=limits).rejected[variant]
        if variant == "tiled_int8" or limits.byte_matrix_shapes:
            assert "asked for" in reason
        else:
            assert "cooperative matrices" in reason
    with pytest.raises(vklab.Unsupported, match=r"quantized.*f16"):
        vklab.explain(vklab.preset("granite-3b", weights="f16"), 512, variant=variant)


def test_a_matrix_that_spans_two_scales_is_refused():
    spec, cards = replace(SPEC, weights="q6_k"), recorded_capabilities()
    assert vklab.explain(spec, 8, variant="coopmat_int8", device=cards["rx7900xtx"]).variant == "coopmat_int8"
    with pytest.raises(vklab.Unsupported, match=r"q6_k.*16 weights"):
        vklab.explain(spec, 8, variant="coopmat_int8", device=cards["b580"])


def test_a_users_kernel_gets_its_tolerance_only_under_such_a_name():
    with pytest.raises(ValueError, match="mine_int8"):
        vklab.Variant("mine", "#version 460\nvoid main() {}", lambda p: 1, operands="int8")
