"""The numpy side: formats, the reference, the checks and the routing patterns."""

import re
import tracemalloc

import numpy as np
import pytest

import vklab
from tests.helpers import relative_error
from vklab import MoESpec
from vklab.moe import reference
from vklab.moe.accuracy import judge, routing_fault
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import random_quantized
from vklab.moe.routing import check_forced_routing, check_routing, make_inputs, make_logits, make_routers, most_repeats

# A uniform quantizer's error on normal weights, with a little room.
ERRORS = dict(
    f32=1e-7, f16=3e-4, bf16=2e-3, q8_0=0.006, q6_k=0.02, q5_k=0.04, q5_0=0.045, q4_k=0.08, q4_0=0.09, mxfp4=0.12
) | dict(q5_1=0.04, q4_1=0.08)


@pytest.mark.parametrize("format", [name for name, format in FORMATS.items() if format.can_encode])
def test_quantizing(format):
    array = np.random.default_rng(0).standard_normal((2, 24, 512))
    array[1, 3] = 0
    w = vklab.quantize(array, format)
    assert relative_error(w.dequantize(), array) < ERRORS[format] and not w.dequantize()[1, 3].any()
    assert np.array_equal(vklab.Quantized.from_ggml(w.raw.tobytes(), format, array.shape).dequantize(), w.dequantize())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("spread", [0.003, 1])
def test_random_weights_have_mean_zero_and_the_wanted_spread(format, spread):
    values = random_quantized(np.random.default_rng(0), (1, 512, 512), format, spread).dequantize() / spread
    assert abs(values.mean()) < 0.03 and 0.95 < values.std() < 1.05


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: vklab.quantize(np.ones((1, 2, 256)), "iq2_s"), ValueError, r"no encoder.*iq2_s.*q4_k"),
        (lambda: vklab.quantize(np.ones((1, 2, 33)), "q8_0"), ValueError, "multiple of 32"),
        (lambda: vklab.quantize(np.ones((1, 2, 32)), "q3"), ValueError, "format"),
        (lambda: vklab.quantize(np.full((1, 2, 32), 1e9), "q8_0"), ValueError, r"too large.*q8_0"),
        (lambda: vklab.quantize(np.full((1, 2, 32), 1e5), "f16"), ValueError, r"too large.* f16"),
        (lambda: vklab.Quantized.from_ggml(bytes(33), "q8_0", (1, 1, 32)), ValueError, "raw has 33 bytes.*34"),
        (lambda: vklab.Quantized.from_ggml(np.ones(34), "q8_0", (1, 1, 32)), TypeError, "raw"),
        (lambda: MoESpec(1025, 1, 8, 8), ValueError, "experts"),
        (lambda: MoESpec(4, 5, 8, 8), ValueError, "top_k"),
        (lambda: MoESpec(4, 2, 256, 96, "q4_k"), ValueError, r"d_ff .*multiple of 256"),
        (lambda: MoESpec(8, 5, 8, 8, groups=4, groups_kept=2), ValueError, "kept groups"),
        (lambda: vklab.preset("granite"), ValueError, "granite-3b"),
    ],
)
def test_bad_arguments_are_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_the_reference_on_numbers_worked_by_hand():
    ids, weights = reference.topk_moe(MoESpec(3, 2, 1, 1, renormalize=False), np.log([[1, 5, 2]]))
    assert ids.tolist() == [[1, 2]] and weights[0] == pytest.approx([5 / 8, 2 / 8])
    grouped = MoESpec(4, 2, 1, 1, gating="sigmoid", groups=2, groups_kept=1)
    assert reference.topk_moe(grouped, np.array([[9, -9, 1, 2]]))[0].tolist() == [[3, 2]]
    clamped = MoESpec(1, 1, 1, 1, activation="swiglu_oai")
    assert reference.glu(clamped, np.array(9.0), np.array(-8.0)) == pytest.approx(7 / (1 + np.exp(-1.702 * 7)) * -6)


def test_what_never_passes():
    expected = np.ones((10_000, 4))
    off = expected.copy()
    off[7] = 1.05
    assert not judge(expected + 1e-3, expected, 2e-3).fault
    assert "over the tolerance" in judge(expected + 3e-3, expected, 2e-3).fault
    assert re.match(r"1 rows .*far off.*\[7\]", judge(off, expected, 2e-3).fault)
    off[7, 2] = np.nan
    assert re.search(r"NaN.*\[7, 2\]", judge(off, expected, 2e-3).fault)
    assert judge(expected, 0 * expected, 2e-3).fault


@pytest.mark.parametrize("shape", [(1, 2), (8, 2), (128, 8)])
def test_one_lost_row_of_a_tall_matrix_fails_at_the_int8_tolerance(shape):
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((*shape, 4096))
    result = expected + rng.normal(0, 0.015, expected.shape)
    assert not judge(result, expected, 3e-2).fault
    result[..., -1] = 0
    verdict = judge(result, expected, 3e-2)
    assert verdict.error < 3e-2 and "columns" in verdict.fault and "[4095]" in verdict.fault


