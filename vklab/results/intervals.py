"""A speed-up and its interval. docs/comparing.md gives the reasons."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.99  # that all of a table's intervals hold at once
MARGIN = 0.02  # a smaller difference can come from where a process happens to lie in memory
FASTER, SLOWER, WITHIN_NOISE = "faster", "slower", "within noise"

_WIDEST_LOG_RADIUS = 100  # so that exp() cannot overflow, however noisy the times are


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
