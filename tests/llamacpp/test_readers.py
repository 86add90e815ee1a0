"""The fixtures have the layout of llama.cpp's output. Their figures are made up."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from vklab import read_bench
from vklab.llamacpp import readers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROOT = Path(__file__).parents[2]
HEADER = "| model | size | params | backend | ngl | fa | test | t/s |\n|---|--:|--:|---|--:|-:|--:|--:|\n"
BANNER = "ggml_vulkan: {} = {} (radv) | uma: 0 | fp16: 1 | warp size: 64 | matrix cores: none\n"
SHAPE = "op experts top_k tokens rows cols weights shared_input time_us"


def row(test="pp512", speed="1200.50 ± 7.25"):
    return f"| tiny 1B Q8_0 | 512.00 MiB | 750.00 M | Vulkan | 99 | 1 | {test} | {speed} |\n"


TABLE = HEADER + row() + row("tg128", "80.10 ± 0.40")
RECORD = {
    "build_commit": "00123e45", "gpu_info": "Card A, Card B", "backends": "Vulkan", "model_type": "tiny 1B Q8_0",
    "model_size": 1 << 29, "model_n_params": 750_000_000, "n_gpu_layers": 99, "flash_attn": True, "n_prompt": 512,
    "n_gen": 0, "avg_ns": 426_000_000, "avg_ts": 1200.5, "stddev_ts": 7.25,
}  # fmt: skip
CSV = ",".join(RECORD) + "\n" + ",".join(f'"{1 if value is True else value}"' for value in RECORD.values()) + "\n"
JSON = json.dumps([RECORD | {"samples_ts": [1193.25, 1200.5, 1207.75]}], indent=2)
BATCHED = """main: n_kv_max = 4096, n_batch = 2048, flash_attn = -1

|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|   100 |     20 |    9 |   1080 |    0.500 |  1800.00 |    2.000 |    90.00 |    2.500 |   432.00 |
|   100 |      0 |    1 |    100 |    0.100 |  1000.00 |    0.000 |     -nan |    0.100 |  1000.00 |
"""
CASE = "  MUL_MAT_ID(type_a=q4_K,type_b=f32,n_mats=48,n_used=6,b=1,m=768,n=9,k=2048): "
OPS = f"""Backend 1/2: Vulkan0
  Device description: Card A
  Device memory: 8000 MB (8000 MB free)

