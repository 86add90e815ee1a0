import argparse
import subprocess
import sys
from pathlib import Path

import pytest

import vklab
from vklab.cli import compare

RESULTS = Path(__file__).parents[1] / "bench" / "data" / "results-v1.csv"


def run(*words):
    parser = argparse.ArgumentParser()
    compare.add_parser(parser.add_subparsers())
    arguments = parser.parse_args(["compare", *map(str, words)])
    return arguments.run(arguments)


def test_a_file_against_itself_gives_a_table_and_a_chart(tmp_path, capsys):
    assert run(RESULTS, RESULTS, "--markdown", tmp_path / "table.md", "--chart", tmp_path / "chart.svg") == 0
    printed = capsys.readouterr().out
    assert "| NA top_k=2 | f16 | 1 | 615.2 | 615.2 | 1.00× |" in printed and "| inconclusive |" in printed
    assert (tmp_path / "table.md").read_text("utf-8") == printed
    assert all(words in (tmp_path / "chart.svg").read_text("utf-8") for words in ("inconclusive", "lavapipe"))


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
    monkeypatch.setattr(compare, "compare", lambda *given, **named: calls.append((given, named)) or outcome)
    run("naive", "matvec", "--presets", "granite-1b", "--tokens", 1, 8, "--rounds", 4, "--device", "llvm")
    assert calls == [(("naive", "matvec", ["granite-1b"], [1, 8]), {"rounds": 4, "device": "llvm"})]


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [("--chart", "chart.gif", "must end in"), ("--chart", "no/chart.png", "folder"), ("--markdown", "a.csv", "twice")],
)
def test_a_bad_output_is_refused_first(tmp_path, capsys, option, name, message):
    (tmp_path / "a.csv").write_bytes(RESULTS.read_bytes())
    with pytest.raises((ValueError, OSError), match=message):
        run(tmp_path / "a.csv", RESULTS, option, tmp_path / name)
    assert not capsys.readouterr().out and (tmp_path / "a.csv").read_bytes() == RESULTS.read_bytes()
