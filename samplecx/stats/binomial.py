"""Exact binomial tests and Clopper-Pearson intervals, in which `alpha` is the error probability of one side."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special


def is_significantly_above(failures: np.ndarray, trials: np.ndarray, delta: float, alpha: float) -> np.ndarray:
    """Return True where Pr[Binomial(`trials`, `delta`) ≥ `failures`] ≤ `alpha`."""
    return (failures > 0) & (special.betainc(np.maximum(failures, 1e-9), trials - failures + 1, delta) <= alpha)


def is_significantly_below(failures: np.ndarray, trials: np.ndarray, delta: float, alpha: float) -> np.ndarray:
    """Return True where Pr[Binomial(`trials`, `delta`) ≤ `failures`] ≤ `alpha`."""
    successes = trials - failures
    return (successes > 0) & (1 - special.betainc(failures + 1, np.maximum(successes, 1e-9), delta) <= alpha)


def compute_min_replications(delta: float, alpha: float) -> float:
    """Return the number of trials at which zero failures are significantly below `delta`."""
    return math.log(alpha) / math.log1p(-delta)


def compute_clopper_pearson_interval(
    min_failures: int, max_failures: int, trials: int, alpha: float
) -> tuple[float, float]:
    """Return a confidence interval for a probability, given that `min_failures` to `max_failures` trials failed."""
    low = special.betaincinv(min_failures, trials - min_failures + 1, alpha) if min_failures else 0.0
    high = special.betainccinv(max_failures + 1, trials - max_failures, alpha) if max_failures < trials else 1.0
    return float(low), float(high)


def estimate_tail_quantile(
    largest_values: np.ndarray, sample_size: int, delta: float, alpha: float
) -> tuple[float, float | None, float]:
    """Return (low, estimate, high) for the 1 − `delta` quantile, from `largest_values` in descending order.

    The k-th largest value is a lower bound if k failures are significantly above `delta`, and likewise for `high`.
    """
    ranks, trials = np.arange(len(largest_values)), np.array(sample_size)
    low = largest_values[is_significantly_above(ranks + 1, trials, delta, alpha)].max(initial=0.0)
    high = largest_values[is_significantly_below(ranks, trials, delta, alpha)].min(initial=np.inf)
    rank = int(delta * sample_size)
    return float(low), float(largest_values[rank]) if rank else None, float(high)


def estimate_sample_quantile(values: np.ndarray, delta: float, alpha: float) -> tuple[float, float, float]:
    """Return (low, estimate, high) for the 1 − `delta` quantile. With too few `values`, the estimate is the maximum."""
    descending = np.sort(values)[::-1]
    low, estimate, high = estimate_tail_quantile(descending, len(values), delta, alpha)
    return low, float(descending[0]) if estimate is None else estimate, high


def run_sequential_test(
    count_failures: Callable[[range], tuple[int, int]], delta: float, alpha: float, max_trials: int
) -> bool | None:
    """Return whether the failure probability is at most `delta`, or None if inconclusive after `max_trials`.

    `count_failures(trials)` returns the minimum and maximum number of failures. Ville's inequality bounds each error.
    """

    def is_null_rejected(event_count: float, other_count: float, fractions: np.ndarray, odds: float) -> bool:
        log_e_values = special.xlog1py(event_count, fractions * odds) + special.xlog1py(other_count, -fractions)
        return special.logsumexp(log_e_values) - math.log(len(fractions)) >= math.log(1 / alpha)

    pass_fractions = 0.5 ** np.arange(4)
    fail_fractions = 0.5 / 4.0 ** np.arange(1 + max(0, int(math.log(4 / delta, 4))))
    total, failures = 0, np.zeros(2, np.int64)
    while (size := min(max(32, total // 4), max_trials - total)) > 0:
        min_failures, max_failures = failures = failures + count_failures(range(total, total + size))
        total += size
        if is_null_rejected(total - max_failures, max_failures, pass_fractions, delta / (1 - delta)):
            return True
        if is_null_rejected(min_failures, total - min_failures, fail_fractions, (1 - delta) / delta):
            return False
    return None
