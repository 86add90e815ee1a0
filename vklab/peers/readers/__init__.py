"""Read the output of llama.cpp's benchmarks, as people save and paste it. docs/reading-benchmarks.md has the rules."""

import os
import re
from pathlib import Path

import pandas as pd

from vklab.peers.readers.columns import to_frame
from vklab.peers.readers.document import Document

__all__ = ["read_bench"]

MAX_BYTES = 64 << 20


def read_bench(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read llama-bench, llama-batched-bench, `test-backend-ops perf` or GGML_VK_PERF_LOGGER output.

    Args:
        path: A UTF-8 file, or the text itself. It may hold several tables, amid prose and logs.

    Returns:
        One row a measurement. `tool`, `line`, `heading`, `side` and `device` say where it stood. Whole models have
        `tokens_per_s`; single operations have `time_us`. Where `op` is "mul_mat_id", its shape is `experts`, `top_k`,
        `tokens`, `rows`, `cols`, `weights` and `shared_input`. What the input does not say is left missing.

    Raises:
        ValueError: The input is ragged, cut short or foreign. The message names the line.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path or pasted text, not {type(path).__name__}")
    name = os.path.expanduser(path.strip() if isinstance(path, str) else path)
    is_file = not isinstance(path, str) or os.path.exists(name) or re.fullmatch(r"[^\s{]+", path)
    try:
        if (os.path.getsize(name) if is_file else len(name)) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB; keep only the benchmark's output")
        return to_frame(Document(Path(name).read_text("utf-8") if is_file else str(path)).read())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}: line {line}: not UTF-8; save the file as UTF-8, or paste its text") from None
    except ValueError as error:
        source = name if is_file else "pasted text" if "\n" in str(path) else "path names no file, and as text"
        raise ValueError(f"{source}: {error}") from None
