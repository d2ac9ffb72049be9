"""Results for an array of estimates apply to the population that its rows were drawn from."""

import bisect
import math

import numpy as np
import pytest
from scipy import stats
from support.assertions import is_covered

import samplecx as sx
from samplecx.errors import InputError
from samplecx.problems.samples.duplicates import select_independent_rows
from samplecx.stats.covariance import CenteredRows, CovarianceSummary


def compute_gaussian_sample_size(size, eps, delta=0.05):
    return math.ceil(stats.chi2.isf(delta, size) / eps**2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
def test_draws_are_uniform_over_rows(dtype):
    rows = np.arange(5 * 11, dtype=dtype).reshape(5, 11)
    distinct_rows, counts = np.unique(sx.draw(sx.from_samples(rows), 5000), axis=0, return_counts=True)
    assert (distinct_rows == rows).all()
    assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize(("rows", "size"), [(5000, 3), (60, 400)])
def test_sample_size_and_accuracy_intervals_cover_population_values(rows, size):
    samples = sx.from_samples(1 + np.random.default_rng(0).normal(size=(rows, size)))
    eps = math.sqrt(size / 100)
    for criterion in ({"eps": eps}, {"rel_eps": 0.1}, {"rel_eps": 0.1, "truth": np.ones(size)}):
        result = sx.sample_complexity(samples, **criterion)
        assert result.label == "conditional"
        assert is_covered(result.interval, compute_gaussian_sample_size(size, eps))
        assert result.interval.high < 2.5 * result.interval.low
    low, high = sx.accuracy(samples, n=50).interval
    assert low <= math.sqrt(stats.chi2.isf(0.05, size) / 50) <= high < 1.6 * low


def test_gradient_norm_excludes_sampling_noise_of_mean():
    """The noise scale is 2,000 with 200 rows, so their mean's squared norm is eleven times the gradient's."""
    rows = np.random.default_rng(0).normal(size=(200, 20_000)) + math.sqrt(1 / 2000)
    result = sx.sample_complexity(sx.from_samples(rows), rel_eps=3)
    assert is_covered(result.interval, compute_gaussian_sample_size(20_000, 3 * math.sqrt(10)))
    assert 1400 < result.noise_scale < 2900


@pytest.mark.parametrize(("shape", "shift"), [((1000, 10), 0.01), ((50, 2000), 0.0)])
@pytest.mark.parametrize("criterion", [{"rel_eps": 0.1}, {"cosine": 0.9}])
def test_relative_criterion_is_rejected_when_gradient_is_insignificant(shape, shift, criterion):
    with pytest.raises(InputError, match="more rows are needed"):
        sx.sample_complexity(sx.from_samples(np.random.default_rng(0).normal(size=shape) + shift), **criterion)


@pytest.mark.parametrize(("mean", "cosine"), [([0.2, 0, 0], 0.9), ([0.3, 0.1, 0], 0.999), ([0, 0.2, 0], 0.9)])
def test_cosine_interval_covers_population_value_for_anisotropic_noise(mean, cosine):
    stds, axis = np.array([1, 0.02, 0.02]), np.array(mean) / np.linalg.norm(mean)
    errors = np.random.default_rng(0).normal(size=(200_000, 3)) * stds

    def compute_failure_rate(n):
        means = mean + errors / math.sqrt(n)
        return np.mean(means @ axis < cosine * np.linalg.norm(means, axis=1))

    n = bisect.bisect(range(1, 9999), False, key=lambda n: compute_failure_rate(n) <= 0.05) + 1
    for seed in range(4):
        samples = sx.from_samples(mean + np.random.default_rng(seed).normal(size=(1000, 3)) * stds)
        result = sx.sample_complexity(samples, cosine=cosine, precision=0.2)
        low, high = sx.failure_probability(samples, n=n, cosine=cosine, precision=0.2).interval
        assert is_covered(result.interval, n, allow_open=True) and low <= compute_failure_rate(n) <= high
        assert result.interval.high or "more rows are needed" in str(result)


def test_cosine_result_is_independent_of_norm_of_truth():
    rows = [1, 0, 0] + np.random.default_rng(0).normal(size=(5000, 3)) * [2, 1, 1]
    results = [sx.sample_complexity(sx.from_samples(rows, truth=[x, 0, 0]), cosine=0.9) for x in (0.1, 1.15, 100)]
    errors = np.random.default_rng(1).normal(size=(10**6, 3)) * [2, 1, 1]
    n = np.quantile(np.hypot(*errors.T[1:]) * 0.9 / math.sqrt(0.19) - errors[:, 0], 0.95) ** 2
    assert len({result.interval for result in results}) == 1
    assert is_covered(results[0].interval, math.ceil(n)) and results[0].interval.high < 2 * results[0].interval.low
    assert sx.sample_complexity(sx.from_samples(rows), cosine=0.9, truth=[0, 7, 0]).label == "unreachable"


@pytest.mark.parametrize(("n", "delta"), [(1, 1e-3), (3, 1e-4)])
def test_intervals_from_a_small_sample_cover_extreme_quantiles(n, delta):
    samples, eps = sx.from_samples(np.random.default_rng(0).normal(size=50)), stats.norm.isf(delta / 2) / math.sqrt(n)
    low, high = sx.accuracy(samples, n=n, delta=delta).interval
    assert low <= eps <= (high or math.inf)
    assert sx.failure_probability(samples, n=n, eps=eps, max_draws=10**6).interval.high >= delta
    result = sx.sample_complexity(samples, eps=0.9 * eps, delta=delta, max_draws=10**7)
    assert is_covered(result.interval, compute_gaussian_sample_size(1, 0.9 * eps, delta), allow_open=True)


@pytest.mark.slow
def test_rel_eps_sweep_covers_sample_sizes_for_equivalent_eps():
    sweep = sx.sweep("linear", "mb", rel_eps=[0.01, 0.02], sigma=[0.1, 0.2], precision=0.1, budget=600)
    for row in sweep.rows:
        problem = sx.load("linear", sigma=row["sigma"])
        n = sx.sample_complexity(problem, eps=row["rel_eps"] * sx.true_gradient(problem).norm).n
        assert row["low"] <= n <= row["high"]
    assert sweep.exponents["rel_eps"].low <= -2 <= sweep.exponents["rel_eps"].high


def test_result_text_is_unchanged_after_save_and_load(tmp_path):
    result = sx.sample_complexity(sx.from_samples(1 + np.random.default_rng(0).normal(size=500)), rel_eps=0.3)
    assert str(sx.read_result(result.save(tmp_path))) == str(result)


def test_small_sample_of_identical_rows_returns_no_upper_bound():
    few, many = (sx.sample_complexity(sx.from_samples(np.zeros(rows)), eps=0.1) for rows in (10, 200))
    assert (few.interval, many.interval) == ((1, None), (1, 1))
    assert "more rows are needed" in str(few)


def test_array_above_copy_limit_returns_the_same_interval(monkeypatch):
    rows = 5 + np.random.default_rng(0).normal(size=(2000, 7))
    copied = sx.sample_complexity(sx.from_samples(rows), rel_eps=0.05)
    monkeypatch.setattr("samplecx.stats.covariance._MAX_COPIED_ELEMENTS", 0)
    assert sx.sample_complexity(sx.from_samples(rows), rel_eps=0.05).interval == copied.interval


def test_significant_difference_from_truth_counts_as_bias():
    samples = sx.from_samples(np.random.default_rng(0).normal(size=(4000, 2)), truth=[0.5, 0])
    assert sx.sample_complexity(samples, eps=0.2).label == "unreachable"
    n = next(n for n in range(1, 99) if stats.ncx2.sf(n * 0.8**2, 2, n * 0.25) <= 0.05)
    assert is_covered(sx.sample_complexity(samples, eps=0.8).interval, n)


def test_truth_passed_to_one_call_does_not_affect_later_calls():
    rows = np.random.default_rng(0).normal(size=(4000, 2))
    problem = sx.from_samples(rows)
    expected = sx.sample_complexity(sx.from_samples(rows, truth=[0.5, 0]), eps=0.8, precision=0.2)
    assert sx.sample_complexity(problem, eps=0.8, precision=0.2, truth=[0.5, 0]).interval == expected.interval
    assert sx.sample_complexity(problem, eps=0.8, precision=0.2).interval.high < expected.interval.low


@pytest.mark.parametrize("size", [1, 30, 300])
def test_norm_and_error_bounds_have_nominal_coverage(size):
    rng = np.random.default_rng(0)
    miss_count = 0
    for _ in range(100):
        problem = sx.from_samples(rng.normal(size=(40, size)) + 0.3)
        covariance = CovarianceSummary.from_rows(CenteredRows.from_problem(problem, None))
        low, _, high = covariance.estimate_mean_norm(np.linalg.norm(problem.mean), 0.05)
        centered = (problem.rows - problem.mean) / math.sqrt(39)
        resampled = np.quantile(np.linalg.norm(rng.normal(size=(2000, 40)) @ centered, axis=1), 0.95)
        min_ratio, max_ratio = covariance.bound_error_ratio(1e-3, 0.05, 0.05)
        miss_count += not low <= 0.3 * math.sqrt(size) <= high
        miss_count += not min_ratio <= math.sqrt(stats.chi2.isf(0.05, size)) / resampled <= max_ratio
    assert miss_count <= stats.binom.isf(1e-3, 200, 0.05)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 2], [np.nan, 1], [0, 0], [1, np.inf]], "row 1, 3 of"),
        (np.ma.masked_equal([1, 2, 3], 3), "row 2 of"),
        ([[1.0, 2.0]], "at least 2 rows"),
        ([[1, 2], [3]], "array of numbers"),
        (np.ones((3, 2), complex), "real numbers"),
    ],
)
def test_invalid_array_raises_input_error(rows, message):
    with pytest.raises(InputError, match=message):
        sx.from_samples(rows)


