"""Single operations: one line of `test-backend-ops perf` or of GGML_VK_PERF_LOGGER becomes a row."""

import re

from vklab.peers.readers.columns import Row, count, number

CASE = re.compile(r"(([A-Z][A-Z0-9_]*)\((\w+=.*?)\)):(?! ?\d+ x ) ?(.*)")
RUNS = re.compile(r"(\d+) runs - (\S+) us/run")
LOGGED = re.compile(r"([A-Z][A-Z0-9_]+\b.*): (\d+) x (\d.*)")

_PREFIXES = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_FIGURES = {
    "flops": r"(\S+) ([kKMGT])FLOP/run",
    "flops_per_s": r"([^\s(]+) ([kKMGT])FLOPS",
    "memory_kib": r"(\S+) ()kB/run",
    "gib_per_s": r"(\S+) ()GB/s",  # the tool divides by powers of 1024
}
_LOGGED_TIMES = re.compile(r"(\S+) us(?: = (\S+) us)?( \(\S+ GFLOPS/s\))?")
_LOGGED_NAME = re.compile(r"(?:([A-Z0-9_]+) (?=[A-Z][A-Z0-9_]+(?:[ (]|$)))?([A-Z0-9_]+)(?: ([a-z]\w*)(?= m=))?(.*)")


def read_case(name: str, op: str, arguments: str) -> Row:
    """What test-backend-ops prints before it runs a case. Here `n` is the tokens."""
    row: Row = {"tool": "test-backend-ops", "op": op.lower(), "name": name, "note": "no result"}
    given = dict(re.findall(r"\b(\w+)=(\w+)", arguments))
    if op in ("MUL_MAT", "MUL_MAT_ID", "MUL_MAT_ID_FUSION"):
        row |= _shape(given, experts="n_mats", top_k="n_used", tokens="n", rows="m", cols="k")
        row["weights"] = given.get("type_a", "").lower() or None
    if op in ("MUL_MAT_ID", "MUL_MAT_ID_FUSION"):
        row |= {"op": "mul_mat_id", "shared_input": {"0": False, "1": True}.get(given.get("b", ""))}
        if given.get("o", "1") != "1" or given.get("mul", "0") != "0":
            row["fusion"] = "mul_mat_id_fusion"
    return row


def read_runs(text: str) -> Row:
    """What test-backend-ops prints after it has run a case."""
    if text.lower().startswith("not supported"):
        return {"note": "not supported"}
    if not (runs := RUNS.match(text)):
        raise ValueError(f"expected 'N runs - T us/run', as `test-backend-ops perf` prints, not {text[:60]!r}")
    return {"runs": count("runs", runs[1]), "time_us": number("us/run", runs[2]), "note": None} | _figures(text)


def read_logged(name: str, runs: str, text: str) -> Row:
    """A line of the perf logger. For mul_mat_id, `n` is top_k and `batch` is the tokens."""
    if not (times := _LOGGED_TIMES.fullmatch(text)):
        raise ValueError(f"expected 'N x T us = TOTAL us', as GGML_VK_PERF_LOGGER prints, not {text[:60]!r}")
    row: Row = {"tool": "vk-perf-logger", "name": name, "runs": count("runs", runs), **_figures(text)}
    row |= {"time_us": number("us", times[1]), "total_us": times[2] and number("us", times[2])}
    if not (parts := _LOGGED_NAME.fullmatch(name)) or re.search(r", [A-Z][A-Z0-9_]+([ ,(]|$)", name):
        return row | {"op": "concurrent", "note": "several operations timed together"}
    fusion, op, weights, rest = (part and part.lower() for part in parts.groups())
    row |= {"op": op.removesuffix("_vec") if op.startswith("mul_mat") else op, "fusion": fusion, "weights": weights}
    given = dict(re.findall(r"\b(\w+)=(\w+)", rest))
    if row["op"] == "mul_mat":
        row |= _shape(given, tokens="n", rows="m", cols="k")
    elif row["op"] == "mul_mat_id":
        row |= _shape(given, experts="n_expert", rows="m", cols="k")
        if weights:  # builds too old to print the type print no batch either, and their n can be 1 for any top_k
            row |= _shape({"batch": "1"} | given, top_k="n", tokens="batch")
    return row


def _shape(given: dict[str, str], **keys: str) -> Row:
    return {name: count(key, given[key]) for name, key in keys.items() if key in given}


def _figures(text: str) -> Row:
    found = {name: re.search(rf"[ (]{pattern}", text) for name, pattern in _FIGURES.items()}
    return {name: number(name, match[1]) * _PREFIXES[match[2].upper()] for name, match in found.items() if match}
