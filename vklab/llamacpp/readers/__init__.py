"""Read the output of llama.cpp's benchmarks, as people save and paste it. docs/reading-benchmarks.md has the rules."""

import os
import re
import textwrap
import warnings
from pathlib import Path

import pandas as pd

from vklab.llamacpp.readers.columns import COLUMNS, to_frame
from vklab.llamacpp.readers.document import Document

MAX_BYTES = 64 << 20


def read_bench(path: str | os.PathLike[str]) -> pd.DataFrame:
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
    name = os.path.expanduser(path.strip() if isinstance(path, str) else path)
    is_file = not isinstance(path, str) or os.path.exists(name) or re.fullmatch(r"[^\s{]+", path)
    source = name if is_file else "pasted text" if "\n" in str(path) else "path names no file, and as text"
    try:
        if (os.path.getsize(name) if is_file else len(name)) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB; keep only the benchmark's output")
        document = Document(Path(name).read_text("utf-8") if is_file else str(path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}: line {line}: not UTF-8; save the file as UTF-8, or paste its text") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    reasons = [f"line {line}: {reason}" for line, reason in document.passed_over.items()]
    others = textwrap.shorten(", ".join(map(str, list(document.passed_over)[5:])), 300)
    listed = "; ".join(reasons[:5]) + (f"; also lines {others}" if others else "")
    if not document.rows:
        raise ValueError(f"{source}: found no results of {', '.join(COLUMNS)}. {listed}".strip())
    if listed:
        warnings.warn(f"{source}: passed over {listed}", stacklevel=2)
    return to_frame(document.rows)