def test_one_lost_value_fails():
    expected = np.ones((512, 4096))
    result = expected.copy()
    result[7, 9] = 0
    assert re.match(r"1 values .*far off.*\[7, 9\]", judge(result, expected, 3e-2).fault)


@pytest.mark.parametrize("fields", [{}, dict(weight_on_input=True, expert_bias=True)])
def test_the_reference_leaves_out_a_slot_whose_id_is_minus_one(device, fields):
    two_slots, one_slot = (vklab.MoELayer.random(MoESpec(4, k, 32, 32, **fields), device=device) for k in (2, 1))
    x = np.ones((2, 32))
    x[0] = np.nan
    y = two_slots.reference(x, ids=[[-1, -1], [3, -1]], weights=[[1, 1], [0.5, np.nan]])
    assert not y[0].any()
    np.testing.assert_array_equal(y[1:], one_slot.reference(x[1:], ids=[[3]], weights=[[0.5]]))


def test_oversized_routing_is_checked_in_little_memory():
    spec = MoESpec(1024, 1024, 2048, 32)
    ids = np.broadcast_to(np.arange(1024), (2**20 + 1, 1024))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"tokens of routing.*1048577"):
            check_routing(spec, ids)
        check_forced_routing(spec, (len(ids),), ids, ids)
        assert most_repeats(ids[:10_000], 1024) == 1
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 40e6


def layer_with_up(up):
    """It is refused before a device is needed."""
    width = up.shape[2]
    return vklab.MoELayer.from_arrays(np.ones((2, width)), np.ones(up.shape), up, np.ones((2, width, 1)), top_k=1)


@pytest.mark.parametrize("scale_byte", [241, 250, 255])
def test_an_mxfp4_scale_past_the_kernels_range_is_refused(scale_byte):
    raw = np.full((2, 1, 17), 0x22, np.uint8)
    raw[1, 0, 0] = scale_byte
    with pytest.raises(ValueError, match=f"^up .*scale byte {scale_byte}.*expert 1"):
        layer_with_up(vklab.Quantized.from_ggml(raw, "mxfp4", (2, 1, 32)))


@pytest.mark.parametrize("value", [2.0**116, 1e300])
def test_quantizing_makes_no_such_scale(value):
    with pytest.raises(ValueError, match=r"too large.*mxfp4"):
        vklab.quantize(np.full((1, 1, 32), value), "mxfp4")
    assert vklab.quantize(np.full((1, 1, 32), 2.0**115), "mxfp4").raw[0, 0, 0] == 240


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "mxfp4"])
def test_a_scale_or_weight_that_is_not_finite_is_refused(format):
    for offset in FORMATS[format].units or [0]:
        up = random_quantized(np.random.default_rng(0), (2, 1, 256), format, 1)
        up.raw[1, 0, offset : offset + (4 if format == "f32" else 2)] = 0xFF
        with pytest.raises(ValueError, match=r"^up .*NaN.*expert 1"):
            layer_with_up(up)


def test_routing_may_differ_only_in_a_near_tie():
    spec, logits = MoESpec(4, 2, 1, 1), np.array([[3, 1 + 1e-6, 1, 0.99]])
    faults = [routing_fault(spec, logits, None, np.array([ids])) for ids in ([0, 1], [0, 2], [0, 3], [0, 0], [0, 4])]
    assert [bool(fault) for fault in faults] == [False, False, True, True, True]


def loads(alone, routing, tokens=2000):
    spec = MoESpec(32, 2, 128, 8)
    routing = check_routing(spec, routing)
    if alone:
        logits = make_logits(spec, routing, tokens, seed=0)
    else:
        (router,) = make_routers(spec, routing, count=1, seed=0)
        logits = make_inputs(spec, routing, router, tokens, seed=0) @ router.T
    return reference.topk_moe(spec, logits)[0]


@pytest.mark.parametrize("alone", [False, True], ids=["in a layer", "an op alone"])
def test_routing_patterns(alone):
    uniform, zipf, hot = (np.bincount(loads(alone, name).ravel(), minlength=32) for name in ("uniform", "zipf", "hot"))
    assert uniform.max() < 1.5 * uniform.mean()
    assert np.polyfit(np.log(np.arange(1, 33)), np.log(zipf), 1)[0] == pytest.approx(-1, abs=0.15)
    assert hot[0] == 2000 and hot[1:].max() < 120


@pytest.mark.parametrize("alone", [False, True], ids=["in a layer", "an op alone"])
def test_recorded_routing_is_replayed(alone):
    recorded = np.array([[5, 1], [31, 0], [2, 3]])
    assert loads(alone, recorded, 4).tolist() == [*recorded.tolist(), [5, 1]]
    with pytest.raises(ValueError, match=r"routing\[1\] .*twice"):
        loads(alone, np.array([[0, 1], [2, 2]]))
