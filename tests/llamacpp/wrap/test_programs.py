"""`vklab wrap` and `Ggml(moe=)` as people start them, and a wrapped server."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

import vklab
from tests.helpers import SHADERS
from tests.llamacpp.wrap.small_models import write_lora, write_model
from vklab.cli import main
from vklab.llamacpp.wrap import launch

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")
BRIEF = "-p 4 -n 2 -r 1 -t 1 -fa 0"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "command is missing"),
        (["--", "llama-nothing"], "llama-nothing was not found"),
        (["--", "true"], "-DBUILD_SHARED_LIBS=ON"),
        (["--variant", "tiles", "--", "llama-bench"], "'tiles'"),
        (["--shader", "mine.comp", "--", "llama-bench"], "--from"),
    ],
)
def test_what_cannot_be_wrapped_is_refused_before_it_starts(capsys, arguments, cause):
    assert main(["wrap", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_another_system_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(launch.sys, "platform", "darwin")
    assert main(["wrap", "--", "llama-bench"]) == 2
    assert "only on Linux" in capsys.readouterr().err


def test_a_missing_compiler_is_named(capsys, monkeypatch):
    monkeypatch.setattr("vklab.llamacpp.tools.find_program", lambda name: None)
    assert main(["wrap", "--", "llama-bench"]) == 2
    assert "the program cc" in capsys.readouterr().err


def test_moe_is_a_setting_of_a_build():
    build = vklab.Ggml.parse("ggml,moe=tiled_f16")
    assert build == vklab.Ggml(moe="tiled_f16")
    assert "moe=tiled_f16" in build.label
    with pytest.raises(ValueError, match="'tiles'"):
        vklab.Ggml(moe="tiles")
    with pytest.raises(ValueError, match="'cpu'"):
        vklab.Ggml(backend="cpu", moe="vklab")


def test_one_layer_is_not_timed_under_the_name_of_a_wrapped_build():
    (row,) = vklab.sweep(SPEC, tokens=1, engine=vklab.Ggml(moe="vklab"), progress=False).itertuples()
    assert row.status == "unsupported"
    assert "whole models" in row.reason


@pytest.mark.slow
def test_output_and_exit_code_are_the_programs_own(llama, tmp_path):
    def outcome(*arguments, wrap):
        result = subprocess.run(llama.command("llama-bench", *arguments, wrap=wrap), capture_output=True, env=llama.env)
        return result.returncode, result.stdout

    missing = ["-m", tmp_path / "no such.gguf", "-o", "json"]
    assert outcome(*missing, wrap=()) == outcome(*missing, wrap=None)
    assert outcome(*missing, wrap=())[0] == 1


@pytest.mark.slow
def test_a_model_that_does_not_fit_gets_llama_cpps_own_message(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf", d_model=256, d_ff=256)
    too_small = {"GGML_VK_FORCE_MAX_BUFFER_SIZE": str(4 << 20)}  # ggml asks for one buffer, and the experts take 12 MiB
    command = llama.command("llama-bench", "-m", model, "-v")
    result = subprocess.run(command, capture_output=True, text=True, env=llama.env | too_small)
    assert result.returncode == 1
    assert "unable to allocate Vulkan0 buffer" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_llama_batched_bench_runs_several_sequences(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf")
    options = ["-c", 512, "-npp", 4, "-ntg", 2, "-npl", "1,9", "-t", 1, "-fa", "off", *llama.dense_on_cpu]
    result = llama.run("llama-batched-bench", "-m", model, *options)
    assert "took 2 of 2" in result.stderr


@pytest.mark.slow
def test_llama_cli_reads_its_input(llama, tmp_path):
    if not (llama.folder / "llama-cli").exists():
        pytest.skip("this build has no llama-cli")
    model = write_model(tmp_path / "model.gguf")
    command = llama.command(
        "llama-cli", "-m", model, "-n", 4, "-t", 1, "-fa", "off", "--simple-io", *llama.dense_on_cpu
    )
    result = subprocess.run(command, input=b"hello\n/exit\n", capture_output=True, env=llama.env, timeout=300)
    assert result.returncode == 0
    assert b"took 2 of 2" in result.stderr
    assert b"Generation:" in result.stdout
    assert b"vklab" not in result.stdout.replace(os.fsencode(tmp_path), b"")


@pytest.mark.slow
def test_a_wrong_shader_never_reaches_the_program(llama, tmp_path):
    shader = tmp_path / "mine.comp"
    shader.write_text((SHADERS / "matvec" / "naive.comp").read_text().replace("void main() {", "void main() { return;"))
    command = llama.command("llama-bench", "--help", wrap=["--shader", shader, "--from", "naive"])
    result = subprocess.run(command, capture_output=True, text=True, env=llama.env)
    assert (result.returncode, result.stdout) == (2, "")
    assert "mine.comp has failed its check" in result.stderr


@pytest.mark.slow
def test_compare_gives_the_table_for_a_pull_request(llama, monkeypatch):
    monkeypatch.setattr(os, "environ", llama.env)
    outcome = vklab.compare("ggml", "ggml,moe=vklab", model=SPEC, llama_bench=BRIEF, rounds=3, progress=False)
    assert len(outcome.table) == 2
    assert (outcome.table["speedup"] > 0).all()
    assert "moe=vklab" in outcome.markdown


@pytest.mark.slow
def test_a_run_that_took_no_block_gets_no_speed(llama, monkeypatch):
    monkeypatch.setattr(os, "environ", llama.env)
    outcome = vklab.compare("ggml", "ggml,moe=vklab", model=SPEC, llama_bench=f"{BRIEF} -ncmoe 9", progress=False)
    assert outcome.table["speedup"].isna().all()
    assert "on the CPU" in outcome.markdown


class Server:
    def __init__(self, process, port, log):
        self.process = process
        self.address = f"http://127.0.0.1:{port}"
        self.log = log

    def wait_until_ready(self):
        while self.process.poll() is None:
            with suppress(OSError):
                return urllib.request.urlopen(f"{self.address}/health").read()
            time.sleep(0.1)
        raise AssertionError(self.log.read_text())

    def complete(self, prompt, tokens=6, **options):
        """The likeliest tokens."""
        request = {"prompt": prompt, "n_predict": tokens, "top_k": 1, "ignore_eos": True, "cache_prompt": False}
        body = json.dumps(request | {"return_tokens": True} | options).encode()
        return json.load(urllib.request.urlopen(f"{self.address}/completion", body))["tokens"]


@contextmanager
def serving(llama, model, *options, wrap=()):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = model.with_suffix(f".{port}.log")
    common = ["-m", model, "--host", "127.0.0.1", "--port", port, "-t", 1, "-fa", "off", "--cache-ram", 0]
    command = llama.command("llama-server", *common, *llama.dense_on_cpu, *options, wrap=wrap)
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=llama.env) as process:
        try:
            server = Server(process, port, log)
            server.wait_until_ready()
            yield server
        finally:
            process.kill()


def prompts_of(lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(35, 125, length).tolist() for length in lengths]


@pytest.mark.slow
def test_a_server_with_parallel_slots_and_a_draft_model(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf")
    draft = write_model(tmp_path / "draft.gguf", formats=[("f32",) * 3], seed=1)  # the same names and shapes
    prompts = prompts_of([3, 9, 17, 30, 41, 70])
    with serving(llama, model, "-dev", "none", wrap=None) as server:
        expected = [server.complete(prompt) for prompt in prompts]

    drafting = ["-md", draft, "--spec-type", "draft-simple", "--spec-draft-p-min", 0, "--spec-draft-n-max", 2]
    drafting += ["-otd", llama.dense_on_cpu[1]]
    with serving(llama, model, "-np", 3, "-ub", 32, *drafting) as server:
        shutil.move(model, tmp_path / "moved.gguf")
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(server.complete, prompts)) == expected
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    log = server.log.read_text()
    assert "took 2 of 2" in log
    assert "took 1 of 1" in log


@pytest.mark.slow
def test_a_lora_may_come_and_go_between_requests(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf")
    lora = write_lora(tmp_path / "lora.gguf", "blk.0.ffn_up_exps.weight", 64, 64, [8])
    (prompt,) = prompts_of([5])

    def answers(server):
        return [server.complete(prompt, lora=[{"id": 0, "scale": scale}]) for scale in (0, 3, 0)]

    options = ["--lora", lora, "--lora-init-without-apply"]
    with serving(llama, model, *options, "-dev", "none", wrap=None) as server:
        expected = answers(server)
    assert expected[0] != expected[1]
    with serving(llama, model, *options) as server:
        model.unlink()
        assert answers(server) == expected
    assert "LoRA" in server.log.read_text()


@pytest.mark.slow
def test_a_servers_memory_stays_flat_over_1000_requests(llama, tmp_path):
    """On lavapipe the device's memory counts too. The first 400 fill the caches, which hold fewer batch sizes."""
    model = write_model(tmp_path / "model.gguf", d_model=32, d_ff=32)
    prompts = prompts_of(np.random.default_rng(1).integers(1, 150, 1000))
    with serving(llama, model, "-np", 1) as server:
        resident_bytes = []
        for prompt in prompts:
            server.complete(prompt, tokens=1)
            resident_bytes.append(psutil.Process(server.process.pid).memory_info().rss)
    assert max(resident_bytes[700:]) - max(resident_bytes[400:700]) < 2 << 20  # the caches swing by about 1 MiB


def test_the_preloaded_library_compiles_without_a_warning():
    assert launch.build_hooks("-Wall", "-Wextra", "-Wshadow", "-Werror").read_bytes().startswith(b"\x7fELF")
