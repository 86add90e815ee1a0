import subprocess
import sys
from pathlib import Path

import pytest

import vklab
from vklab.cli import main

RESULTS = Path(__file__).parents[1] / "results" / "data" / "results-v1.csv"


def run(*words):
    return main(["compare", *map(str, words)])


def test_a_file_against_itself_gives_a_table_and_a_chart(tmp_path, capsys):
    (tmp_path / "table.md").write_text("earlier")
    (tmp_path / "chart.svg").write_text("earlier")
    assert run(RESULTS, RESULTS, "--markdown", tmp_path / "table.md", "--chart", tmp_path / "chart.svg") == 0
    printed = capsys.readouterr().out
    assert "| NA top_k=2 | f16 | 1 | 615.2 | 615.2 | 1.00× |" in printed and "| inconclusive |" in printed
    assert (tmp_path / "table.md").read_text("utf-8") == printed
    assert all(words in (tmp_path / "chart.svg").read_text("utf-8") for words in ("inconclusive", "lavapipe"))
    assert [(tmp_path / name).read_text() for name in ("table.old.md", "chart.old.svg")] == ["earlier"] * 2


def test_without_a_chart_it_needs_neither_altair_nor_vulkan():
    code = """if True:
        import argparse, sys
        sys.modules.update(altair=None, ipywidgets=None, vulkan=None)
        from vklab.cli import compare
        compare.add_parser((parser := argparse.ArgumentParser()).add_subparsers())
        sys.exit((arguments := parser.parse_args()).run(arguments))"""
    assert b"within noise" in subprocess.check_output([sys.executable, "-c", code, "compare", RESULTS, RESULTS])


def test_a_wrong_side_sets_the_exit_code(tmp_path, capsys):
    vklab.save_results(vklab.load_results(RESULTS).assign(status="wrong"), tmp_path / "after.csv")
    assert run(RESULTS, tmp_path / "after.csv") == 1
    assert "**wrong**" in capsys.readouterr().out


def test_live_options_reach_the_comparison(monkeypatch):
    calls, outcome = [], vklab.compare(RESULTS, RESULTS)
    monkeypatch.setattr("vklab.cli.compare.compare", lambda *given, **named: calls.append((given, named)) or outcome)
    run("naive", "matvec", "--presets", "granite-1b", "--tokens", 1, 8, "--rounds", 4, "--device", "llvm")
    assert calls == [(("naive", "matvec", ["granite-1b"], [1, 8]), {"rounds": 4, "device": "llvm"})]


@pytest.mark.parametrize(("option", "name"), [("--chart", "chart.gif"), ("--chart", "no/chart.png")])
def test_a_bad_output_is_refused_first(tmp_path, capsys, option, name):
    assert run(RESULTS, RESULTS, option, tmp_path / name) == 2
    printed = capsys.readouterr()
    assert not printed.out and name in printed.err


@pytest.mark.parametrize(
    "words",
    [
        ["mine.csv", RESULTS],
        [RESULTS, "./mine.csv"],
        ["link.csv", RESULTS],
        ["ggml", "ggml", "--model", "mine.csv"],
        ["naive", "matvec", "--presets", "granite-1b", "mine.csv:q8_0"],
    ],
)
def test_no_input_is_replaced(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    Path("mine.csv").write_bytes(RESULTS.read_bytes())
    Path("link.csv").symlink_to("mine.csv")
    assert run(*words, "--markdown", "mine.csv") == 2
    assert "is an input" in capsys.readouterr().err and Path("mine.csv").read_bytes() == RESULTS.read_bytes()
