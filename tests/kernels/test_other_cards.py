"""The plan for cards that are not here. Their tiles and teams are also run on this device, for their results."""

from dataclasses import replace

import numpy as np
import pytest

import vklab
from tests.helpers import relative_error
from vklab import MoESpec
from vklab.bench.targets import TARGETS, recorded_capabilities
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.names import VARIANTS
from vklab.policies import PROFILES

CARDS = recorded_capabilities()
GRANITE = vklab.preset("granite-3b")


# The variant and its subgroup size, at one token and at 512.
PLANS = {
    "rx580": [("matvec_fused", 64), ("tiled_sorted", 64)],
    "rx6800": [("matvec_fused", 64), ("tiled_f16", 64)],
    "rx7900xtx": [("matvec_fused", 64), ("coopmat", 64)],
    "780m": [("matvec_fused", 64), ("coopmat", 64)],
    "rx9070xt": [("matvec_fused", 64), ("coopmat", 64)],
    "iris-xe": [("matvec_fused", 16), ("tiled_sorted", 8)],
    "a770": [("matvec_fused", 16), ("tiled_sorted", 8)],
    "b580": [("matvec_fused", 16), ("coopmat", 16)],
    "h100": [("matvec_fused", 32), ("coopmat_direct", 32)],
}


@pytest.mark.parametrize("card", [*TARGETS, "h100"])
def test_each_kernel_gets_its_own_subgroup_size(card):
    plans = [vklab.explain(GRANITE, tokens, device=CARDS[card]) for tokens in (1, 512)]
    assert [(plan.variant, plan.lanes.size) for plan in plans] == PLANS[card]
    assert [("estimate" in repr(plan)) for plan in plans] == [card != "h100"] * 2


def test_a_size_that_is_asked_for_is_kept():
    plan = vklab.explain(vklab.preset("deepseek-v3"), 512, subgroup_size=32, device=CARDS["a770"])
    assert {step.values.get("LANES", 32) for step in dry_steps(plan)} == {32}


@pytest.mark.parametrize("card", ["rx7900xtx", "780m", "rx9070xt", "b580"])
def test_cooperative_matrices_take_each_native_size_and_no_other(card):
    for size in CARDS[card].native_subgroup_sizes:
        assert vklab.explain(GRANITE, 512, subgroup_size=size, device=CARDS[card]).variant == "coopmat"
    with pytest.raises(vklab.Unsupported, match=r"own subgroup size, .. or .."):
        vklab.explain(GRANITE, 512, variant="coopmat", subgroup_size=8, device=CARDS[card])


def test_cooperative_matrices_that_ggml_distrusts_run_only_when_asked_for():
    offered = {"driver": "AMD proprietary driver 25.5.1", "matrix_shapes": ((16, 16, 16),)}
    for card, why in ((CARDS["a770"], "before Xe2"), (replace(CARDS["rx6800"], **offered), "before RDNA3")):
        assert why in vklab.explain(GRANITE, 512, device=card).rejected["coopmat"]
        assert "estimate" not in repr(vklab.explain(GRANITE, 512, variant="coopmat", device=card))
    assert vklab.explain(GRANITE, 512, device=replace(CARDS["rx7900xtx"], **offered)).variant == "coopmat"


@pytest.mark.parametrize("card", ["iris-xe", "a770"])
def test_no_workgroup_has_too_many_subgroups(card):
    limits = CARDS[card]
    steps = []
    for name in ("granite-3b", "deepseek-v3"):
        for tokens, size in ((1, 8), (1, None), (30, 8), (4096, 8), (4096, None)):
            for variant in (None, *VARIANTS):
                try:
                    plan = vklab.explain(vklab.preset(name), tokens, variant=variant, subgroup_size=size, device=limits)
                except vklab.Unsupported:
                    assert variant, "the plan's own choice must run"
                else:
                    steps += dry_steps(plan)
    shares = [step.values.get("WORKGROUP", 0) / limits.largest_workgroup(step.subgroup_size) for step in steps]
    assert max(shares) == 1


def test_intels_tiles_and_wide_router_are_right(device):
    size = device.capabilities.subgroup_size
    intel = device.claiming(vendor="intel", kind="discrete", min_subgroup_size=size, max_subgroup_size=size)
    spec = MoESpec(32 * size, 4, 128, 64, "q8_0", groups=4, groups_kept=2, gating="sigmoid")
    layer = vklab.MoELayer.random(spec, device=intel)
    x = np.random.default_rng(0).standard_normal((300, 128))
    steps = {step.stage: step for step in dry_steps(vklab.explain(layer, 300, variant="tiled_sorted"))}
    assert steps["gate_up"].values["LATE_LOADS"] and steps["top_k"].values["LANES"] > size
    assert relative_error(layer(x, variant="tiled_sorted"), layer.reference(x)) < 1e-5


def test_the_profiles_are_recorded_devices():
    assert set(CARDS) == {*TARGETS, "h100", "lavapipe"}
    assert [name for name, each in PROFILES.items() if each.name != name] == []
    assert vklab.explain(GRANITE, 512, device=PROFILES["NVIDIA"]).variant == "coopmat_direct"
