"""One record, from a table or from JSON, becomes a row for each side that it has figures of."""

import re

from vklab.llamacpp.readers.columns import COLUMNS, FIXED, PREFIXES, Row, Unrecognized, count, number
from vklab.llamacpp.readers.operations import CASE, read_case

TEST = re.compile(r"(?=pp|tg)(?:pp ?(\d+))?(?: ?\+ ?)?(?:tg ?(\d+))?(?: ?@ ?(?:d|pp) ?(\d+))?", re.I)
PLUS_MINUS = r"(?:±|Â±|┬▒|\ufffd|\+/?-)"  # also as Windows consoles garble it
SIDES = r"\b(?:before|after|master|main|baseline|pr|patched)\b"

# The same field has a short name in Markdown and a long one in CSV and JSON.
_NAMES = {
    "model_type": "model", "backends": "backend", "gpu_info": "device", "gpu": "device", "ngl": "n_gpu_layers",
    "fa": "flash_attn", "threads": "n_threads", "sm": "split_mode", "nkvo": "no_kv_offload", "mmap": "use_mmap",
    "dio": "use_direct_io", "embd": "embeddings", "nopo": "no_op_offload", "noh": "no_host", "dev": "devices",
    "ts": "tensor_split", "ot": "tensor_buft_overrides", "fitt": "fit_target", "fitc": "fit_min_ctx", "pl": "b",
}  # fmt: skip
_BATCH = {"pp": "prompt_tokens", "tg": "generated_tokens", "b": "sequences", "n_kv": "kv_tokens"}
_SIZES: dict[str, tuple[str, dict[str, float]]] = {
    "size": ("size_gib", {"GiB": 1, "MiB": 1024}),
    "params": ("params_billions", {"B": 1, "M": 1e3}),
    "model_size": ("size_gib", {"": 2**30}),
    "model_n_params": ("params_billions", {"": 1e9}),
}
# What marks a column of figures. The rest of its title names a side.
_UNITS = {
    "prompt_tokens_per_s": r"\b(?:s_|speed_)pp\b(?: t/s)?|\bpp t/s",
    "generation_tokens_per_s": r"\b(?:s_|speed_)tg\b(?: t/s)?|\btg t/s",
    "prompt_s": r"\bt_pp\b(?: s\b)?",
    "generation_s": r"\bt_tg\b(?: s\b)?",
    "total_s": r"\bt s\b|^t$",
    "tokens_per_s": r"\b(?:s t|t|tok|tokens)/s(?:ec)?\b|^speed$|^avg_ts$",
    "stddev_tokens_per_s": "^stddev_ts$",
    "flops_per_s": r"\b([kmgt]?)flops\b",
    "time_us": r"\b[uµ]s\b(?:/run)?",
    "gib_per_s": r"(?:bandwidth \()?\bgb/s",
}
_DERIVED = r"\b(diff|difference|delta|change|speed-?up|gain|ratio|std|stddev)\b|[%Δ]|/s ?(/|per\b)"
_NO_SPEED = r"\b([mµun]?s|sec\w*|time|latency|ttf\w|m?w|watts?|power|j|energy|[kmg]i?b|v?ram|ppl|perplexity|kld)\b|°"
_FIGURE = re.compile(rf"([^()]+?)(?: ?{PLUS_MINUS} ?([^()]+?))?(?: ?t/s)?(?: ?\((.*)\))?")
_COUNTS_FLOPS = r"(MUL_MAT|FLASH_ATTN|CONV_\dD\()(?!.*sources=)"


def read_record(titles: list[str], values: list[object]) -> list[Row]:
    names = [_NAMES.get(title.lower(), title.lower()) for title in titles]
    names = [
        f"input_{name}" if name in set(FIXED) - {"model", "backend", "test", "device", "side"} else name
        for name in names
    ]
    row: Row = {
        name: int(value) if isinstance(value, bool) else None if value == "" else value
        for name, value in zip(names, values, strict=True)
    }
    row |= _identify(row)
    if twice := [title for title, name in zip(titles, names, strict=True) if names.count(name) > 1]:
        raise ValueError(f"the columns {twice} name the same thing; give each a name of its own")
    if not (sides := _take_figures(row, dict(zip(names, titles, strict=True)))):
        raise Unrecognized("no column's title has a unit such as t/s")
    if len(sides) > 1 and not any(sides.get("", {}).keys() & sides[side].keys() for side in sides if side):
        row |= sides.pop("", {})  # figures that the sides have in common
    return [row | figures | {"side": side or row.get("side")} for side, figures in sides.items()]


