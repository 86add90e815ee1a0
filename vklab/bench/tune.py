"""Search the variants' tunables for one shape on this device, and store the winner for the plan."""

import random
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from vklab.arguments import check_bool, check_float
from vklab.bench.grid import axis_values, device_of, point_of
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.errors import Unsupported
from vklab.gpu.device import DeviceChoice
from vklab.kernels.layer import MoELayer
from vklab.kernels.layer_steps import check_plan_fits
from vklab.kernels.plan import Plan, Policy, contenders, describe_tunables, make_plan
from vklab.kernels.tuned import find_winner, policy_of
from vklab.kernels.tuning_file import read_tuning, shape_key, writable_tuning_path, write_tuning
from vklab.kernels.variant import ProductVariant
from vklab.moe.spec import MoESpec
from vklab.results.row import Row, Status
from vklab.results.ties import NOISY, uncertainty

# These two are as in the tuning file.
Candidate = dict[str, Any]  # "variant", and "tunables" by stage
TrialRecord = dict[str, Any]  # "candidate", "tokens", "status", "time_us", "registers" and "reason"

STAGES = ("gate_up", "down")
COLUMNS = ["tokens", "variant", *STAGES, "status", "time_us", "registers", "winner", "reason", "device"]
_NOT_CLEARLY_FASTER = "its last time is lower, but it has not beaten the winner twice, beyond a tie and noise"
_LEAST_GAIN = 0.02  # less than a tie elsewhere, since a winner must show it in two races
_DRAWS = 200  # of neighbours at one distance, before the search looks further


def tune(
    spec: MoESpec | MoELayer,
    tokens: int | Iterable[int] = 1,
    *,
    budget_s: float = 60,
    variant: str | ProductVariant | None = None,
    quick: bool = False,
    device: DeviceChoice = None,
) -> pd.DataFrame:
    """Look for faster variants and tunables, and store the winners. From then on the plan uses them, and says so.

    The plan's own pick stays, unless a candidate beats it twice in turns, by 2% and by more than the noise.
    Calling again, also after an interrupt, goes on from where the search stood.

    Args:
        spec: A spec gets random weights. A `MoELayer` is tuned on its own weights and with its own router.
        tokens: The size of the batch, or several. A winner serves all that round up to the same power of two.
        budget_s: The batches take turns until this is spent. Each gets at least one round.
        variant: Search only its tunables. The winner then serves only calls that name it.
        quick: Only calibrate the plan: one round, of the contenders with their default tunables.
        device: A `Device`, an index or part of a name. By default a layer's own, else the best GPU.

    Returns:
        A row for every trial so far, each batch's winner first. One that was wrong has no time.
    """
    end = time.monotonic() + check_float("budget_s", budget_s, above=0)
    check_bool("quick", quick)
    device = device_of(spec, device)
    policy = Policy.of(variant)
    points = [point_of(spec, each, policy=policy) for each in axis_values("tokens", tokens)]
    distinct = {shape_key(point.spec, point.tokens, policy.variant): point for point in points}.values()
    writable_tuning_path(device.capabilities)  # raises now if no winner could be stored

    # A user's shader may be fast because it skips work, which the floor shows.
    method = method_for(device.capabilities, "tune", floor=bool(policy.user_shaders))
    interrupted = False
    with Bench(device, method) as bench:
        searches = [Search(bench, point, quick) for point in distinct]
        try:
            _take_turns(searches, end)
        except KeyboardInterrupt:
            interrupted = True
            warnings.warn("Interrupted. The finished rounds are stored, and the same call resumes.", stacklevel=2)

    table = pd.DataFrame([row for search in searches for row in search.rows()], columns=COLUMNS)
    table = table.astype({"time_us": "float64", "registers": "Int64", "winner": "bool"})
    table.attrs["interrupted"] = interrupted
    return table.sort_values(["tokens", "winner", "time_us"], ascending=[True, False, True], ignore_index=True)


def _take_turns(searches: Sequence["Search"], end: float) -> None:
    unfinished = deque(search for search in searches if search.round())
    while unfinished and time.monotonic() < end:
        search = unfinished.popleft()
        if search.round():
            unfinished.append(search)


