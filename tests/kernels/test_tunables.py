"""Whole layers with tunables that the default plan would not pick on this device."""

import math
from dataclasses import replace

import numpy as np
import pytest

import vklab
from tests.helpers import relative_error
from vklab import MoESpec
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.fragments import PLAIN_ORDER
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.names import VARIANTS
from vklab.kernels.plan import Policy, make_plan
from vklab.moe.formats import FORMATS

SPEC = MoESpec(3, 2, 320, 192, "mxfp4", expert_bias=True, router_bias=True, activation="swiglu_oai")


def check(device, spec, tokens, variant, tunables, stages=("gate_up", "down")):
    by_stage = dict.fromkeys(stages, tunables)
    row = vklab.measure(spec, tokens, variant=variant, tunables=by_stage, cache="warm", quick=True, device=device)
    assert (row.status, row.variant) == ("ok", variant), row.reason
    assert all(row.tunables.count(f"{name}={value}") >= len(stages) for name, value in tunables.items())


PLAIN = dict(tile_tokens=8, slices=2, row_split=2, token_split=1, k_split=1, depth=2, stage=1, fill_levels=1)


@pytest.mark.parametrize(
    ("tokens", "changes"),
    [
        (13, dict(depth=4, stage=2)),
        (37, dict(tile_tokens=16, fill_levels=2, row_split=8)),
        (29, dict(tile_tokens=16, token_split=2, depth=3, stage=3)),
        (19, dict(tile_tokens=24, fill_levels=2)),  # widths of 24 and 16
        (13, dict(slices=3, row_split=4)),  # 20 strips of down: the last subgroups move back, or have none
        (13, dict(slices=4, row_split=1)),  # one subgroup takes gate and up
    ],
)
@pytest.mark.slow
def test_direct_fragments(direct, tokens, changes):
    check(direct, SPEC, tokens, "coopmat_direct", PLAIN | changes)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["q4_k", "q5_1", "q6_k", "iq2_s"])
def test_direct_bursts_of_two_steps_along_a_split_row(direct, format):
    check(direct, MoESpec(2, 2, 512, 512, format), 11, "coopmat_direct", PLAIN | dict(depth=4, stage=2, k_split=2))


LARGE_GPU = Capabilities(
    "any",
    kind="discrete",
    compute_units=132,
    shared_bytes=48 << 10,
    matrix_shapes=((16, 8, 16),),
    fragment_order=PLAIN_ORDER,
)


@pytest.mark.parametrize("tokens", [1, 128, 512, 4096])
def test_a_tile_width_given_alone_does_not_clash_with_the_defaults(tokens):
    def tile(**tunables):
        policy = Policy(VARIANTS["coopmat_direct"], tunables={"gate_up": tunables})
        return make_plan(vklab.preset("granite-3b"), tokens, LARGE_GPU, policy).gate_up[0].tunables

    for width in VARIANTS["coopmat_direct"].tunables["tile_tokens"]:
        assert tile(tile_tokens=width)["tile_tokens"] == width
    assert tile(tile_tokens=tile()["tile_tokens"]) == tile()
    with pytest.raises(vklab.Unsupported, match="fill_levels"):
        tile(tile_tokens=16, fill_levels=3)


@pytest.mark.parametrize(("model", "weights"), [("qwen3.6-35b", "q4_0"), ("gpt-oss-20b", "mxfp4")])
def test_a_k_split_given_alone_does_not_clash_with_the_steps_in_flight(model, weights):
    spec = vklab.preset(model, weights=weights)
    for k_split in VARIANTS["coopmat_stream"].tunables["k_split"]:
        policy = Policy(VARIANTS["coopmat_stream"], tunables={"down": {"k_split": k_split}})
        if k_split <= spec.d_ff // 64:
            assert make_plan(spec, 32, LARGE_GPU, policy).down.tunables["k_split"] == k_split
        else:
            with pytest.raises(vklab.Unsupported, match="too few"):
                make_plan(spec, 32, LARGE_GPU, policy)


def default_tiles(format, variant):
    """What the variant starts from, narrowest first, for shapes and batches that reach each of its rules."""
    plans = [
        vklab.explain(MoESpec(64, 8, d_model, 512, format), tokens, variant=variant, device=LARGE_GPU)
        for d_model in (2048, 4096, 2880 if FORMATS[format].block <= 32 else 2304)
        for tokens in (8, 32, 64, 128, 192, 256, 512, 1024, 4096)
    ]
    return [dict(plan.kernels[stage].tunables) for plan in plans for stage in ("gate_up", "down")]


def needs_48_kib(tile):
    return tile["tile_tokens"] * tile.get("stage", 1) > 96


