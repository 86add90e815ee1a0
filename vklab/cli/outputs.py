"""The files that commands write. None may replace an input, and an earlier file of the same name is kept."""

import argparse
import glob
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vklab.arguments import split_words
from vklab.files import check_path, check_writable, move_aside, replace_file
from vklab.gpu.shader import read_source
from vklab.paths import SHADERS

CHART_SUFFIXES = (".png", ".svg", ".pdf")
# No command reads such files from a folder, so results may lie beside a model or in a build.
_RESULT_SUFFIXES = (".csv", ".md", ".txt", *CHART_SUFFIXES)
_SPLIT_GGUF = re.compile(r"(.+)-\d+-of-\d+\.gguf", re.IGNORECASE)


def path(text: str) -> Path:
    """The type of every option that names a file or a folder."""
    return check_path("path", text)


def add_output(parser: argparse.ArgumentParser, name: str, **options: Any) -> None:
    """Add an argument that names a file to write. `check_outputs` takes all other arguments for inputs."""
    action = parser.add_argument(name, metavar="FILE", type=path, **options)
    parser.set_defaults(outputs=[*(parser.get_default("outputs") or []), action.dest])


def add_chart(parser: argparse.ArgumentParser) -> None:
    add_output(parser, "--chart", help=f"write a chart: {', '.join(CHART_SUFFIXES)}")


def check_outputs(arguments: argparse.Namespace) -> None:
    """Before any command starts: each output can be written, and is neither an input nor another output."""
    values = vars(arguments).copy()
    outputs = [values.pop(name) for name in values.pop("outputs", [])]
    chart = getattr(arguments, "chart", None)
    if chart and chart.suffix.lower() not in CHART_SUFFIXES:
        raise ValueError(f"--chart must end in one of {', '.join(CHART_SUFFIXES)}, not {chart.name!r}")
    written: list[Path] = []
    for output in filter(None, outputs):
        file = check_writable(output)
        if file in written:
            raise ValueError(f"{output} is named twice as an output")
        written.append(file)
        if file.exists() and any(_belongs_to(output, source) for source in _inputs(values)):
            raise ValueError(f"{output} is an input of this command, and would be replaced. Name another output.")


def _inputs(values: dict[str, Any]) -> Iterator[Path]:
    """Every existing file and folder that the arguments name, and the files that are read along with those."""
    yield SHADERS
    if values.get("shader"):
        yield from (Path(file) for file, _ in read_source("--shader", values["shader"]).files)
    words = split_words(values.get("llama_bench") or "")
    for value in values.values():
        items = value if isinstance(value, list) else [value]
        words += [os.fspath(item) for item in items if isinstance(item, str | Path)]
    for word in words:
        without_format = word.rpartition(":")[0]  # config.json:q4_k
        parts_of_a_build = re.split(r",\s*\w+=", word)  # build/bin,shaders=checkout
        for name in (word, without_format, *parts_of_a_build):
            if name and os.path.exists(path(name)):
                yield from _with_other_parts(path(name))


def _with_other_parts(file: Path) -> list[Path]:
    """Any part of a split GGUF file stands for all of them."""
    split = _SPLIT_GGUF.fullmatch(file.name)
    if not split:
        return [file]
    return [file, *file.parent.glob(f"{glob.escape(split[1])}-*-of-*{file.suffix}")]


def _belongs_to(output: Path, source: Path) -> bool:
    """Whether an existing output is the file `source`, or a file that may be read from the folder `source`."""
    if not source.is_dir():
        return source.exists() and output.samefile(source)
    if output.suffix.lower() in _RESULT_SUFFIXES and output.resolve().suffix.lower() in _RESULT_SUFFIXES:
        return False
    folders = (output.parent.resolve(), output.resolve().parent)  # they differ for a link, as in the hub's cache
    return any(folder.is_relative_to(source.resolve()) for folder in folders)


def keep_earlier(output: Path) -> None:
    kept = move_aside(output)
    if kept:
        print(f"The earlier {output.name} is kept as {kept}", file=sys.stderr)


def save_text(text: str, file: Path) -> None:
    keep_earlier(file)
    replace_file(file, text)


def save_chart(chart: Any, file: Path) -> None:
    keep_earlier(file)
    chart.save(file, format=file.suffix.lower().removeprefix("."), ppi=144)
