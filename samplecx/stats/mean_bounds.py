"""Confidence bounds on an expectation that account for unsampled tail values.

With probability 1 − alpha, a sample of N values contains every event of probability log(1/alpha) / N or more. Rarer
events can shift the expectation by that probability times their mean magnitude. Each bound is a Student's t bound plus
this correction for the corresponding tail. See docs/guarantees.md for the method.
"""

import math

import numpy as np
from numpy import ndarray
from scipy import special

from samplecx.stats.linalg import compute_norm
from samplecx.stats.models import DOMINANT_FRACTION
from samplecx.stats.moments import RunningMoments

_MIN_SAMPLE_SIZE = 16
_MIN_INDEX_COUNT, _MIN_BOUND_COUNT = 8, 64  # order statistics for an estimate of the tail index, and for a bound on it
_TIE_TOLERANCE = 1e-9
_MAX_RELATIVE_ROUNDING = 1e-8  # of a difference quotient


def compute_unsampled_probability(sample_size: int, alpha: float) -> float:
    """Return the probability above which an event occurs in `sample_size` draws, with confidence 1 − `alpha`."""
    return min(1.0, -math.log(alpha) / max(sample_size, 1))


@np.errstate(all="ignore")
def bound_tail_mean(values: ndarray, probability: float, alpha: float) -> float:
    """Return an upper bound on the mean of the upper tail of mass `probability` of the distribution of `values`.

    A Pareto tail is fitted to the k largest excesses over the lower quartile, with Hill's index at its upper
    confidence bound. The result is the minimum over k = 64, 128, ..., 2√N, and is infinite if each index may be 1 or
    more. It is at least the maximum of `values`.
    """
    size = len(values)
    if size < _MIN_SAMPLE_SIZE:
        return math.inf
    count = min(int(2 * math.sqrt(size)), size // 4)
    ordered = np.sort(values)
    origin = float(ordered[size // 4])
    excesses = ordered[: -count - 2 : -1] - origin
    excesses = excesses[excesses > _TIE_TOLERANCE * abs(origin)]
    if not len(excesses):  # the upper three quartiles are tied
        return origin
    logs, count = np.log(excesses), len(excesses) - 1
    if count < _MIN_INDEX_COUNT // 2:
        return math.inf
    counts = [k for power in range(count.bit_length()) if _MIN_INDEX_COUNT <= (k := 1 << power) < count] + [count]
    fit_count = sum(k >= min(_MIN_BOUND_COUNT, count) for k in counts)
    tail_mean, min_index = math.inf, 0.0
    for k in counts:
        spacings = logs[:k] - logs[k]
        min_index = max(min_index, float(spacings.mean()))  # a heavy component may contain only the few largest values
        if k >= min(_MIN_BOUND_COUNT, count):
            # Ties with the threshold would make a lattice distribution appear lighter-tailed.
            hill_index = float(spacings.sum()) / max(1, int(np.count_nonzero(spacings > _TIE_TOLERANCE)))
            index = max(min_index, hill_index * k / float(special.gammaincinv(k, alpha / fit_count)))
            if index < 1:
                quantile = max(float(excesses[0]), float(excesses[k]) * (k / size / probability) ** index)
                tail_mean = min(tail_mean, origin + quantile / (1 - index))
    return tail_mean


@np.errstate(all="ignore")
def compute_mean_lower_bound(
    values: ndarray, alpha: float, floor: float = -math.inf, outlier: float = math.inf
) -> float:
    """Return a lower confidence bound on the expectation of `values`, which may contain −∞ but no NaN.

    The upper tail needs no assumption: it is winsorized, which can only lower the expectation. Unsampled values lie
    at `floor`, the lower end of the support, if that is finite. Otherwise they follow the fitted lower tail, or lie
    at `outlier` if that is lower.
    """
    if not np.isfinite(values).all():
        return floor
    size, count = len(values), min(int(2 * math.sqrt(len(values))), len(values) // 4)
    probability = compute_unsampled_probability(size, alpha)
    unsampled = floor if floor > -math.inf else min(outlier, -bound_tail_mean(-values, probability, alpha))
    ordered = np.partition(values, size - count - 1)
    bulk = RunningMoments.from_columns(ordered[None, : size - count - 1])
    largest = np.sort(ordered[size - count - 1 :])[::-1]
    bound = floor
    for rank in (0, *(4**power for power in range(1, count.bit_length()) if 4**power <= count)):
        winsorized = bulk + RunningMoments.from_columns(np.minimum(largest, largest[rank])[None])
        center = float(winsorized.value[0])
        allowance = probability * max(0.0, center - unsampled)
        bound = max(bound, center - winsorized.compute_confidence_radius(2 * alpha) - allowance)
    return bound


@np.errstate(all="ignore")
def bound_unsampled_shift(
    mean: RunningMoments, sample: ndarray, alpha: float, direction: ndarray | None = None, outlier_size: float = 0.0
) -> float:
    """Return a bound on the shift from `mean` due to unsampled draws, along `direction` or, if None, any direction.

    The tail is fitted to the rows of `sample`, which may be fewer than the draws of `mean`. `outlier_size` is a
    distance from the mean that draws are known to reach.
    """
    deviations = sample - mean.value
    if direction is None:
        values = np.linalg.norm(deviations, axis=1)
    else:
        values = deviations @ (direction / (compute_norm(direction) or 1.0))
    probability = compute_unsampled_probability(mean.finite_count, alpha)
    is_rounding_noise = mean.max_distance <= _MAX_RELATIVE_ROUNDING * compute_norm(mean.value)
    tail_mean = 0.0 if is_rounding_noise else bound_tail_mean(values[np.isfinite(values)], probability, alpha)
    return probability * max(tail_mean, mean.max_distance, outlier_size)


def bound_distance(
    mean: RunningMoments, sample: ndarray, point: ndarray, alpha: float, outlier_size: float = 0.0
) -> tuple[float, float]:
    """Return confidence bounds, each with error probability `alpha`, on the expectation's distance from `point`.

    The lower bound depends only on the tail in the direction of `point`.
    """
    distance, radius = compute_norm(point - mean.value), mean.compute_confidence_radius(2 * alpha)
    inward = bound_unsampled_shift(mean, sample, alpha, point - mean.value, outlier_size)
    outward = bound_unsampled_shift(mean, sample, alpha, None, outlier_size)
    low = max(0.0, distance - radius - inward)
    if mean.max_distance * mean.max_distance > DOMINANT_FRACTION * mean.scatter and len(sample) >= 2 * _MIN_SAMPLE_SIZE:
        # One draw inflates the radius. Winsorize along a direction that is chosen on other draws.
        training, holdout = np.split(sample - point, [len(sample) // 4])
        direction = training.mean(axis=0)
        values = holdout @ (direction / (compute_norm(direction) or 1.0))
        low = max(low, compute_mean_lower_bound(values, alpha, outlier=distance - outlier_size))
    return low, distance + radius + outward


def are_draws_constant(mean: RunningMoments, rounding: float = 0.0) -> bool:
    """Return True if the draws summarized by `mean` differ by at most `rounding` plus the mean's rounding error."""
    return mean.max_distance <= rounding + 1e-12 * compute_norm(mean.value)
