from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import vklab
from tests.helpers import read_shader, relative_error
from vklab import MoESpec
from vklab.bench import workload
from vklab.bench.grid import expand
from vklab.bench.limits import Limits
from vklab.bench.measure import Bench
from vklab.bench.ops import OPS
from vklab.bench.sizes import Method
from vklab.bench.timing import with_floor
from vklab.moe import reference
from vklab.results.row import Row
from vklab.ui.workbench import add_shader

SPEC = MoESpec(4, 2, 96, 96, "q8_0")


def test_a_point_has_its_figures(device):
    row = vklab.measure(SPEC, 1, variant="matvec", device=device)
    assert (row.status, row.engine, row.variant, row.subgroup_mode, row.dispatches) == (
        "ok",
        "vklab",
        "matvec",
        "native",
        5,
    )
    assert 0 < row.error <= row.tolerance == 1e-5
    assert row.active_experts == 2 and row.device == device.capabilities.label and "cold" in row.method
    assert row.tokens_per_s == pytest.approx(1e6 / row.time_us)
    assert row.gb_per_s == pytest.approx((2 * 3 * 96 * 3 * 34 + 4 * 96 * 6) / row.time_us / 1e3)
    assert row.tflop_per_s == pytest.approx(2 * 96 * (4 + 6 * 96) / row.time_us / 1e6)
    assert min(row.logits_us, row.top_k_us, row.gate_up_us, row.down_us, row.sum_us, row.floor_us) > 0


def test_the_floor():
    limits = Limits(2.0, {4: 4.0, 1000: 1000 * 2**20 / 3e6}, 50, 600)
    assert limits.floor_us("layer", 30e6, 1e9) == pytest.approx(10 + 6)
    assert limits.floor_us("layer", 30e6, 60e9) == pytest.approx(100 + 6)


def test_what_cannot_run_stays_as_a_row(device):
    table = vklab.sweep(SPEC, 2, top_k=[2, 5], variant=["matvec", "coopmat"], subgroup_size=128, device=device)
    assert list(table.status) == ["ok", "unsupported", "unsupported", "unsupported"]
    assert "coopmat cannot run" in table.reason[1] and "top_k" in table.reason[2] and "1 to 4" in table.reason[2]
    assert table.time_us[1:].isna().all()
    with pytest.raises(vklab.Unsupported, match="coopmat"):
        vklab.measure(SPEC, variant="coopmat", subgroup_size=128, device=device)


@pytest.mark.parametrize(
    ("mistake", "words"), [("sums * 1.001);", "over the tolerance"), ("sums / float(row != 5));", "NaN or inf")]
)
@pytest.mark.parametrize("op", ["layer", "mul_mat_id"])
def test_a_wrong_kernel_is_not_timed(device, op, mistake, words):
    wrong = add_shader("mine", "naive", read_shader("matvec/naive.comp").replace("row, sums);", f"row, {mistake}"))
    row = vklab.measure(SPEC, 2, variant=wrong, op=op, device=device)
    assert row.status == "wrong" and words in row.reason and np.isnan([row.time_us, row.tokens_per_s]).all()


@pytest.mark.parametrize(
    "spec", [replace(SPEC, experts=128, top_k=128), replace(SPEC, experts=128, top_k=1, renormalize=False)]
)
def test_the_residual_neither_hides_nor_fakes_an_error(device, spec):
    table = vklab.sweep(spec, 2, routing=["uniform", "hot"], variant="matvec", device=device)
    assert list(table.status) == ["ok", "ok"] and table.error.between(1e-8, 5e-6).all()


def test_an_interrupt_keeps_the_rows_so_far(device, monkeypatch):
    real = Bench.measure

    def measure(bench, points):
        if points[0].tokens == 3:
            raise KeyboardInterrupt
        return real(bench, points)

    monkeypatch.setattr(Bench, "measure", measure)
    with pytest.warns(UserWarning, match="first 2 of 4"):
        assert list(vklab.sweep(SPEC, [1, 2, 3, 4], device=device).tokens) == [1, 2]


@pytest.mark.parametrize(
    ("axes", "kind", "words"),
    [
        ({"batch": 3}, TypeError, "batch"),
        ({"tokens": []}, ValueError, r"^tokens .*no values"),
        ({"tokens": [1, 0]}, ValueError, "tokens"),
        ({"variant": "fast"}, ValueError, "variant"),
        ({"routing": "skewed"}, ValueError, "routing"),
        ({"top_k": 9}, ValueError, "top_k"),
        ({"cache": "hot"}, ValueError, "cache"),
        ({"tokens": range(1, 1000), "seed": range(1000)}, ValueError, r"limit.* 100,?000"),
    ],
)
def test_bad_axes_are_named(axes, kind, words):
    with pytest.raises(kind, match=words):
        vklab.sweep(SPEC, **axes)


def test_every_axis_is_a_column_and_compare_keeps_its_values_apart(device, tmp_path):
    axes = {"gating": ["softmax", "sigmoid"], "scale": [1, 2.5], "seed": [0, 1]}
    table = vklab.sweep(SPEC, op="topk_moe", quick=True, device=device, **axes)
    assert [tuple(row) for row in table[list(axes)].to_numpy()] == list(product(*axes.values()))
    vklab.save_results(table, tmp_path / "table.csv")
    compared = vklab.compare(tmp_path / "table.csv", table[::-1]).table
    assert (compared.speedup == 1).all() and compared.setting.nunique() == 8
    assert vklab.measure(replace(SPEC, renormalize=False), op="topk_moe", quick=True, device=device).renormalize == 0


