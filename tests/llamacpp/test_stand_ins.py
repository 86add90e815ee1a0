"""Stand-ins for whole models: what they hold, and that none stays behind."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import vklab
from vklab.llamacpp import stand_in
from vklab.llamacpp.model_file import open_model

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")
DOCUMENTED = [
    *("granite-1b", "granite-3b", "gpt-oss-20b", "gpt-oss-120b", "mixtral-8x7b", "olmoe-1b-7b"),
    *("qwen3-30b", "qwen3.5-35b", "qwen3.6-35b"),
]
HOLD_A_STAND_IN = """
import time, vklab
from vklab.llamacpp.stand_in import open_stand_in
with open_stand_in(vklab.MoESpec(4, 2, 64, 64, "q8_0")) as path:
    print(path, flush=True)
    time.sleep(600)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "vklab"


def pretend_free_bytes(monkeypatch, free_bytes):
    monkeypatch.setattr(stand_in.shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))


@pytest.mark.parametrize("name", DOCUMENTED)
def test_each_documented_stand_in_is_made_at_full_size(name, cache, monkeypatch):
    def leave_a_hole(file, pattern, size_bytes):
        file.truncate(file.seek(size_bytes, os.SEEK_CUR))

    monkeypatch.setattr(stand_in, "_write_repeated", leave_a_hole)
    pretend_free_bytes(monkeypatch, 1 << 40)
    spec = vklab.preset(name)
    body = stand_in.BODIES[name]
    with open_model(name) as model:
        assert [replace(block.spec, name=name) for block in model.moe_blocks] == [spec] * body.layers
        assert all(block.is_exact for block in model.moe_blocks)
        assert model.path.stat().st_size > body.layers * spec.experts * spec.expert_bytes
    assert not list(cache.glob("stand-in-*"))


def test_a_matrix_with_more_rows_than_are_drawn_is_written_whole(cache, monkeypatch):
    monkeypatch.setattr(stand_in, "BODIES", {"custom": stand_in.Body(2, 2, 2, 32, vocabulary=70_001)})
    with open_model(SPEC) as model:
        tensors = {each.name: each for each in gguf.GGUFReader(model.path).tensors}
        values = {name: gguf.dequantize(each.data, each.tensor_type) for name, each in tensors.items()}
    assert values["token_embd.weight"].shape == (70_001, 64)
    assert values["token_embd.weight"][-1000:].std() == pytest.approx(1, rel=0.1)
    assert (values["blk.1.attn_norm.weight"] == 1).all()
    assert not np.array_equal(values["blk.0.ffn_gate_exps.weight"], values["blk.0.ffn_up_exps.weight"])
    assert not np.array_equal(values["blk.0.ffn_gate_inp.weight"], values["blk.1.ffn_gate_inp.weight"])


def test_a_stand_in_that_does_not_fit_on_the_disk_is_refused(cache, monkeypatch):
    pretend_free_bytes(monkeypatch, 1 << 30)
    with pytest.raises(vklab.Unsupported, match=r"granite-3b needs .* 1\.0 GiB free"), open_model("granite-3b"):
        pass
    assert not list(cache.glob("stand-in-*"))


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL], ids=["hang-up", "kill"])
def test_a_stand_in_is_removed_when_its_process_group_dies(cache, ending):
    command = [sys.executable, "-c", HOLD_A_STAND_IN]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as holder:
        path = holder.stdout.readline().strip()
        existed = os.path.exists(path)
        os.killpg(holder.pid, ending)
    deadline = time.monotonic() + 30
    while os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert existed and not os.path.exists(path)


def test_an_abandoned_stand_in_is_removed_by_the_next_but_one_in_use_is_not(cache):
    (abandoned := cache / "stand-in-abandoned").mkdir(parents=True)
    (abandoned / "model.gguf").touch()
    with open_model(SPEC) as first, open_model(SPEC):
        assert first.path.exists() and not abandoned.exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granite-3b", "gpt-oss-20b", "olmoe-1b-7b", "qwen3-30b", "qwen3.6-35b"])
def test_llama_bench_runs_every_kind_of_stand_in(name, monkeypatch):
    small_body = stand_in.Body(layers=4, heads=2, kv_heads=2, head_size=256, vocabulary=256)
    monkeypatch.setattr(stand_in, "BODIES", dict.fromkeys(["qwen3-30b", "qwen3.6-35b"], small_body))
    spec = vklab.preset(name, experts=8, d_model=256, d_ff=256)
    rows = vklab.estimate(spec, 2, engine="ggml,backend=cpu", llama_bench="-p 4 -n 2 -r 1 -t 1")
    assert list(rows["test"]) == ["pp4", "tg2"] and (rows[["tokens_per_s", "moe_us"]] > 0).all(axis=None)
    assert list(rows["step_us"] * rows["tokens_per_s"]) == pytest.approx([4e6, 1e6])
