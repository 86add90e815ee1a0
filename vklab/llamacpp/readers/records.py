"""One record, from a table or from JSON, becomes a row for each test and side that it has figures of."""

import re
from collections import Counter
from collections.abc import Sequence

from vklab.llamacpp.readers.columns import FIXED_COLUMNS, Fields, Unrecognized, read_count, read_number
from vklab.llamacpp.readers.figures import names_a_figure, take_figures
from vklab.llamacpp.readers.operations import CASE, read_case
from vklab.llamacpp.readers.words import LONG_NAMES, TEST, TokenCounts

_OUR_NAMES = {"model_type": "model", "backends": "backend", "gpu_info": "device", "gpu": "device", "pl": "b"}
_RESERVED = set(FIXED_COLUMNS) - {"model", "backend", "test", "device", "side"}  # these the input may fill itself
_BATCH_COLUMNS = {"pp": "prompt_tokens", "tg": "generated_tokens", "b": "sequences", "n_kv": "kv_tokens"}
# For each field of llama-bench's: our column, and what to divide by for each unit that the field may have.
_SIZES: dict[str, tuple[str, dict[str, float]]] = {
    "size": ("size_gib", {"GiB": 1, "MiB": 1024}),
    "params": ("params_billions", {"B": 1, "M": 1e3}),
    "model_size": ("size_gib", {"": 2**30}),
    "model_n_params": ("params_billions", {"": 1e9}),
}


def read_record(titles: Sequence[str], values: Sequence[object]) -> list[Fields]:
    has_a_test_column = "test" in (title.lower() for title in titles)
    if has_a_test_column or not any(TEST.search(title) for title in titles):
        return _read_one_test(titles, values)
    rows = []
    for cells in _split_by_test(titles, values):
        rows += _read_one_test([title for title, _ in cells], [value for _, value in cells], may_lack_figures=True)
    return rows


def _split_by_test(titles: Sequence[str], values: Sequence[object]) -> list[list[tuple[str, object]]]:
    """From a record with titles such as "pp512 (t/s)", make one for each test, as if that stood in a column."""
    shared: list[tuple[str, object]] = []
    by_test: dict[str, list[tuple[str, object]]] = {}
    for title, value in zip(titles, values, strict=True):
        test = TEST.search(title)
        if not test:
            shared.append((title, value))
            continue
        rest = title.replace(test[0], "", 1).strip(" -:,")
        if not names_a_figure(rest):  # it has no unit, so it is a speed
            rest = f"t/s {rest}".strip()
        by_test.setdefault(TokenCounts.from_match(test).name, []).append((rest, value))
    return [[*shared, ("test", test_name), *cells] for test_name, cells in by_test.items()]


def _read_one_test(titles: Sequence[str], values: Sequence[object], may_lack_figures: bool = False) -> list[Fields]:
    names = [_field_name(title) for title in titles]
    row = {name: _field_value(value) for name, value in zip(names, values, strict=True)}
    row |= _take_subject(row)

    uses = Counter(names)
    clashing = [title for title, name in zip(titles, names, strict=True) if uses[name] > 1]
    if clashing:
        raise ValueError(f"the columns {clashing} name the same thing; give each a name of its own")

    sides = take_figures(row, dict(zip(names, titles, strict=True)), may_lack_figures)
    if not sides:
        raise Unrecognized("no column's title has a unit such as t/s")
    if _has_common_figures(sides):
        row |= sides.pop("")
    return [row | figures | {"side": side or row.get("side")} for side, figures in sides.items()]


def _field_name(title: str) -> str:
    name = title.lower()
    name = _OUR_NAMES.get(name) or LONG_NAMES.get(name) or name
    return f"input_{name}" if name in _RESERVED else name


def _field_value(value: object) -> object:
    if isinstance(value, bool):
        return int(value)
    return None if value == "" else value


def _has_common_figures(sides: dict[str, Fields]) -> bool:
    """Figures without a side belong to all sides, unless a side has the same figure. Then they are one more side."""
    if "" not in sides or len(sides) == 1:
        return False
    return all(sides[""].keys().isdisjoint(figures) for side, figures in sides.items() if side)


def _take_subject(row: Fields) -> Fields:
    """Remove from `row` the fields that say what was measured. Returns the tool, and its columns for those."""
    if "pp" in row and "tg" in row and ("b" in row or "n_kv" in row):
        return _take_batch(row)
    if "ggml op" in row and "op parameters" in row:
        return read_case(str(row.pop("ggml op")), str(row.pop("op parameters")))
    name = str(row.pop("test", None))
    case = re.fullmatch(f"{CASE}:?", name)
    if case:
        return read_case(case["op"], case["arguments"])
    test = _take_test(name, row)
    subject: Fields = {"tool": "llama-bench", "test": test.name, "depth": test.depth}
    subject |= {"prompt_tokens": test.prompt, "generated_tokens": test.generated}
    samples = row.get("samples_ts", row.get("samples_ns"))
    if isinstance(samples, list):
        subject["repeats"] = len(samples)
    return subject | _take_sizes(row)


def _take_batch(row: Fields) -> Fields:
    subject: Fields = {"tool": "llama-batched-bench" if "b" in row else "llama-sweep-bench"}
    for name, column in _BATCH_COLUMNS.items():
        if name in row:
            subject[column] = read_count(name, row.pop(name))
    return subject


def _take_test(name: str, row: Fields) -> TokenCounts:
    """Markdown names the test. CSV and JSON give its three numbers."""
    match = TEST.fullmatch(name)
    if match:
        return TokenCounts.from_match(match)
    if "avg_ts" not in row:
        raise Unrecognized("it names no test such as pp512 or tg128 @ d1024, and no operation")
    return TokenCounts(
        prompt=read_count("n_prompt", row.pop("n_prompt", None)),
        generated=read_count("n_gen", row.pop("n_gen", None)),
        depth=read_count("n_depth", row.pop("n_depth", 0)),
    )


def _take_sizes(row: Fields) -> Fields:
    """A size in a unit that llama-bench does not print stays in `row`."""
    sizes = {}
    for name, (column, units) in _SIZES.items():
        if not row.get(name):
            continue
        text = str(row[name])
        unit = re.sub(r"^[\d .,'eE+]*", "", text)
        if unit in units:
            sizes[column] = read_number(name, text.removesuffix(unit).strip()) / units[unit]
            del row[name]
    return sizes
