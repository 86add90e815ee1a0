import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import vklab
from vklab.bench.point import Point
from vklab.cli import main, triage
from vklab.gpu import shader as compiler
from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import Capabilities
from vklab.workbench import installation
from vklab.workbench.battery import CASES, Case, WrongResult
from vklab.workbench.exercises import EXERCISES


def run_apart(*words, before="", **environment):
    program = f"import sys; {before}\nfrom vklab.cli import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", program, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout


def test_the_doctor_reports_tools_devices_and_why_one_is_unusable(device, monkeypatch, capsys):
    old = replace(adapters()[0], capabilities=Capabilities("Old card"), obstacle="its driver is too old")
    for module in ("vklab.cli.doctor", "vklab.gpu.device"):
        monkeypatch.setattr(f"{module}.adapters", lambda validate=False: (*adapters(validate), old))
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert compiler.glslc()[1] in report and f"(the default): {device.capabilities.label}" in report
    assert re.search(r"can run +fused, chain, plain_router, plain, naive", report)
    assert re.search(r"Old card\n +cannot be used +its driver is too old", report)


@pytest.mark.parametrize(
    ("lack", "message"),
    [
        ({"VK_DRIVER_FILES": "none.json", "VK_ICD_FILENAMES": "none.json"}, "No Vulkan driver"),
        ({"before": "import shutil; shutil.which = lambda *_, **__: None"}, "glslc .*not found"),
    ],
)
def test_the_doctor_says_what_to_install(lack, message):
    code, report = run_apart("doctor", **lack)
    assert code == 2 and re.search(message, report) and "apt-get install" in report and "vklab cannot run" in report


def test_a_variant_that_glslc_cannot_build_is_listed_with_the_reason(monkeypatch):
    def old_compiler(shader):
        if "coopmat" in shader.path:
            raise compiler.CompileError("it does not compile:\nextension not supported")

    monkeypatch.setattr(installation, "compile_shader", old_compiler)
    found = installation.obstacles(Capabilities("made up", matrix_shapes=((16, 16, 16),)))
    assert "extension not supported" in found["coopmat"] and "newer glslc" in found["coopmat"] and not found["naive"]


@pytest.mark.parametrize("name", ["granite-1b", "gpt-oss-20b", "qwen3-30b", "deepseek-v3"])
@pytest.mark.parametrize("tokens", [1, 2, 100])
def test_triage_grows_to_the_very_size(name, tokens):
    steps = triage.growing(Point(spec := vklab.preset(name), tokens))
    work = [step.spec.flops(step.tokens) for step in steps]
    assert work == sorted(set(work)) and len(work) > 3 and (steps[-1].spec, steps[-1].tokens) == (spec, tokens)


@pytest.mark.slow
def test_triage_passes_a_good_kernel_and_reports_a_time_limit(capsys):
    shape = "doctor --variant naive --experts 8 --d-model 64 --d-ff 64 --tokens 3"
    assert main(shape.split()) == 0
    assert capsys.readouterr().out.count("right; compile") == 2
    if "lavapipe" not in " ".join(each.capabilities.label for each in adapters()):
        pytest.skip("work is cut off on lavapipe only")
    hasty = "doctor --variant naive --device lavapipe --tokens 4096 --time-limit 0.01"
    assert main(hasty.split()) == 1
    assert re.search("time limit of 0.01 s.*phase: .*to reproduce: ", capsys.readouterr().out, re.DOTALL)


def test_check_prints_a_grid_with_reasons_and_fails_on_a_failure(monkeypatch, capsys):
    def broken(trial):
        raise WrongResult("it is off by one")

    ties = next(case for case in CASES if case.name == "ties")
    monkeypatch.setattr("vklab.workbench.battery.CASES", cases := [ties])
    assert main(["check", "--variant", "fused"]) == 0
    cases.append(Case("topk_moe", "made up", broken))
    assert main(["check", "--variant", "fused"]) == 1
    assert re.search(r"ties +pass\nmade up +FAIL\n\nFAIL fused \(made up\): it is off by one", capsys.readouterr().out)


@pytest.mark.parametrize("words", ["--variant nave", "--subgroup-size 5", "--shader x", "--shader x --from naive"])
def test_check_refuses_bad_options(words, capsys):
    assert main(["check", *words.split()]) == 2
    assert capsys.readouterr().err.startswith("vklab: ")


@pytest.mark.slow
def test_check_takes_a_users_file(tmp_path):
    (path := tmp_path / "my sort.comp").write_text(EXERCISES[3].source)
    code, report = run_apart("check", "--shader", path, "--from", EXERCISES[3].start)
    assert code == 1 and re.search("ties +FAIL", report) and re.search("too many workgroups +pass", report)
