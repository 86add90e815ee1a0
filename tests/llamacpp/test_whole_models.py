"""Whole models: llama-bench in turns, the check of their layers, and the estimate."""

import json
import sys

import gguf
import numpy as np
import pytest

import vklab
from vklab import estimate
from vklab.bench.measure import Bench
from vklab.cli import main
from vklab.llamacpp.model_file import open_model
from vklab.results.row import Row, Status

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")
BRIEF = "-p 4 -n 2 -r 1 -t 1"


@pytest.mark.parametrize(
    ("sides", "options", "message"),
    [
        (("vklab",), {}, "after is missing"),
        (("vklab", "ggml"), {"model": SPEC}, "which vklab cannot"),
        (("ggml", "ggml"), {"model": SPEC, "tokens": 8}, r"^tokens .*single layer"),
        (("ggml", "ggml"), {"model": "granite"}, r"^model .*GGUF.*granite-1b.*granite\b"),
        (("ggml", "ggml"), {"model": "deepseek-v3"}, r"no stand-in.*deepseek-v3"),
        (("ggml", "ggml"), {"model": SPEC, "llama_bench": "-o csv"}, r"llama-bench.* -o .*vklab"),
        (("naive", "matvec"), {"op": "topk_moe"}, r"naive .*no part.*topk_moe"),
        (("naive", "matvec"), {"experts": [1, 8]}, "top_k must be"),
    ],
)
def test_what_cannot_be_compared_is_refused(sides, options, message):
    with pytest.raises((ValueError, vklab.Unsupported), match=message):
        vklab.compare(*sides, **options)