{CASE}      5000 runs -   200.25 us/run - 169.87 MFLOP/run - \x1b[1;34m848.29 GFLOPS\x1b[0m
  ADD(type=f32,ne=[64,1,1,1],nr=[1,1,1,1]):   8190 runs -  2.50 us/run -   48 kB/run - \x1b[1;34m  18.31 GB/s\x1b[0m
{CASE.replace("q4_K", "bf16").replace("b=1", "b=0")}not supported
  Backend Vulkan0: OK
Backend 2/2: CPU
  Skipping CPU backend
2/2 backends passed
"""
LOGGER = """----------------
Vulkan Timings:
MUL_MAT_ID q6_K m=768 n=6 k=2048 n_expert=48 batch=20: 30000 x 50.5 us = 1.515e+06 us (7475.2 GFLOPS/s)
MUL_MAT_ID_MUL MUL_MAT_ID_VEC mxfp4 m=2048 n=6 k=768 n_expert=48: 4 x 9.5 us = 38 us (1985.5 GFLOPS/s)
MUL_MAT_VEC f32 m=48 n=1 k=2048: 4 x 3 us (65.5 GFLOPS/s)
RMS_NORM_MUL RMS_NORM(2048,1,1,1): 4 x 2 us = 8 us
FLASH_ATTN_EXT dst(64,8,1,1),  q(64,1,8,1),  k(64,256,2,1): 4 x 7 us = 28 us
Total time: 1.51509e+06 us.
"""
EVERY = {"md": TABLE, "csv": CSV, "json": JSON, "batched": BATCHED, "ops": OPS, "logger": LOGGER}


def values(source, names):
    frame = read_bench(source)[names.split()].astype(object)
    return [tuple(cells) for cells in frame.where(frame.notna(), None).to_numpy()]


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        re.sub(r"^\| | \|$", "", TABLE, flags=re.M),
        *(
            re.sub(r"^\| | \|$|^\|---.*\n", "", TABLE, flags=re.M).replace(" | ", separator)
            for separator in ("\t", "    ", ",", ";")
        ),
        TABLE.replace("1200.50 ± 7.25", "**1.200,50 ± 7,25**"),
        TABLE.replace("1200.50 ±", "1,200.50\xa0+/-"),
        TABLE.replace("±", "┬▒"),
        TABLE.replace("| tiny", "tiny"),
        re.sub(r"(?<=\d) \|$", "", TABLE, flags=re.M),
        re.sub(r"(?<=\d) \|$", "", TABLE, flags=re.M).replace("| tiny", "tiny"),
        TABLE.removesuffix("|\n"),
        TABLE.replace("model", "Model").replace("pp512", "pp 512"),
        CSV,
        JSON,
        json.dumps(RECORD),
    ],
)
def test_every_llama_bench_format_gives_the_same_row(text):
    names = "tool model backend test prompt_tokens generated_tokens depth tokens_per_s stddev_tokens_per_s"
    rows = values(text, f"{names} size_gib params_billions n_gpu_layers flash_attn")
    assert rows[0] == ("llama-bench", "tiny 1B Q8_0", "Vulkan", "pp512", 512, 0, 0, 1200.5, 7.25, 0.5, 0.75, 99, 1)
    assert len(rows) == 1 + ("tg128" in text)


def test_full_records_keep_their_other_fields():
    assert values(CSV, "device build_commit avg_ns repeats") == [("Card A, Card B", "00123e45", 426_000_000, None)]
    assert values(JSON, "repeats samples_ts") == [(3, [1193.25, 1200.5, 1207.75])]
    deep = RECORD | {"n_gen": 16, "n_depth": 64}
    lines = f"{json.dumps(RECORD)}\nllama-bench: benchmark 2/2: starting\n{json.dumps(deep)}\n"
    assert values(lines, "line test heading") == [(1, "pp512", None), (3, "pp512+tg16 @ d64", None)]
    assert values(json.dumps([RECORD, deep]), "depth") == [(0,), (64,)]


def test_test_names():
    text = HEADER + row("tg 64") + row("pp512+tg128") + row("pp8@d1024") + row("tg32 @ d16")
    text += row("tg32 @ d=0") + row("pp1,024 @ d = 16,384")
    assert values(text, "test prompt_tokens generated_tokens depth") == [
        ("tg64", 0, 64, 0),
        ("pp512+tg128", 512, 128, 0),
        ("pp8 @ d1024", 8, 0, 1024),
        ("tg32 @ d16", 0, 32, 16),
        ("tg32", 0, 32, 0),
        ("pp1024 @ d16384", 1024, 0, 16384),
    ]


def test_tables_amid_prose_take_what_stands_around_them():
    text = (
        "Here are my cards, for what it is worth.\n\n| card | memory |\n|---|---|\n| A | 8 GB |\n\n**Before:**\n```\n"
        "$ ./llama-bench -m tiny.gguf \\\n  -p 512,1024 -r 12\nload_backend: loaded Vulkan backend\n"
        f"{BANNER.format(0, 'Card A (RADV X)')}{HEADER}{row()}\nbuild: abc123 (77)\n```\n"
        f"after:\n{row(speed='1300.00 ± 1.00')}"
        f"<details><summary>A friend's machine</summary>\n\nllama-bench -m tiny.gguf\n{HEADER}{row()}</details>\n"
        f"| card | memory |\n|---|---|\n| B | 4 GB |\n"
        f"Two cards\n{BANNER.format(0, 'B')}{BANNER.format(1, 'C')}{HEADER}{row()}"
        "So pp512 went from 1200.50 ± 7.25 to 1300.00 ± 1.00, which is nice."
    )
    with pytest.warns(UserWarning, match="line 3: .*line 5: .*line 28: .*line 30: .*line 37: "):
        rows = values(text, "table heading side device repeats build_number tokens_per_s")
    assert rows == [
        (1, "Before", "before", "Card A (RADV X)", 12, 77, 1200.5),
        (2, "after", "after", "Card A (RADV X)", 12, None, 1300),
        (3, "A friend's machine", None, None, 5, None, 1200.5),
        (4, "Two cards", None, "B, C", 5, None, 1200.5),
    ]


@pytest.mark.parametrize(
    ("heading", "side"),
    [
        ("### Master", "master"),
        ("before this PR", "before"),
        ("Unpatched:", "unpatched"),
        ("without PR:", None),
        ("before and after", None),
        ("Which PR?", None),
        ("PR 12\n\nIt crashed.\n\nStock build:", None),
        ("after:\nggml_init: done", "after"),
    ],
)
def test_a_heading_names_a_side_only_where_it_is_plain(heading, side):
    assert values(f"{heading}\n{HEADER}{row()}", "side") == [(side,)]


def test_a_rule_between_rows_drops_none():
    assert values(HEADER + row() + "|---|---|\n" + row("tg128"), "test") == [("pp512",), ("tg128",)]


@pytest.mark.parametrize(
    ("titles", "sides"),
    [
        ("t/s (before) | t/s (after)", ["before", "after"]),
        ("Master | PR", ["master", "pr"]),
        ("t/s 1a2b3c | t/s my-branch", ["1a2b3c", "my-branch"]),
        ("t/s master | t/s fix/delta-rule", ["master", "fix/delta-rule"]),
        ("t/s per-expert-gain | t/s moe-speedup", ["per-expert-gain", "moe-speedup"]),
        ("scalar | coopmat", ["scalar", "coopmat"]),
    ],
)
def test_hand_made_columns_become_rows(titles, sides):
    text = f"| GPU | model | test | {titles} | diff t/s | line |\n"
    text += "| A | m | tg8 | 10.0 ± 0.5 | 12.0 ± 0.1 (+20%) | +2 | x |"
    assert values(text, "device side tokens_per_s stddev_tokens_per_s note input_line") == [
        ("A", sides[0], 10, 0.5, None, "x"),
        ("A", sides[1], 12, 0.1, "+20%", "x"),
    ]
    assert list(read_bench(text)["diff t/s"]) == [2, 2]


def test_a_side_without_a_figure_and_a_column_that_is_no_side():
    assert values("test\tbefore\tafter\ntg8\tOOM\t12.5", "tokens_per_s note") == [(None, "OOM"), (12.5, None)]
    assert values("PR\ttest\tt/s\n123\ttg8\t12.5", "pr tokens_per_s") == [(123, 12.5)]


def test_batched_bench():
    names = "prompt_tokens generated_tokens sequences kv_tokens prompt_s prompt_tokens_per_s generation_s"
    names += " generation_tokens_per_s total_s tokens_per_s n_kv_max"
    expected = [
        (100, 20, 9, 1080, 0.5, 1800, 2, 90, 2.5, 432, 4096),
        (100, 0, 1, 100, 0.1, 1000, 0, None, 0.1, 1000, 4096),
    ]
    assert values(BATCHED, names) == expected
    jsonl = (
        '{"n_kv_max": 4096, "pp": 100, "tg": 0, "pl": 1, "n_kv": 100, "t_pp": 0.1, "speed_pp": 1000.0, "t_tg": 0.0, '
        '"speed_tg": -nan, "t": 0.1, "speed": 1000.0}'
    )
    assert values(jsonl, names) == expected[1:]


def test_backend_ops():
    assert values(OPS, f"{SHAPE} note") == [
        ("mul_mat_id", 48, 6, 9, 768, 2048, "q4_k", True, 200.25, None),
        ("add", None, None, None, None, None, None, None, 2.5, None),
        ("mul_mat_id", 48, 6, 9, 768, 2048, "bf16", False, None, "not supported"),
    ]
    assert values(OPS, "device backend heading runs flops flops_per_s memory_kib gib_per_s")[:2] == [
        ("Card A", "Vulkan0", None, 5000, pytest.approx(169.87e6), pytest.approx(848.29e9), None, None),
        ("Card A", "Vulkan0", None, 8190, None, None, 48, 18.31),
    ]


def test_backend_ops_cases_that_are_split_cut_or_fused():
    fused = CASE.replace("_ID(", "_ID_FUSION(").replace("):", ",o=4,mul=0):")
    text = f"{CASE}ggml_cuda_graph: warmup complete\n  10 runs - 7.50 us/run - 1.00 MFLOP/run -\n"
    text += f"{fused}9 runs - 30.00 us/run\n{CASE}"
    assert values(text, "op time_us fusion note") == [
        ("mul_mat_id", 7.5, None, None),
        ("mul_mat_id", 30, "mul_mat_id_fusion", None),
        ("mul_mat_id", None, None, "no result"),
    ]


def test_perf_logger():
    assert values(LOGGER, f"{SHAPE} fusion total_us") == [
        ("mul_mat_id", 48, 6, 20, 768, 2048, "q6_k", None, 50.5, None, 1_515_000),
        ("mul_mat_id", 48, 6, 1, 2048, 768, "mxfp4", None, 9.5, "mul_mat_id_mul", 38),
        ("mul_mat", None, None, 1, 48, 2048, "f32", None, 3, None, None),
        ("rms_norm", None, None, None, None, None, None, None, 2, "rms_norm_mul", 8),
        ("flash_attn_ext", None, None, None, None, None, None, None, 7, None, 28),
    ]
    assert values(LOGGER, "runs flops_per_s table_total_us")[0] == (30000, pytest.approx(7475.2e9), 1_515_090)


def test_perf_logger_claims_no_shape_that_it_was_not_given():
    one = "MUL_MAT_ID_VEC f16 m=96 n=2 k=64 n_expert=6"
    assert values(f"{one}, {one}: 1 x 5 us = 5 us\nMUL_MAT_ID_VEC m=96 k=64: 2 x 4 us", SHAPE) == [
        ("concurrent", None, None, None, None, None, None, None, 5),
        ("mul_mat_id", None, None, None, 96, 64, None, None, 4),
    ]


@pytest.mark.parametrize(
    ("shape", "top_k", "tokens"),
    [
        ("n=32 k=64 batch=32", None, 32),
        ("n=1 k=64", None, 1),
        ("n=4 k=64 batch=32", 4, 32),
        ("n=4 k=64 n_expert=8 batch=4", 4, 4),
    ],
)
def test_a_loggers_n_is_no_top_k_where_it_may_be_the_tokens(shape, top_k, tokens):
    assert values(f"MUL_MAT_ID q8_0 m=96 {shape}: 2 x 4 us", "top_k tokens") == [(top_k, tokens)]


def test_perf_logger_between_the_rows_of_a_table():
    frame = read_bench(HEADER + LOGGER + row() + LOGGER + row("tg128"))
    assert frame.groupby(["table", "tool"]).size().to_dict() == {
        (1, "vk-perf-logger"): 5,
        (2, "llama-bench"): 2,
        (3, "vk-perf-logger"): 5,
    }


@pytest.mark.parametrize("text", EVERY.values(), ids=EVERY)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "  \n\n"),
        lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()),
        lambda text: "".join(f"> {line}\n" for line in ["```text", *text.splitlines(), "```"]),
    ],
    ids=["windows", "blank lines", "colour", "quoted"],
)
def test_how_it_was_saved_changes_nothing(text, change, tmp_path):
    file = tmp_path / "my results"
    file.write_bytes(change(text).encode())
    for source in (change(text), file, str(file)):
        pd.testing.assert_frame_equal(read_bench(source).drop(columns="line"), read_bench(text).drop(columns="line"))


@pytest.mark.parametrize("speeds", ["t/s | {}", "mine | {}"])
@pytest.mark.parametrize("title", ["ttft (ms)", "load s", "Power", "before (W)", "VRAM GiB", "PPL", "t/s per watt"])
def test_other_figures_with_a_spread_are_no_speeds(speeds, title):
    frame = read_bench(f"| test | {speeds.format(title)} |\n| tg8 | 31.5 ± 0.2 | 250.0 ± 4.0 |")
    assert (list(frame.tokens_per_s), list(frame[title.lower()])) == ([31.5], ["250.0 ± 4.0"])


def test_speeds_without_a_unit():
    assert values(
        "| test | ub 64 | ub 128 | draw |\n| pp8 | 1.5 ± 0.1 | 2.5 ± 0.1 | 90 ± 2 W |", "side tokens_per_s"
    ) == [
        ("ub 64", 1.5),
        ("ub 128", 2.5),
    ]
    assert values("| test | t/s | fan |\n| pp8 | 1.5 ± 0.1 | 900 ± 10 |", "tokens_per_s fan") == [(1.5, "900 ± 10")]


@pytest.mark.parametrize(
    ("titles", "cells", "sides"),
    [
        ("master | new sort | gain", "70 | 77.5 | 1.1", ["master", "new sort"]),
        ("n_ubatch | t/s (PR) | stock | load s", "64 | 70 | 77.5 | 3", ["pr", "stock"]),
        ("ub | stock | patched", "64 | 70 | 77.5", ["stock", "patched"]),
        ("seed | before | after | wins", "3 | 70 | 77.5 | 9", ["before", "after"]),
    ],
)
def test_plain_figures_beside_a_lone_side_are_the_other_side(titles, cells, sides):
    text = f"| test | {titles} |\n| tg8 | {cells} |"
    assert values(text, "side tokens_per_s") == [(sides[0], 70), (sides[1], 77.5)]


def test_a_peak_is_no_side():
    text = "| test | t/s | peak t/s |\n| pp8 | 90.0 ± 1.0 | |\n| tg8 | 9.0 ± 0.1 | 11.0 ± 0.2 |"
    assert values(text, "test side tokens_per_s") == [("pp8", None, 90), ("tg8", None, 9)]


@pytest.mark.parametrize("separator", [" | ", "\t", ",", "   "])
@pytest.mark.parametrize("title", ["{}", "{} (t/s)", "t/s {}"])
def test_a_column_for_each_test(title, separator):
    lines = [["model", title.format("pp64"), title.format("tg8 @ d16")], ["a", "90.5", "OOM"], ["b", "70", "7 ± 0.5"]]
    text = "We ran pp64, tg8\n" + "\n".join(separator.join(cells) for cells in lines)
    assert values(text, "model test tokens_per_s stddev_tokens_per_s note heading") == [
        ("a", "pp64", 90.5, None, None, "We ran pp64, tg8"),
        ("a", "tg8 @ d16", None, None, "OOM", "We ran pp64, tg8"),
        ("b", "pp64", 70, None, None, "We ran pp64, tg8"),
        ("b", "tg8 @ d16", 7, 0.5, None, "We ran pp64, tg8"),
    ]


def test_a_column_for_each_test_and_side():
    text = "| model | pp64 before | pp64 after | pp64 Δ | tg8 before | tg8 after |\n| a | 1 | 2 | 100 | 3 | 4 |"
    expected = [("pp64", "before", 1), ("pp64", "after", 2), ("tg8", "before", 3), ("tg8", "after", 4)]
    assert values(text, "test side tokens_per_s") == expected


def test_a_row_without_figures_is_no_header():
    text = "| test | before | after |\n| pp8 | OOM | OOM |\n| tg8 | 1 | 2 |"
    assert values(text, "test tokens_per_s") == [("pp8", None), ("pp8", None), ("tg8", 1), ("tg8", 2)]


@pytest.mark.parametrize("pattern", [r"blk\.(7|8|9)\.ffn_(up|down)_exps=CPU", "up=CPU;(gate|down)=CPU", "exps=CPU"])
def test_bars_within_a_cell_are_no_separators(pattern):
    text = HEADER.replace("fa |", "fa | ot |") + row().replace("| 1 |", f"| 1 | {pattern} |")
    assert values(text, "flash_attn tensor_buft_overrides tokens_per_s") == [(1, pattern, 1200.5)]


@pytest.mark.parametrize("program", ["llama-bench", "build/bin/llama bench", "llama-bench.exe"])
def test_a_command_gives_its_repeats_and_variables_to_its_own_table(program):
    text = f"before\n$ B=1 A='x y' {program} -m a.gguf -ot exps=CPU -r 9\n{TABLE}\nafter\n{program} -m a.gguf\n{TABLE}"
    assert values(text, "side repeats environment")[1:3] == [("before", 9, "A='x y' B=1"), ("after", 5, None)]
    assert values(f"A=1 {program} -m a.gguf\n{TABLE}\nElsewhere:\n{TABLE}", "environment")[1:3] == [("A=1",), (None,)]


def test_a_banners_driver_and_features_are_columns():
    banner = BANNER.format(0, "A")
    text = banner + TABLE + banner.replace("none", "KHR_coopmat").replace("radv", "AMDVLK") + TABLE
    expected = [("A", "radv", 64, "none"), ("A", "AMDVLK", 64, "KHR_coopmat")]
    assert values(text, "device driver warp_size matrix_cores")[1:3] == expected


def test_generation_after_a_prompt():
    names, expected = "test prompt_tokens generated_tokens depth", [("tg16 @ d96", 0, 16, 96)]
    assert values(HEADER + row("tg16@pp96"), names) == expected
    assert values(json.dumps(RECORD | {"n_prompt": 96, "n_gen": 16, "test": "tg16@pp96"}), names) == expected


def test_sweep_bench():
    names = "tool prompt_tokens generated_tokens kv_tokens prompt_s prompt_tokens_per_s generation_tokens_per_s"
    expected = ("llama-sweep-bench", 80, 20, 160, 0.1, 800, 50)
    table = "| PP | TG | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s |\n| 80 | 20 | 160 | 0.1 | 800 | 0.4 | 50 |"
    jsonl = '{"pp": 80, "tg": 20, "n_kv": 160, "t_pp": 0.1, "speed_pp": 800, "t_tg": 0.4, "speed_tg": 50}'
    assert values(table, names) == values(jsonl, names) == values(TABLE + table, names)[2:] == [expected]


def test_batched_bench_with_a_column_for_each_side():
    text = "| PP | TG | B | T_PP s | S_TG t/s (old) | new S_TG t/s | S t/s (old) | gain |\n"
    text += "| 8 | 4 | 3 | 0.5 | 10 | 12 | 30 | 1.2 |"
    assert values(text, "side sequences prompt_s generation_tokens_per_s tokens_per_s gain") == [
        ("old", 3, 0.5, 10, 30, 1.2),
        ("new", 3, 0.5, 12, None, 1.2),
    ]


def test_tables_of_operations():
    arguments = CASE[CASE.index("(") + 1 : CASE.index(")")]
    compared = f"""| Backend | GGML op | Op parameters | GFLOPS master | GFLOPS mine | Speedup |
        | Vulkan0 | MUL_MAT_ID | {arguments} | 750.00 | N/A | nan |
        | Vulkan0 | ADD | type=f32,ne=[64,1,1,1] | 18.50 | 19.50 | 1.05 |"""
    shape = ("mul_mat_id", 48, 6, 9, 768, 2048, "q4_k", True)
    assert values(compared, f"{SHAPE} side flops_per_s note")[:2] == [
        (*shape, None, "master", 750e9, None),
        (*shape, None, "mine", None, "N/A"),
    ]
    assert values(compared, "flops_per_s note")[2] == (None, "18.50, perhaps in GB/s")
    bandwidth = compared.replace("GFLOPS", "Bandwidth (GB/s)")
    assert values(bandwidth, "backend op side gib_per_s")[3] == ("Vulkan0", "add", "mine", 19.5)
    by_hand = f"Test\tBefore (us/run)\tBefore (TFLOPS)\tAfter (us/run)\tΔ%\nMUL_MAT_ID({arguments})\t40\t4.25\t32\t-20%"
    assert values(by_hand, f"{SHAPE} side flops_per_s") == [
        (*shape, 40, "before", 4.25e12),
        (*shape, 32, "after", None),
    ]


@pytest.mark.parametrize(
    ("op", "sources", "shape"),
    [
        ("MUL_MAT", "f16[64,48,1,1],f32[64,7,1,1]", (None, None, 7, 48, 64, "f16", None)),
        (
            "MUL_MAT_ID",
            "q4_K[256,48,6,1],f32[256,1,7,1],i32[2,7,1,1]nb[4,24,168,168]",
            (6, 2, 7, 48, 256, "q4_k", True),
        ),
        (
            "MUL_MAT_ID",
            "q8_0[32,48,6,1],f32[32,2,7,1]nb[4,256,512,3584],i32[2,7,1,1]",
            (6, 2, 7, 48, 32, "q8_0", False),
        ),
    ],
)
def test_operations_exported_from_a_model(op, sources, shape):
    text = f"{op}(name=up-3,type=f32,ne=[48,7,1,1],op_params=[],sources={sources}): 10 runs - 4.50 us/run"
    assert values(text, SHAPE) == [(op.lower(), *shape, 4.5)]


@pytest.mark.parametrize("log", ["======== Repacked 7 tensors\n", "Computed blk.0 as 8 x 8\nand stored it\n"])
@pytest.mark.parametrize("top", [HEADER + row(), CSV])
def test_a_log_within_a_table_is_no_heading(top, log):
    text = f"after:\n{BANNER.format(0, 'A')}{top}{log}{top.splitlines()[-1]}\nOn my laptop:\n{top.splitlines()[-1]}"
    assert values(text, "table side banner") == [(1, "after", BANNER.format(0, "A").strip())] * 2 + [(2, None, None)]


def test_bars_in_a_command_are_no_cells():
    command = 'llama-bench -m a.gguf -ot "blk\\.(1|2|3|4|5|6|7|8)=CPU" -r 3 | tee log\n'
    assert values(TABLE + command + TABLE, "repeats") == [(None,), (None,), (3,), (3,)]


@pytest.mark.parametrize("text", EVERY.values(), ids=EVERY)
@pytest.mark.parametrize(
    "other",
    [
        "system_info: n_threads = 4 | AVX = 1 | AVX2 = 1 | FMA = 1 | F16C = 1 | NEON = 0 |",
        "| type | ppl |\n|-|-|\n| Q8_0 | 7.125 +/- 0.05 |",
        "| card | prompt | answer |\n|-|-|-|\n| A | 1.0 ± 0.1 | 2.0 ± 0.1 |",
        "| " + " | ".join("abcdefghij") + " |\n| " + " | ".join("0123456789") + " |",
        "card\tmemory\nA\t8 GB",
        "A,8,256,1.5,300",
        '{"port": 8080,\n "slots": [1, 2]}',
        '{"port": 8080, ...}',
        "It took 190.25 us/run, which is slow.",
        "MUL_MAT_ID(type_a=q4_0, and so on) is the slow one",
        f"{CASE}OK",
        f"{CASE}5000 runs - 20",
        "ADD: 4 x 2 us = 8",
        "ADD: 64 x 250.5 ms",
        '"backend_name","op_name","op_params"',
    ],
)
def test_what_is_not_recognized_is_passed_over_with_its_line(text, other):
    kept = ["tool", "line", "tokens_per_s", "time_us"]
    with pytest.warns(UserWarning, match=f"pasted text: passed over line {text.count(chr(10)) + 3}: "):
        frame = read_bench(f"{text}\n\n{other}\n\n{text}")
    clean = read_bench(text + "\n" * (4 + other.count("\n")) + text)
    pd.testing.assert_frame_equal(frame.reindex(columns=kept), clean.reindex(columns=kept))


@pytest.mark.parametrize(
    "other", [row("warm-up"), row().replace("tiny 1B Q8_0", "Total"), "info: a = 1 | 2 | 3 | 4 | 5 | 6 |\n"]
)
def test_a_table_goes_on_after_a_line_that_is_passed_over(other):
    with pytest.warns(UserWarning, match="passed over line 4: [^;]*$"):
        assert values(HEADER + row() + other + row("tg8"), "table test") == [(1, "pp512"), (1, "tg8")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace(',"99"', ""), r"line 2: 12 values.*line 1 .*13"),
        (CSV.replace("536870912", "536.870.912"), "line 2: model_size .* thousands separators"),
        (BATCHED[:-6], r"line 6: .*row.*cut short"),
        ("test\tt/s\ntg8\t80.1 ± 0.4\npp8\t12", r"line 3: .*no ±"),
        (CSV[:-3], r"line 2: .*row.*cut short"),
        (TABLE + "| tiny 1B Q8_0 | 512", "line 5: 2 values"),
        (TABLE + "\n" + row()[:-9], r"line 6: .*row.*cut short"),
        ("test\tmodel\tt/s\ntg8\tm\t1.5\t2.5", "line 2: 4 values"),
        (HEADER + row(speed="fast"), r"line 3: t/s .*a number"),
        (HEADER + row(speed="12.5 ±"), r"line 3: t/s .*a number"),
        (HEADER + row(speed="1,200 ± 7"), r"line 3: t/s .*'1,200'.*decimal comma.*thousands"),
        ("| test | t/s | t/s |\n| tg8 | 1 | 2 |", r"line 2: .*columns.*t/s.*same"),
        (JSON[: JSON.index('"n_gen"')], r"line 2: .*JSON.*cut short"),
        (json.dumps(RECORD | {"avg_ts": None}), r"line 1: avg_ts .*a number"),
        *((text, "pasted text: found no results") for text in (" \n", "hello\n", HEADER, "name,age\nAda,36")),
        ("log\n" + row(), r"no results.* line 2: .*known table"),
        (HEADER + row("warm-up"), r"no results.* line 3: .*no test"),
        ('"backend_name","op_name","op_params"\n"Vulkan0","ADD","type=f32"', r"line 1: .*timings.*CSV"),
    ],
)
def test_bad_input_is_refused_with_its_line(text, message):
    with pytest.raises(ValueError, match=message):
        read_bench(text)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "my bench.md").write_text(TABLE, "utf-8")
    assert len(read_bench("~/my bench.md")) == len(read_bench(Path("~/my bench.md"))) == 2


def test_bad_paths(tmp_path, monkeypatch):
    file = tmp_path / "bench.md"
    for missing in (file, str(file)):
        with pytest.raises(FileNotFoundError, match=r"bench\.md"):
            read_bench(missing)
    with pytest.raises(TypeError, match="path"):
        read_bench(b"bench.md")
    file.write_text(TABLE, "cp1252")
    with pytest.raises(ValueError, match=r"bench\.md: line 3: not UTF-8"):
        read_bench(file)
    monkeypatch.setattr(readers, "MAX_BYTES", 100)
    for source in (file, TABLE):
        with pytest.raises(ValueError, match="larger than"):
            read_bench(source)


def test_the_docs_name_every_fixed_column():
    page = (ROOT / "docs/reading-benchmarks.md").read_text("utf-8")
    assert [name for name in readers.columns.FIXED_COLUMNS if f"`{name}`" not in page] == []