def verify_claim(rows, truth=None, **keys):
    return sx.verify(sx.claim(problem=sx.from_samples(rows, truth), **keys)).claims[0]


@pytest.mark.parametrize("shape", [(600, 2), (200, 600)])
@pytest.mark.parametrize(
    ("keys", "compute_expected"),
    [
        ({"quantity": "variance"}, lambda d: d),
        ({"quantity": "variance", "over": {"n": 10}}, lambda d: d / 10),
        ({"quantity": "second_moment"}, lambda d: 10 * d),
        ({"quantity": "second_moment", "over": {"n": 4}}, lambda d: 9.25 * d),
        ({"quantity": "mean", "of": "x2"}, lambda d: 3),
        ({"quantity": "mean", "of": "draw_error^2"}, lambda d: d),
        ({"quantity": "mean", "of": "draw_norm^2", "over": {"n": 2}}, lambda d: 9.5 * d),
    ],
)
def test_moment_claim_intervals_cover_the_population_values(shape, keys, compute_expected):
    expected = compute_expected(shape[1])
    for seed in range(3):
        verdict = verify_claim(np.random.default_rng(seed).normal(3, 1, shape), **keys, upper=str(5 * expected))
        [point] = verdict.to_dict()["points"]
        assert verdict.verdict == "holds" and "the rows are independent" in verdict.format_summary()
        assert 0 < point["low"] < expected < point["high"]


