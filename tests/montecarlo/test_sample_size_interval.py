"""Table tests of the interval for n* on constructed failure counts."""

import numpy as np
import pytest
from scipy import stats

from samplecx.montecarlo.counting import FailureCounts, ReplicationSchedule
from samplecx.montecarlo.intervals import SampleSizeInterval, compute_sample_size_interval, find_nonmonotone_range
from samplecx.montecarlo.planning import limit_schedule

DELTA, ALPHA, REPLICATIONS = 0.05, 0.025, 1000
# With 1,000 replications, 65 or more failures are significantly above DELTA, and 36 or fewer are significantly below.
MIN_FAILING, MAX_PASSING = 65, 36


def create_counts(any_failures, all_failures=None, ends=None, replications=REPLICATIONS):
    """Return counts with one row of failures per tolerance. By default, each n from 1 on is one bin."""
    any_failures = np.atleast_2d(any_failures)
    all_failures = any_failures if all_failures is None else np.atleast_2d(all_failures)
    ends = np.arange(1, any_failures.shape[1] + 1) if ends is None else np.array(ends)
    return FailureCounts(
        ReplicationSchedule(ends, np.broadcast_to(replications, ends.shape)), any_failures, all_failures, np.zeros(0), 0
    )


def test_critical_counts_match_the_binomial_distribution():
    distribution = stats.binom(REPLICATIONS, DELTA)
    assert distribution.sf(MIN_FAILING - 1) <= ALPHA < distribution.sf(MIN_FAILING - 2)
    assert distribution.cdf(MAX_PASSING) <= ALPHA < distribution.cdf(MAX_PASSING + 1)


# counts, and the expected (low, high, n*, n_stable)
CASES = {
    "sharp crossing": (create_counts([500, 200, 10, 0]), (3, 3, 3, 3)),
    "gradual crossing": (create_counts([200, 60, 51, 45, 20, 5]), (2, 5, 4, 4)),
    "critical counts": (create_counts([MIN_FAILING, MIN_FAILING - 1, MAX_PASSING + 1, MAX_PASSING]), (2, 4, 3, 3)),
    "rate equal to delta": (create_counts([200, 50, 0]), (2, 3, 2, 2)),
    "every n passes": (create_counts([0, 0, 0]), (1, 1, 1, 1)),
    "every n fails": (create_counts([1000, 900, 800]), (4, None, None, None)),
    "undecided at the horizon": (create_counts([200, 100, 45]), (3, None, 3, 3)),
    "too few replications": (create_counts([0, 0, 0], replications=71), (1, None, 1, 1)),
    "minimum replications": (create_counts([0, 0, 0], replications=72), (1, 1, 1, 1)),
    "tapered replications": (create_counts([200, 10, 0], replications=[1000, 1000, 20]), (2, None, 2, 2)),
    "fails again": (create_counts([200, 0, 200, 200, 0]), (2, 5, 2, 5)),
    "fails again at the horizon": (create_counts([0, 0, 200]), (1, None, 1, None)),
    "wide bins": (create_counts([900, 300, 0], ends=[10, 20, 40]), (21, 21, 21, 21)),
    "crossing inside a bin": (create_counts([900, 300, 0], [800, 10, 0], ends=[10, 20, 40]), (11, 21, 21, 21)),
    "uncertain target": (create_counts([[900, 500, 200, 0], [500, 200, 0, 0], [200, 0, 0, 0]]), (2, 4, 3, 3)),
}


@pytest.mark.parametrize(("counts", "expected"), CASES.values(), ids=CASES)
def test_interval_has_the_expected_endpoints_and_estimates(counts, expected):
    assert compute_sample_size_interval(counts, DELTA, ALPHA) == SampleSizeInterval(*expected)


def test_error_probability_of_each_endpoint_is_at_most_alpha():
    # These are the least favourable rates: n* = 2 has a rate of DELTA, and n_stable - 1 = 3 is just above it.
    failures = np.random.default_rng(0).binomial(REPLICATIONS, [0.5, DELTA, DELTA + 1e-9, 0.0], (4000, 4))
    intervals = [compute_sample_size_interval(create_counts(row), DELTA, ALPHA) for row in failures]
    assert ALPHA / 2 < np.mean([interval.low > 2 for interval in intervals]) <= 1.2 * ALPHA
    assert ALPHA / 2 < np.mean([interval.high < 4 for interval in intervals]) <= 1.2 * ALPHA


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        ([500, 200, 0, 0], None),
        ([0, 0, 0], None),
        ([200, 0, 55, 0], None),
        ([200, 48, 200, 0], None),
        ([200, 0, 55, 200, 55, 0], (3, 5)),
        ([0, 200, 0, 200, 0], (4, 4)),
        ([0, 0, 200], (3, None)),
    ],
)
def test_nonmonotone_range_requires_a_significant_pass_and_a_later_failure(failures, expected):
    assert find_nonmonotone_range(create_counts(failures), DELTA) == expected


@pytest.mark.parametrize(
    ("max_draws", "expected"), [(1100, [100, 10]), (1099, [99, 10]), (200, [10, 10]), (39, [1, 1]), (19, [0, 0])]
)
def test_limit_schedule_maximises_the_replication_cap_within_max_draws(max_draws, expected):
    schedule = ReplicationSchedule(np.array([10, 20]), np.array([100, 10]))
    assert limit_schedule(schedule, max_draws).replications.tolist() == expected
