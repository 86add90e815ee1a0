"""A device's report is text to read, and a file of results to chart."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import vklab
from vklab.cli import main, make_parser, report

TINY = "--experts 4 --top-k 2 --d-model 64 --d-ff 64 --tokens 1 2 --variant naive --clock wall"


@pytest.mark.slow
def test_a_report_outlives_a_failure_and_is_a_file_of_results(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_commands", lambda *_: [["check", "--variant", "none"], ["bench", *TINY.split()]])
    (file := tmp_path / "my report.txt").write_text("earlier")
    assert main(["report", str(file)]) == 1
    text = file.read_text("utf-8")
    assert "$ vklab check --variant none\nvklab: " in text and "status 2" in text
    assert (tmp_path / "my report.old.txt").read_text() == "earlier"
    assert list(vklab.load_results(file)["status"]) == ["ok", "ok"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_report_that_is_ended_leaves_no_child_and_no_temporary_file(ending, tmp_path, monkeypatch):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    command = [sys.executable, "-m", "vklab", "report", str(tmp_path / "report.txt")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert "doctor" in process.stdout.readline()
        while not psutil.Process(process.pid).children():
            time.sleep(0.05)
        time.sleep(0.2)
        children = psutil.Process(process.pid).children()
        process.send_signal(ending)
        assert process.wait(60) == 128 + ending
    assert children and not any(child.is_running() for child in children)
    assert list(temporary.iterdir()) == []


def test_a_report_of_release_5204f78_opens_as_results():
    table = vklab.load_results(Path(__file__).with_name("data") / "5204f78-report.txt")
    assert list(table["engine"]) == ["vklab", "ggml", "vklab", "ggml"] and set(table["status"]) == {"ok"}
    assert list(table["tokens"]) == [1, 1, 2, 2]
    assert list(table["time_us"].round(1)) == [203.1, 559.2, 242.7, 829.6]  # as the report's text prints them
    assert table["build"][1].startswith("ggml 0.12.0")


def test_the_commands_of_a_report_exist():
    commands = report._commands("0")
    assert [words[0] for words in commands] == ["doctor", "check", "profile", "bench"]
    assert [make_parser().parse_args(words).device for words in commands] == [None, "0", "0", "0"]
