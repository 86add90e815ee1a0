"""What became of one point: a flat record with known fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from math import nan
from typing import Any, Self

import pandas as pd

FLOOR_MARGIN = 0.9  # a time counts as below the floor under this share of it, since the floor is measured too


class Status(StrEnum):
    OK = "ok"  # checked against float64, and timed
    WRONG = "wrong"  # it ran, and failed a check
    FAILED = "failed"  # it crashed, hung or did not compile
    UNSUPPORTED = "unsupported"  # the device or the engine cannot run it


FAULTY = (Status.WRONG, Status.FAILED)


@dataclass(frozen=True, kw_only=True)
class Row:
    """The fields are the columns of a table of results, which docs/measuring.md explains.

    What does not apply is "" for text, NaN for a float, and None for the rest. Only a row that is OK has times.
    """

    # The point.
    model: str = ""
    weights: str = ""
    experts: int | None = None
    top_k: int | None = None
    d_model: int | None = None
    d_ff: int | None = None
    tokens: int | None = None
    routing: str = ""
    op: str = ""
    engine: str = ""

    # What ran.
    variant: str = ""
    router: str = ""
    fuse_glu: bool | None = None
    tunables: str = ""
    subgroup_size: int | None = None
    subgroup_mode: str = ""
    dispatches: int | None = None
    barriers: int | None = None
    registers: int | None = None

    # The check. A row is never right by default.
    status: Status = Status.FAILED
    reason: str = ""
    error: float = nan
    tolerance: float = nan

    # The time for one layer, and what follows from it.
    time_us: float = nan
    median_us: float = nan
    best_us: float = nan
    spread: float = nan
    samples: int | None = None
    gpu_us: float = nan
    tokens_per_s: float = nan
    gb_per_s: float = nan
    tflop_per_s: float = nan
    active_experts: float = nan
    floor_us: float = nan
    over_floor: float = nan

    # The stages.
    logits_us: float = nan
    to_f16_us: float = nan
    top_k_us: float = nan
    gather_us: float = nan
    gate_up_us: float = nan
    glu_us: float = nan
    down_us: float = nan
    sum_us: float = nan
    mul_mat_id_us: float = nan

    # Where it comes from.
    method: str = ""
    device: str = ""
    driver: str = ""
    shader_hash: str = ""
    build: str = ""
    device_kind: str = ""
    timed_clock: str = ""
    timed_cache: str = ""

    # Further columns by name: swept settings such as `gating` or `seed`, and the user's own.
    extra: Mapping[str, Any] = field(default_factory=dict)

    # Details of a live measurement. They are no columns, and are not stored.
    profile: tuple[dict[str, Any], ...] = field(default=(), repr=False)  # each dispatch, if the method asks for it
    loads: tuple[int, ...] = field(default=(), repr=False)  # the slots that each expert got in the first layer
    phase_times: str = field(default="", repr=False)  # of compiling and running, for our kernels in a child process

    @classmethod
    def from_columns(cls, columns: Mapping[Any, Any] | pd.Series) -> Self:
        """From a row of a table of results. Empty cells keep their defaults."""
        return cls().with_columns({name: value for name, value in columns.items() if not _is_missing(value)})

    def with_columns(self, columns: Mapping[Any, Any]) -> Self:
        """A copy with these columns set. Those that are no fields go to `extra`."""
        known = {name: value for name, value in columns.items() if name in COLUMN_FIELDS}
        further = {name: value for name, value in columns.items() if name not in COLUMN_FIELDS}
        if "status" in known:
            known["status"] = Status(known["status"])
        return replace(self, **known, extra={**self.extra, **further})

    def columns(self) -> dict[str, Any]:
        """The columns that apply, as plain values for a table or for JSON."""
        values = {name: getattr(self, name) for name in COLUMN_FIELDS}
        applying = {name: value for name, value in values.items() if not _is_missing(value) and value != ""}
        return applying | {"status": self.status.value, "reason": self.reason} | dict(self.extra)

    def with_remark(self, remark: str) -> Self:
        """A copy with `remark` added to its reason."""
        if not self.reason:
            return replace(self, reason=remark)
        return replace(self, reason=f"{self.reason}; {remark}")

    @property
    def is_ok(self) -> bool:
        return self.status is Status.OK

    @property
    def is_faulty(self) -> bool:
        return self.status in FAULTY

    @property
    def is_below_floor(self) -> bool:
        """Whether its time is less than the device needs for the work. Such a time is never called faster.

        The floor counts reads from memory, so a warm cache may beat it.
        """
        return self.timed_cache != "warm" and self.over_floor < FLOOR_MARGIN


COLUMN_FIELDS = tuple(
    each.name for each in fields(Row) if each.name not in ("extra", "profile", "loads", "phase_times")
)


def _is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))
