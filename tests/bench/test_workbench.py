"""Shaders that hang, crash or write wildly run on lavapipe, by name, and never on the default device."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import vklab
from vklab.bench.battery import run_battery
from vklab.bench.points import Point
from vklab.bench.tuning import tune
from vklab.bench.workbench.mismatch import ORDINARY
from vklab.bench.workbench.sandbox import Sandbox
from vklab.bench.workbench.sources import compile_draft, files_of, read_ours
from vklab.kernels.drafts import DRAFTS, DraftShader, forget
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.plan import Policy
from vklab.kernels.variants import ROUTERS, VARIANTS
from vklab.ui.playground.remote import Remote
from vklab.ui.playground.settings import Settings
from vklab.ui.playground.survey import Survey
from vklab.ui.workbench import add_shader

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")
NAIVE = read_ours("matvec/naive.comp")
ENDLESS = "while (ids[pair] >= 0) sums.x += 1;"
BY_ADDRESS = """#extension GL_EXT_buffer_reference_uvec2 : require
layout(buffer_reference) buffer Anywhere { uint word; };
"""


@pytest.fixture(autouse=True)
def no_drafts_left(monkeypatch, tmp_path):
    monkeypatch.setattr("vklab.bench.workbench.sandbox.cache_folder", lambda: tmp_path)
    yield
    for name in list(DRAFTS):
        forget(name)


@pytest.fixture
def lavapipe():
    try:
        return vklab.open_device("lavapipe")
    except (ValueError, vklab.Unsupported):
        pytest.skip("hangs and crashes are tried on lavapipe only")


def add_naive(name="mine", statement="", declaration="", **options):
    source = NAIVE.replace("    store_output(", f"{statement}\nstore_output(")
    add_shader(name, "naive", source.replace("void main", f"{declaration}\nvoid main"), **options)


@pytest.mark.slow
def test_an_endless_loop_is_stopped_and_the_next_run_works(lavapipe):
    add_naive(statement=ENDLESS, time_limit_s=4)
    with Sandbox(lavapipe) as sandbox:
        report = sandbox.run_case(ORDINARY, "mine")
        assert "time limit of 4 s" in report.fault and report.trace.phase == "run"
        assert report.trace.seconds["run"] >= 4 and {"compile", "pipeline creation"} < set(report.trace.seconds)
        add_naive()
        assert sandbox.run_case(ORDINARY, "mine").value["status"] == "pass"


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
    add_naive(statement="outputs[pairs * ROWS + 3] = 1;")
    with Sandbox(lavapipe) as sandbox:
        report = sandbox.run_case(ORDINARY, "mine")
    assert report.fault == "a kernel wrote past a buffer" and report.value["mismatch"] is None


def test_the_validation_layer_speaks_at_pipeline_creation(lavapipe):
    add_naive(statement="large[row] = 1; sums.x += large[pair];", declaration="shared float large[100000];")
    with Sandbox(lavapipe) as sandbox:
        report = sandbox.run_case(ORDINARY, "mine")
    assert report.trace.phase == "pipeline creation" and "run" not in report.trace.seconds
    assert "maxComputeSharedMemorySize" in report.fault and "maxComputeSharedMemorySize" in report.trace.messages[0]


def test_wrong_values_are_located(device):
    add_naive(statement="if (pair == 7 && row / 4 == 5) sums.x += 1;")
    with Sandbox(device) as sandbox:
        mismatch = sandbox.run_case(ORDINARY, "mine").value["mismatch"]
    assert np.argwhere(mismatch.wrong).tolist() == [[3, 1, row] for row in range(20, 24)]
    assert "(tokens: 3; slots: 1; rows: 20–23)" in str(mismatch)


def test_a_block_that_nothing_is_bound_to_is_named_without_a_cache(device, tmp_path):
    (tmp_path / "reports").write_text("in the way")
    add_naive(statement="sums.x += extra;", declaration="layout(binding = 9) buffer Extra { float extra; };")
    with Sandbox(device) as sandbox:
        report = sandbox.run_case(ORDINARY, "mine")
    assert "declares Extra" in report.fault and report.script in str(report)


def test_the_battery_stops_at_a_shader_that_does_not_compile(device):
    add_naive(statement="nonsense;")
    first, *rest = run_battery(device, ["mine"])
    assert first["status"] == "fail" and "'nonsense' : undeclared identifier" in first["reason"]
    assert {row["status"] for row in rest} == {"unavailable"}


@pytest.mark.slow
@pytest.mark.parametrize("original", [*VARIANTS, *ROUTERS])
def test_each_file_on_offer_really_reaches_the_compiler(device, original):
    if original not in [*ROUTERS, *vklab.variants("mul_mat_id", device=device)]:
        pytest.skip(f"{device.name} cannot run {original}")
    choice = {"router" if original in ROUTERS else "variant": "mine"}
    for file in files_of(original):
        add_shader("mine", f"{original}:{file}", read_ours(file) + "#error marked\n")
        steps = dry_steps(vklab.explain(SPEC, 2, device=device, **choice))
        with pytest.raises(vklab.DeviceError, match=r"cell:\d+: error.*marked"):
            [compile_draft(step.shader) for step in steps if isinstance(step.shader, DraftShader)]


def test_a_draft_never_runs_in_this_process(device):
    add_naive()
    add_shader("router", "fused", read_ours("router/fused.comp"))
    layer, x = vklab.MoELayer.random(SPEC, device=device), np.ones((1, 64))
    for call in (
        lambda: vklab.mul_mat_id(np.ones((1, 4, 64)), x, [[0]], variant="mine", device=device),
        lambda: vklab.topk_moe(x, 2, variant="router", device=device),
        lambda: layer(x, variant="mine"),
        lambda: layer(x, variant="matvec_fused", router="router"),
    ):
        with pytest.raises(vklab.Unsupported, match="only in a child process"):
            call()


@pytest.mark.slow
def test_a_draft_is_tuned_and_compared_but_never_becomes_the_default(device):
    add_naive()
    trials = tune(SPEC, 1, budget_s=0.001, variant="mine", device=device)
    assert set(trials["variant"]) == {"mine"} and set(trials["status"]) == {"ok"} and trials["winner"].sum() == 1
    assert vklab.explain(SPEC, 1, device=device).variant != "mine"
    assert vklab.compare("naive", "mine", [SPEC], [1], device=device).table["speedup"].notna().all()


@pytest.mark.slow
def test_the_playground_measures_a_draft_and_drops_its_curve_after_an_edit(device):
    def settings():
        return Settings(device, "granite-1b", "q8_0", "uniform", 2, 1, 1, device.capabilities.subgroup_size, False)

    add_naive()
    before = settings()
    assert ("mine", 1) in Survey(before).jobs()
    with closing(Remote(device, lambda: False)) as remote:
        assert remote.call("measure", before.point("mine", 1)).row["status"] == "ok"
        add_naive(statement="sums *= 2;")
        assert remote.call("measure", settings().point("mine", 1)).row["status"] == "wrong"
    assert not settings().same_curves(before)


def test_an_interrupt_ends_the_child(lavapipe, monkeypatch):
    def interrupt(*_):
        children.append(sandbox._child)
        raise KeyboardInterrupt

    add_naive(statement=ENDLESS)
    sandbox, children = Sandbox(lavapipe), []
    monkeypatch.setattr("vklab.bench.workbench.sandbox.wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sandbox.run_case(ORDINARY, "mine")
    assert not children[0].alive


def test_a_point_keeps_the_draft_that_it_was_made_with():
    add_naive()
    point = Point(SPEC, policy=Policy("mine"))
    add_shader("mine", "fused", "void main() {}")
    assert point.drafts[0].original == "naive" and "mine" in ROUTERS and "mine" not in VARIANTS


def test_a_file_from_a_windows_editor_reads_like_a_clean_one(tmp_path):
    (path := tmp_path / "mine.comp").write_bytes(NAIVE.replace("\n", "\r\n").encode("utf-8-sig"))
    add_shader("mine", "naive", path)
    assert DRAFTS["mine"].source == NAIVE
    path.write_bytes(NAIVE.encode("utf-16"))
    with pytest.raises(ValueError, match="saved as UTF-8"):
        add_shader("mine", "naive", path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("naive", "naive", NAIVE), ValueError, "one of vklab's own"),
        (("ggml", "naive", NAIVE), ValueError, "one of vklab's own"),
        (("<b>", "naive", NAIVE), ValueError, "name must be"),
        (("mine", "naive:gather/ballot.glsl", NAIVE), ValueError, "must be one of matvec/naive.comp"),
        (("mine", "naive", " " * 2_000_000), ValueError, "over the limit"),
        (("mine", "naive", None), TypeError, "source must be"),
        (("mine", "naive", Path(os.devnull, "x")), OSError, "x"),
    ],
    ids=range(7),
)
def test_bad_arguments_register_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        add_shader(*arguments)
    assert not DRAFTS and VARIANTS["naive"].shader.path == "matvec/naive.comp"
