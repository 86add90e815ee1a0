"""The kernel on integer dot products loses no more than rounding the activations must, and runs only when asked."""

import numpy as np
import pytest

import vklab
from vklab.bench.targets import recorded_capabilities
from vklab.moe import reference
from vklab.moe.accuracy import relative_error

SPEC = vklab.MoESpec(8, 2, 256, 256, "q8_0")


def rounded_as_in_ggml(x):
    """To 127 steps of the largest magnitude among each 32 values."""
    blocks = x.reshape(-1, 32).astype(np.float64)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.rint(blocks / step) * step).reshape(x.shape)


@pytest.mark.parametrize("format", ["q8_0", "q6_k", "q4_k", "mxfp4"])
def test_its_only_error_is_that_of_the_rounded_activations(device, format):
    rng = np.random.default_rng(0)
    w, ids = vklab.quantize(rng.standard_normal((3, 40, 512)), format), rng.integers(3, size=(21, 2))
    x = rng.standard_t(3, (21, 512)).astype(np.float32)
    y = vklab.mul_mat_id(w, x, ids, "tiled_int8", device=device)
    exact, rounded = (reference.mul_mat_id(w, each, ids) for each in (x, rounded_as_in_ggml(x)))
    assert relative_error(y, rounded) < 1e-5 < 1e-3 < relative_error(y, exact)


@pytest.mark.parametrize("tile_tokens", [4, 16])
@pytest.mark.parametrize("vendor", ["", "intel"])  # the two load their weights early and late
@pytest.mark.slow
def test_a_gpus_tiles(device, tile_tokens, vendor):
    view, tunables = device.claiming(kind="discrete", vendor=vendor), {"tile_tokens": tile_tokens}
    row = vklab.measure(SPEC, 37, variant="tiled_int8", tunables=tunables, quick=True, device=view)
    assert row.status == "ok" and 1e-3 < row.error < 1.5e-2


def test_no_plan_picks_it_and_floats_are_refused(device):
    listed = [vklab.variants("mul_mat_id", device=device, int8=wanted) for wanted in (False, True)]
    assert listed[1] == [*listed[0], "tiled_int8"]
    for limits in recorded_capabilities().values():
        plan = vklab.explain(vklab.preset("granite-3b"), 512, device=limits)
        assert plan.rejected["tiled_int8"] == "it runs only when asked for"
    with pytest.raises(vklab.Unsupported, match="needs quantized weights, not f16"):
        vklab.explain(vklab.preset("granite-3b", weights="f16"), 512, variant="tiled_int8")


def test_a_users_kernel_gets_its_tolerance_only_under_such_a_name():
    with pytest.raises(ValueError, match="such as 'mine_int8'"):
        vklab.Variant("mine", "#version 460\nvoid main() {}", lambda p: 1, operands="int8")
