"""A layer on a user's numbers."""

import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import vklab
from tests.helpers import relative_error
from vklab.gpu.binding import live_objects
from vklab.kernels.names import VARIANTS

RNG = np.random.default_rng(0)
ROUTER, GATE, UP, DOWN = (RNG.standard_normal(shape) / 8 for shape in [(4, 96), (4, 32, 96), (4, 32, 96), (4, 96, 32)])
X = RNG.standard_normal((6, 96)).astype(np.float32)


@pytest.fixture(scope="module")
def layer(device):
    return vklab.MoELayer.from_arrays(ROUTER, GATE, UP, DOWN, top_k=2, device=device)


def by_hand(x, ids, weights):
    y = np.zeros(x.shape)
    for token, slot in np.argwhere(ids >= 0):
        gate, up = GATE[ids[token, slot]] @ x[token], UP[ids[token, slot]] @ x[token]
        y[token] += weights[token, slot] * DOWN[ids[token, slot]] @ (gate / (1 + np.exp(-gate)) * up)
    return y


def test_the_layer_its_routing_and_its_reference_agree_with_plain_numpy(layer):
    ids = np.argsort(-X @ ROUTER.T)[:, :2]
    scores = np.exp(np.take_along_axis(X @ ROUTER.T, ids, 1))
    weights = scores / scores.sum(1, keepdims=True)
    assert np.array_equal(layer.route(X)[0], ids) and np.allclose(layer.route(X)[1], weights, atol=1e-6)
    assert (
        layer.reference(X).dtype == np.float64 and relative_error(layer.reference(X), by_hand(X, ids, weights)) < 1e-6
    )
    assert relative_error(layer(X), by_hand(X, ids, weights)) < 1e-5
    assert np.array_equal(layer.reference(X, residual=True), layer.reference(X) + X)


@pytest.mark.parametrize("variant", ["plain", "matvec_fused", "tiled_ballot", "tiled_sorted", "coopmat"])
@pytest.mark.slow
def test_forced_routing_may_repeat_an_expert_and_leave_slots_out(layer, variant):
    if variant not in vklab.variants("mul_mat_id", device=layer.device):
        pytest.skip(f"the device cannot run {variant}")
    ids, weights = np.array([[3, 3], [3, 3], [3, 3], [3, -1], [-1, -1], [3, 1]]), RNG.standard_normal((6, 2))
    y, expected = layer(X, ids=ids.tolist(), weights=weights, variant=variant), by_hand(X, ids, weights)
    assert relative_error(y, expected) < vklab.explain(layer, variant=variant).tolerance and not y[4].any()
    assert relative_error(layer.reference(X, ids=ids, weights=weights), expected) < 1e-6


def check_empty_slots(device, variant, **fields):
    """Tokens 0 and 1 are padding. Token 2 has one empty slot, whose weight is NaN."""
    layer = vklab.MoELayer.random(vklab.MoESpec(4, 2, 96, 64, "q8_0", **fields), device=device)
    ids = np.array([[-1, -1], [-1, -1], [-1, 2], [1, -1], [0, 3], [3, 3]])
    weights = np.where(ids < 0, np.nan, 0.5)
    x = X.copy()
    x[:2] = np.nan
    layer(np.full_like(x, np.nan), ids=np.abs(ids), weights=weights, variant=variant)  # leaves NaN in every buffer
    y = layer(x, ids=ids, weights=weights, variant=variant)
    expected = layer.reference(x, ids=ids, weights=weights)
    assert not y[:2].any() and not expected[:2].any()
    assert relative_error(y, expected) < vklab.explain(layer, variant=variant).tolerance


QUICK_VARIANTS = ("plain", "matvec_fused")


@pytest.mark.parametrize(
    "variant", [name if name in QUICK_VARIANTS else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS]
)
def test_an_id_of_minus_one_adds_exact_zeros_even_for_a_nan_token(device, variant, request):
    if variant in ("coopmat_direct", "coopmat_stream"):
        device = request.getfixturevalue("direct")
    if variant not in vklab.variants("mul_mat_id", device=device, int8=True):
        pytest.skip(f"the device cannot run {variant}")
    check_empty_slots(device, variant, expert_bias=True, expert_scale=True, weight_on_input=variant in QUICK_VARIANTS)


