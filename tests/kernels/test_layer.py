import numpy as np
import pytest

import vklab
from vklab import MoESpec
from vklab.moe.accuracy import judge

PATHS = ["matvec_fused", "tiled_sorted", "coopmat", "coopmat_direct", "coopmat_stream"]


def check(layer, tokens, **choice):
    x = 2 * np.random.default_rng(tokens).standard_normal((tokens, layer.spec.d_model), np.float32)
    plan, y = vklab.explain(layer.spec, tokens, device=layer.device, **choice), layer(x, **choice)
    assert y.dtype == np.float32
    assert not judge(y, layer.reference(x), plan.tolerance).fault
    return x, y


@pytest.fixture(params=PATHS)
def variant(request, device):
    if request.param not in vklab.variants("mul_mat_id", device=device):
        pytest.skip(f"{device.name} cannot run {request.param}")
    return request.param


@pytest.mark.parametrize("name", ["gpt-oss-20b", "deepseek-v3", "deepseek-v4-flash", "llama-4-scout"])
def test_each_kind_of_model(device, variant, name):
    spec = vklab.preset(name, experts=32, d_model=96, d_ff=32, weights="q8_0", glu_limit=1.5)
    check(vklab.MoELayer.random(spec, device=device), 6, variant=variant)


GEMMA_4 = MoESpec(8, 3, 96, 32, "q8_0", activation="geglu", expert_scale=True, expert_bias=True)
NO_GATE = MoESpec(8, 3, 96, 32, "q8_0", activation="relu2", expert_bias=True, groups=2, group_top_k=1)


@pytest.mark.parametrize("spec", [GEMMA_4, NO_GATE], ids=["gemma 4", "no gate"])
def test_gelu_relu2_and_a_scale_for_each_expert(device, variant, spec):
    check(vklab.MoELayer.random(spec, device=device), 9, variant=variant)


@pytest.mark.parametrize("activation", ["geglu", "relu2"])
def test_those_from_arrays_against_their_formulas(device, activation):
    """One expert of width one, which is skipped in its second slot."""
    x, gate = np.array([[-30.0], [-1], [0.5], [30]]), None if activation == "relu2" else [[[1.0]]] * 2
    parts = [[1.0], [0]], gate, [[[2.0]]] * 2, [[[3.0]]] * 2
    layer = vklab.MoELayer.from_arrays(*parts, 2, activation=activation, expert_scale=[9, 0.5], device=device)
    hidden = [0, 0, 1, 3600] if activation == "relu2" else [0, 0.15880801 * 2, 0.34571401, 1800]
    routing = {"ids": [[1, -1]] * 4, "weights": np.ones((4, 2))}
    for y in (layer(x, **routing), layer(x, **routing, variant="plain"), layer.reference(x, **routing)):
        np.testing.assert_allclose(y[:, 0], 3 * 0.5 * np.array(hidden), rtol=1e-5, atol=1e-20)
    other = "relu2" if gate else "geglu"
    with pytest.raises(ValueError, match=r"^gate .*None.*relu2"):
        vklab.MoELayer.from_arrays(*parts, 2, activation=other, device=device)
    with pytest.raises(ValueError, match=r"^activation .*relu2.*gate"):
        vklab.sweep(layer, activation=other)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [GEMMA_4, NO_GATE], ids=["gemma 4", "no gate"])
def test_those_in_every_variant_fused_or_not(device, spec):
    variants = vklab.variants("mul_mat_id", device=device)
    table = vklab.sweep(spec, 9, variant=variants, fuse_glu=[True, False], quick=True, progress=False, device=device)
    assert set(table.status) == {"ok"}, set(table.reason)


def test_a_format_that_only_ggml_runs(device):
    spec = MoESpec(2, 1, 256, 256, "q8_0", down_weights="iq1_s")
    for attempt in (vklab.MoELayer.random, vklab.explain):
        with pytest.raises(vklab.Unsupported, match=r"iq1_s.*ggml"):
            attempt(spec, device=device)


def test_another_format_for_each_tensor(device, variant):
    spec = MoESpec(4, 2, 96, 33, "q8_0", up_weights="mxfp4", down_weights="f16", expert_bias=True)
    check(vklab.MoELayer.random(spec, device=device), 5, variant=variant, router="chain")


def test_the_residual_and_the_same_bits_every_time(device, variant):
    layer = vklab.MoELayer.random(MoESpec(4, 2, 96, 96, "q8_0"), device=device)
    x, y = check(layer, 4, variant=variant)
    assert all(np.array_equal(layer(x, variant=variant), y) for _ in range(3))
    assert np.array_equal(layer(x, variant=variant, residual=True), x + y)


@pytest.mark.parametrize("size", [4, 32, 128])
def test_the_fused_layer_at_other_subgroup_sizes(device, size):
    check(
        vklab.MoELayer.random(MoESpec(40, 8, 96, 96, "q8_0"), device=device),
        3,
        variant="matvec_fused",
        subgroup_size=size,
    )


def test_bad_inputs(device):
    layer = vklab.MoELayer.random(MoESpec(4, 2, 96, 96, "q8_0"), device=device)
    assert layer(np.zeros((0, 96))).shape == (0, 96)
    with pytest.raises(ValueError, match=r"^x .*\[tokens, 96\].*\[2, 95\]"):
        layer(np.zeros((2, 95)))
    with pytest.raises(ValueError, match=r"tokens.*1048576"):
        layer(np.broadcast_to(0.0, (1 << 30, 96)))


@pytest.mark.slow
def test_a_real_layer_from_the_hub(device):
    try:
        layer = vklab.MoELayer.load("ibm-granite/granite-3.1-1b-a400m-instruct", layer=3, device=device)
    except vklab.Unsupported as error:
        pytest.skip(str(error))
    for tokens in (1, 9, 512):
        check(layer, tokens)
        if "coopmat" in vklab.variants("mul_mat_id", device=device):
            check(layer, tokens, variant="coopmat")
