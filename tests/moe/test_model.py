"""The numpy side: formats, the reference, the checks and the routing patterns."""

import numpy as np
import pytest

import vklab
from vklab import MoESpec
from vklab.bench.sizes import Method
from vklab.bench.workload import Workload
from vklab.moe import reference
from vklab.moe.accuracy import judge, relative_error, routing_fault
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import random_quantized
from vklab.moe.routing import check_routing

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
        (lambda: vklab.quantize(np.ones((1, 2, 256)), "iq2_s"), ValueError, "no encoder for iq2_s.*q4_k"),
        (lambda: vklab.quantize(np.ones((1, 2, 33)), "q8_0"), ValueError, "multiple of 32"),
        (lambda: vklab.quantize(np.ones((1, 2, 32)), "q3"), ValueError, "format"),
        (lambda: vklab.quantize(np.full((1, 2, 32), 1e9), "q8_0"), ValueError, "too large for q8_0"),
        (lambda: vklab.quantize(np.full((1, 2, 32), 1e5), "f16"), ValueError, "too large for f16"),
        (lambda: vklab.Quantized.from_ggml(bytes(33), "q8_0", (1, 1, 32)), ValueError, "raw has 33 bytes.*34"),
        (lambda: vklab.Quantized.from_ggml(np.ones(34), "q8_0", (1, 1, 32)), TypeError, "raw"),
        (lambda: MoESpec(1025, 1, 8, 8), ValueError, "experts"),
        (lambda: MoESpec(4, 5, 8, 8), ValueError, "top_k"),
        (lambda: MoESpec(4, 2, 256, 96, "q4_k"), ValueError, "d_ff must be a multiple of 256"),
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
    assert "rows are far off, the first at [7]" in judge(off, expected, 2e-3).fault
    off[7, 2] = np.nan
    assert "NaN or infinite, the first at [7, 2]" in judge(off, expected, 2e-3).fault
    assert judge(expected, 0 * expected, 2e-3).fault


def test_routing_may_differ_only_in_a_near_tie():
    spec, logits = MoESpec(4, 2, 1, 1), np.array([[3, 1 + 1e-6, 1, 0.99]])
    faults = [routing_fault(spec, logits, None, np.array([ids])) for ids in ([0, 1], [0, 2], [0, 3], [0, 0], [0, 4])]
    assert [bool(fault) for fault in faults] == [False, False, True, True, True]


def loads(alone, routing, tokens=2000):
    workload = Workload(MoESpec(32, 2, 128, 8), check_routing(MoESpec(32, 2, 128, 8), routing), 0, Method(layers=1))
    logits = workload.logits(tokens) if alone else workload.x(tokens) @ workload.routers[0].T
    return reference.topk_moe(workload.spec, logits)[0]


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
    with pytest.raises(ValueError, match=r"routing\[1\] names one expert twice"):
        loads(alone, np.array([[0, 1], [2, 2]]))
