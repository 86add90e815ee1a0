"""Single operations: one line of `test-backend-ops perf` or of GGML_VK_PERF_LOGGER becomes a row."""

import re

from vklab.llamacpp.readers.columns import SI_PREFIXES, Fields, read_count, read_number

CASE = r"(?P<op>[A-Z][A-Z0-9_]*)\((?P<arguments>\w+=.*?)\)"
RUNS = re.compile(r"(?P<runs>\d+) runs - (?P<time_us>\S+) us/run")

# After a case comes its timing, "not supported", a backend's log, or nothing.
_CASE_LINE = re.compile(rf"{CASE}: ?(?P<outcome>{RUNS.pattern}.*|(?i:not supported).*|\w+: .*|)")
# An operation exported from a model lists its tensors.
_SOURCES = re.compile(
    r"""sources=(?P<type>\w+)\[(?P<cols>\d+),(?P<rows>\d+),(?P<experts>\d+),\S*?  # the weights
    ,f\d+\[\d+,(?P<inputs>\d+),(?P<tokens>\d+),  # the input
    (?:\S*?,i32\[(?P<top_k>\d+),)?  # for mul_mat_id, the ids""",
    re.X,
)
_LOGGER_LINE = re.compile(
    r"""(?P<name>[A-Z][A-Z0-9_]+\b.*):\ (?P<runs>\d+)\ x\ (?P<time_us>\d\S*)\ us
    (?:\ =\ (?P<total_us>\S+)\ us)?
    (?P<rate>\ \(\S+\ GFLOPS/s\))?""",
    re.X,
)
_LOGGER_NAME = re.compile(
    r"""(?:(?P<fusion>[A-Z0-9_]+)\ (?=[A-Z][A-Z0-9_]+(?:[ (]|$)))?
    (?P<op>[A-Z0-9_]+)
    (?:\ (?P<weights>[a-z]\w*)(?=\ m=))?
    (?P<shape>.*)""",
    re.X,
)
_SEVERAL_OPERATIONS = re.compile(r", [A-Z][A-Z0-9_]+([ ,(]|$)")
# Each has a number, and an SI prefix or none.
_FIGURES = {
    "flops": r"(\S+) ([kKMGT])FLOP/run",
    "flops_per_s": r"([^\s(]+) ([kKMGT])FLOPS",
    "memory_kib": r"(\S+) ()kB/run",
    "gib_per_s": r"(\S+) ()GB/s",  # the tool divides by powers of 1024
}


def read_operation(line: str) -> Fields | None:
    """A backend's log can push a case's timing to a later line. Until then, the case has "no result"."""
    logged = _LOGGER_LINE.fullmatch(line)
    if logged:
        return _read_logged_times(logged) | _read_logged_name(logged["name"])
    case = _CASE_LINE.fullmatch(line)
    if not case:
        return None
    row = read_case(case["op"], case["arguments"])
    timing = RUNS.match(case["outcome"])
    if timing:
        return row | read_runs(timing)
    is_unsupported = case["outcome"].lower().startswith("not supported")
    return row | {"note": "not supported" if is_unsupported else "no result"}


def read_case(op: str, arguments: str) -> Fields:
    """A case of test-backend-ops. Here `n` is the tokens."""
    row: Fields = {"tool": "test-backend-ops", "op": op.lower(), "name": f"{op}({arguments})"}
    if op not in ("MUL_MAT", "MUL_MAT_ID", "MUL_MAT_ID_FUSION"):
        return row
    given = _read_arguments(arguments) | _arguments_of_sources(arguments)
    row |= _read_counts(given, experts="n_mats", top_k="n_used", tokens="n", rows="m", cols="k")
    row["weights"] = given.get("type_a", "").lower() or None
    if op != "MUL_MAT":
        row["op"] = "mul_mat_id"
        row["shared_input"] = {"0": False, "1": True}.get(given.get("b", ""))
        has_several_outputs = given.get("o", "1") != "1"
        has_a_multiply = given.get("mul", "0") != "0"
        if has_several_outputs or has_a_multiply:
            row["fusion"] = "mul_mat_id_fusion"
    return row


def read_runs(timing: re.Match[str]) -> Fields:
    """The figures of a case, from a match of `RUNS`."""
    times = {"runs": read_count("runs", timing["runs"]), "time_us": read_number("us/run", timing["time_us"])}
    return times | {"note": None} | _read_figures(timing.string)


def _arguments_of_sources(arguments: str) -> dict[str, str]:
    """The shape of an exported operation, under the names that other cases use."""
    sources = _SOURCES.search(arguments)
    if not sources:
        return {}
    matrix = {"type_a": sources["type"], "k": sources["cols"], "m": sources["rows"]}
    if not sources["top_k"]:
        return matrix | {"n": sources["inputs"]}
    shared_input = "1" if sources["inputs"] == "1" else "0"
    return matrix | {
        "n_mats": sources["experts"],
        "n_used": sources["top_k"],
        "n": sources["tokens"],
        "b": shared_input,
    }


def _read_logged_times(logged: re.Match[str]) -> Fields:
    return {
        "runs": read_count("runs", logged["runs"]),
        "time_us": read_number("us", logged["time_us"]),
        "total_us": read_number("us", logged["total_us"]) if logged["total_us"] else None,
        **_read_figures(logged["rate"] or ""),
    }


def _read_logged_name(name: str) -> Fields:
    row: Fields = {"tool": "vk-perf-logger", "name": name}
    match = _LOGGER_NAME.fullmatch(name)
    if not match or _SEVERAL_OPERATIONS.search(name):
        return row | {"op": "concurrent", "note": "several operations timed together"}
    parts = {key: part.lower() for key, part in match.groupdict().items() if part is not None}
    op = parts["op"]
    if op.startswith("mul_mat"):
        op = op.removesuffix("_vec")
    row |= {"op": op, "fusion": parts.get("fusion"), "weights": parts.get("weights")}
    given = _read_arguments(parts["shape"])
    if op == "mul_mat":
        row |= _read_counts(given, tokens="n", rows="m", cols="k")
    elif op == "mul_mat_id":
        row |= _read_counts(given, experts="n_expert", rows="m", cols="k")
        if row["weights"]:  # builds too old to print the type print no batch either, and their n can be 1 for any top_k
            row |= _read_logged_routing(given)
    return row


def _read_logged_routing(given: dict[str, str]) -> Fields:
    """For the perf logger's mul_mat_id, `n` is top_k and `batch` is the tokens."""
    routing = _read_counts({"batch": "1"} | given, top_k="n", tokens="batch")
    if "n_expert" not in given and routing.get("top_k") == routing["tokens"]:
        del routing["top_k"]  # some of the builds that print no n_expert print the tokens as n
    return routing


def _read_arguments(text: str) -> dict[str, str]:
    return dict(re.findall(r"\b(\w+)=(\w+)", text))


def _read_counts(given: dict[str, str], **key_of_column: str) -> Fields:
    return {column: read_count(key, given[key]) for column, key in key_of_column.items() if key in given}


def _read_figures(text: str) -> Fields:
    figures = {}
    for column, pattern in _FIGURES.items():
        match = re.search(rf"[ (]{pattern}", text)
        if match:
            number, prefix = match.groups()
            figures[column] = read_number(column, number) * SI_PREFIXES[prefix.lower()]
    return figures
