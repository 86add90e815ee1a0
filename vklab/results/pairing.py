"""Which measurement of one side goes with which of the other. docs/comparing.md gives the rules."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vklab.results.intervals import WITHIN_NOISE, Noise, Speedup, paired_speedup, welch_speedup
from vklab.results.row import Status

ROLES = ("before", "after")
MISSING = "missing"  # the status of a measurement that has no figure, or is not there at all
UNCHECKED = "unchecked"  # the status of one that has a time, but whose result could not be checked


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One side of one row of a comparison, whether it was timed now, saved or pasted.

    Attributes:
        case: The columns that name the work: a layer's shape and batch, or a whole model's `model` and `test`.
        settings: What else was set, as text. A setting whose value is unknown is left out.
        details: Likewise, but what may follow from the rest, such as the kernel that a plan chose.
        line: Where it stands in a paste.
        status: A row's status, MISSING or UNCHECKED.
        error: Against float64.
        time_us: For one layer, or for one token of a whole model.
        round_times_us: Its time in each round, if the sides took turns.
        noise: Of `time_us`, if they did not. None if it is unknown.
        timing: The clock and the state of the cache. Times are compared only where this is the same.
        layout: How a peer held its weights, where it chooses the faster of several ways.
    """

    case: Mapping[str, Any]
    settings: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, str] = field(default_factory=dict)
    line: int | None = None

    status: str = Status.OK
    reason: str = ""
    error: float = math.nan

    time_us: float = math.nan
    round_times_us: Sequence[float] = ()
    noise: Noise | None = None
    timing: str = ""
    is_below_floor: bool = False

    variant: str = ""
    router: str = ""
    layout: str = ""
    device: str = ""
    driver: str = ""
    shader_hash: str = ""
    build: str = ""
    method: str = ""

    @property
    def is_whole_model(self) -> bool:
        return "test" in self.case

    def value_of(self, name: str) -> str | None:
        return self.settings.get(name, self.details.get(name))


class SavedSide(NamedTuple):
    """A side that was measured earlier."""

    name: str
    measurements: list[Measurement]


class Pair(NamedTuple):
    """One row of a comparison. `setting` is what tells it from other rows of its case, such as "n_ubatch=128"."""

    before: Measurement
    after: Measurement
    setting: str = ""


def speedup_of(before: Measurement, after: Measurement, rows: int) -> Speedup | None:
    """For two measurements with times, in a table of `rows` rows. None if their noise is unknown."""
    if before.round_times_us and after.round_times_us:
        return paired_speedup(before.round_times_us, after.round_times_us, rows)
    if before.noise and after.noise:
        return welch_speedup(before.time_us, after.time_us, before.noise, after.noise, rows)
    return None


def pair_up(before: Sequence[Measurement], after: Sequence[Measurement]) -> list[Pair]:
    """In the order of `before`, and then what only `after` has. A measurement without a partner gets a MISSING one.

    Raises:
        ValueError: No two measurements pair up, or a side has some that differ while nothing says why.
    """
    names = _names_to_pair_by(before, after)
    _check_repeats("before", before, names)
    _check_repeats("after", after, names)
    before_by_key = _by_key(before, names)
    after_by_key = _by_key(after, names)
    if before_by_key.keys().isdisjoint(after_by_key):
        raise ValueError(_why_none_pair(before, after, names))

    one_of_each = after_by_key | before_by_key
    shown_names = _telling_apart([list(one_of_each.values())], given=[], candidates=names)
    pairs = []
    for key in before_by_key | after_by_key:
        present = one_of_each[key]
        absent = Measurement(case=present.case, status=MISSING, reason="it has no such row")
        setting = describe_settings(present, shown_names)
        pairs.append(Pair(before_by_key.get(key, absent), after_by_key.get(key, absent), setting))
    return pairs


def describe_settings(measurement: Measurement, names: Iterable[str]) -> str:
    return " ".join(f"{name}={measurement.value_of(name)}" for name in names if measurement.value_of(name))