def write_model(path, architecture, blocks, hash_routed=0, predicting=0):
    """The MoE tensors of a model with 4 experts. The first blocks may be hash-routed, and the last ones for MTP."""
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"block_count": blocks, "expert_count": 4, "expert_used_count": 2, "nextn_predict_layers": predicting}
    for key, value in (sizes | {"embedding_length": 64, "expert_feed_forward_length": 32}).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_float32(f"{architecture}.swiglu_clamp_exp", 10.0)
    for index in range(blocks):
        writer.add_tensor(f"blk.{index}.ffn_gate_inp.weight", np.zeros((4, 64), np.float32))
        for name, shape in {"gate": (4, 32, 64), "up": (4, 32, 64), "down": (4, 64, 32)}.items():
            writer.add_tensor(f"blk.{index}.ffn_{name}_exps.weight", np.zeros(shape, np.float16))
        if index < hash_routed:
            writer.add_tensor(f"blk.{index}.ffn_gate_tid2eid.weight", np.zeros((9, 2), np.int32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def scripted(tmp_path):
    """The real libraries, with a llama-bench that logs its $SPEED and reports 30 times that many tokens/s."""
    for library in {*vklab.Ggml().libraries(), *vklab.Ggml(backend="cpu").libraries()}:
        (tmp_path / library.name).symlink_to(library)
    (program := tmp_path / "llama-bench").write_text(f"""#!{sys.executable} -S
import json, os
open({str(tmp_path / "log")!r}, "a").write(os.environ["SPEED"])
speed = {{"avg_ts": 30 * int(os.environ["SPEED"])}}
print(json.dumps([test | speed for test in json.loads(os.environ["TESTS"])]))""")
    program.chmod(0o755)

    def build(speed, tests=({},), backend="cpu"):
        usual = {"build_commit": "abc", "cpu_info": "Z80", "gpu_info": "", "model_type": "m", "n_gpu_layers": 99}
        usual |= {"n_batch": 8, "n_ubatch": 8, "n_prompt": 0, "n_gen": 2, "n_cpu_moe": 0}
        usual |= {"tensor_buft_overrides": "none", "devices": "Vulkan0"}
        return vklab.Ggml(tmp_path, backend, {"SPEED": speed, "TESTS": json.dumps([usual | each for each in tests])})

    return build


@pytest.mark.slow
def test_the_sides_take_turns_and_only_a_right_one_has_a_speed(scripted, tmp_path, ignore_new_inputs):
    outcome = vklab.compare(scripted("1"), scripted("2"), model=SPEC, rounds=3)
    assert (tmp_path / "log").read_text() == "122112" and "Z80, on the CPU" in outcome.markdown
    assert "| custom q8_0 stand-in | tg2 | 30.0 | 60.0 | 2.00× | 2.00 – 2.00 | **faster** |" in outcome.markdown
    (row,) = vklab.compare(scripted("1"), scripted("x"), model=SPEC).table.itertuples()
    assert row.verdict == "failed" and row.reason.startswith("after: ") and "ValueError" in row.reason
    # As if it had kept its last answer.
    ignore_new_inputs()
    wrong = vklab.compare(scripted("1"), scripted("2"), model=SPEC, rounds=3).table
    assert list(wrong["verdict"]) == ["wrong"] and wrong[["speedup", "after_tokens_per_s"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("architecture", "hash_routed", "is_exact"),
    [("unheard-of", 0, [False, False]), ("deepseek4", 1, [False, True]), ("llama", 0, [True, True])],
)
def test_the_header_gives_the_shape_of_every_block_that_runs(tmp_path, architecture, hash_routed, is_exact):
    with open_model(write_model(tmp_path / "m.gguf", architecture, 3, hash_routed, predicting=1)) as model:
        assert [block.is_exact for block in model.moe_blocks] == is_exact
        for spec in (block.spec for block in model.moe_blocks):
            assert (spec.experts, spec.top_k, spec.d_model, spec.d_ff) == (4, 2, 64, 32)
            assert spec.formats == ("f16", "f16", "f16")


@pytest.mark.slow
def test_an_unknown_family_is_checked_at_its_shapes(scripted, tmp_path, ignore_new_inputs):
    model = write_model(tmp_path / "m.gguf", "unheard-of", 2)
    assert list(vklab.compare(scripted("1"), scripted("2"), model=model, rounds=3).table["verdict"]) == ["faster"]
    # As if it had kept its last answer.
    ignore_new_inputs()
    assert list(vklab.compare(scripted("1"), scripted("2"), model=model, rounds=3).table["verdict"]) == ["wrong"]


def test_a_model_whose_layers_cannot_be_checked_gets_no_verdict(scripted, tmp_path):
    (model := tmp_path / "odd.gguf").write_bytes(b"not a header that vklab can read")
    (row,) = vklab.compare(scripted("1"), scripted("2"), model=model, rounds=3).table.itertuples()
    assert row.verdict == "unchecked" and np.isnan(row.speedup) and "odd.gguf" in row.reason


@pytest.fixture
def layers_of_5_ms(monkeypatch):
    def measure(bench, points):
        return [Row(status=Status.OK, time_us=5000.0) for _ in points]

    monkeypatch.setattr(Bench, "measure", measure)


def test_the_estimate_follows_amdahls_law(scripted, layers_of_5_ms, tmp_path):
    model = write_model(tmp_path / "m.gguf", "llama", 4)
    (row,) = estimate(model, 2, engine=scripted("1")).itertuples()  # 20 ms of a step of 33.3 ms
    assert (row.moe_share, row.estimated_speedup, row.estimated_tokens_per_s) == pytest.approx((0.6, 1 / 0.7, 30 / 0.7))
    (row,) = estimate(model, 2, engine=scripted("2")).itertuples()
    assert np.isnan(row.estimated_tokens_per_s) and "whole step" in row.note


@pytest.mark.parametrize(
    ("test", "layers"),
    [
        ({}, 4),
        ({"n_gpu_layers": -1}, 4),
        ({"n_prompt": 8, "n_gen": 0}, 3),  # the last block sees one token of a prompt
        ({"n_cpu_moe": 3}, 1),
        ({"n_cpu_moe": 99}, 0),
        ({"n_gpu_layers": 3}, 1),  # the output, the block for MTP, and one more
        ({"n_gpu_layers": 0}, 0),
        ({"devices": "none"}, 0),
        ({"tensor_buft_overrides": r"blk\.(0|2)\.ffn_down_exps=CPU"}, 2),
        ({"tensor_buft_overrides": r"blk\.1\.=Vulkan0;exps=CPU"}, 1),
    ],
    ids=str,
)
def test_the_estimate_counts_only_layers_that_run_on_the_device(scripted, layers_of_5_ms, tmp_path, test, layers):
    model = write_model(tmp_path / "m.gguf", "llama", 5, predicting=1)
    (row,) = estimate(model, 2, engine=scripted("1", [test], "vulkan")).itertuples()
    assert row.moe_us == 5000 * layers
    assert (row.estimated_speedup == 1) == (layers == 0)
    assert ("on the CPU" in row.note) == (layers < 3)


@pytest.mark.parametrize(
    ("name", "values"), [("n_cpu_moe", (0, 1)), ("n_threads", (2, 4)), ("tensor_buft_overrides", ("none", "exps=CPU"))]
)
def test_the_estimate_names_the_setting_that_tells_its_rows_apart(
    scripted, layers_of_5_ms, tmp_path, monkeypatch, capsys, name, values
):
    model = write_model(tmp_path / "m.gguf", "llama", 4)
    engine = scripted("1", [{name: value, "test_time": f"at {value}"} for value in values], "vulkan")
    settings = [f"{name}={value}" for value in values]
    assert list(estimate(model, 2, engine=engine)["setting"]) == settings
    assert list(estimate(model, 2, engine=scripted("1"))["setting"]) == [""]

    for variable, value in engine.env.items():
        monkeypatch.setenv(variable, value)
    assert main(["estimate", str(model), "--speedup", "2", "--engine", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert all(f"tg2 {setting} " in printed for setting in settings)


def test_no_estimate_is_made_of_layers_that_vklab_cannot_run_or_place(scripted, tmp_path):
    with pytest.raises(vklab.Unsupported, match=r"layer 0 of m\.gguf"):
        estimate(write_model(tmp_path / "m.gguf", "deepseek4", 2, hash_routed=1), engine=scripted("1"))
    with pytest.raises(ValueError, match="-fitt"):
        estimate(SPEC, engine=scripted("1", [{"fit_target": 1024}], "vulkan"))


@pytest.mark.slow
def test_a_layer_that_cannot_run_alone_leaves_the_speeds_without_a_verdict(scripted, monkeypatch):
    monkeypatch.setattr(Bench, "measure", lambda *_: [Row(status=Status.UNSUPPORTED, reason="it is too large")])
    (row,) = vklab.compare(scripted("1"), scripted("2"), model=SPEC, rounds=3).table.itertuples()
    assert row.verdict == "unchecked" and np.isnan(row.speedup) and "too large" in row.reason


@pytest.mark.slow
def test_the_commands_run_llama_bench_on_vulkan(capsys):
    options = ["granite-1b", "--experts", "8", "--d-model", "64", "--d-ff", "64", "--llama-bench", BRIEF]
    assert main(["compare", "ggml", "ggml,backend=cpu", "--rounds", "3", "--model", *options]) == 0
    printed = capsys.readouterr().out
    assert vklab.open_device().capabilities.label in printed and "stand-in | pp4 |" in printed and "Note" not in printed
    assert main(["estimate", *options]) in (0, 1) and "This is an estimate" in capsys.readouterr().out
    assert main(["estimate", *options[:-1], f"{BRIEF} -ncmoe 9"]) == 0
    assert "2 of 2 MoE layers have experts on the CPU" in capsys.readouterr().out
