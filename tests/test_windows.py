"""What Windows does otherwise, as far as another system can show it."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from vklab.arguments import split_words
from vklab.cli import doctor, main
from vklab.paths import find_program


@pytest.mark.slow
def test_the_package_calls_nothing_that_windows_lacks(tmp_path):
    command = [sys.executable, "-m", "mypy", "--platform=win32", f"--cache-dir={tmp_path}"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("separator", "line", "words"),
    [
        ("\\", r'--file C:\new\a.comp "D:\my files\#1.comp"', ["--file", r"C:\new\a.comp", r"D:\my files\#1.comp"]),
        ("/", r"my\ file 'a b' #1", ["my file", "a b", "#1"]),
    ],
)
def test_a_path_keeps_its_backslashes_where_they_divide_it(monkeypatch, separator, line, words):
    with monkeypatch.context() as patched:
        patched.setattr(os, "sep", separator)
        found = split_words(line)
    assert found == words


def test_output_to_a_file_or_pipe_is_utf_8_whatever_the_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr(doctor, "report_installation", lambda: print("✗ →", end="", flush=True))
    main(["doctor"])
    assert sys.stdout.buffer.getvalue() == "✗ →".encode()


def test_programs_are_found_in_a_conda_environment_that_is_not_activated(tmp_path, monkeypatch):
    (program := tmp_path / "Library" / "bin" / "compiler.exe").parent.mkdir(parents=True)
    program.touch(0o755)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert find_program("compiler.exe") == str(program)
