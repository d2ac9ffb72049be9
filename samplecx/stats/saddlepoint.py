"""Saddlepoint corrections to the Gaussian tail of a mean in one direction, from a sample's empirical cumulants."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from samplecx.stats.chisquare import compute_concentration_factor
from samplecx.stats.optimize import bisect_log_scale

_MAX_WEIGHT = 0.05  # of one draw in a tilted sample; above it, a few draws determine the tilt
_NEGLIGIBLE_RATE_RATIO = 1.5
_MAX_DIRECTION_ROWS = 50_000


@dataclass(frozen=True)
class _ExponentialTilt:
    """An exponential tilt: centered values weighted by exp(`slope` · value), so that their mean equals `distance`."""

    rate: float  # the mean of n values reaches that distance with probability about exp(−n · rate)
    slope: float
    standard_deviation: float
    weights: np.ndarray

    @staticmethod
    def from_values(values: np.ndarray, distance: float) -> _ExponentialTilt:
        maximum = float(values.max())
        if not distance < maximum * (1 - 1e-9):  # in the limit, the largest value has all the weight
            return _ExponentialTilt(math.inf, math.inf, 1.0, np.ones(1))
        low, high = 0.0, math.inf
        slope = min(distance / float(values.var()), 10 / maximum)
        for _ in range(60):  # Newton's method, safeguarded by bisection
            weights = np.exp(slope * (values - maximum))
            weights /= (total := weights.sum())
            mean = float(np.einsum("i,i", weights, values))  # multithreaded BLAS is slow on a loaded machine
            variance = max(float(np.einsum("i,i,i", weights, values, values)) - mean * mean, 1e-12)
            if abs(mean - distance) < 1e-4 * distance:
                break
            low, high = (slope, high) if mean < distance else (low, slope)
            proposal = slope + (distance - mean) / variance
            slope = proposal if low < proposal < min(high, 2 * slope) else min((low + high) / 2, 2 * slope)
        rate = slope * (distance - maximum) - math.log(total / len(values))
        return _ExponentialTilt(rate, slope, math.sqrt(variance), weights)

    @property
    def is_reliable(self) -> bool:
        return self.weights.max() <= _MAX_WEIGHT

    def compute_tail_probability(self, n: float) -> float:
        """Return Esscher's approximation of the probability that the mean of `n` values exceeds the tilted mean."""
        return math.exp(-n * self.rate) * special.erfcx(self.slope * self.standard_deviation * math.sqrt(n / 2)) / 2


def estimate_inflation_factor(
    values: np.ndarray, bias: float, radius: float, delta: float
) -> tuple[float, float] | None:
    """Return the ratio of the n at which Pr[|`bias` + mean| ≥ `radius`] = `delta` to that of a Gaussian.

    The second value is the ratio's relative standard error. Return None if `values` has too few extreme draws.
    """
    values = values - values.mean()
    if not (scale := float(values.std())):
        return None
    values, distances = values / scale, np.array([radius - bias, radius + bias]) / scale
    sides = [(x, _ExponentialTilt.from_values(x, float(d))) for x, d in zip((values, -values), distances, strict=True)]
    (values, main), (_, opposite) = sorted(sides, key=lambda side: side[1].rate)
    if not main.is_reliable or (not opposite.is_reliable and opposite.rate < _NEGLIGIBLE_RATE_RATIO * main.rate):
        return None
    tails = [tilt.compute_tail_probability for tilt in (main, opposite) if tilt.is_reliable]
    max_n = compute_concentration_factor(delta) / main.rate
    actual_n = bisect_log_scale(lambda n: sum(tail(n) for tail in tails) <= delta, max_n * 1e-12, max_n)
    max_n = compute_concentration_factor(delta) / distances.min() ** 2
    normal_n = bisect_log_scale(lambda n: special.ndtr(-distances * math.sqrt(n)).sum() <= delta, max_n * 1e-12, max_n)
    influence = len(values) * main.weights - main.slope * values  # of each draw on the rate
    return actual_n / normal_n, float(influence.std()) / math.sqrt(len(values)) / main.rate


def find_worst_direction(rows: np.ndarray, bias: np.ndarray, radius: float, candidates: np.ndarray) -> np.ndarray:
    """Return the unit vector along which the mean of `rows` plus `bias` is most likely to reach `radius`.

    The tilted mean is parallel to that vector, so each of `candidates` is refined by fixed-point iteration.
    """
    rows = rows[:_MAX_DIRECTION_ROWS] - rows[:_MAX_DIRECTION_ROWS].mean(axis=0)
    worst, min_rate = candidates[0], math.inf
    for direction in [*candidates, *-candidates]:
        for _ in range(4):
            distance = radius - float(bias @ direction)
            if not distance > 0 or not (tilt := _ExponentialTilt.from_values(rows @ direction, distance)).is_reliable:
                break
            if tilt.rate < min_rate:
                worst, min_rate = direction, tilt.rate
            direction = bias + tilt.weights @ rows
            direction = direction / np.linalg.norm(direction)
    return worst