def peak_bytes_until_refused(call):
    tracemalloc.start()
    try:
        with pytest.raises(vklab.Unsupported, match="bytes"):
            call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_oversized_routing_is_refused_before_it_is_read(device):
    tokens, top_k = 1 << 20, 64
    layer = vklab.MoELayer.random(vklab.MoESpec(top_k, top_k, 64, 64), device=device)
    x, ids, weights = (np.broadcast_to(value, (tokens, 64)) for value in (1.0, 0, 1.0))
    logits = np.broadcast_to(1.0, (tokens, 1024))
    for call in (
        lambda: layer(x, ids=ids, weights=weights),
        lambda: vklab.mul_mat_id(layer.weights.up, x, ids, device=device),
        lambda: vklab.topk_moe(logits, 1024, device=device),
    ):
        assert peak_bytes_until_refused(call) < tokens * top_k // 4  # a sixteenth of the ids as int32


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_batch_shape_and_any_kind_of_array(layer):
    y = layer(X)
    assert np.array_equal(layer(X.reshape(2, 3, 96)), y.reshape(2, 3, 96)) and np.array_equal(layer(OnlyDLPack(X)), y)
    assert layer(X[0]).shape == (96,) and layer.route(X.reshape(2, 3, 96))[0].shape == (2, 3, 2)
    assert layer.route(X[:0])[1].shape == (0, 2) and layer.reference(X[:0]).shape == (0, 96)
    on_device = layer(layer.device.array(X.reshape(3, 2, 96)))
    assert not isinstance(on_device, np.ndarray) and np.array_equal(on_device, y.reshape(3, 2, 96))


@pytest.mark.parametrize("width", [64, 96], ids=["bound directly", "padded"])
def test_results_on_the_device_are_never_overwritten_and_nothing_piles_up(device, width):
    layer = vklab.MoELayer.random(vklab.MoESpec(4, 2, width, 64), device=device)
    batches = [RNG.standard_normal((tokens, width)) for tokens in (2, 3, 2, 2, 3, 2)]
    results = [layer(device.array(x)) for x in batches]
    chained, expected = results[0], layer(batches[0])
    for _ in range(4):
        chained, expected = layer(chained, residual=True), layer(expected, residual=True)
    assert np.array_equal(chained, expected)
    assert all(np.array_equal(y, layer(x)) for x, y in zip(batches, results, strict=True))

    def objects_after_more_calls():
        for x in batches:
            layer(device.array(x))
        gc.collect()
        return live_objects.copy()

    assert objects_after_more_calls() == objects_after_more_calls()


def test_a_second_call_plans_and_records_nothing(layer, monkeypatch):
    inputs = [X, X[:2], layer.device.array(X)]
    first = [np.asarray(layer(x)) for x in inputs]
    for name in ("vklab.kernels.layer.tuned_plan", "vklab.gpu.program.build_pipelines"):
        monkeypatch.setattr(name, None)
    again = [layer(x) for x in inputs]
    monkeypatch.undo()
    assert all(map(np.array_equal, first, again))


def test_weights_are_copied_and_read_only(device):
    router, gate = ROUTER.astype(np.float32), vklab.quantize(GATE, "q8_0")
    layer = vklab.MoELayer.from_arrays(router, gate, UP, DOWN, 2, device=device)
    before = layer.reference(X)
    router[:], gate.raw[:] = 0, 0
    assert np.array_equal(layer.reference(X), before)
    for each in (layer, vklab.MoELayer.random(layer.spec, device=device)):
        for array in (each.weights.router, each.weights.gate.raw):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0
    with pytest.raises(AttributeError):
        layer.weights = None