def _names_to_pair_by(before: Sequence[Measurement], after: Sequence[Measurement]) -> list[str]:
    """The settings and details that must be equal within a pair.

    A setting that has one value on each side is what is being compared, so it may differ. One that varies within a
    side must be equal if the other side has one of its values too. So must whatever else tells a side's rows apart.
    """
    settings = list(dict.fromkeys(name for each in (*before, *after) for name in each.settings))
    details = list(dict.fromkeys(name for each in (*before, *after) for name in each.details))
    swept = []
    for name in settings:
        before_values = _known_values(before, name)
        after_values = _known_values(after, name)
        varies = len(before_values) > 1 or len(after_values) > 1
        if varies and before_values & after_values:
            swept.append(name)
    needed = _telling_apart([before, after], given=swept, candidates=settings + details)
    return [name for name in settings + details if name in swept or name in needed]


def _known_values(side: Sequence[Measurement], name: str) -> set[str]:
    return {each.settings[name] for each in side if name in each.settings}


def _telling_apart(sides: Sequence[Sequence[Measurement]], given: list[str], candidates: list[str]) -> list[str]:
    """Each candidate that tells measurements of one side apart which `given` and the candidates before it do not."""

    def count_kinds(names: list[str]) -> int:
        return sum(len({_key(each, names) for each in side}) for side in sides)

    found: list[str] = []
    kinds = count_kinds(given)
    for name in candidates:
        kinds_with_it = count_kinds([*given, *found, name])
        if kinds_with_it > kinds:
            found.append(name)
            kinds = kinds_with_it
    return found


def _key(measurement: Measurement, names: list[str]) -> Hashable:
    return *measurement.case.values(), *(measurement.value_of(name) for name in names)


def _by_key(side: Sequence[Measurement], names: list[str]) -> dict[Hashable, Measurement]:
    """Repeats are numbered, so that they pair up in order."""
    repeats: Counter[Hashable] = Counter()
    by_key: dict[Hashable, Measurement] = {}
    for each in side:
        key = _key(each, names)
        by_key[key, repeats[key]] = each
        repeats[key] += 1
    return by_key


def _check_repeats(role: str, side: Sequence[Measurement], names: list[str]) -> None:
    """Measurements that nothing tells apart pass for repeats only if they agree, so that their order cannot matter."""
    groups = defaultdict(list)
    for each in side:
        groups[_key(each, names)].append(each)
    for alike in groups.values():
        if len(alike) > 1:
            _check_one_source(role, alike)
            if not _agree(alike):
                raise ValueError(_why_ambiguous(role, alike))


def _check_one_source(role: str, alike: list[Measurement]) -> None:
    for name in ("device", "driver", "shader_hash", "build"):
        if len({getattr(each, name) for each in alike} - {""}) > 1:
            raise ValueError(
                f"{role} has the same point with more than one {name}. Read it with vklab.load_results, keep the rows "
                f"of one {name}, and compare that table"
            )


def _agree(alike: list[Measurement]) -> bool:
    if len({each.status for each in alike}) > 1:
        return False
    if alike[0].status != Status.OK:
        return True
    fastest = min(alike, key=lambda each: each.time_us)
    slowest = max(alike, key=lambda each: each.time_us)
    if fastest.time_us == slowest.time_us:
        return True
    speedup = speedup_of(slowest, fastest, rows=1)
    return speedup is not None and speedup.verdict == WITHIN_NOISE


def _why_ambiguous(role: str, alike: list[Measurement]) -> str:
    case = ", ".join(f"{name}={value}" for name, value in alike[0].case.items() if value not in (None, ""))
    lines = ", ".join(str(each.line) for each in alike if each.line)
    if lines:
        where = f" on lines {textwrap.shorten(lines, 80)}"
        advice = "a column or a heading above each table"
    else:
        where = ""
        advice = "a column of text"
    return (
        f"{role} is ambiguous: it has {len(alike)} rows for {case}{where} whose results differ, and no setting tells "
        f"them apart. Keep one of them, or give both sides {advice} that says what differs"
    )


def _why_none_pair(before: Sequence[Measurement], after: Sequence[Measurement], names: list[str]) -> str:
    def list_values(side: Sequence[Measurement], name: str) -> str:
        values = dict.fromkeys(each.value_of(name) or "not given" for each in side)
        return textwrap.shorten(", ".join(values), 200)

    case_names = dict.fromkeys(name for each in (*before, *after) for name in each.case)
    message = f"before and after have no row in common; rows pair up by {', '.join([*case_names, *names])}"
    for name in names:
        message += f". In before, {name} is {list_values(before, name)}; in after, {list_values(after, name)}"
    return message
