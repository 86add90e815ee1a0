from dataclasses import replace

import numpy as np
import pytest

import vklab
from vklab import MoESpec
from vklab.bench.limits import Limits
from vklab.bench.measure import Bench
from vklab.gpu.shader import read_shader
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
    assert "coopmat cannot run" in table.reason[1] and "top_k must be from 1 to 4" in table.reason[2]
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
        ({"tokens": []}, ValueError, "tokens has no values"),
        ({"tokens": [1, 0]}, ValueError, "tokens"),
        ({"variant": "fast"}, ValueError, "variant"),
        ({"routing": "skewed"}, ValueError, "routing"),
        ({"top_k": 9}, ValueError, "top_k"),
        ({"cache": "hot"}, ValueError, "cache"),
        ({"tokens": range(1, 1000), "seed": range(1000)}, ValueError, "the limit is"),
    ],
)
def test_bad_axes_are_named(axes, kind, words):
    with pytest.raises(kind, match=words):
        vklab.sweep(SPEC, **axes)
