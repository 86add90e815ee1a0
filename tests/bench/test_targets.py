"""Compiling for cards that are not here. The slow tests need Mesa's compilers: see docs/cards.md."""

import os
import re
from pathlib import Path

import pandas as pd
import pytest

import vklab
from tests.helpers import read_shader
from vklab.bench.own_engine import OwnEngine
from vklab.bench.point import Point
from vklab.bench.targets import TARGETS, recorded_capabilities
from vklab.cli import main
from vklab.moe.presets import PRESETS

GRANITE = vklab.preset("granite-3b")
WITH_TRUSTED_MATRIX_UNITS = ("rx7900xtx", "780m", "rx9070xt", "b580")
needs_mesa = pytest.mark.skipif(
    not (os.environ.get("VKLAB_MESA_DIR") or os.environ.get("CI")), reason="VKLAB_MESA_DIR is not set"
)


@pytest.mark.parametrize("target", TARGETS)
def test_without_the_drivers_the_message_names_the_packages(tmp_path, monkeypatch, target):
    monkeypatch.setenv("VKLAB_MESA_DIR", str(tmp_path))
    with pytest.raises(vklab.Unsupported, match=r"libvulkan_\w+\.so.*mesa-vulkan-drivers and mesa-drm-shim"):
        vklab.profile(GRANITE, target=target)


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


def test_the_docs_list_every_target():
    page = (Path(__file__).parents[2] / "docs/cards.md").read_text("utf-8")
    listing = page.partition("The targets are")[2].partition(".")[0]
    assert re.findall("`(.+?)`", listing) == list(TARGETS)


@pytest.mark.slow
@needs_mesa
@pytest.mark.parametrize("target", TARGETS)
def test_no_default_plan_spills(target):
    points = [Point(spec, tokens) for spec in PRESETS.values() for tokens in (1, 2, 3, 4, 6, 32, 512)]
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
@pytest.mark.parametrize("target", TARGETS)
def test_each_target_is_the_recorded_card_and_gives_the_documented_figures(target):
    try:
        vklab.Ggml().libraries()
    except vklab.Unsupported as error:
        pytest.skip(str(error))
    card = recorded_capabilities()[target]
    table = vklab.profile(GRANITE, 512, target=target, engine=["vklab", "ggml"])
    assert set(table["device"]) == {f"{card.name}: compiled, not run"} and table["time_us"].isna().all()
    assert table[["registers", "spills", "instructions", "subgroup_size"]].notna().all(axis=None)
    assert set(table["subgroup_size"]) <= set(card.native_subgroup_sizes) and table["machine_code"].all()
    assert set(table["occupancy"].notna()) == {card.vendor == "amd"}

    by_engine = table[table["stage"] == "down"].set_index("engine")
    assert by_engine.loc["vklab", "variant"] == vklab.explain(GRANITE, 512, device=card).variant
    assert by_engine.loc["ggml", "pipeline"].startswith("matmul_id")
    uses_matrix_units = by_engine["machine_code"].str.contains("v_wmma|dpas")
    assert set(uses_matrix_units) == {target in WITH_TRUSTED_MATRIX_UNITS}


@pytest.mark.slow
@needs_mesa
@pytest.mark.parametrize("target", TARGETS)
def test_the_command_compiles_a_users_shader(tmp_path, capsys, target):
    mine = tmp_path / "mine.comp"
    mine.write_text(read_shader("matvec/naive.comp"), "utf-8")
    words = ["profile", "--target", target, "--shader", mine, "--from", "naive", "--code", tmp_path / "code"]
    assert main(list(map(str, words))) == 0
    shown = capsys.readouterr().out
    assert f"{TARGETS[target].name}: compiled, not run" in shown and "µs" not in shown
    last_instruction = {"amd": "s_endpgm", "intel": "EOT"}[TARGETS[target].vendor]
    assert [last_instruction in file.read_text("utf-8") for file in tmp_path.glob("code/*your*.txt")] == [True, True]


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