def test_formats_biases_and_fields_by_keyword(device):
    options = {
        "down_bias": np.ones((4, 96)),
        "selection_bias": [0, 0, 9, 0],
        "gating": "sigmoid",
        "down_weights": "f16",
    }
    layer = vklab.MoELayer.from_arrays(ROUTER, GATE, UP, DOWN, 1, weights="q8_0", name="mine", device=device, **options)
    wanted = vklab.MoESpec(4, 1, 96, 32, "q8_0", down_weights="f16", gating="sigmoid", name="mine")
    assert layer.spec == replace(wanted, expert_bias=True, selection_bias=True)
    assert (layer.route(X)[0] == 2).all() and relative_error(layer(X), layer.reference(X)) < 1e-5
    assert np.allclose(layer(0 * X), 1)


NAN_BLOCKS = vklab.Quantized.from_ggml(np.full(4 * 32 * 96 * 2, 0xFF, np.uint8), "f16", (4, 32, 96))


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"down": GATE}, ValueError, r"^down .*\[experts, d_model, d_ff\].*\[4, 96, 32\].*\[4, 32, 96\]"),
        ({"router": ROUTER[0]}, ValueError, r"^router .*\[experts, d_model\]"),
        ({"router": ROUTER * [[1], [np.nan], [1], [1]]}, ValueError, r"router\[1, 0\] is nan"),
        ({"up": UP + np.inf}, ValueError, r"^up .*infinity"),
        ({"up": NAN_BLOCKS}, ValueError, r"^up .*NaN.*expert 0"),
        ({"gate": vklab.quantize(GATE, "q8_0"), "weights": "f16"}, ValueError, "already quantized"),
        ({"top_k": 5}, ValueError, "top_k"),
        ({"weights": "q4_k"}, ValueError, "multiple of 256"),
        ({"up_bias": np.zeros(32)}, ValueError, r"^up_bias .*\[experts, d_ff\]"),
        ({"experts": 8}, ValueError, r"^experts .*8.*arrays.* 4"),
        ({"gatting": "sigmoid"}, TypeError, "gatting"),
    ],
    ids=range(11),
)
def test_bad_arrays_are_named(device, change, kind, words):
    arguments = {"router": ROUTER, "gate": GATE, "up": UP, "down": DOWN, "top_k": 2} | change
    with pytest.raises(kind, match=words):
        vklab.MoELayer.from_arrays(**arguments, device=device)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"ids": np.zeros((6, 2), int)}, TypeError, "go together"),
        ({"ids": np.zeros((6, 3), int), "weights": np.zeros((6, 3))}, ValueError, r"^ids .*\[6, 2\]"),
        ({"ids": np.full((6, 2), 4), "weights": np.zeros((6, 2))}, ValueError, r"ids\[0, 0\] is 4"),
        ({"variant": ["naive"]}, ValueError, "variant"),
    ],
)
def test_bad_calls_are_named(layer, options, kind, words):
    with pytest.raises(kind, match=words):
        layer(X, **options)


@pytest.mark.parametrize("size", [1e-3, 30])
def test_a_real_layer_is_measured_on_its_own_weights_whatever_their_size(device, size):
    bias = [0, 0, 99, 99]  # every token takes experts 2 and 3
    layer = vklab.MoELayer.from_arrays(ROUTER, size * GATE, size * UP, DOWN, 2, selection_bias=bias, device=device)
    table = vklab.sweep(layer, 9, op=["layer", "mul_mat_id", "topk_moe"], variant="matvec", quick=True)
    assert list(table.status) == ["ok"] * 3 and set(table.routing) == {"own router"}
    assert list(table.active_experts[:2]) == [2, 2] and table.error[0] > 0
    with pytest.raises(ValueError, match=r"^experts .*fixed.*layer"):
        vklab.sweep(layer, experts=8)


def test_a_real_layer_is_tuned_and_its_calls_follow(layer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    layer(X, variant="matvec")
    assert vklab.tune(layer, 6, budget_s=1e-3, variant="matvec").winner.sum() == 1
    layer(X, variant="matvec")
    *_, latest = layer._recordings.values()
    assert "tuned" in latest.plan.reason
