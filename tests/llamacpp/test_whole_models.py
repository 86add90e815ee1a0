"""Whole models: stand-ins, llama-bench in turns, its pasted tables, and the estimate."""

import json
import sys
from collections import Counter
from dataclasses import replace

import pytest

import vklab
from vklab.cli import main
from vklab.llamacpp import stand_in
from vklab.llamacpp.estimate import amdahl, estimate
from vklab.llamacpp.library import find_libraries
from vklab.llamacpp.llama_bench import open_model
from vklab.results.intervals import welch_estimate

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")
BRIEF = "-p 4 -n 2 -r 1 -t 1"


def table(*rows, backend="Vulkan"):
    lines = [f"| m Q8_0 | {backend} | {fa} | {test} | {speed} |" for fa, test, speed in rows]
    return "\n".join(["| model | backend | fa | test | t/s |", "| - | - | - | - | - |", *lines, ""])


BEFORE = table((0, "pp512", "1000 ± 300"), (0, "tg128", "100 ± 1"), (1, "tg128", "200 ± 1"), (1, "pp512", "9 ± 1"))
AFTER = table((1, "tg128", "201 ± 1"), (0, "tg128", "120 ± 1"), (0, "pp512", "1100 ± 300"))


def test_welchs_interval_worked_by_hand():
    row = welch_estimate(2, 1, [0.03, 0.03], [6, 6], rows=1)  # 10 degrees of freedom, for which t is 3.169
    assert row["speedup_high"] == pytest.approx(2 * 2.718282 ** (3.169 * 0.03 / 3**0.5), rel=1e-4)


def test_pasted_tables_pair_up_by_test_and_setting_in_any_form(tmp_path):
    (file := tmp_path / "before.md").write_text(BEFORE, encoding="utf-8")
    forms = [(BEFORE, AFTER), (file, vklab.read_bench(AFTER)), (f"PR:\n\n{AFTER}\nmaster:\n\n{BEFORE}",)]
    for sides in [*forms, (f"{BEFORE}\n{AFTER.replace('Vulkan', 'ROCm')}",)]:
        outcome = vklab.compare(*sides)
        assert list(outcome.table["verdict"]) == ["within noise", "faster", "within noise", "missing"]
        assert "| m Q8_0 flash_attn=0 | tg128 | 100.0 | 120.0 | 1.20× |" in outcome.markdown
        assert "default of 5 repeats" in outcome.markdown and "before (t/s)" in outcome.markdown
    assert '"verdict": "inconclusive"' in outcome.chart().to_json()
    assert outcome.markdown.count("| inconclusive") == outcome.markdown.count("| within noise") == 1


def test_a_setting_that_differs_between_pasted_sides_is_shown():
    banner = vklab.compare(table((0, "tg128", "100 ± 1")), table((1, "tg128", "200 ± 1"))).markdown.splitlines()[:2]
    assert [line.split()[-1] for line in banner] == ["flash_attn=0", "flash_attn=1"]


def test_speeds_without_a_spread_get_no_verdict():
    outcome = vklab.compare(table((0, "tg128", "100 ± 0.00")), table((0, "tg128", "200 ± 0.00")))
    assert list(outcome.table["verdict"]) == ["not comparable"] and outcome.table["speedup"].isna().all()


@pytest.mark.parametrize(
    ("sides", "options", "message"),
    [
        ((BEFORE,), {}, "exactly two sides"),
        (("vklab",), {}, "after is missing"),
        ((BEFORE, table((0, "tg64", "1 ± 1"))), {}, "no row in common"),
        ((BEFORE, AFTER), {"op": "layer"}, "op is for live sides"),
        (("vklab", "ggml"), {"model": SPEC}, "a build of ggml is needed"),
        (("ggml", "ggml"), {"model": SPEC, "tokens": 8}, "tokens is for a single layer"),
        (("ggml", "ggml"), {"model": "granite"}, "must be a GGUF file or one of"),
        (("ggml", "ggml"), {"model": "deepseek-v3"}, "no stand-in for deepseek-v3"),
        (("ggml", "ggml"), {"model": SPEC, "llama_bench": "-o csv"}, "-o is set by vklab"),
        (("naive", "matvec"), {"op": "topk_moe"}, "naive has no part in topk_moe"),
        (("naive", "matvec"), {"experts": [1, 8]}, "top_k must be"),
    ],
)
def test_what_cannot_be_compared_is_refused(sides, options, message):
    with pytest.raises((ValueError, vklab.Unsupported), match=message):
        vklab.compare(*sides, **options)


