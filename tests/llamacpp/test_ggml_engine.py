"""`vklab.Ggml` and `vklab.profile`, and the commands that take a build of ggml."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vklab
from vklab import Ggml
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.bench.timing import with_gpu_time
from vklab.cli import main
from vklab.gpu.pipeline import resources
from vklab.llamacpp.watched import split_layers, stages_of
from vklab.results.row import Row
from vklab.ui import timeline

SPEC = vklab.MoESpec(16, 4, 64, 32, "q8_0")
SHAPE = "--experts 16 --top-k 4 --d-model 64 --d-ff 32"
UNFUSED = {"GGML_VK_DISABLE_FUSION": "1"}


def run(command):
    return main(command.split())


@pytest.fixture(scope="module")
def profiled():
    return vklab.profile(SPEC, 2, engine=["vklab", "ggml"])


def test_a_profile_has_each_dispatch_of_both_engines(profiled):
    ours, theirs = (profiled[profiled["engine"] == engine] for engine in ("vklab", "ggml"))
    assert len(ours) == vklab.measure(SPEC, 2, quick=True).dispatches
    assert list(dict.fromkeys(theirs["stage"])) == ["logits", "top_k", "gate_up", "glu", "down", "sum"]
    assert (theirs["stage"] == "down").sum() == 2  # a mat-vec for each token
    (router,) = theirs[theirs["stage"] == "top_k"].itertuples()
    assert router.pipeline.startswith("topk_moe_f32") and router.grid == (1, 1, 1) and router.barrier
    assert router.workgroup == (router.subgroup_size, 4, 1) and "1=16" in router.constants.split()
    assert "PADDED_EXPERTS=16" in ours.loc[ours["stage"] == "top_k", "constants"].item()
    assert {code[:4] for code in profiled["spirv"]} == {b"\x03\x02\x23\x07"}
    for rows in (ours, theirs):
        assert list(rows["start_us"]) == pytest.approx(list(rows["time_us"].cumsum() - rows["time_us"]))


def test_a_timeline_has_a_box_and_an_event_for_each_dispatch(profiled):
    table = profiled.assign(label=profiled["label"] + " </script>")
    chart = timeline.chart(table)
    (boxes,) = chart.to_dict()["datasets"].values()
    assert [box["pipeline"] for box in boxes] == list(table["pipeline"])
    assert "ggml </script>" not in chart.to_html() and table["device"].iloc[0] in chart.title.subtitle
    events = json.loads(timeline.perfetto(table))["traceEvents"]
    assert [each["args"]["name"] for each in events if each["name"] == "thread_name"] == list(table["label"].unique())
    slices = [each for each in events if each["ph"] == "X"]
    assert [each["dur"] for each in slices] == pytest.approx(list(table["time_us"]), abs=2e-3)


@pytest.mark.slow
def test_a_switch_and_ggmls_log_are_shown_and_rows_have_gpu_time_and_stages(monkeypatch, capsys):
    monkeypatch.setenv("GGML_VK_MEMORY_LOGGER", "1")
    row = vklab.measure(SPEC, engine=Ggml(env=UNFUSED), op="topk_moe")
    assert "GGML_VK_MEMORY_LOGGER=1; GGML_VK_DISABLE_FUSION=1" in row.build
    assert (row.status, row.dispatches) == ("ok", 6) and row.gpu_us > 0 and row.top_k_us > 0
    assert "ggml_vulkan memory:" in capsys.readouterr().err


def test_the_cpu_backend_is_checked_and_labelled_and_cannot_be_profiled():
    table = vklab.sweep(SPEC, 3, engine="ggml,backend=cpu", op=["layer", "topk_moe", "mul_mat_id"], quick=True)
    assert set(table["status"]) == {"ok"} and table["gpu_us"].isna().all()
    assert table["device"].str.endswith(", on the CPU").all() and set(table["driver"]) == {"ggml's cpu backend"}
    with pytest.raises(vklab.Unsupported, match="not on Vulkan"):
        vklab.profile(SPEC, engine=Ggml(backend="cpu"))


def test_a_row_that_the_host_bounds_is_flagged():
    row = Row(time_us=77.0)
    flagged = with_gpu_time(row, 35.0, on_cpu=False)
    assert flagged.gpu_us == 35.0 and "host" in flagged.reason
    assert not with_gpu_time(row, 70.0, on_cpu=False).reason and not with_gpu_time(row, 35.0, on_cpu=True).reason


def test_layers_and_stages_follow_from_the_pipelines_names():
    layer = "contig_cpy_f32_f16 matmul_f32_l split_k_reduce add_f32 topk_moe_f32_5 count_experts quantize_q8_1_x4"
    layer = f"{layer} matmul_id_q8_0 add_id_f32 swiglu_f32 matmul_id_q8_0 add_id_f32 mul_f32 multi_add_f32_4".split()
    assert split_layers(layer + layer[:-1] + layer, "layer", 3) == [slice(0, 14), slice(14, 27), slice(27, 41)]
    stages = "to_f16 logits logits top_k top_k gather to_f16 gate_up gate_up glu down down sum sum"
    assert " ".join(stages_of(layer, "layer")) == stages


def test_each_drivers_statistics_get_the_same_names():
    nvidia = {"Register Count": 40, "Local Memory Size": 1 << 36 | 16, "Shared Memory Size": 512}
    assert resources(nvidia) == resources({"VGPRs": 40, "Spilled VGPRs": 16, "LDS size": 512, "SGPRs": 9})
    unknown = {"instructions": None, "occupancy": None}
    assert resources(nvidia) == {"registers": 40, "spills": 16, "shared_bytes": 512} | unknown


@pytest.mark.parametrize(
    ("base", "backend"),
    [
        ("lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu/ggml/backends1"),
        ("build/bin", "build/bin"),
        ("src", "src/ggml-hip"),
    ],
)
def test_the_libraries_are_found_in_each_usual_layout(tmp_path, base, backend):
    files = [tmp_path / base / "libggml-base.so.1", tmp_path / backend / "libggml-hip.so"]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert Ggml(tmp_path, "hip").libraries() == Ggml(tmp_path / base, "hip").libraries() == files
    with pytest.raises(vklab.Unsupported, match=r"libggml-cuda.*-DGGML_CUDA=ON"):
        Ggml(tmp_path, "cuda")


@pytest.mark.parametrize("place", [".", "build/bin/Release", "Library/bin"])
def test_the_dlls_of_a_release_a_build_and_conda_are_found(tmp_path, place):
    files = [tmp_path / place / name for name in ("ggml-base.dll", "ggml-vulkan.dll")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert Ggml(tmp_path).libraries() == files


def test_a_build_without_the_cpu_backend_says_that_it_needs_one(tmp_path):
    for library in Ggml().libraries():
        (tmp_path / library.name).symlink_to(library)
    with pytest.raises(vklab.Unsupported, match="libggml-cpu"):
        vklab.measure(SPEC, engine=Ggml(tmp_path))


def test_the_command_lines_form_gives_the_same_engine():
    folder = Ggml().libraries()[0].parent
    assert Ggml.parse(f"{folder}, backend=cpu,A=b,c,D=") == Ggml(folder, "cpu", {"A": "b,c", "D": ""})
    assert len({Ggml.parse("ggml,A=1"), Ggml(env={"A": 1}), Ggml()}) == 2
    with pytest.raises(ValueError, match="'shader' in"):
        Ggml.parse("ggml,shader=x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "metal"}, r"^backend .*vulkan.*'metal'"),
        ({"env": "A=1"}, r"^env .*map.*'A=1'"),
        ({"env": {"A=B": "1"}}, r"'A=B' .*env.*name"),
        ({"env": {"A": False}}, "must be text"),
        ({"env": {"GGML_VK_DISABLE_FUSON": "1"}}, r"not read.*GGML_VK_DISABLE_FUSON"),
    ],
)
def test_a_bad_engine_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError, vklab.Unsupported), match=message):
        vklab.measure(SPEC, engine=Ggml(**arguments))


@pytest.mark.slow
def test_without_a_compiler_ggml_is_still_timed_and_a_profile_says_what_to_install(monkeypatch):
    monkeypatch.setattr("vklab.llamacpp.tools.find_program", lambda name: None)
    with pytest.warns(UserWarning, match="no GPU time"):
        assert vklab.measure(SPEC, engine="ggml").status == "ok"
    with pytest.raises(vklab.Unsupported, match="apt-get install gcc"):
        vklab.profile(SPEC, engine="ggml")
    assert len(vklab.profile(SPEC)) > 3


@pytest.mark.slow
def test_of_two_devices_with_one_name_ggml_takes_vklabs(tmp_path):
    manifest = next(Path(sys.prefix).glob("share/vulkan/icd.d/lvp_*.json"))
    icd = json.loads(manifest.read_text())
    library = manifest.parent / icd["ICD"]["library_path"]
    icd["ICD"]["library_path"] = shutil.copy(
        library if library.exists() else Path(sys.prefix, "lib", library.name), tmp_path
    )
    (tmp_path / "second.json").write_text(json.dumps(icd))
    script = """if True:
        import psutil, vklab
        from vklab.bench.sizes import Method
        first, second = vklab.open_device(0), vklab.open_device(1)
        assert first.name == second.name
        for device in (first, second):
            runner = vklab.Ggml().open(device, Method())
            print(psutil.Process(runner.child._process.pid).environ()["GGML_VK_VISIBLE_DEVICES"])"""
    env = {
        "VK_DRIVER_FILES": f"{manifest}{os.pathsep}{tmp_path / 'second.json'}",
        "LD_LIBRARY_PATH": f"{sys.prefix}/lib",
    }
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | env).split() == [b"0", b"1"]


def measure_four_routers(spec):
    with Bench(vklab.open_device(), Method(layers=4, samples=1, floor=False)) as bench:
        (row,) = bench.measure([Point(spec, 5, engine="ggml", op="topk_moe")])
    assert row.is_ok, row.reason
    return row


@pytest.mark.slow
@pytest.mark.parametrize("gating", ["softmax", "topk_softmax", "sigmoid"])
def test_the_router_alone_is_fused_and_each_step_waits_for_the_one_before(gating):
    row = measure_four_routers(vklab.MoESpec(16, 4, 64, 32, gating=gating, selection_bias=gating == "sigmoid"))
    assert (row.dispatches, row.barriers) == (1, 1)


@pytest.mark.slow
def test_the_steps_of_a_router_that_is_not_fused_do_not_run_side_by_side():
    """graph_optimize would interleave independent steps, and several would then share each barrier."""
    row = measure_four_routers(vklab.MoESpec(16, 4, 64, 32, gating="sigmoid"))
    assert row.dispatches == 6 and row.barriers >= 5


@pytest.mark.slow
def test_the_profile_command_writes_its_files(tmp_path, capsys):
    files = f"--perfetto {tmp_path}/trace.json --code {tmp_path}/code --chart {tmp_path}/timeline.svg"
    assert run(f"profile {SHAPE} --engine ggml ggml,GGML_VK_DISABLE_FUSION=1 {files}") == 0
    fused, unfused = capsys.readouterr().out.split("\nggml, GGML_VK_DISABLE_FUSION=1:")
    assert "topk_moe_f32" in fused and "argsort" not in fused and "argsort" in unfused and "topk_moe" not in unfused
    slices = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert len(slices) == len(list((tmp_path / "code").glob("*.spv"))) and (tmp_path / "timeline.svg").exists()
    assert run(f"profile {files}") == 2 and "empty folder" in capsys.readouterr().err


@pytest.mark.slow
def test_compare_and_bench_show_each_sides_switches(capsys):
    assert run(f"compare ggml ggml,GGML_VK_DISABLE_FUSION=1 {SHAPE} --op topk_moe --tokens 2 --rounds 3") == 0
    before, after = (line for line in capsys.readouterr().out.splitlines() if line.startswith(("- **be", "- **af")))
    assert "DISABLE_FUSION=1" in after and "DISABLE_FUSION" not in before
    assert run(f"bench --engine ggml ggml,GGML_VK_DISABLE_FUSION=1 {SHAPE} --op topk_moe --tokens 2") == 0
    printed = capsys.readouterr().out
    assert "ggml [2]" in printed and "gpu_us" in printed and "DISABLE_FUSION=1" in printed.split("\n[2] ")[1]


@pytest.mark.slow
def test_check_and_doctor_take_ggml(capsys):
    run("check --engine ggml,backend=cpu")
    marks = {line[:-4].strip(): line[-4:] for line in capsys.readouterr().out.splitlines()}
    assert marks["ragged rows and columns"] == marks["bias changes only the choice"] == "pass"
    assert marks["values beyond f16"] == "FAIL"  # its int8 activations have f16 scales
    assert run(f"doctor --engine ggml {SHAPE} --tokens 2") == 0
    assert "No fault. Validation: no messages." in capsys.readouterr().out


@pytest.mark.slow
def test_what_the_validation_layer_says_of_ggml_is_a_fault(capsys):
    strict = "VK_KHRONOS_VALIDATION_VALIDATE_BEST_PRACTICES=1,VK_KHRONOS_VALIDATION_REPORT_FLAGS=error,warn,perf"
    assert run(f"doctor --engine ggml,{strict} {SHAPE}") == 1
    assert "FAULT\n\nThe validation layer reported:" in capsys.readouterr().out
