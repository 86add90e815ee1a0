"""Whole models: one record of llama-bench or llama-batched-bench, from a table or from JSON, becomes rows."""

import re
from collections.abc import Collection

from vklab.peers.readers.columns import COUNTS, FIXED, Row, count, number

TEST = re.compile(r"(?=pp|tg)(?:pp ?(\d+))?(?: ?\+ ?)?(?:tg ?(\d+))?(?: ?@ ?d(\d+))?", re.I)
PLUS_MINUS = r"(?:±|Â±|┬▒|\ufffd|\+/?-)"  # also as Windows consoles garble it
SIDES = "before|after|master|main|baseline|pr|patched"

_UNIT = re.compile(r"\b(?:t|tok|tokens)/s\b", re.I)
_DERIVED = re.compile(r"\b(diff|difference|delta|change|speed-?up|gain|ratio|std|stddev)\b|[%Δ]", re.I)
_SPEED = re.compile(rf"([^()]+?)(?: ?{PLUS_MINUS} ?([^()]+?))?(?: ?t/s)?(?: ?\((.*)\))?")
_SIZES = {"size": ("size_gib", {"GiB": 1, "MiB": 1024}), "params": ("params_billions", {"B": 1, "M": 1000})}

# The same field has a short name in Markdown and a long one in CSV and JSON.
_NAMES = {
    "model_type": "model", "backends": "backend", "gpu_info": "device", "gpu": "device", "ngl": "n_gpu_layers",
    "fa": "flash_attn", "threads": "n_threads", "sm": "split_mode", "nkvo": "no_kv_offload", "mmap": "use_mmap",
    "dio": "use_direct_io", "embd": "embeddings", "nopo": "no_op_offload", "noh": "no_host", "dev": "devices",
    "ts": "tensor_split", "ot": "tensor_buft_overrides", "fitt": "fit_target", "fitc": "fit_min_ctx",
    "pl": "b", "t_pp": "t_pp s", "speed_pp": "s_pp t/s", "t_tg": "t_tg s", "speed_tg": "s_tg t/s", "t": "t s",
    "speed": "s t/s",
}  # fmt: skip
_BATCHED = {
    "pp": "prompt_tokens", "tg": "generated_tokens", "b": "sequences", "n_kv": "kv_tokens", "t_pp s": "prompt_s",
    "s_pp t/s": "prompt_tokens_per_s", "t_tg s": "generation_s", "s_tg t/s": "generation_tokens_per_s",
    "t s": "total_s", "s t/s": "tokens_per_s",
}  # fmt: skip


def field_name(title: str) -> str:
    """A column's name in lower case. One of the reader's own names gets a prefix, unless it means the same."""
    name = _NAMES.get(title.lower(), title.lower())
    return f"input_{name}" if name in FIXED and name not in ("model", "backend", "test", "device", "side") else name


def tool_of(names: Collection[str]) -> str | None:
    """The tool that prints these fields."""
    if "op_name" in names and "op_params" in names:
        raise ValueError("test-backend-ops leaves the timings out of its CSV; run it without --output csv")
    if all(name in names for name in ("pp", "tg", "b")):
        return "llama-batched-bench"
    if "avg_ts" in names or ("test" in names and ("model" in names or any(map(_is_speed, names)))):
        return "llama-bench"
    return None


def read_record(titles: list[str], values: list[object]) -> list[Row]:
    names = [field_name(title) for title in titles]
    if twice := [title for title, name in zip(titles, names, strict=True) if names.count(name) > 1]:
        raise ValueError(f"the columns {twice} name the same thing; give each a name of its own")
    if not (tool := tool_of(names)):
        raise ValueError(f"neither llama-bench nor llama-batched-bench prints the fields {titles[:8]}")
    row: Row = {"tool": tool}
    for name, value in zip(names, values, strict=True):
        row[name] = int(value) if isinstance(value, bool) else None if value == "" else value
    if tool == "llama-batched-bench":
        return [_batched(row)]
    return [_full(row)] if "avg_ts" in row else _summary(row, dict(zip(names, titles, strict=True)))


def _is_speed(name: str) -> bool:
    return bool(_UNIT.search(name) or re.search(rf"\b({SIDES})\b", name)) and not _DERIVED.search(name)


def _batched(row: Row) -> Row:
    for field, name in _BATCHED.items():
        # With no tokens to time, the tool divides by zero.
        if field in row and (value := row.pop(field)) not in ("nan", "-nan", "-nan(ind)", "inf"):
            row[name] = (count if name in COUNTS.split() else number)(field, value)
    return row


def _test(prompt: int, generated: int, depth: int) -> Row:
    test = "+".join(f"{kind}{tokens}" for kind, tokens in (("pp", prompt), ("tg", generated)) if tokens)
    test += f" @ d{depth}" if depth else ""
    return {"test": test, "prompt_tokens": prompt, "generated_tokens": generated, "depth": depth}


def _full(row: Row) -> Row:
    """llama-bench's CSV and JSON."""
    row = {"n_depth": 0} | row
    row |= _test(*(count(name, row.pop(name, None)) for name in ("n_prompt", "n_gen", "n_depth")))
    row["tokens_per_s"] = number("avg_ts", row.pop("avg_ts"))
    for field, name, unit in (
        ("stddev_ts", "stddev_tokens_per_s", 1),
        ("model_size", "size_gib", 2**30),
        ("model_n_params", "params_billions", 1e9),
    ):
        if (value := row.pop(field, None)) is not None:
            row[name] = number(field, value) / unit
    if isinstance(samples := row.get("samples_ts", row.get("samples_ns")), list):
        row["repeats"] = len(samples)
    return row


def _summary(row: Row, titles: dict[str, str]) -> list[Row]:
    """llama-bench's table. Each column of speeds gives a row, and what its title adds to "t/s" is the row's side."""
    if not (test := TEST.fullmatch(str(row["test"]))):
        raise ValueError(f"test must be like pp512, tg128 or pp512+tg128 @ d1024, not {row['test']!r}")
    row |= _test(*(count("test", tokens) for tokens in test.groups("0")))
    for field, (name, units) in _SIZES.items():
        figure, _, unit = str(row.get(field)).rpartition(" ")
        if unit in units:
            row[name] = number(field, figure) / units[unit]
            del row[field]
    spread = [name for name in titles if re.search(rf"\d ?{PLUS_MINUS} ?\d", str(row.get(name)))]
    titled = [name for name in titles if _is_speed(name) and (_UNIT.search(name) or "t/s" not in titles)]
    speeds = [name for name in titles if name in titled or (name in spread and not _DERIVED.search(name))]
    if not speeds:
        raise ValueError("no column holds a speed; put t/s in the title of those that do")
    cells = {titles[name]: str(row.pop(name) or "") for name in speeds}
    return [row | _speed(title, cell) for title, cell in cells.items()]


def _speed(title: str, cell: str) -> Row:
    side = " ".join(re.sub(r"[][()]", " ", _UNIT.sub("", title)).split())
    side = side.lower() if re.fullmatch(SIDES, side, re.I) else side
    row: Row = {"side": side or None}
    if side and not re.search(r"\d", cell):  # someone wrote "OOM", or a dash
        return row | {"note": cell or "no result"}
    mean, deviation, row["note"] = match.groups() if (match := _SPEED.fullmatch(cell)) else (cell, None, None)
    return row | {"tokens_per_s": number(title, mean), "stddev_tokens_per_s": deviation and number(title, deviation)}