def formats_with_default_tiles(variant):
    """Every format and every default tile at least once. All their combinations would take a quarter of an hour."""
    tiles, cases = {format: default_tiles(format, variant) for format in FORMATS}, []

    def unused(format):
        return [tile for tile in tiles[format] if tile not in [used for _, used in cases]]

    for format in FORMATS:
        cases.append((format, next(tile for tile in [*unused(format), *tiles[format]] if not needs_48_kib(tile))))
    for format in FORMATS:
        while unused(format):
            cases.append((format, unused(format)[0]))
    return [pytest.param(format, tile, id="-".join(map(str, [format, *tile.values()]))) for format, tile in cases]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "tile"), formats_with_default_tiles("coopmat_direct"))
def test_direct_defaults_in_every_format(direct, format, tile):
    """Each of two experts gets a full tile and a part of another."""
    if needs_48_kib(tile) and direct.capabilities.shared_bytes < 48 << 10:
        pytest.skip("this tile needs more shared memory than the device has")
    width = 64 * math.lcm(4, tile["k_split"])
    check(direct, MoESpec(2, 2, width, width, format), tile["tile_tokens"] * 11 // 8, "coopmat_direct", tile)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "tile"), formats_with_default_tiles("coopmat_stream"))
def test_stream_defaults_in_every_format(direct, format, tile):
    """Each subgroup goes round its loop twice."""
    width = 64 * math.lcm(4, 2 * tile["k_split"] * tile["in_flight"])
    check(direct, MoESpec(2, 2, width, width, format), tile["tile_tokens"] * 11 // 8, "coopmat_stream", tile)


def test_stream_with_biases_and_for_the_logits(direct):
    tile = dict(tile_tokens=16, k_split=3, in_flight=1)
    check(direct, replace(SPEC, d_model=384), 29, "coopmat_stream", tile, ("logits", "gate_up", "down"))


def test_stream_with_steps_that_its_subgroups_do_not_share_evenly(device):
    if not device.capabilities.fragment_order:
        pytest.skip("emulated fragments need every subgroup at every product")
    check(device, SPEC, 13, "coopmat_stream", dict(k_split=2, in_flight=1))


@pytest.mark.slow
def test_direct_fragments_for_the_logits(direct):
    check(
        direct,
        replace(SPEC, weights="q8_0", d_model=256, d_ff=128),
        11,
        "coopmat_direct",
        PLAIN | dict(k_split=2),
        ("logits", "gate_up", "down"),
    )


@pytest.mark.slow
def test_coopmat_with_several_rounds_and_for_the_logits(device):
    if not device.capabilities.matrix_shapes:
        pytest.skip("the device has no cooperative matrices")
    check(device, SPEC, 100, "coopmat", dict(tile_tokens=64, tile_rows=128, subgroups=8), ("logits", "gate_up", "down"))


@pytest.mark.parametrize(("workgroup", "row_pairs", "in_flight"), [(64, 1, 1), (192, 4, 3)])
def test_matvec_fused(device, workgroup, row_pairs, in_flight):
    check(device, SPEC, 3, "matvec_fused", dict(workgroup=workgroup, row_pairs=row_pairs, in_flight=in_flight))


@pytest.mark.parametrize(("workgroup", "tile_tokens", "k_split"), [(128, 4, 4), (32, 16, 4), (64, 8, 2), (256, 32, 1)])
def test_tiles(device, workgroup, tile_tokens, k_split):
    if 2 * k_split > device.capabilities.subgroup_size:
        pytest.skip("the subgroup is too narrow")
    check(device, SPEC, 29, "tiled_sorted", dict(workgroup=workgroup, tile_tokens=tile_tokens, k_split=k_split))


def test_several_workgroups_share_the_sort_as_on_a_gpu(device):
    device = device.claiming(kind="discrete")
    spec = MoESpec(12, 5, 64, 64, "q8_0")
    steps = dry_steps(vklab.explain(spec, 131, variant="tiled_sorted", device=device))
    assert [step.grid for step in steps if step.stage == "gather"] == [3]  # which do not share 655 slots evenly
    layer, x = vklab.MoELayer.random(spec, device=device), np.random.default_rng(0).standard_normal((131, 64))
    assert relative_error(layer(x, variant="tiled_sorted"), layer.reference(x)) < 1e-5


def test_the_sort_routes_a_small_batch_as_on_a_gpu(device):
    device = device.claiming(kind="discrete")
    assert vklab.explain(SPEC, 5, variant="tiled_sorted", device=device).routed_by == "gather"
    layer, x = vklab.MoELayer.random(SPEC, device=device), np.random.default_rng(0).standard_normal((5, 320))
    assert relative_error(layer(x, variant="tiled_sorted"), layer.reference(x)) < 1e-5
