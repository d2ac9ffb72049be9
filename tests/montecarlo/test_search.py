"""Tests of the search for n* against closed-form sample complexities."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from support import reference
from support.assertions import is_covered

import samplecx as sx
from samplecx.api.complexity import compute_exact_sample_size, decide_sample_size
from samplecx.api.options import AccuracySpec, RunOptions

# problem, settings, eps, delta, n*
REFERENCE_CASES = [
    ("bastani-mb", {"beta": 1.2, "T": 6, "sigma": 0.1}, 0.1, 0.05, 184),
    ("bastani-mb", {"beta": 1, "T": 5, "sigma": 0.1}, 0.1, 0.05, 35),
    ("bastani-mb", {"beta": 1, "T": 5, "sigma": 0.1}, 0.05, 0.01, 239),
    ("bastani-pg", {"beta": 1, "T": 5}, 0.1, 0.05, 768),
    ("bastani-pg", {"beta": 1, "T": 5}, 0.5, 0.05, 30),
    ("bastani-pg", {"beta": 1.2, "T": 6}, 0.5, 0.05, 132),
    ("bastani-pg", {"beta": 1, "T": 5}, 0.5, 0.001, 99),
    ("bastani-fd", {"beta": 1, "T": 5, "sigma": 0.01, "step": 0.050002}, 0.1, 0.05, 22),
    ("bastani-fd", {"beta": 1, "T": 10, "sigma": 0.01, "step": 0.050002}, 0.1, 0.05, 22),
    ("bastani-fd", {"beta": 1, "T": 5, "sigma": 0.01, "step": 0.02}, 0.1, 0.05, 57),
    ("bastani-fd", {"beta": 1, "T": 5, "sigma": 0.01, "step": 0.025001}, 0.05, 0.05, 347),
    ("bastani-fd", {"beta": 1.1, "T": 6, "sigma": 0.01, "step": 0.023326}, 0.1, 0.05, 214),
    ("bastani-fd", {"beta": 1, "T": 5, "sigma": 0.01, "step": 0.037754, "d": 2}, 0.1, 0.05, 108),
    ("bastani-fd", {"beta": 1, "T": 5, "sigma": 0.01, "step": 0.05, "d": 2}, 0.1, 0.05, 142),
]
COIN = reference.create_noise_problem(sx.Noise(0.5, law="rademacher"))


@pytest.mark.parametrize(("name", "settings", "eps", "delta", "n"), REFERENCE_CASES)
def test_interval_covers_the_tabulated_sample_size(name, settings, eps, delta, n):
    result = sx.sample_complexity(sx.load(name, **settings), eps=eps, delta=delta, confidence=0.999)
    assert (result.label, result.exact) == ("certified", n)
    assert is_covered(result.interval, n, result.n, result.n_stable)
    assert result.interval.high <= 1.25 * result.interval.low + 2


@pytest.mark.parametrize(
    ("name", "settings", "eps", "delta"),
    [
        ("bastani-mb", {"beta": 0.7, "T": 3, "sigma": 2.0}, 0.3, 0.2),
        ("bastani-mb", {"beta": -1.5, "T": 20, "sigma": 1e-5}, 0.02, 0.03),
        ("bastani-mb", {"beta": 1, "T": 4, "sigma": 0.1}, 0.02, 0.7),
        ("bastani-pg", {"beta": 0.9, "T": 9, "sigma": 1e-4}, 0.08, 0.1),
        ("bastani-pg", {"beta": 2, "T": 4}, 9.0, 0.02),
        ("bastani-fd", {"beta": 1.3, "T": 4, "sigma": 0.0003, "step": 0.006, "d": 9}, 0.1, 0.1),
        ("bastani-fd", {"beta": 1, "T": 3, "sigma": 30, "step": 3}, 2.5, 0.05),
    ],
)
def test_interval_covers_the_exact_sample_size_for_other_settings(name, settings, eps, delta):
    result = sx.sample_complexity(sx.load(name, **settings), eps=eps, delta=delta, confidence=0.999)
    assert result.label == "certified"
    assert is_covered(result.interval, result.exact)


@pytest.mark.slow
def test_gaussian_intervals_have_the_planned_coverage_width_and_cost():
    results = [sx.sample_complexity(sx.load("bastani-mb"), eps=0.1, seed=seed) for seed in range(200)]
    assert np.mean([is_covered(result.interval, 184) for result in results]) >= 0.93
    assert 1.07 < np.median([result.interval.high / result.interval.low for result in results]) < 1.12
    assert max(result.draws for result in results) <= 13_000 * 184


@pytest.mark.slow
def test_fair_coin_intervals_cover_n_and_n_stable():
    n = np.arange(1, 200)
    failure = np.array([stats.binom.pmf(k := np.arange(m + 1), m, 0.5)[np.abs(10 * k - 5 * m) >= m].sum() for m in n])
    assert (n[failure <= 0.05].min(), n[failure > 0.05].max() + 1) == (92, 106)
    assert (
        np.mean([is_covered(sx.sample_complexity(COIN, eps=0.1, seed=seed).interval, 92, 106) for seed in range(200)])
        >= 0.93
    )


def test_error_equal_to_eps_counts_as_a_failure():
    curve = sx.failure_curve(COIN, eps=0.1, n_max=10, replications=100_000)
    assert curve.rate[9] == pytest.approx(1 - stats.binom.pmf(5, 10, 0.5), abs=0.006)


@pytest.mark.parametrize(("dimension", "max_cost"), [(1, 13_000), (10, 4000), (100, 1500)])
def test_draw_count_is_bounded_in_low_and_high_dimensions(dimension, max_cost):
    eps = math.sqrt(stats.chi2.isf(0.05, dimension) / 99.5)
    result = sx.sample_complexity(reference.create_noise_problem(1.0, dimension), eps=eps, confidence=0.95)
    assert result.label == "certified"
    assert result.draws <= max_cost * 100


@pytest.mark.parametrize(
    ("settings", "eps"),
    [
        ({"sigma": 0.01}, 0.05),
        ({"sigma": 0.01, "d": 4}, 0.1),
        ({"sigma": 2e-18, "beta": 2, "T": 20}, 0.1),
        ({"sigma": 1e-22}, 5e-12),
        ({"sigma": 1e-2, "beta": 0.1, "T": 8}, 5e-11),
        ({"sigma": 1e-80}, 5e-41),
    ],
)
def test_tuned_step_is_within_15_percent_of_the_optimum(settings, eps):
    result = sx.sample_complexity(sx.load("bastani-fd", **settings), eps=eps, precision=0.3)
    steps = result.settings["step"] * np.geomspace(0.3, 3, 31)
    best = min(
        compute_exact_sample_size(sx.load("bastani-fd", **settings, step=step), "fd", eps, 0.05) for step in steps
    )
    assert 20 < best <= 1.01 * result.exact + 1
    assert result.exact <= 1.15 * best


@pytest.mark.parametrize(
    ("name", "estimator", "eps"), [("bastani-fd", "fd", 0.1), ("cartpole", "pg", 3.0), ("lqr", "mb", 9)]
)
def test_result_is_independent_of_thread_count(name, estimator, eps):
    def run_search(threads, seed=7):
        return sx.sample_complexity(sx.load(name, T=5), estimator, eps=eps, seed=seed, threads=threads, precision=0.2)

    assert run_search(1) == run_search(2) == run_search(5)
    assert run_search(1).variance != run_search(1, seed=8).variance


@pytest.mark.parametrize("name", ["bastani-mb", "bastani-fd", "linear", "cartpole", "pendulum"])
def test_deterministic_system_requires_one_draw(name):
    result = sx.sample_complexity(sx.load(name, sigma=0), eps=0.01)
    assert (result.n, result.n_stable, result.interval, result.label) == (1, 1, (1, 1), "certified")


@pytest.mark.parametrize("sigma", [0, 0.01, 1000])
def test_biased_fd_step_is_labelled_unreachable_with_a_low_draw_count(sigma):
    result = sx.sample_complexity(sx.load("bastani-fd", sigma=sigma, step=0.12), eps=0.1)
    assert (result.label, result.n_stable, result.interval.high) == ("unreachable", None, None)
    assert result.bias == pytest.approx(0.12)
    assert result.draws < 200_000


def test_bias_of_a_smooth_system_is_detected_despite_noise():
    problem = sx.load("linear")
    exact = [-sum(x ** (2 * t) + 0.01 * sum(x ** (2 * k) for k in range(t)) for t in range(10)) for x in (0.7, 0.5)]
    bias = abs((exact[0] - exact[1]) / 0.2 - sx.true_gradient(problem).value[0])
    assert sx.sample_complexity(problem, sx.FD(0.1), eps=bias / 1.2).label == "unreachable"


def test_small_n_can_pass_when_eps_is_unreachable():
    problem = sx.from_sampler(lambda rng, size: 100.0 * (rng.random(size) < 0.01), truth=0)
    result = sx.sample_complexity(problem, eps=0.5)
    assert (result.label, result.n, result.n_stable, result.interval) == ("unreachable", 1, None, (1, None))


def test_interval_covers_n_stable_with_rare_outliers():
    def draw_outliers(rng, size):
        u = rng.random(size)
        return 100.0 * (u < 0.0005) - 100.0 * (u > 0.9995)

    result = sx.sample_complexity(sx.from_sampler(draw_outliers, truth=0), eps=0.5)
    assert (result.n, result.label) == (1, "certified")
    assert is_covered(result.interval, 1, 201)
    assert str(result).startswith("n_stable = ")


def test_heavy_tailed_sampler_returns_a_valid_interval_and_no_prediction():
    def draw_stable(rng, size):
        return stats.levy_stable.rvs(1.5, 0, size=size, random_state=rng)

    n = math.ceil((stats.levy_stable.isf(0.025, 1.5, 0) / 1.2) ** 3)
    result = sx.sample_complexity(sx.from_sampler(draw_stable, truth=0), eps=1.2, precision=0.3, max_draws=2_000_000)
    assert result.predicted is None
    assert result.interval.low > 1
    assert is_covered(result.interval, n, allow_open=True)


@pytest.mark.parametrize("max_draws", [1, 30, 1000, 30_000, 300_000])
@pytest.mark.parametrize(("name", "eps"), [("bastani-mb", 0.1), ("bastani-fd", 0.05), ("cartpole", 0.01)])
def test_small_max_draws_returns_a_valid_partial_result(name, eps, max_draws):
    result = sx.sample_complexity(sx.load(name), eps=eps, max_draws=max_draws, confidence=0.999)
    assert result.label == "partial"
    assert result.draws <= max_draws
    # Cartpole has no closed form, so its n* is a prediction from 100,000 draws. An untuned step has no finite n*.
    expected = 5300 if name == "cartpole" else result.exact or math.inf
    assert is_covered(result.interval, expected, allow_open=True)
    if max_draws >= 30_000 and name != "cartpole":  # whose target is too imprecise at this limit
        assert result.interval.low > 1


@pytest.mark.parametrize("arguments", [{"eps": 1e-7}, {"eps": 0.1, "delta": 1e-12}, {"eps": 1e-14}])
def test_infeasible_search_stops_early_with_a_prediction(arguments):
    result = sx.sample_complexity(sx.load("bastani-mb"), **arguments)
    assert (result.label, result.counted.high) == ("predicted", None)
    assert result.counted.low <= result.exact == pytest.approx(result.n, rel=0.03)
    assert result.draws < result.settings["max_draws"] / 100


def test_expired_time_budget_returns_a_valid_partial_result(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("samplecx.runtime.deadline.time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def expire_during_counting(stage, completed_draws, planned_draws):
        if stage == "counting" and completed_draws:
            clock.seconds = 1.0

    result = sx.sample_complexity(sx.load("bastani-mb"), eps=0.01, budget=0.5, progress=expire_during_counting)
    assert result.label == "partial"
    assert result.interval.low > 1
    assert is_covered(result.interval, result.exact, allow_open=True)
    assert "time budget" in result.notes[-1]


def test_overflowed_replication_counts_as_a_failure_at_every_larger_n():
    problem = sx.from_sampler(lambda rng, size: np.where(rng.random(size) < 0.01, rng.choice([np.nan, np.inf]), 0), 0)
    curve = sx.failure_curve(problem, eps=1, n_max=50, replications=20_000)
    np.testing.assert_allclose(curve.rate, 1 - 0.99**curve.n, atol=0.012)
    assert curve.overflowed == curve.failures[-1]


@pytest.mark.parametrize("name", ["bastani-mb", "bastani-pg", "bastani-fd", "linear"])
def test_overflow_is_reported_in_the_result(name):
    result = sx.sample_complexity(sx.load(name, beta=100, T=200), eps=0.1)
    assert (result.label, result.n) == ("partial", None)
    assert result.overflowed > 0
    assert "overflowed" in str(result)


def test_sampler_exception_propagates_to_the_caller():
    def draw_or_raise(rng, size):
        if size > 3:
            raise KeyError("lost")
        return rng.random(size)

    with pytest.raises(KeyError, match="lost"):
        sx.sample_complexity(sx.from_sampler(draw_or_raise, truth=0.5), eps=0.1)


@pytest.mark.parametrize(
    ("n", "max_draws", "expected"),
    [(1, None, False), (150, None, False), (230, None, True), (5000, None, True), (184, 10**6, None)],
)
def test_sequential_test_decides_n_unless_max_draws_is_too_small(n, max_draws, expected):
    problem = sx.load("bastani-mb")
    previous = sx.sample_complexity(problem, eps=0.1, precision=1)
    options = RunOptions(confidence=0.999, max_draws=max_draws)
    assert decide_sample_size(problem, "mb", n, AccuracySpec(eps=0.1), options, previous) is expected


def test_truncation_bias_above_eps_is_reported_when_tuning_fails():
    # Tuning reduces the step until the square of the pilot's mean exceeds the range of float64.
    with pytest.raises(ValueError, match="the horizon truncates the target"):
        sx.sample_complexity(sx.load("bandit"), "fd", eps=0.3, precision=0.3)