class Search:
    """Hill climbing from the plan's pick. Each round times that, the best so far and new candidates, and is saved."""

    def __init__(self, bench: Bench, point: Point, quick: bool = False) -> None:
        self._bench = bench
        self._point = point
        self._quick = quick
        self._capabilities = bench.device.capabilities
        self._key = shape_key(point.spec, point.tokens, point.policy.variant)

        default = make_plan(point.spec, point.tokens, self._capabilities, point.policy)
        check_plan_fits(default, bench.device)
        stored = find_winner(point.spec, point.tokens, bench.device, point.policy.variant).winner
        self._default = _candidate_of(default)
        start = stored or self._default
        self._best: Candidate = {"variant": start["variant"], "tunables": start["tunables"]}
        self._trials: list[TrialRecord] = read_tuning(self._capabilities).get(self._key, {}).get("trials", [])

    def round(self) -> bool:
        """False once nothing is left to try, or if nothing is right, as with a shader that does not compile."""
        count = 2 if self._capabilities.on_cpu and not self._quick else 8
        challengers = self._challengers(count)
        leader = self._race([*self._incumbents(), *challengers])
        # The second race has the other order, in case a place in the turns is favoured.
        if leader and self._race([leader, *self._incumbents()]) == leader:
            self._best = leader

        entry: dict[str, Any] = {"trials": self._trials}
        if self._winning_trial():
            entry["winner"] = self._best | {"tokens": self._point.tokens}
        write_tuning(self._capabilities, self._key, entry)
        return not self._quick and bool(challengers) and "winner" in entry

    def rows(self) -> Iterator[dict[str, Any]]:
        """For `tune`'s table."""
        winning = self._winning_trial()
        for trial in self._trials:
            candidate = trial["candidate"]
            row = trial | {stage: describe_tunables(tunables) for stage, tunables in candidate["tunables"].items()}
            row |= {"variant": candidate["variant"], "winner": trial is winning, "device": self._capabilities.label}
            if winning and trial["status"] == Status.OK and trial["time_us"] < winning["time_us"]:
                row["reason"] = trial["reason"] or _NOT_CLEARLY_FASTER
            yield row

    def _winning_trial(self) -> TrialRecord | None:
        """That of the best candidate, if it was right."""
        for trial in self._trials:
            if trial["candidate"] == self._best and trial["status"] == Status.OK:
                return trial
        return None

    def _policy(self, candidate: Candidate) -> Policy:
        return policy_of(candidate, self._point.spec, self._point.policy)

    def _plan(self, candidate: Candidate) -> Plan:
        return make_plan(self._point.spec, self._point.tokens, self._capabilities, self._policy(candidate))

    def _proposals(self) -> Iterator[Candidate]:
        """The other variants with their defaults, then ever longer steps away from the best."""
        if not self._point.policy.variant:
            for variant in reversed(contenders()):
                with suppress(Unsupported):
                    yield _candidate_of(self._plan({"variant": variant.name}))
        if self._quick:
            return
        choices = self._plan(self._best).down.variant.tunables
        for changes in (1, 2, 3):
            rng = random.Random(len(self._trials))
            for _ in range(_DRAWS):
                yield _neighbour(self._best, choices, changes, rng)

    def _challengers(self, count: int) -> list[Candidate]:
        """Untried candidates that the device can run. An impossible tile never reaches the driver."""
        known = [*self._incumbents(), *(trial["candidate"] for trial in self._trials)]
        found: list[Candidate] = []
        for candidate in self._proposals():
            if candidate in known:
                continue
            known.append(candidate)
            with suppress(Unsupported):
                self._plan(candidate)
                found.append(candidate)
            if len(found) == count:
                break
        return found

    def _incumbents(self) -> list[Candidate]:
        """Those to beat. The plan's pick runs in every race, so that it can take its place back."""
        return _distinct([self._best, self._default])

    def _race(self, entrants: list[Candidate]) -> Candidate | None:
        """Check them, and time them in turns. Returns the fastest that beats the incumbents, if any does."""
        candidates = _distinct(entrants)
        rows = self._bench.measure([replace(self._point, policy=self._policy(each)) for each in candidates])
        earlier = [trial for trial in self._trials if trial["candidate"] not in candidates]
        self._trials = earlier + [self._trial(*pair) for pair in zip(candidates, rows, strict=True)]

        if not _can_be_ranked(rows[candidates.index(self._best)]):
            self._best = self._default
        incumbent_rows = [rows[candidates.index(each)] for each in self._incumbents()]
        ranked = [pair for pair in zip(candidates, rows, strict=True) if _can_be_ranked(pair[1])]
        for candidate, row in sorted(ranked, key=lambda pair: pair[1].time_us):
            if candidate != self._best and all(_beats(row, other) for other in incumbent_rows if other is not row):
                return candidate
        return None

    def _trial(self, candidate: Candidate, row: Row) -> TrialRecord:
        return {
            "candidate": candidate,
            "tokens": self._point.tokens,
            "status": row.status.value,
            "time_us": row.time_us if row.is_ok else None,
            "registers": row.registers,
            "reason": row.reason,
        }


def _can_be_ranked(row: Row) -> bool:
    return row.is_ok and not row.is_below_floor


def _beats(row: Row, other: Row) -> bool:
    """A right result beats a wrong one or a crash. It does not beat one that was merely not timed."""
    if not other.is_ok:
        return other.is_faulty
    uncertainties = [uncertainty(row), uncertainty(other)]
    gain = other.time_us / row.time_us - 1
    return max(uncertainties) <= NOISY and gain > max(_LEAST_GAIN, sum(uncertainties))


def _distinct(candidates: list[Candidate]) -> list[Candidate]:
    return [each for index, each in enumerate(candidates) if each not in candidates[:index]]


def _candidate_of(plan: Plan) -> Candidate:
    return {"variant": plan.variant, "tunables": {stage: dict(plan.kernels[stage].tunables) for stage in STAGES}}


def _neighbour(
    candidate: Candidate, choices: Mapping[str, tuple[Any, ...]], changes: int, rng: random.Random
) -> Candidate:
    """One stage moves so many of its tunables along their `choices`: a lone one by a step, several by up to two."""
    stage = rng.choice(STAGES)
    tunables = dict(candidate["tunables"][stage])
    steps = [-1, 1] if changes == 1 else [-2, -1, 1, 2]
    for name in rng.sample(list(choices), min(changes, len(choices))):
        place = choices[name].index(tunables[name]) + rng.choice(steps)
        tunables[name] = choices[name][place % len(choices[name])]
    return candidate | {"tunables": candidate["tunables"] | {stage: tunables}}
