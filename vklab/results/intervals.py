"""A speed-up and its interval. docs/comparing.md gives the reasons."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

CONFIDENCE = 0.99  # that all of a table's intervals hold at once
MARGIN = 0.02  # a smaller difference can come from where a process happens to lie in memory
FASTER, SLOWER, WITHIN_NOISE = "faster", "slower", "within noise"

_WIDEST_LOG_RADIUS = 100  # keeps an interval that says nothing finite


class Speedup(NamedTuple):
    """The figures of one row of a comparison. Above 1, `after` is faster."""

    before_us: float
    after_us: float
    speedup: float
    speedup_low: float
    speedup_high: float

    @property
    def verdict(self) -> str:
        if self.speedup_low > 1 + MARGIN:
            return FASTER
        if self.speedup_high < 1 / (1 + MARGIN):
            return SLOWER
        return WITHIN_NOISE


class Noise(NamedTuple):
    """How well one time is known.

    Attributes:
        relative_error: Its standard error, as a share of it.
        degrees: The degrees of freedom of that figure. Infinite where it is assumed, not estimated from repeats.
    """

    relative_error: float
    degrees: float = math.inf


@cache
def student_quantile(coverage: float, degrees: float) -> float:
    """The t with P(|T| < t) = coverage. With t = √degrees · tan θ, the density of θ is cos θ ^ (degrees − 1)."""
    if math.isinf(degrees):
        return NormalDist().inv_cdf((1 + coverage) / 2)
    edges = np.linspace(0, np.pi / 2, 20_001)
    middles = (edges[1:] + edges[:-1]) / 2
    mass = np.cumsum(np.cos(middles) ** (degrees - 1))
    angle = np.interp(coverage, mass / mass[-1], edges[1:])
    return math.sqrt(degrees) * math.tan(angle)


def paired_speedup(before_us: Sequence[float], after_us: Sequence[float], rows: int) -> Speedup:
    """Student's interval, from one time for each round in which the sides took turns, in a table of `rows` rows.

    Consecutive samples are correlated, so only rounds count as independent.
    """
    before_logs = np.log(before_us)
    after_logs = np.log(after_us)
    rounds = len(before_us)
    standard_error = float(np.std(before_logs - after_logs, ddof=1)) / math.sqrt(rounds)
    return _with_interval(math.exp(before_logs.mean()), math.exp(after_logs.mean()), standard_error, rounds - 1, rows)


def welch_speedup(before_us: float, after_us: float, before_noise: Noise, after_noise: Noise, rows: int) -> Speedup:
    """Welch's interval, for sides that were timed apart, in a table of `rows` rows."""
    noises = (before_noise, after_noise)
    variance = sum(noise.relative_error**2 for noise in noises)
    satterthwaite = sum(noise.relative_error**4 / noise.degrees for noise in noises)
    degrees = math.inf
    if satterthwaite:
        degrees = math.floor(variance**2 / satterthwaite + 1e-9)  # so that 9.999… counts as 10
    return _with_interval(before_us, after_us, math.sqrt(variance), degrees, rows)


def _with_interval(before_us: float, after_us: float, log_error: float, degrees: float, rows: int) -> Speedup:
    coverage = 1 - (1 - CONFIDENCE) / rows  # Bonferroni's correction
    factor = math.exp(min(student_quantile(coverage, degrees) * log_error, _WIDEST_LOG_RADIUS))
    speedup = before_us / after_us
    return Speedup(before_us, after_us, speedup, speedup / factor, speedup * factor)


DRIFT = {"gpu": 0.02, "cpu": 0.1}  # assumed standard deviation of log(time) from one saved run to the next
TELLING = 0.1  # "within noise" is shown as "inconclusive" if the interval leaves room for a larger change than this
FIGURES = ["before_us", "after_us", "speedup", "speedup_low", "speedup_high"]

Row = Mapping[Any, Any]


def _coverage(rows: int) -> float:
    return 1 - (1 - CONFIDENCE) / rows


def _estimate(before_us: float, after_us: float, log_radius: float) -> dict[str, Any]:
    speedup = before_us / after_us
    low, high = speedup * math.exp(-log_radius), speedup * math.exp(log_radius)
    verdict = "faster" if low > 1 + MARGIN else "slower" if high < 1 / (1 + MARGIN) else "within noise"
    return dict(zip(FIGURES, (before_us, after_us, speedup, low, high), strict=True)) | {"verdict": verdict}


def paired_estimate(before_us: Sequence[float], after_us: Sequence[float], rows: int) -> dict[str, Any]:
    """From one time for each round. Consecutive samples are correlated, so only rounds count as independent."""
    logs = np.log([before_us, after_us])
    standard_error = np.std(logs[0] - logs[1], ddof=1) / math.sqrt(len(before_us))
    radius = student_quantile(_coverage(rows), len(before_us) - 1) * standard_error
    return _estimate(math.exp(logs[0].mean()), math.exp(logs[1].mean()), min(radius, 100))


def welch_estimate(
    before_us: float, after_us: float, spreads: Sequence[float], repeats: Sequence[int], rows: int
) -> dict[str, Any]:
    """From each side's mean, its standard deviation as a share of the mean, and its number of repeats."""
    counts = np.array(repeats)
    variances = np.square(spreads) / counts
    degrees = int(variances.sum() ** 2 / (variances**2 / (counts - 1)).sum() + 1e-9)
    return _estimate(
        before_us, after_us, min(student_quantile(_coverage(rows), degrees) * math.sqrt(variances.sum()), 100)
    )


def shown_verdict(row: Row) -> str:
    """The verdict to display. A wide interval is "inconclusive": it does not show that the sides are equal."""
    is_wide = row["speedup_high"] > 1 + TELLING or row["speedup_low"] < 1 / (1 + TELLING)
    return "inconclusive" if row["verdict"] == "within noise" and is_wide else row["verdict"]


def saved_estimate(before: Row, after: Row, rows: int) -> dict[str, Any]:
    """A saved run counts as one measurement, so more samples do not narrow its interval."""
    variance = 0.0
    for row in (before, after):
        variance += DRIFT["cpu" if row["device_kind"] == "cpu" else "gpu"] ** 2
        variance += np.nan_to_num(row["spread"] / 1.349) ** 2  # a normal's quartiles lie 1.349 deviations apart
    radius = NormalDist().inv_cdf((1 + _coverage(rows)) / 2) * math.sqrt(variance)
    return _estimate(before["time_us"], after["time_us"], min(radius, 100))
