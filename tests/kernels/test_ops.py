import os
import subprocess
import sys

import numpy as np
import pytest

import vklab
from vklab.kernels.lanes import SUBGROUP_SIZES
from vklab.moe.spec import GATINGS
from vklab.workbench.battery import Trial
from vklab.workbench.battery.products import check_product
from vklab.workbench.battery.routers import check_router


@pytest.mark.parametrize("variant", ["fused", "chain"])
@pytest.mark.parametrize("gating", GATINGS)
def test_gatings(device, variant, gating):
    trial = Trial(device, variant)
    check_router(trial, 2 * trial.normal(7, 40), 8, trial.normal(40) / 10, gating=gating, renormalize=False, scale=2.5)


@pytest.mark.parametrize(("experts", "top_k"), [(129, 65), (33, 33), (300, 130)])
def test_more_slots_than_lanes(device, experts, top_k):
    trial = Trial(device, "fused", 32)
    for gating in ("topk_softmax", "sigmoid"):
        check_router(trial, np.round(3 * trial.normal(2, experts), 1), top_k, gating=gating)


@pytest.mark.parametrize(("variant", "top_k"), [("fused", 1), ("fused", 1024), ("chain", 1000)])
def test_the_most_experts(device, variant, top_k):
    trial = Trial(device, variant, 32)
    check_router(trial, trial.normal(3, 1024), top_k)


@pytest.mark.parametrize("size", SUBGROUP_SIZES)
@pytest.mark.parametrize("variant", ["matvec", "tiled_ballot"])
def test_every_subgroup_size(device, variant, size):
    trial = Trial(device, variant, size)
    check_product(
        trial,
        vklab.quantize(trial.normal(4, 33, 96), "q8_0"),
        trial.normal(70, 96),
        trial.rng.integers(4, size=(70, 2)),
    )


@pytest.mark.parametrize(("bits", "size"), [(128, 4), (512, 16), (1024, None)])
@pytest.mark.slow
def test_lavapipe_at_other_native_sizes(device, bits, size):
    if "lavapipe" not in device.capabilities.label:
        pytest.skip("only lavapipe can change its width")
    if bits == 512 and not device.capabilities.subgroup_clustered:
        pytest.skip("this lavapipe has no clustered operations")
    code = f"""
import vklab
device = vklab.open_device("lavapipe", validate=True)
assert "coopmat" not in vklab.variants("mul_mat_id", device=device)
spec = vklab.MoESpec(40, 8, 128, 64, "q8_0")
table = vklab.sweep(spec, 22, variant=["matvec_fused", "tiled_ballot"], subgroup_size=[{size}, 8], device=device)
print(*table.status.unique(), *table.subgroup_mode.unique())
"""
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(bits)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    if size:
        assert result.stdout.split() == ["ok", "native", "emulated" if size == 4 else "clustered"], result.stderr
    else:
        assert "silently wrong above 16 lanes" in result.stderr


def test_arrays_as_they_come(device):
    w, x = np.arange(24).reshape(2, 3, 4), np.arange(8.0).reshape(4, 2).T
    y = vklab.mul_mat_id(w.tolist(), x, np.array([[1], [0]], np.uint8), device=device)
    assert y.dtype == np.float32 and y.tolist() == [[(w[1] @ x[0]).tolist()], [(w[0] @ x[1]).tolist()]]
    assert vklab.mul_mat_id(w, np.zeros((0, 4)), np.zeros((0, 2), int), device=device).shape == (0, 2, 3)
    assert vklab.topk_moe(np.zeros((0, 5)), 2, device=device)[0].shape == (0, 2)


LOGITS, W, X, IDS = np.zeros((2, 4)), np.zeros((3, 5, 8)), np.zeros((2, 8)), np.zeros((2, 1), int)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: vklab.topk_moe(LOGITS, 5), ValueError, r"top_k .* 1 to 4\b.* 5"),
        (lambda: vklab.topk_moe(LOGITS, 2.0), TypeError, "top_k"),
        (lambda: vklab.topk_moe(LOGITS[0], 2), ValueError, "logits"),
        (lambda: vklab.topk_moe(np.zeros((1, 1025)), 2), ValueError, "experts of logits"),
        (lambda: vklab.topk_moe([["a"]], 1), TypeError, "logits"),
        (lambda: vklab.topk_moe(LOGITS, 2, gating="relu"), ValueError, "gating"),
        (lambda: vklab.topk_moe(LOGITS, 2, bias=[1, 2]), ValueError, "bias"),
        (lambda: vklab.topk_moe(LOGITS, 2, scale=np.nan), ValueError, "scale"),
        (lambda: vklab.topk_moe(LOGITS, 2, scale=1e40), ValueError, "scale"),
        (lambda: vklab.topk_moe(LOGITS, 2, variant="matvec"), ValueError, "variant"),
        (lambda: vklab.topk_moe(LOGITS, 2, subgroup_size=24), ValueError, "subgroup_size"),
        (lambda: vklab.mul_mat_id(W, X[:, :7], IDS), ValueError, r"^x .*\[2, 8\].*\[2, 7\]"),
        (lambda: vklab.mul_mat_id(W, X, IDS + 0.5), TypeError, "ids"),
        (lambda: vklab.mul_mat_id(W, X, IDS + (1 << 32)), ValueError, r"ids\[0, 0\]"),
        (lambda: vklab.mul_mat_id(W + np.nan, X, IDS), ValueError, "w holds NaN"),
        (lambda: vklab.mul_mat_id(W, X + 1e300, IDS), ValueError, r"^x .*too large.*float32"),
        (lambda: vklab.mul_mat_id(W, X, IDS, variant="fast"), ValueError, "variant"),
        (lambda: vklab.mul_mat_id(W, X, IDS, "coopmat", 128), vklab.Unsupported, "coopmat cannot run"),
        (lambda: vklab.variants("glu"), ValueError, "op"),
    ],
)
def test_bad_arguments_are_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_a_batch_past_the_limits_is_refused_unread(device):
    tokens, w = 1 << 20, np.zeros((2, 64, 64))
    x, ids = np.broadcast_to(0.0, (tokens, 64)), np.broadcast_to(7, (tokens, 1024))
    with pytest.raises(vklab.Unsupported, match="would take"):  # and not for the id 7
        vklab.mul_mat_id(w, x, ids, device=device)
    with pytest.raises(ValueError, match="variant"):
        vklab.mul_mat_id(w, x[:0], ids[:0], variant="nave", device=device)


@pytest.mark.parametrize("variant", ["matvec", "matvec_fused", "tiled_sorted"])
@pytest.mark.parametrize("cols", [1024, 4096, 16_384])
def test_rounding_does_not_add_up_along_a_row_of_equal_values(device, variant, cols):
    w = vklab.quantize(np.full((1, 16, cols), 0.1), "f32")
    check_product(Trial(device, variant), w, np.ones((2, cols), np.float32), [[0], [0]])


def test_an_mxfp4_scale_past_the_kernels_range_is_refused(device):
    blocks = np.full((1, 17), 0x11, np.uint8)
    blocks[0, 0] = 241
    w = vklab.Quantized.from_ggml(blocks, "mxfp4", (1, 1, 32))
    with pytest.raises(ValueError, match="240"):
        vklab.mul_mat_id(w, np.ones((1, 32)), [[0]], device=device)
