"""Search the variants' tunables for one shape on this device, and store the winner for the plan."""

import random
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

from vklab.arguments import check_float
from vklab.bench.bench import Bench
from vklab.bench.points import Method, Point
from vklab.bench.sweeps import axis_values
from vklab.errors import Unsupported
from vklab.gpu.device import DeviceChoice, open_device
from vklab.gpu.program import build_pipelines
from vklab.kernels.layer_steps import check_plan_fits, dry_steps
from vklab.kernels.plan import Plan, Policy, contenders, describe_tunables, make_plan
from vklab.kernels.tuned import read_tuning, shape_key, writable_tuning_path, write_tuning
from vklab.kernels.variants import VARIANTS
from vklab.moe.spec import MoESpec

Candidate = dict[str, Any]  # "variant", and "tunables" by stage, as in the tuning file
STAGES = ("gate_up", "down")
MARGIN = 0.02  # a challenger must win by this much, twice
COLUMNS = ["tokens", "variant", *STAGES, "status", "time_us", "registers", "winner", "reason", "device"]


def _candidate(plan: Plan) -> Candidate:
    return {"variant": plan.variant, "tunables": {stage: dict(plan.kernels[stage].tunables) for stage in STAGES}}


def neighbours(candidate: Candidate, changes: int, rng: random.Random) -> Iterator[Candidate]:
    """Candidates in which one stage has moved so many of its tunables by a step."""
    choices = VARIANTS[candidate["variant"]].tunables
    for _ in range(200):
        stage = rng.choice(STAGES)
        tunables = dict(candidate["tunables"][stage])
        for name in rng.sample(list(choices), min(changes, len(choices))):
            place = choices[name].index(tunables[name]) + rng.choice([-1, 1] if changes == 1 else [-2, -1, 1, 2])
            tunables[name] = choices[name][place % len(choices[name])]
        yield candidate | {"tunables": candidate["tunables"] | {stage: tunables}}


class Search:
    """A climb from the plan's own choice. Every round races the best so far against new candidates, and is stored."""

    def __init__(self, bench: Bench, point: Point) -> None:
        self.bench, self.point, self.capabilities = bench, point, bench.device.capabilities
        self.key = shape_key(point.spec, point.tokens, point.policy.variant)
        self.entry: dict[str, Any] = {"trials": []} | read_tuning(self.capabilities).get(self.key, {})
        self.default = make_plan(point.spec, point.tokens, self.capabilities, point.policy)
        check_plan_fits(self.default, bench.device)
        self.best = {name: self.entry.get("winner", _candidate(self.default))[name] for name in ("variant", "tunables")}

    def plan(self, candidate: Candidate) -> Plan:
        return make_plan(self.point.spec, self.point.tokens, self.capabilities, Policy(**candidate))

    def _proposals(self) -> Iterator[Candidate]:
        """Other variants as they come, then steps away from the best, ever longer."""
        keeps_f32 = self.point.spec.weights == "f32"
        for name in [] if self.point.policy.variant else contenders(self.capabilities):
            if not (keeps_f32 and VARIANTS[name].operands == "f16"):
                with suppress(Unsupported):
                    yield _candidate(self.plan({"variant": name}))
        for changes in (1, 2, 3):
            yield from neighbours(self.best, changes, random.Random(len(self.entry["trials"])))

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
        with suppress(Unsupported):  # a shader that does not compile gets its row below
            ours = [self.plan(each) for each in field if each["variant"] in contenders(self.capabilities)]
            build_pipelines(self.bench.device, [step for plan in ours for step in dry_steps(plan)])
        points = [Point(self.point.spec, self.point.tokens, policy=Policy(**each)) for each in field]
        rows = [result.row for result in self.bench.measure(points)]
        trials = [trial for trial in self.entry["trials"] if trial["candidate"] not in field]
        for candidate, row in zip(field, rows, strict=True):
            figures = {name: row.get(name) for name in ("status", "time_us", "registers", "reason")}
            trials.append({"candidate": candidate, "tokens": self.point.tokens, **figures})
        self.entry["trials"] = trials
        times = [row["time_us"] if row["status"] == "ok" else float("inf") for row in rows]
        return field[times.index(min(times))] if min(times) < (1 - MARGIN) * times[0] else None

    def round(self) -> bool:
        """False once nothing is left to try, or if nothing is right, as with a shader that does not compile."""
        candidates = self.challengers(2 if self.capabilities.kind == "cpu" else 8)
        if (leader := self.race(candidates)) and self.race([leader]):
            self.best = leader
        self.entry.pop("winner", None)
        if any(trial["candidate"] == self.best and trial["status"] == "ok" for trial in self.entry["trials"]):
            self.entry["winner"] = self.best | {"tokens": self.point.tokens}
        write_tuning(self.capabilities, self.key, self.entry)
        return bool(candidates) and "winner" in self.entry

    def rows(self) -> Iterator[dict[str, Any]]:
        for trial in self.entry["trials"]:
            candidate = trial["candidate"]
            tiles = {stage: describe_tunables(tunables) for stage, tunables in candidate["tunables"].items()}
            winner = candidate == self.best and trial["status"] == "ok"
            yield trial | tiles | {"variant": candidate["variant"], "winner": winner, "device": self.capabilities.label}


def tune(
    spec: MoESpec,
    tokens: int | Iterable[int] = 1,
    *,
    budget_s: float = 60,
    variant: str | None = None,
    device: DeviceChoice = None,
) -> pd.DataFrame:
    """Look for faster variants and tunables, and store the winners. From then on the plan uses them, and says so.

    The batches take turns until `budget_s` is spent; each gets at least one round. With `variant`, only its tunables
    are searched, and the winner serves only calls that name it. Calling again, also after an interrupt, goes on from
    where the search stood. Returns every trial so far, fastest first. One that was wrong has no time.
    """
    end, device = time.monotonic() + check_float("budget_s", budget_s, above=0), open_device(device)
    points = [Point(spec, each, policy=Policy(variant)) for each in axis_values("tokens", tokens)]
    writable_tuning_path(device.capabilities)
    by_key = {shape_key(spec, point.tokens, variant): point for point in points}
    brief: dict[str, Any] = {} if device.capabilities.kind == "cpu" else {"layers": 8, "submission_s": 0.05}
    method = Method.suited_to(device.capabilities, samples=6, warm_up_s=0.02, stages=False, floor=False, **brief)
    with Bench(device, method) as bench:
        searches = [Search(bench, point) for point in by_key.values()]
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