@pytest.fixture
def small_models(monkeypatch):
    monkeypatch.setattr(
        stand_in, "BODIES", dict.fromkeys(["qwen3-30b", "qwen3.6-35b"], stand_in.Body(4, 2, 2, 256, 99))
    )
    shape = {"experts": 8, "d_model": 256, "d_ff": 256}
    names = ("granite-3b", "gpt-oss-20b", "olmoe-1b-7b", "qwen3-30b", "qwen3.6-35b")
    return [replace(vklab.preset(name), **shape) for name in names]


def test_a_stand_in_reads_back_as_its_spec_and_is_removed(small_models):
    for spec in small_models:
        with open_model(spec) as written, open_model(written.path) as read:
            assert (
                read.layers == Counter({replace(spec, name="model"): stand_in.body_of(spec).layers})
                and "stand-in" in written.name
            )
        assert not written.path.parent.exists()


def test_amdahls_law():
    assert amdahl(0.5, 2, 300) == {
        "moe_share": 0.5,
        "estimated_speedup": 4 / 3,
        "estimated_tokens_per_s": 400,
        "note": "",
    }
    assert amdahl(1.2, 2, 300)["estimated_tokens_per_s"] is None


@pytest.fixture
def scripted(tmp_path):
    """The real libraries, with a llama-bench that logs its $SPEED and reports that many tokens/s."""
    for library in find_libraries(backend="cpu"):
        (tmp_path / library.name).symlink_to(library)
    row = {
        "build_commit": "abc",
        "cpu_info": "Z80",
        "model_type": "m",
        "n_batch": 8,
        "n_ubatch": 8,
        "n_prompt": 0,
        "n_gen": 2,
    }
    (program := tmp_path / "llama-bench").write_text(f"""#!{sys.executable} -S
import json, os
open({str(tmp_path / "log")!r}, "a").write(os.environ["SPEED"])
print(json.dumps([{json.dumps(row)} | {{"avg_ts": 30 * int(os.environ["SPEED"])}}]))""")
    program.chmod(0o755)
    return lambda speed: vklab.Ggml(tmp_path, "cpu", {"SPEED": speed})


@pytest.mark.slow
def test_the_sides_take_turns_and_only_a_right_one_has_a_speed(scripted, tmp_path, monkeypatch):
    outcome = vklab.compare(scripted("1"), scripted("2"), model=SPEC, rounds=3)
    assert (tmp_path / "log").read_text() == "122112" and "Z80, on the CPU" in outcome.markdown
    assert "| custom q8_0 stand-in | tg2 | 30.0 | 60.0 | 2.00× | 2.00 – 2.00 | **faster** |" in outcome.markdown
    (row,) = vklab.compare(scripted("1"), scripted("x"), model=SPEC).table.itertuples()
    assert row.verdict == "failed" and row.reason.startswith("after: ") and "ValueError" in row.reason
    monkeypatch.setattr("vklab.bench.engine._InChild.feed", lambda *_: None)  # as if it had kept its last answer
    wrong = vklab.compare(scripted("1"), scripted("2"), model=SPEC, rounds=3).table
    assert list(wrong["verdict"]) == ["wrong"] and wrong[["speedup", "after_tokens_per_s"]].isna().all(axis=None)


@pytest.mark.slow
def test_llama_bench_runs_every_kind_of_stand_in(small_models):
    for spec in small_models:
        rows = estimate(spec, 2, engine="ggml,backend=cpu", llama_bench=BRIEF)
        assert list(rows["test"]) == ["pp4", "tg2"] and (rows[["tokens_per_s", "moe_us"]] > 0).all(axis=None)
        assert list(rows["step_us"] * rows["tokens_per_s"]) == pytest.approx([4e6, 1e6])


@pytest.mark.slow
def test_the_commands_run_llama_bench_on_vulkan(capsys):
    options = ["granite-1b", "--experts", "8", "--d-model", "64", "--d-ff", "64", "--llama-bench", BRIEF]
    assert main(["compare", "ggml", "ggml,backend=cpu", "--rounds", "3", "--model", *options]) == 0
    printed = capsys.readouterr().out
    assert vklab.open_device().capabilities.label in printed and "stand-in | pp4 |" in printed and "Note" not in printed
    assert main(["estimate", *options]) in (0, 1) and "This is an estimate" in capsys.readouterr().out