def _identify(row: Row) -> Row:
    """The tool, and what it measured. The fields that say so leave `row`."""
    if "pp" in row and "tg" in row and ("b" in row or "n_kv" in row):
        tool = "llama-batched-bench" if "b" in row else "llama-sweep-bench"
        return {"tool": tool} | {name: count(field, row.pop(field)) for field, name in _BATCH.items() if field in row}
    if "ggml op" in row and "op parameters" in row:
        return read_case(str(row.pop("ggml op")), str(row.pop("op parameters")))
    name = str(row.pop("test", None))
    if case := re.fullmatch(f"{CASE}:?", name):
        return read_case(*case.groups())
    if test := TEST.fullmatch(name):
        prompt, generated, depth = map(int, test.groups("0"))
    elif "avg_ts" in row:
        prompt, generated = (count(field, row.pop(field, None)) for field in ("n_prompt", "n_gen"))
        depth = count("n_depth", row.pop("n_depth", 0))
    else:
        raise Unrecognized("it names no test such as pp512 or tg128 @ d1024, and no operation")
    name = "+".join(f"{kind}{tokens}" for kind, tokens in (("pp", prompt), ("tg", generated)) if tokens)
    found: Row = {"tool": "llama-bench", "test": f"{name} @ d{depth}" if depth else name}
    for field, (column, units) in _SIZES.items():
        if row.get(field) and (unit := re.sub(r"^[\d .,'eE+]*", "", str(row[field]))) in units:
            found[column] = number(field, str(row.pop(field)).removesuffix(unit).strip()) / units[unit]
    if isinstance(samples := row.get("samples_ts", row.get("samples_ns")), list):
        found["repeats"] = len(samples)
    return found | {"prompt_tokens": prompt, "generated_tokens": generated, "depth": depth}


def _take_figures(row: Row, titles: dict[str, str]) -> dict[str, Row]:
    """The measurements of each side. Their columns leave `row`."""
    titles = {field: title for field, title in titles.items() if field in row and not re.search(_DERIVED, title, re.I)}
    marked = {
        field: (name, unit)
        for name in reversed(_UNITS)  # the first that matches wins
        for field, title in titles.items()
        if name in COLUMNS[row["tool"]].split() and (unit := re.search(_UNITS[name], title, re.I))
    }
    sides: dict[str, Row] = {}
    for field, title in titles.items():
        name, unit = marked.get(field, ("tokens_per_s", None))
        cell = "" if row[field] is None else str(row[field])
        hints = bool(re.search(SIDES, title, re.I)) + bool(re.search(rf"\d ?{PLUS_MINUS} ?[\d.,]+( ?\(| ?t/s|$)", cell))
        if not unit and (row["tool"] != "llama-bench" or hints <= bool(marked) or re.search(_NO_SPEED, title, re.I)):
            continue  # without a unit, a speed needs a side in its title or ± in its cell; beside t/s it needs both
        del row[field]
        side = " ".join(re.sub(r"[][()]", " ", title.replace(unit[0], "", 1) if unit else title).split())
        figures = sides.setdefault(side.lower() if re.fullmatch(SIDES, side, re.I) else side, {})
        mean, deviation, note = match.groups() if (match := _FIGURE.fullmatch(cell)) else (cell, None, None)
        if name == "flops_per_s" and not re.match(_COUNTS_FLOPS, row["name"]):
            figures["note"] = f"{cell}, perhaps in GB/s"  # compare-llama-bench.py puts both under one title
        elif re.fullmatch(r"-?(nan(\(ind\))?|inf)", cell) or (side and not re.search(r"\d", cell)):
            figures |= {name: None, "note": cell or "no result"}  # a division by zero, "OOM", or a dash
        else:
            figures[name] = number(title, mean) * PREFIXES[unit[1].lower() if unit and unit.re.groups else ""]
            figures |= {"note": note} if note else {}
            figures |= {"stddev_tokens_per_s": number(title, deviation)} if deviation and name == "tokens_per_s" else {}
    return sides
