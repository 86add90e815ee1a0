"""Rows of results as the measurements of a comparison."""

import math
from typing import Any

import pandas as pd

from vklab.results.comparison import CASE_COLUMNS
from vklab.results.intervals import Noise
from vklab.results.pairing import Measurement
from vklab.results.row import Row, Status
from vklab.results.table import COLUMNS, FURTHER_SETTINGS, ggml_backends

# The assumed standard deviation of a time from one saved run to the next, as a share of it.
_GPU_DRIFT, _CPU_DRIFT = 0.02, 0.1
_DEVIATIONS_BETWEEN_QUARTILES = 1.349  # of a normal distribution


def saved_measurements(role: str, table: pd.DataFrame) -> list[Measurement]:
    """From a table of results, which messages call `role`."""
    unknown = set(table["status"]) - set(Status)
    if unknown:
        raise ValueError(f"{role} has a row whose status is {unknown.pop()!r}, not one of {', '.join(Status)}")
    if not table.loc[table["status"] == Status.OK, "time_us"].between(0, math.inf, "neither").all():
        raise ValueError(f'{role} has a row with the status "ok" whose time_us is not a positive number')
    if "point_id" in table:  # a resumed sweep tries a crash again, and the last try counts
        table = table[table["point_id"].isna() | ~table.duplicated("point_id", keep="last")]

    labels = _own_labels(table)
    measurements = []
    for record, backend in zip(table.to_dict("records"), ggml_backends(table), strict=True):
        row = Row.from_columns(record)
        details = _details(row, backend) | {name: row.extra.get(name) for name in labels}
        measurements.append(
            to_measurement(row, settings=_as_text(_settings(row)), details=_as_text(details), noise=_noise(row))
        )
    return measurements


def to_measurement(row: Row, **further: Any) -> Measurement:
    """What a row says by itself, with `further` fields of a measurement."""
    is_peer = _is_peer(row)
    return Measurement(
        case={name: getattr(row, name) for name in CASE_COLUMNS},
        status=row.status,
        reason=row.reason,
        error=row.error,
        time_us=row.time_us,
        timing=f"{row.timed_clock} clock, {row.timed_cache} cache",
        is_below_floor=row.is_below_floor,
        variant="" if is_peer else row.variant,
        router=row.router,
        layout=row.variant.partition(" (")[0] if is_peer else "",
        device=row.device,
        driver=row.driver,
        shader_hash="" if is_peer else row.shader_hash,
        build=row.build,
        method=row.method,
        **further,
    )


def _is_peer(row: Row) -> bool:
    """Another project's engine runs none of our shaders, and its `variant` is whatever it found fastest."""
    return row.engine not in ("", "vklab")


def _settings(row: Row) -> dict[str, Any]:
    return {name: row.extra.get(name, default) for name, default in FURTHER_SETTINGS.items()}


def _details(row: Row, backend: str) -> dict[str, Any]:
    return {
        "engine": row.engine,
        "backend": backend,
        "variant": "" if _is_peer(row) else row.variant,
        "router": row.router,
        "subgroup_size": row.subgroup_size,
        "fuse_glu": row.fuse_glu,
        "tunables": row.tunables,
        "clock": row.timed_clock,
        "cache": row.timed_cache,
    }


def _own_labels(table: pd.DataFrame) -> list[str]:
    """The user's columns that can name a run. Fractions, dates and durations differ from one run to the next."""
    own = [name for name in table.columns if name not in (*COLUMNS, *FURTHER_SETTINGS, "point_id")]
    return [name for name in own if table[name].dtype.kind not in "fMm"]


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    """A whole number reads the same from a column of integers and from one of floats."""
    texts = {}
    for name, value in values.items():
        if isinstance(value, float):
            texts[name] = str(value).removesuffix(".0")
        elif value is not None:
            texts[name] = str(value)
    return texts


def _noise(row: Row) -> Noise:
    """A saved run counts as one measurement, so more samples do not narrow its interval."""
    drift = _CPU_DRIFT if row.device_kind == "cpu" else _GPU_DRIFT
    deviation = 0 if math.isnan(row.spread) else row.spread / _DEVIATIONS_BETWEEN_QUARTILES
    return Noise(math.hypot(drift, deviation))