@pytest.mark.parametrize("shape", [(600, 2), (200, 600)])
def test_tail_claim_interval_covers_the_population_value(shape):
    over = {"n": 20, "eps": math.sqrt(stats.chi2.isf(0.1, shape[1]) / 20)}
    rows = np.random.default_rng(0).normal(3, 1, shape)
    assert verify_claim(rows, quantity="tail", upper="0.1", over=over).verdict == "undecided"
    assert verify_claim(rows, quantity="tail", upper="0.1", over=over | {"eps": 2 * over["eps"]}).verdict == "holds"
    assert verify_claim(rows, quantity="tail", lower="0.1", over=over | {"eps": over["eps"] / 2}).verdict == "holds"


def test_sample_bias_is_measured_only_against_an_explicit_truth():
    rows = np.random.default_rng(0).normal(size=(2000, 2))
    assert verify_claim(rows, quantity="bias", upper="0").verdict == "holds"
    assert verify_claim(rows, [0.5, 0], quantity="bias", upper="0.5").verdict == "undecided"
    assert verify_claim(rows, [0.5, 0], quantity="bias", upper="0.3").verdict == "violated"
    assert verify_claim(rows, [0.5, 0], quantity="bias", against="mean", upper="0").verdict == "holds"


def test_constants_of_a_wide_array_use_the_original_coordinates():
    rows = np.random.default_rng(0).normal(1, 1, (50, 400))
    verdict = verify_claim(rows, quantity="largest", of="x400", upper="d * gradient_norm")
    [point] = verdict.to_dict()["points"]
    assert (point["constants"]["d"]["value"], point["measured"]) == (400, rows[:, -1].max())
    constant = verdict.findings[0].point.constants["gradient_norm"]
    assert 10 < constant.low < 20 < constant.high < 30


@pytest.mark.parametrize(
    "rows",
    [
        np.random.default_rng(0).normal(1, 1, (60, 1)),
        np.random.default_rng(0).normal(1, 1, (40, 3000)).astype(np.float16),
        np.random.default_rng(0).integers(1000, size=(60, 2)),
    ],
)
def test_duplicated_rows_return_the_same_result_as_distinct_rows(rows):
    original, repeated = (
        sx.sample_complexity(sx.from_samples(np.repeat(rows, count, axis=0)), rel_eps=0.3, precision=0.2)
        for count in (1, 25)
    )
    assert (repeated.interval, repeated.gradient_norm) == (original.interval, original.gradient_norm)
    assert f"{len(rows)} rows that remain of {25 * len(rows):,} without duplicates" in str(repeated)


def test_resampled_rows_do_not_narrow_the_claim_interval():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(100, 1))
    points = [
        verify_claim(array, quantity="variance", upper="10").to_dict()["points"][0]
        for array in (rows, rows[rng.integers(100, size=5000)])
    ]
    assert points[1]["high"] - points[1]["low"] == pytest.approx(points[0]["high"] - points[0]["low"], rel=0.3)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.random((3000, 1)) < 0.1,
        lambda rng: rng.poisson(30, (3000, 2)),
        lambda rng: rng.normal(size=(3000, 1)).round(2),
        lambda rng: rng.normal(size=(3000, 4)) * (rng.random((3000, 1)) < 0.2),
        lambda rng: np.eye(20)[rng.integers(20, size=3000)],
    ],
)
def test_ties_in_a_discrete_distribution_are_not_treated_as_duplicates(draw):
    assert select_independent_rows(draw(np.random.default_rng(0))) is None
