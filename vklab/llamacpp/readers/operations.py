"""Single operations: one line of `test-backend-ops perf` or of GGML_VK_PERF_LOGGER becomes a row."""

import re

from vklab.llamacpp.readers.columns import PREFIXES, Row, count, number

CASE = r"([A-Z][A-Z0-9_]*)\((\w+=.*?)\)"
RUNS = re.compile(r"(\d+) runs - (\S+) us/run")

_LOGGED = re.compile(r"([A-Z][A-Z0-9_]+\b.*): (\d+) x (\d\S*) us(?: = (\S+) us)?( \(\S+ GFLOPS/s\))?")
_LOGGED_NAME = re.compile(r"(?:([A-Z0-9_]+) (?=[A-Z][A-Z0-9_]+(?:[ (]|$)))?([A-Z0-9_]+)(?: ([a-z]\w*)(?= m=))?(.*)")
# An operation exported from a model lists its tensors: the weights, the input and, for mul_mat_id, the ids.
_SOURCES = re.compile(r"sources=(\w+)\[(\d+),(\d+),(\d+),\S*?,f\d+\[\d+,(\d+),(\d+),(?:\S*?,i32\[(\d+),)?")
_FIGURES = {
    "flops": r"(\S+) ([kKMGT])FLOP/run",
    "flops_per_s": r"([^\s(]+) ([kKMGT])FLOPS",
    "memory_kib": r"(\S+) ()kB/run",
    "gib_per_s": r"(\S+) ()GB/s",  # the tool divides by powers of 1024
}


def read_line(line: str) -> Row | None:
    """A backend's log can push a case's result to a later line. Until then, the case has "no result"."""
    if logged := _LOGGED.fullmatch(line):
        row = {"runs": count("runs", logged[2]), "time_us": number("us", logged[3])} | _figures(logged[5] or "")
        return row | {"total_us": logged[4] and number("us", logged[4])} | _read_logged(logged[1])
    if case := re.fullmatch(rf"{CASE}: ?({RUNS.pattern}.*|(?i:not supported).*|\w+: .*|)", line):
        note = "not supported" if case[3].lower().startswith("not supported") else "no result"
        return read_case(case[1], case[2]) | (read_runs(case[3]) if case[4] else {"note": note})
    return None


def read_case(op: str, arguments: str) -> Row:
    """A case of test-backend-ops. Here `n` is the tokens."""
    row: Row = {"tool": "test-backend-ops", "op": op.lower(), "name": f"{op}({arguments})"}
    if op not in ("MUL_MAT", "MUL_MAT_ID", "MUL_MAT_ID_FUSION"):
        return row
    given = dict(re.findall(r"\b(\w+)=(\w+)", arguments))
    if sources := _SOURCES.search(arguments):
        given["type_a"], given["k"], given["m"], experts, given["n"], tokens, top_k = sources.groups()
        if top_k:
            given |= {"n_mats": experts, "n_used": top_k, "n": tokens, "b": "1" if given["n"] == "1" else "0"}
    row |= _shape(given, experts="n_mats", top_k="n_used", tokens="n", rows="m", cols="k")
    row["weights"] = given.get("type_a", "").lower() or None
    if op != "MUL_MAT":
        row |= {"op": "mul_mat_id", "shared_input": {"0": False, "1": True}.get(given.get("b", ""))}
        if given.get("o", "1") != "1" or given.get("mul", "0") != "0":
            row["fusion"] = "mul_mat_id_fusion"
    return row


def read_runs(text: str) -> Row:
    runs, time = RUNS.findall(text)[0]
    return {"runs": count("runs", runs), "time_us": number("us/run", time), "note": None} | _figures(text)


def _read_logged(name: str) -> Row:
    """For the perf logger's mul_mat_id, `n` is top_k and `batch` is the tokens."""
    row: Row = {"tool": "vk-perf-logger", "name": name}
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
    return {name: number(name, match[1]) * PREFIXES[match[2].lower()] for name, match in found.items() if match}