def test_recorded_routings_are_told_apart_and_checked_against_the_swept_top_k(device):
    first, second = [[0, 1, 2], [3, 2, 1]], np.array([[1, 0, 3]])
    table = vklab.sweep(SPEC, 2, top_k=3, routing=[first, second, "hot"], op="topk_moe", quick=True, device=device)
    assert list(table.routing) == ["recorded 1", "recorded 2", "hot"] and set(table.status) == {"ok"}
    alone = vklab.measure(SPEC, 2, top_k=3, routing=first, op="topk_moe", quick=True, device=device)
    assert alone.routing == "recorded" and alone.trace == table.trace[0] != table.trace[1]
    with pytest.raises(ValueError, match=r"routing .*\[tokens, 2\]"):
        vklab.sweep(SPEC, routing=first)


def test_a_changed_preset_is_not_called_by_its_name(device):
    def models(spec, **axes):
        return set(vklab.sweep(spec, op="topk_moe", quick=True, device=device, **axes).model)

    granite = vklab.preset("granite-3b")
    assert models(granite, experts=[40, 256]) == models(replace(granite, top_k=2)) == {"granite-3b (modified)"}
    assert models(granite, weights="f16", experts=40) == {"granite-3b"}


def test_no_row_names_a_kernel_that_never_ran(device):
    table = vklab.sweep(
        SPEC, op=["topk_moe", "mul_mat_id"], variant=["naive", "matvec"], router="chain", quick=True, device=device
    )
    assert list(zip(table.variant, table.router, strict=True)) == [("", "chain"), ("naive", ""), ("matvec", "")]
    assert vklab.measure(SPEC, op="topk_moe", variant="chain", quick=True, device=device).router == "chain"


@pytest.mark.parametrize("weights", ["f16", "q8_0"])
@pytest.mark.parametrize("scale", [100, 1e-3])
def test_extreme_routing_weights_make_neither_a_false_wrong_nor_an_empty_check(device, weights, scale):
    spec = replace(SPEC, weights=weights, weight_on_input=True, scale=scale)
    table = vklab.sweep(spec, [1, 3], routing=["hot", "uniform"], variant="matvec", quick=True, device=device)
    assert set(table.status) == {"ok"} and (table.error > 0).all()


def test_a_time_below_the_floor_is_flagged():
    row = Row(op="layer", time_us=10.0, gb_per_s=6000.0, tflop_per_s=1.0, timed_cache="cold")
    limits = Limits(0.0, {1000: 1000 * 2**20 / 3e6}, 50, 600)
    assert with_floor(row, limits).is_below_floor and "below the floor" in with_floor(row, limits).reason
    for possible in (replace(row, timed_cache="warm"), replace(row, gb_per_s=2900.0)):
        assert not with_floor(possible, limits).is_below_floor and not with_floor(possible, limits).reason


def test_a_huge_batch_needs_only_what_its_op_reads_or_is_refused_before_anything_is_made(device, monkeypatch):
    monkeypatch.setattr("vklab.bench.workload.make_inputs", None)
    mixtral = vklab.preset("mixtral-8x7b")
    assert vklab.measure(mixtral, 1 << 14, op="topk_moe", quick=True, device=device).status == "ok"
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1 << 20))
    with pytest.raises(vklab.Unsupported, match="host memory"):
        vklab.measure(mixtral, 1 << 20, op="topk_moe", device=device)


def test_weights_are_not_made_again_for_another_k_or_routing(device, monkeypatch):
    made, real = [], workload.random_weights
    monkeypatch.setattr(
        workload, "random_weights", lambda *arguments, **options: made.append(1) or real(*arguments, **options)
    )
    table = vklab.sweep(SPEC, top_k=[1, 2, 4], routing=["uniform", "zipf"], variant="matvec", quick=True, device=device)
    assert set(table.status) == {"ok"} and len(made) == 1


def test_tunables_without_a_variant_pick_one_that_has_them(device):
    row = vklab.measure(SPEC, tunables={"tile_tokens": 4}, quick=True, device=device)
    assert (row.variant, row.status, row.tunables.count("tile_tokens=4")) == ("tiled_sorted", "ok", 2)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("top_k", [1, 4, 16, 24, 64, 128])
def test_a_chain_as_long_as_a_gpus_stays_near_its_input(top_k, renormalize):
    spec = MoESpec(128, top_k, 96, 32, "f32", renormalize=renormalize)
    chain = workload.Workload(spec, "uniform", 0, Method(layers=32))
    x = chain.x(2)
    for router in chain.routers:
        x = x + reference.layer(replace(chain.weights, router=router), x)
    assert 0.02 < relative_error(x, chain.x(2)) < 0.6


@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("layers", [3, 4])
def test_several_layers_in_one_submission_are_right_as_on_a_gpu(device, cache, layers):
    axes = {"tokens": 3, "op": list(OPS), "variant": ["matvec", "tiled_sorted"]}
    groups = expand(SPEC, axes) + expand(vklab.MoELayer.random(SPEC, device=device), axes)
    method = Method(cache, layers=layers, samples=2, warm_up_s=0, submission_s=1e9, floor=False)
    with Bench(device, method) as bench:
        rows = list(bench.run(groups))
    assert [(row.status, row.reason) for row in rows] == [("ok", "")] * 10
    assert all(f"{layers} per submission" in row.method for row in rows)
