"""The plan is pure, so these need no device."""

from dataclasses import replace
from itertools import groupby, product

import pytest

import vklab
from vklab import MoESpec, preset
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.fragments import PLAIN_ORDER
from vklab.kernels.lanes import SUBGROUP_SIZES
from vklab.kernels.layer_steps import dry_steps, scratch_sizes
from vklab.kernels.plan import Policy, make_plan
from vklab.kernels.resident import expert_sizes
from vklab.moe.presets import PRESETS

HOPPER = Capabilities(
    "Hopper",
    matrix_shapes=((16, 16, 16), (16, 8, 16)),
    fragment_order=PLAIN_ORDER,
    compute_units=132,
    shared_bytes=49_152,
)
RDNA2 = Capabilities("RDNA2", subgroup_size=64, max_subgroup_size=64, compute_units=60, shared_bytes=65_536)
RDNA3 = replace(RDNA2, name="RDNA3", matrix_shapes=((16, 16, 16),))
XE = Capabilities("Xe", subgroup_size=16, min_subgroup_size=16, matrix_shapes=((8, 16, 16),), shared_bytes=65_536)


@pytest.mark.parametrize(
    ("device", "tiles"),
    [
        (HOPPER, ["coopmat_stream", "coopmat_direct"]),
        (RDNA3, ["coopmat"]),
        (XE, ["coopmat"]),
        (RDNA2, ["tiled_sorted"]),
    ],
)
@pytest.mark.parametrize("name", PRESETS)
def test_no_model_lands_on_a_slow_path(name, device, tiles):
    chosen = [vklab.explain(preset(name), tokens, device=device).variant for tokens in (1, 2, 5, 9, 33, 200, 900, 4096)]
    streams_one_token = device is HOPPER and name in ("mixtral-8x7b", "deepseek-v3")  # the two largest
    assert [name for name, _ in groupby(chosen)] == (tiles if streams_one_token else ["matvec_fused", *tiles])
    assert ("so large a layer" in vklab.explain(preset(name), 1, device=device).reason) == streams_one_token


@pytest.mark.parametrize("experts", [32, 40, 256, 257])
def test_any_expert_count_takes_few_dispatches(experts):
    def stages(tokens, **choice):
        return [
            step.stage
            for step in dry_steps(vklab.explain(MoESpec(experts, 8, 2048, 512), tokens, device=HOPPER, **choice))
        ]

    assert stages(1) == ["logits", "gate_up", "down"]
    assert stages(9, variant="coopmat_direct") == ["logits", "to_f16", "gather", "gate_up", "down", "sum"]
    assert stages(4096) == ["to_f16", "logits", "top_k", "gather", "gate_up", "down", "sum"]
    assert stages(1, router="chain").count("top_k") == 5


def test_subgroup_modes():
    modes = [
        vklab.explain(preset("granite-3b"), device=RDNA2, subgroup_size=size).lanes.mode for size in SUBGROUP_SIZES
    ]
    assert modes == ["clustered"] * 3 + ["native"] * 2 + ["emulated"]
    assert vklab.explain(preset("granite-3b"), 99, variant="tiled_ballot", device=RDNA2).lanes.mode == "native"


def test_the_plan_gives_its_reasons():
    plan = vklab.explain(preset("qwen3.6-35b"), 512, device=HOPPER, subgroup_size=64)
    assert "subgroup size, 32" in plan.rejected["coopmat"]
    assert "64, emulated" in str(plan) and "shared experts" in str(plan)
    assert "f32 operands" in vklab.explain(preset("granite-3b", weights="f32"), 512, device=HOPPER).rejected["coopmat"]
    page = vklab.explain(MoESpec(4, 2, 64, 64, name="<script>"), device=XE)._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page


def test_a_named_variant_runs_or_raises():
    with pytest.raises(vklab.Unsupported, match=r"coopmat.*RDNA2.*cooperative matrices"):
        vklab.explain(preset("granite-3b"), variant="coopmat", device=RDNA2)


@pytest.mark.parametrize(("tile_tokens", "size"), list(product((8, 16, 32, 64), SUBGROUP_SIZES)))
def test_a_tile_that_does_not_fit_the_subgroup_is_refused_uncompiled(tile_tokens, size):
    policy = Policy.of(
        "tiled_ballot", subgroup_size=size, tunables={"down": {"tile_tokens": tile_tokens, "workgroup": 32}}
    )
    if tile_tokens > max(32, size):
        with pytest.raises(vklab.Unsupported, match=f"{tile_tokens} tokens.*invocations"):
            make_plan(preset("granite-3b"), 64, HOPPER, policy)
    else:
        assert make_plan(preset("granite-3b"), 64, HOPPER, policy).down.launch.constants["WORKGROUP"] % size == 0


