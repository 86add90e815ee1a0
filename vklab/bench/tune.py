"""Search the variants' tunables for one shape on this device, and store the winner for the plan."""

import random
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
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

Candidate = dict[str, Any]  # "variant", and "tunables" by stage, as in the tuning file
STAGES = ("gate_up", "down")
MARGIN = 0.02  # a challenger must win by this much, twice
_NOT_CLEARLY_FASTER = (
    f"its last time is lower, but it has not beaten the winner by {MARGIN:.0%} twice when timed beside it"
)
COLUMNS = ["tokens", "variant", *STAGES, "status", "time_us", "registers", "winner", "reason", "device"]


def _candidate(plan: Plan) -> Candidate:
    return {"variant": plan.variant, "tunables": {stage: dict(plan.kernels[stage].tunables) for stage in STAGES}}


def neighbours(
    candidate: Candidate, choices: Mapping[str, tuple[Any, ...]], changes: int, rng: random.Random
) -> Iterator[Candidate]:
    """Candidates in which one stage has moved so many of its tunables by a step."""
    for _ in range(200):
        stage = rng.choice(STAGES)
        tunables = dict(candidate["tunables"][stage])
        for name in rng.sample(list(choices), min(changes, len(choices))):
            place = choices[name].index(tunables[name]) + rng.choice([-1, 1] if changes == 1 else [-2, -1, 1, 2])
            tunables[name] = choices[name][place % len(choices[name])]
        yield candidate | {"tunables": candidate["tunables"] | {stage: tunables}}


class Search:
    """Hill climbing from the plan's choice. Each round times the best so far against new candidates, and is saved."""

    def __init__(self, bench: Bench, point: Point, quick: bool = False) -> None:
        self.quick = quick
        self.bench, self.point, self.capabilities = bench, point, bench.device.capabilities
        self.key = shape_key(point.spec, point.tokens, point.policy.variant)
        default = make_plan(point.spec, point.tokens, self.capabilities, point.policy)
        check_plan_fits(default, bench.device)
        start = find_winner(point.spec, point.tokens, bench.device, point.policy.variant)[0] or _candidate(default)
        self.best = {name: start[name] for name in ("variant", "tunables")}
        self.entry: dict[str, Any] = {"trials": []} | read_tuning(self.capabilities).get(self.key, {})

    def policy(self, candidate: Candidate) -> Policy:
        return policy_of(candidate, self.point.spec, self.point.policy)

    def plan(self, candidate: Candidate) -> Plan:
        return make_plan(self.point.spec, self.point.tokens, self.capabilities, self.policy(candidate))

    def _proposals(self) -> Iterator[Candidate]:
        """The other variants with their defaults, then ever longer steps away from the best."""
        for variant in [] if self.point.policy.variant else reversed(contenders()):
            with suppress(Unsupported):
                yield _candidate(self.plan({"variant": variant.name}))
        if self.quick:
            return
        choices = self.plan(self.best).down.variant.tunables
        for changes in (1, 2, 3):
            yield from neighbours(self.best, choices, changes, random.Random(len(self.entry["trials"])))

    def challengers(self, count: int) -> list[Candidate]:
        """Untried candidates that the device can run. An impossible tile never reaches the compiler."""
        known = [self.best, *(trial["candidate"] for trial in self.entry["trials"])]
        found: list[Candidate] = []
        for candidate in self._proposals():
            if len(found) == count:
                break
            if candidate not in known:
                known.append(candidate)
                with suppress(Unsupported):
                    self.plan(candidate)
                    found.append(candidate)
        return found

    def race(self, candidates: list[Candidate]) -> Candidate | None:
        """Check and time them beside the best so far. Returns the fastest that is right, if it is clearly faster."""
        field = [self.best, *candidates]
        points = [replace(self.point, policy=self.policy(each)) for each in field]
        rows = [row.columns() for row in self.bench.measure(points)]
        trials = [trial for trial in self.entry["trials"] if trial["candidate"] not in field]
        for candidate, row in zip(field, rows, strict=True):
            figures = {name: row.get(name) for name in ("status", "time_us", "registers", "reason")}
            trials.append({"candidate": candidate, "tokens": self.point.tokens, **figures})
        self.entry["trials"] = trials
        times = [row["time_us"] if row["status"] == "ok" else float("inf") for row in rows]
        return field[times.index(min(times))] if min(times) < (1 - MARGIN) * times[0] else None

    def round(self) -> bool:
        """False once nothing is left to try, or if nothing is right, as with a shader that does not compile."""
        candidates = self.challengers(2 if self.capabilities.on_cpu and not self.quick else 8)
        if (leader := self.race(candidates)) and self.race([leader]):
            self.best = leader
        self.entry.pop("winner", None)
        if any(trial["candidate"] == self.best and trial["status"] == "ok" for trial in self.entry["trials"]):
            self.entry["winner"] = self.best | {"tokens": self.point.tokens}
        write_tuning(self.capabilities, self.key, self.entry)
        return not self.quick and bool(candidates) and "winner" in self.entry

    def rows(self) -> Iterator[dict[str, Any]]:
        times = [trial["time_us"] for trial in self.entry["trials"] if trial["candidate"] == self.best]
        for trial in self.entry["trials"]:
            if trial["status"] == "ok" and times and trial["time_us"] < (times[0] or 0):
                trial = trial | {"reason": _NOT_CLEARLY_FASTER}
            candidate = trial["candidate"]
            tiles = {stage: describe_tunables(tunables) for stage, tunables in candidate["tunables"].items()}
            winner = candidate == self.best and trial["status"] == "ok"
            yield trial | tiles | {"variant": candidate["variant"], "winner": winner, "device": self.capabilities.label}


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

    The batches take turns until `budget_s` is spent; each gets at least one round. With `variant`, only its tunables
    are searched, and the winner serves only calls that name it. Calling again, also after an interrupt, goes on from
    where the search stood. Returns every trial so far, the winner first. One that was wrong has no time.

    `quick` calibrates the plan instead: one round, of the contenders with their default tunables.
    """
    end, device = time.monotonic() + check_float("budget_s", budget_s, above=0), device_of(spec, device)
    points = [point_of(spec, each, policy=Policy.of(variant)) for each in axis_values("tokens", tokens)]
    writable_tuning_path(device.capabilities)
    by_key = {shape_key(point.spec, point.tokens, point.policy.variant): point for point in points}
    with Bench(device, method_for(device.capabilities, "tune")) as bench:
        searches = [Search(bench, point, check_bool("quick", quick)) for point in by_key.values()]
        interrupted = False
        try:
            going = [search for search in searches if search.round()]
            while going and time.monotonic() < end:
                search = going.pop(0)
                going += [search] * search.round()
        except KeyboardInterrupt:
            interrupted = True
            warnings.warn("Interrupted. The finished rounds are stored, and the same call resumes.", stacklevel=2)
    table = pd.DataFrame([row for search in searches for row in search.rows()], columns=COLUMNS)
    table = table.astype({"time_us": "float64", "registers": "Int64", "winner": "bool"})
    table.attrs["interrupted"] = interrupted
    return table.sort_values(["tokens", "winner", "time_us"], ascending=[True, False, True], ignore_index=True)
