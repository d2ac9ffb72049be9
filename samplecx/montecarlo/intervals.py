"""The confidence interval for n* and n_stable, computed from the failure counts at every n."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from samplecx.montecarlo.counting import FailureCounts
from samplecx.stats.binomial import is_significantly_above, is_significantly_below

_NONMONOTONE_ALPHA = 0.01


@dataclass(frozen=True)
class SampleSizeInterval:
    """An interval that contains both n* and n_stable, with their point estimates. None means unbounded or unknown."""

    low: int = 1
    high: int | None = None
    n: int | None = None  # the first n at which the failure rate is at most delta
    n_stable: int | None = None  # the n from which the failure rate stays at most delta

    def with_lower_bound(self, low: int) -> SampleSizeInterval:
        return replace(self, low=low, n=self.n and max(self.n, low), n_stable=self.n_stable and max(self.n_stable, low))


def compute_failure_rates(counts: FailureCounts) -> np.ndarray:
    """Return the estimated failure probability in each bin of `counts`, at the nominal tolerance."""
    middle = len(counts.any_failure_count) // 2
    return (counts.any_failure_count[middle] + counts.all_failure_count[middle]) / (2 * counts.schedule.replications)


def find_n_after_last_bin(counts: FailureCounts, bin_mask: np.ndarray) -> int | None:
    """Return 1 + the largest n in the bins that `bin_mask` selects, or None if it selects the last bin."""
    return None if bin_mask[-1] else int(counts.schedule.bin_ends[bin_mask].max(initial=0)) + 1


def _classify_bins(counts: FailureCounts, delta: float, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the bins where every n has a failure rate significantly above, and below, `delta` at `alpha`."""

    def apply_test(test: Callable[..., np.ndarray], failures: np.ndarray) -> np.ndarray:
        # Many bins have equal counts, and sorting them is faster than testing each.
        distinct, bins = np.unique(failures + 1j * counts.schedule.replications, return_inverse=True)
        return test(distinct.real, distinct.imag, delta, alpha)[bins]

    is_failing = apply_test(is_significantly_above, counts.all_failure_count[-1])
    return is_failing, apply_test(is_significantly_below, counts.any_failure_count[0])


def compute_sample_size_interval(counts: FailureCounts, delta: float, alpha: float) -> SampleSizeInterval:
    """Return a distribution-free interval from `counts`. Each bound has error probability at most `alpha`.

    `low` can exceed n* only if the test at n* errs, and `high` can be below n_stable only if the test at
    n_stable − 1 errs. Both n are fixed, so no multiple-testing correction is needed.
    """
    is_above = compute_failure_rates(counts) > delta
    is_failing, is_passing = _classify_bins(counts, delta, alpha)
    return SampleSizeInterval(
        counts.schedule.max_n + 1 if is_failing.all() else int(counts.schedule.bin_starts[is_failing.argmin()]),
        find_n_after_last_bin(counts, ~is_passing),
        None if is_above.all() else int(counts.schedule.bin_starts[is_above.argmin()]),
        find_n_after_last_bin(counts, is_above),
    )


def find_nonmonotone_range(counts: FailureCounts, delta: float) -> tuple[int, int | None] | None:
    """Return the last range of n significantly above `delta` after a passing n. Its end is None at the horizon."""
    is_above = compute_failure_rates(counts) > delta
    if is_above[: np.flatnonzero(is_above).max(initial=0)].all():
        return None
    is_failing, is_passing = _classify_bins(counts, delta, _NONMONOTONE_ALPHA / len(is_above))  # Bonferroni
    passing_bins = np.flatnonzero(is_passing[: np.flatnonzero(is_failing).max(initial=0)])
    if not len(passing_bins):
        return None
    first_bin = passing_bins[-1] + is_above[passing_bins[-1] :].argmax()
    end = find_n_after_last_bin(counts, is_above)
    return int(counts.schedule.bin_starts[first_bin]), end and end - 1
