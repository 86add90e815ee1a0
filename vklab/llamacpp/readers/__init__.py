"""Read the output of llama.cpp's benchmarks, as people save and paste it. docs/reading-benchmarks.md has the rules."""

import os
import re
import textwrap
import warnings
from pathlib import Path

import pandas as pd

from vklab.files import FilePath
from vklab.llamacpp.readers.columns import TOOL_COLUMNS, to_frame
from vklab.llamacpp.readers.document import Document

MAX_BYTES = 64 << 20
_MOST_REASONS = 5  # further lines that were passed over are only listed


def read_bench(path: FilePath) -> pd.DataFrame:
    """Read llama-bench, llama-batched-bench, llama-sweep-bench, `test-backend-ops perf` or perf logger output.

    Args:
        path: A UTF-8 file, or the text itself. It may hold several tables, amid prose and logs. Tables and
            figures that are not recognized are passed over, with a warning that names their lines.

    Returns:
        One row a measurement. `tool`, `line`, `heading`, `side` and `device` say where it stood. Whole models have
        `tokens_per_s`; single operations have `time_us`. Where `op` is "mul_mat_id", its shape is `experts`, `top_k`,
        `tokens`, `rows`, `cols`, `weights` and `shared_input`. What the input does not say is left missing.

    Raises:
        ValueError: A table of a known kind is damaged, or there are no results. The message names the line.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path or pasted text, not {type(path).__name__}")
    file = _find_file(path)
    if file:
        source = str(file)
    elif "\n" in str(path):
        source = "pasted text"
    else:
        source = "path names no file, and as text"

    try:
        document = Document(_read_text(file) if file else _check_text(str(path)))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None

    passed_over = _list_reasons(document.passed_over)
    if not document.rows:
        raise ValueError(f"{source}: found no results of {', '.join(TOOL_COLUMNS)}. {passed_over}".strip())
    if passed_over:
        warnings.warn(f"{source}: passed over {passed_over}", stacklevel=2)
    return to_frame(document.rows)


def _find_file(path: FilePath) -> Path | None:
    """A string is a path if that file exists, or if it is one word and no JSON. Otherwise it is the text itself."""
    if not isinstance(path, str):
        return Path(os.path.expanduser(path))
    name = os.path.expanduser(path.strip())
    if os.path.exists(name) or re.fullmatch(r"[^\s{]+", path):
        return Path(name)
    return None


def _read_text(file: Path) -> str:
    _check_size(file.stat().st_size)
    try:
        return file.read_text("utf-8")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8; save the file as UTF-8, or paste its text") from None


def _check_text(text: str) -> str:
    _check_size(len(text))
    return text


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB; keep only the benchmark's output")


def _list_reasons(reasons: dict[int, str]) -> str:
    lines = list(reasons)
    parts = [f"line {line}: {reasons[line]}" for line in lines[:_MOST_REASONS]]
    if len(lines) > _MOST_REASONS:
        others = ", ".join(str(line) for line in lines[_MOST_REASONS:])
        parts.append(f"also lines {textwrap.shorten(others, 300)}")
    return "; ".join(parts)