@pytest.mark.parametrize("name", PRESETS)
def test_memory(name):
    spec = preset(name)
    assert sum(expert_sizes(spec).values()) <= 1.15 * spec.experts * spec.expert_bytes
    small, large = (
        sum(scratch_sizes(vklab.explain(spec, tokens, device=HOPPER)).values()) for tokens in (4096, 40_960)
    )
    assert large <= 10 * small


def test_a_driver_that_cuts_loops_short_is_not_given_long_ones():
    old = Capabilities("old lavapipe", kind="cpu", subgroup_size=8, max_loop_turns=65_535)
    assert all(vklab.explain(spec, 4096, device=old).variant == "tiled_sorted" for spec in PRESETS.values())
    with pytest.raises(vklab.Unsupported, match=r"tiled_serial.*loop"):
        vklab.explain(preset("granite-3b"), 8192, variant="tiled_serial", device=old)
    with pytest.raises(vklab.Unsupported, match=r"fused.*loop"):
        vklab.explain(MoESpec(1024, 1024, 64, 64), device=old)


def test_a_cpu_takes_tiles_unless_the_layer_is_too_small_to_repay_them():
    cpu = Capabilities("lavapipe", kind="cpu", subgroup_size=8, matrix_shapes=((8, 8, 8),))
    assert {vklab.explain(preset("granite-1b"), n, device=cpu).variant for n in (1, 9, 512)} == {"tiled_sorted"}
    small = [vklab.explain(preset("granite-1b", d_model=128, d_ff=128), n, device=cpu) for n in (8, 256)]
    assert [plan.variant for plan in small] == ["matvec", "tiled_sorted"] and "emulates" in small[1].rejected["coopmat"]


def test_the_portable_matrix_kernel_takes_only_a_large_routers_logits():
    assert [bool(vklab.explain(preset("qwen3.6-35b"), n, device=RDNA3).logits) for n in (512, 4096)] == [False, True]


@pytest.mark.parametrize("field", ["weights", "up_weights", "down_weights"])
def test_f32_in_any_matrix_keeps_f32_operands(field):
    assert vklab.explain(preset("granite-3b", **{field: "f32"}), 512, device=HOPPER).tolerance == 1e-5


def test_a_variant_that_fits_gate_and_up_but_not_down_is_passed_over():
    old = Capabilities("old lavapipe", kind="cpu", subgroup_size=8, max_loop_turns=65_535)
    plan = vklab.explain(MoESpec(4, 2, 64, 65_536), 64, device=old)
    assert plan.variant == "matvec" and "loop" in plan.rejected["tiled_sorted"]


def test_few_active_experts_are_spread_along_k_and_one_token_for_each_stays_on_the_mat_vec():
    mixtral = vklab.explain(preset("mixtral-8x7b"), 2, device=HOPPER)
    assert (mixtral.variant, mixtral.down.tunables["k_split"]) == ("coopmat_stream", 8)
    assert vklab.explain(preset("llama-4-scout"), 2, device=HOPPER).variant == "matvec_fused"


@pytest.mark.parametrize("variant", ["tiled_f16", "coopmat", "coopmat_direct", "coopmat_stream"])
def test_f16_operands_need_a_device_that_keeps_subnormal_halves(variant):
    keeping = replace(HOPPER, half_arithmetic=True)
    flushing = replace(keeping, subnormal_halves=False)
    assert vklab.explain(preset("granite-3b"), 512, variant=variant, device=keeping).variant == variant
    with pytest.raises(vklab.Unsupported, match="subnormal"):
        vklab.explain(preset("granite-3b"), 512, variant=variant, device=flushing)
    plan = vklab.explain(preset("granite-3b"), 512, device=flushing)
    assert plan.tolerance == 1e-5 and "subnormal" in plan.rejected[variant]


@pytest.mark.parametrize("variant", ["coopmat", "coopmat_direct", "coopmat_stream", "coopmat_int8"])
def test_a_device_whose_matrices_are_switched_off_says_why(variant):
    device = replace(RDNA2, why_no_matrices="glslc is too old")
    assert vklab.explain(preset("granite-3b"), 512, device=device).rejected[variant] == "glslc is too old"


@pytest.mark.parametrize(("tokens", "workgroup"), [(2, 256), (3, 128), (4, 128), (6, 64)])
def test_the_mat_vecs_workgroups_shrink_so_that_all_run_at_once(tokens, workgroup):
    launch = vklab.explain(preset("qwen3.6-35b"), tokens, device=HOPPER).gate_up[0].launch
    assert launch.constants["WORKGROUP"] == workgroup
    assert launch.grid * workgroup <= 1024 * HOPPER.compute_units < 2 * launch.grid * workgroup


@pytest.mark.parametrize("name", PRESETS)
def test_a_sort_that_also_routes_is_a_single_workgroup(name):
    plans = [vklab.explain(preset(name), n, variant="coopmat_stream", device=HOPPER) for n in range(1, 66)]
    routed = [plan for plan in plans if plan.routed_by == "gather"]
    assert {step.grid for plan in routed for step in dry_steps(plan) if step.stage == "gather"} == {1}
