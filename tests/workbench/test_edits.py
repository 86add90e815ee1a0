"""Shaders that hang, crash or write wildly run on lavapipe, by name, and never on the default device."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import vklab
from tests.helpers import read_shader
from vklab.bench.child import Child
from vklab.gpu.shader import run_glslc, shader_files
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.names import ROUTERS, USER_SHADERS, VARIANTS
from vklab.kernels.plan import Policy, make_plan
from vklab.ui.workbench import add_shader, check
from vklab.workbench.battery import ORDINARY
from vklab.workbench.check import Battery, run_alone
from vklab.workbench.edits import files_of, read_start, spec_using
from vklab.workbench.review import review

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")
NAIVE = read_shader("matvec/naive.comp")
ENDLESS = "while (ids[slot] >= 0) sums.x += 1;"
BY_ADDRESS = """#extension GL_EXT_buffer_reference_uvec2 : require
layout(buffer_reference) buffer Anywhere { uint word; };
"""


@pytest.fixture(autouse=True)
def private_reports(monkeypatch, tmp_path):
    monkeypatch.setattr("vklab.bench.report.cache_folder", lambda: tmp_path)


def add_naive(name="mine", statement="", declaration="", **options):
    source = NAIVE.replace("    store_output(", f"{statement}\nstore_output(")
    return add_shader(name, "naive", source.replace("void main", f"{declaration}\nvoid main"), **options)


@pytest.mark.slow
def test_an_endless_loop_is_stopped_and_the_next_run_works(lavapipe):
    with Battery(lavapipe) as battery:
        report = battery.run(ORDINARY, add_naive(statement=ENDLESS, time_limit_s=4)).report
        assert "time limit of 4 s" in report.fault and report.trace.phase == "run"
        assert report.trace.seconds["run"] >= 4 and {"compile", "pipeline creation"} < set(report.trace.seconds)
        assert battery.run(ORDINARY, add_naive()).status == "pass"


@pytest.mark.slow
def test_a_crash_in_a_sweep_spares_its_rivals_and_its_script_reproduces_it(lavapipe):
    add_naive("wild", "Anywhere(uvec2(16 * row, 0)).word = 1;", BY_ADDRESS)
    add_naive("mine")
    routing = np.array([[0, 1], [3, 2]])
    table = vklab.sweep(SPEC, 2, variant=["wild", "naive", "mine"], routing=routing, device=lavapipe, progress=False)
    assert list(table["status"]) == ["failed", "ok", "ok"] and list(table["variant"]) == ["wild", "naive", "mine"]
    assert list(table["time_us"].notna()) == list(table["floor_us"].notna()) == [False, True, True]
    assert table["shader_hash"].nunique() == 3
    reason = table["reason"][0]
    assert "Segmentation fault" in reason and "phase: run" in reason and "trace" not in reason
    again = subprocess.run([sys.executable, reason.partition("to reproduce: ")[2]], capture_output=True, text=True)
    assert again.returncode == 1 and "Segmentation fault" in again.stdout and "validation: no messages" in again.stdout


def test_a_write_just_past_the_output_is_found(lavapipe):
    row = run_alone(ORDINARY, add_naive(statement="outputs[slots * ROWS + 3] = 1;"), lavapipe)
    report = row.report
    assert "past a buffer" in report.fault and row.mismatch is None


def test_the_validation_layer_speaks_at_pipeline_creation(lavapipe):
    row = run_alone(
        ORDINARY,
        add_naive(statement="large[row] = 1; sums.x += large[slot];", declaration="shared float large[100000];"),
        lavapipe,
    )
    report = row.report
    assert report.trace.phase == "pipeline creation" and "run" not in report.trace.seconds
    assert "maxComputeSharedMemorySize" in report.fault and "maxComputeSharedMemorySize" in report.trace.messages[0]


def test_wrong_values_are_located(device):
    mismatch = run_alone(ORDINARY, add_naive(statement="if (slot == 7 && row / 4 == 5) sums.x += 1;"), device).mismatch
    assert np.argwhere(mismatch.wrong).tolist() == [[3, 1, row] for row in range(20, 24)]
    assert "(tokens: 3; slots: 1; rows: 20–23)" in str(mismatch)


def test_a_block_that_nothing_is_bound_to_is_named_without_a_cache(device, tmp_path):
    (tmp_path / "reports").write_text("in the way")
    row = run_alone(
        ORDINARY,
        add_naive(statement="sums.x += extra;", declaration="layout(binding = 9) buffer Extra { float extra; };"),
        device,
    )
    report = row.report
    assert "declares Extra" in report.fault and "sums.x += extra" in report.to_reproduce


def test_the_battery_stops_at_a_shader_that_does_not_compile(device):
    add_naive(statement="nonsense;")
    first, *rest = check("mine", device=device).to_dict("records")
    assert first["status"] == "fail" and "'nonsense' : undeclared identifier" in first["reason"]
    assert {row["status"] for row in rest} == {"unavailable"}


KERNEL_FILES = [file for file in shader_files() if not file.startswith(("probes/", "gather/trace"))]  # those of a layer


@pytest.mark.slow
@pytest.mark.parametrize("file", KERNEL_FILES)
def test_any_of_our_files_can_be_replaced_and_reaches_the_compiler(device, file):
    original, _ = read_start(file)
    if original.name not in [*ROUTERS, *vklab.variants("mul_mat_id", device=device)]:
        pytest.skip(f"{device.name} cannot run {original}")
    add_shader("mine", file, read_shader(file) + "#error marked\n")
    spec = spec_using(file, vklab.MoESpec(4, 2, 96, 96, "q8_0"))
    steps = dry_steps(make_plan(spec, 2, device.capabilities, Policy.of("naive").using(USER_SHADERS["mine"])))
    with pytest.raises(vklab.DeviceError, match=r"cell:\d+: error.*marked"):
        [run_glslc(step.shader) for step in steps if step.shader.edit]


def test_the_main_file_comes_first_and_a_router_owns_no_product():
    assert files_of(VARIANTS["coopmat"])[0] == "matmul/coopmat.comp" and "gather/sort.comp" in files_of(
        VARIANTS["coopmat"]
    )
    assert "router/logits.comp" in files_of(ROUTERS["fused"]) and "include/weights.glsl" not in files_of(
        ROUTERS["fused"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("gather/sort.comp", "min(rows - row, TILE_TOKENS)", "min(rows - row, TILE_TOKENS) - 1"),
        ("formats/q4_0.glsl", "CODE_ZERO 8", "CODE_ZERO 7"),
        ("combine/glu.comp", "glu(", "2 * glu("),
        ("matvec/strip_sum.comp", "totals.y + totals.w", "totals.x + totals.w"),
        ("router/logits.comp", "expert] = total;", "expert] = -total;"),
    ],
)
def test_a_file_beside_the_main_one_is_checked_and_timed(device, file, right, wrong):
    add_shader("mine", file, read_shader(file))
    assert [row.status for row in review(USER_SHADERS["mine"], device=device).timings] == ["ok", "ok"]
    add_shader("mine", file, read_shader(file).replace(right, wrong))
    outcome = review(USER_SHADERS["mine"], device=device)
    assert outcome.checks[ORDINARY].mismatch.wrong.any() and not outcome.timings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "right", "wrong", "case"),
    [
        ("naive", "store_output(slot, expert, row, sums);", "outputs[slot * ROWS + row] = activate(sums);", "biases"),
        ("matvec_fused:include/top_k.glsl", "rank - first == lane", "rank == lane", "a layer with k above"),
    ],
)
def test_the_battery_finds_faults_that_only_a_layer_shows(device, start, right, wrong, case):
    add_shader("mine", start, read_shader(read_start(start)[1]).replace(right, wrong))
    statuses = {row["case"]: row["status"] for row in check("mine", device=device).to_dict("records")}
    assert [status for name, status in statuses.items() if name.startswith(case)] == ["fail"]
    assert statuses["sums beyond f16"] == ("pass" if start == "naive" else "unavailable")


@pytest.mark.slow
def test_tuning_stops_at_a_shader_that_does_not_compile_and_starts_afresh_once_it_does(device):
    add_naive(statement="nonsense;")
    trials = vklab.tune(SPEC, 2, budget_s=600, variant="mine", device=device)
    assert set(trials["status"]) == {"failed"} and len(trials) <= 9  # one round
    add_naive()
    assert set(vklab.tune(SPEC, 2, budget_s=0.001, variant="mine", device=device)["status"]) == {"ok"}


def test_work_that_does_not_use_the_edited_file_is_unsupported(device):
    add_shader("mine", "formats/q4_0.glsl", read_shader("formats/q4_0.glsl"))
    with pytest.raises(vklab.Unsupported, match=r"mine.*formats/q4_0\.glsl"):
        vklab.measure(SPEC, variant="mine", device=device)
    with pytest.raises(vklab.Unsupported, match=r"mine.*topk_moe"):
        vklab.measure(SPEC, variant="mine", op="topk_moe", device=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "passes"),
    [
        ("formats/q4_k.glsl", 13),
        ("formats/q4_1.glsl", 13),
        ("formats/codebook.glsl", 13),
        ("formats/f16.glsl", 14),
        ("combine/glu.comp", 6),
    ],
)
def test_the_battery_runs_in_the_format_that_has_the_file(device, file, passes):
    add_shader("mine", file, read_shader(file))
    statuses = [row["status"] for row in check("mine", device=device).to_dict("records")]
    assert "fail" not in statuses and statuses.count("pass") == passes


def test_a_users_shader_never_runs_in_this_process(device):
    add_naive()
    add_shader("router", "fused", read_shader("router/fused.comp"))
    layer, x = vklab.MoELayer.random(SPEC, device=device), np.ones((1, 64))
    for call in (
        lambda: vklab.mul_mat_id(np.ones((1, 4, 64)), x, [[0]], variant="mine", device=device),
        lambda: vklab.topk_moe(x, 2, variant="router", device=device),
        lambda: layer(x, variant="mine"),
        lambda: layer(x, variant="matvec_fused", router="router"),
    ):
        with pytest.raises(vklab.Unsupported, match="child process"):
            call()


@pytest.mark.slow
def test_a_users_shader_is_tuned_and_compared_but_never_becomes_the_default(device):
    add_naive()
    trials = vklab.tune(SPEC, 1, budget_s=0.001, variant="mine", device=device)
    assert set(trials["variant"]) == {"mine"} and set(trials["status"]) == {"ok"} and trials["winner"].sum() == 1
    assert vklab.explain(SPEC, 1, device=device).variant != "mine"
    assert "tuned" in vklab.explain(SPEC, 1, variant="mine", device=device).reason
    add_shader("mine", "tiled_sorted", read_shader("matmul/tiled.comp"))  # it has other tunables
    with warnings.catch_warnings(action="error"):
        assert "tuned" not in vklab.explain(SPEC, 1, variant="mine", device=device).reason
    add_naive()
    assert vklab.compare("naive", "mine", [SPEC], [1], device=device).table["speedup"].notna().all()


def test_an_interrupt_ends_the_child(lavapipe, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    battery, call = Battery(lavapipe), Child.call
    monkeypatch.setattr(Child, "call", lambda *arguments, **_: call(*arguments, watch=interrupt))
    with pytest.raises(KeyboardInterrupt):
        battery.run(ORDINARY, add_naive(statement=ENDLESS))
    assert not battery.child.alive


def test_a_shader_is_a_value_that_a_later_one_of_its_name_does_not_change():
    plan = vklab.explain(SPEC, variant=add_naive().name)
    add_shader("mine", "fused", "void main() {}")
    assert plan.down.variant.original == "naive" and "mine" in vklab.variants("topk_moe")
    assert "mine" not in VARIANTS and "mine" not in ROUTERS


def test_a_file_from_a_windows_editor_reads_like_a_clean_one(tmp_path):
    (path := tmp_path / "mine.comp").write_bytes(NAIVE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert add_shader("mine", "naive", path).edit.source.text == NAIVE
    from_a_web_page = "\ufeff" + NAIVE.replace("    ", "\xa0" * 4).replace("\n", "\r\n")
    assert add_shader("mine", "naive", from_a_web_page).edit.source.text == NAIVE
    path.write_bytes(NAIVE.encode("utf-16"))
    with pytest.raises(ValueError, match="saved as UTF-8"):
        add_shader("mine", "naive", path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("naive", "naive", NAIVE), ValueError, "'naive' .*vklab's own"),
        (("ggml", "naive", NAIVE), ValueError, "'ggml' .*vklab's own"),
        (("<b>", "naive", NAIVE), ValueError, "name must be"),
        (("mine", "naive:gather/ballot.glsl", NAIVE), ValueError, "matvec/naive.comp"),
        (("mine", "naive", " " * 2_000_000), ValueError, "over the limit"),
        (("mine", "naive", "mine.comp"), OSError, "mine.comp"),
        (("mine", "naive", None), TypeError, "source must be"),
        (("mine", "naive", Path(os.devnull, "x")), OSError, "x"),
    ],
    ids=range(8),
)
def test_bad_arguments_register_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        add_shader(*arguments)
    assert not USER_SHADERS and not VARIANTS["naive"].edit
