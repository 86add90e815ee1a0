"""The curves of one layer: what has been measured, and what is worth measuring next."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from vklab.bench.limits import Limits
from vklab.bench.measure import Result
from vklab.bench.results import to_table
from vklab.bench.timing import with_floor
from vklab.kernels.names import VARIANTS
from vklab.ui.playground.settings import PEER, Settings

Job = tuple[str, int]  # a kernel and a batch


@dataclass(frozen=True)
class Survey:
    """It never changes, so one thread can draw it while another makes the next."""

    settings: Settings
    results: dict[Job, Result] = field(default_factory=dict)
    limits: Limits | None = None

    def moved_to(self, settings: Settings) -> "Survey":
        """Keep whatever still holds."""
        results = self.results if settings.same_curves(self.settings) else {}
        return Survey(settings, results, self.limits if settings.device is self.settings.device else None)

    def with_result(self, job: Job, result: Result) -> "Survey":
        return replace(self, results=self.results | {job: result})

    @property
    def kernels(self) -> list[str]:
        ours = [name for name, variant in VARIANTS.items() if variant.layout == "planes"]
        return [*ours, *self.settings.own_kernels, *[PEER] * self.settings.with_peer]

    @property
    def current_job(self) -> Job:
        return self.settings.plan.variant, self.settings.tokens

    @property
    def current(self) -> Result | None:
        return self.results.get(self.current_job)

    def last_batch(self, kernel: str) -> int | None:
        """Where a curve ends early: the next point would be over the budget, or this one is not a result."""
        for tokens in self.settings.budget.batches:
            result = self.results.get((kernel, tokens))
            if result and (result.row["status"] != "ok" or 2 * result.row["time_us"] > self.settings.budget.run_us):
                return tokens
        return None

    def jobs(self) -> list[Job]:
        """What is left, in order: the current point, its curve, its rivals, their curves, and last of all the peer."""
        chosen, batch = self.current_job
        budget, current = self.settings.budget, self.current
        cheap = current and 4 * current.row.get("time_us", budget.run_us) < budget.run_us
        rivals = [name for name in self.kernels if name not in (chosen, PEER)]
        wanted = [
            *[(chosen, tokens) for tokens in budget.batches],
            *[(name, batch) for name in rivals if cheap],
            *[(name, tokens) for name in self.kernels for tokens in budget.batches],
        ]
        ends = {name: self.last_batch(name) or budget.most_tokens for name in self.kernels}
        wanted = [self.current_job, *[(name, tokens) for name, tokens in wanted if tokens <= ends[name]]]
        return [job for job in dict.fromkeys(wanted) if job not in self.results]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows, each with its "kernel", and with its distance from the floor once the limits are known."""
        rows = [
            result.row | {"kernel": kernel} for (kernel, _), result in self.results.items() if kernel in self.kernels
        ]
        rows = [with_floor(row, self.limits) if self.limits and row["status"] == "ok" else row for row in rows]
        return to_table(rows) if rows else to_table([]).assign(kernel="")

    @property
    def cut_off(self) -> pd.DataFrame:
        """The last row of each curve that was too slow to go on."""
        table = self.table[self.table["status"] == "ok"]
        slow = [name for name in self.kernels if self.last_batch(name)]
        last = table[table["kernel"].isin(slow)].sort_values("tokens").drop_duplicates("kernel", keep="last")
        budget = self.settings.budget
        return last[(last["tokens"] < budget.most_tokens) & (2 * last["time_us"] > budget.run_us)]
