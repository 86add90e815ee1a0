"""Compiling for cards that are not here. The slow tests need Mesa's compilers: see docs/cards.md."""

import os

import pandas as pd
import pytest

import vklab
from vklab.bench.own_engine import OwnEngine
from vklab.bench.point import Point
from vklab.bench.targets import TARGETS
from vklab.cli import main
from vklab.gpu.shader import read_shader
from vklab.moe.presets import PRESETS

GRANITE = vklab.preset("granite-3b")
needs_mesa = pytest.mark.skipif(
    not (os.environ.get("VKLAB_MESA_DIR") or os.environ.get("CI")), reason="VKLAB_MESA_DIR is not set"
)


def test_without_the_drivers_the_message_names_the_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("VKLAB_MESA_DIR", str(tmp_path))
    with pytest.raises(vklab.Unsupported, match=r"libvulkan_radeon\.so.*mesa-vulkan-drivers and mesa-drm-shim"):
        vklab.profile(GRANITE, target="rx7900xtx")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "rtx4090"}, "rx7900xtx"),
        ({"target": "a770", "device": 0}, "not both"),
        ({"target": "a770", "op": "topk_moe"}, "whole layers"),
        ({"target": "a770", "engine": "torch"}, "not on Vulkan"),
        ({"target": "a770", "engine": "ggml", "d_ff": 32768}, "fewer experts"),
    ],
)
def test_what_a_target_cannot_do_is_refused(settings, message):
    with pytest.raises((ValueError, vklab.Unsupported), match=message):
        vklab.profile(GRANITE, **settings)


@pytest.mark.slow
@needs_mesa
@pytest.mark.parametrize("target", TARGETS)
def test_no_default_plan_spills(target):
    points = [Point(spec, tokens) for spec in PRESETS.values() for tokens in (1, 32, 512)]
    found = OwnEngine().compile_for(TARGETS[target], points)
    table = pd.DataFrame(
        row | {"model": point.spec.name, "tokens": point.tokens}
        for point, each in zip(points, found, strict=True)
        for row in each["profile"]
    )
    assert (table["registers"] > 0).all()
    assert table.query("spills != 0")[["model", "tokens", "pipeline", "spills"]].to_dict("records") == []


@pytest.mark.slow
@needs_mesa
def test_spills_and_machine_code_are_reported():
    table = vklab.profile(GRANITE, 512, target="b580", subgroup_size=[16, 32], tunables={"tile_tokens": 64})
    narrow, wide = table.query("stage == 'gate_up'").itertuples()
    assert narrow.spills == 0 and wide.spills > 0 and "dpas" in narrow.machine_code
    assert set(table["device"]) == {"Arc B580: compiled, not run"}
    assert table[["time_us", "start_us"]].isna().all(axis=None)


@pytest.mark.slow
@needs_mesa
def test_ggml_chooses_as_on_the_card():
    try:
        vklab.Ggml().libraries()
    except vklab.Unsupported as error:
        pytest.skip(str(error))
    for target, has_matrices in (("rx6800", False), ("rx7900xtx", True)):
        table = vklab.profile(vklab.preset("gpt-oss-20b"), 512, target=target, engine="ggml")
        (down,) = table[(table["stage"] == "down") & table["pipeline"].str.startswith("matmul_id")].itertuples()
        assert ("v_wmma" in down.machine_code) == has_matrices and down.occupancy > 0


@pytest.mark.slow
@needs_mesa
def test_the_command_compiles_a_users_shader(tmp_path, capsys):
    (mine := tmp_path / "mine.comp").write_text(read_shader("matvec/naive.comp"), "utf-8")
    words = ["profile", "--target", "780m", "--shader", mine, "--from", "naive", "--code", tmp_path / "code"]
    assert main(list(map(str, words))) == 0
    assert "Radeon 780M (RDNA3): compiled, not run" in (shown := capsys.readouterr().out) and "µs" not in shown
    assert ["s_endpgm" in file.read_text("utf-8") for file in tmp_path.glob("code/*your*.txt")] == [True, True]


@pytest.mark.slow
@needs_mesa
@pytest.mark.parametrize(
    ("variant", "target", "instruction"),
    [
        ("tiled_f16", "rx6800", "v_pk_fma"),
        ("tiled_int8", "rx6800", "v_dot4"),
        ("tiled_int8", "a770", "dp4a"),
        ("coopmat_int8", "rx7900xtx", "v_wmma_i32"),
        ("coopmat_int8", "a770", "dpas"),
    ],
)
def test_narrow_operands_get_the_cards_own_instruction_and_do_not_spill(variant, target, instruction):
    formats = ["q8_0", "q4_k", "mxfp4", "q6_k" if variant.startswith("tiled") else "iq4_xs"]
    table = vklab.profile(GRANITE, 512, weights=formats, variant=variant, target=target)
    products = table[table["pipeline"] == f"matmul/{variant}.comp"]
    assert len(products) == 8 and products["machine_code"].str.contains(instruction).all()
    assert (table["spills"] == 0).all()
