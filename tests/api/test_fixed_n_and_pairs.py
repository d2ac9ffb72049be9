"""Tests of `accuracy`, `failure_probability`, `sample_complexities` and the cosine criterion."""

import json
import math

import numpy as np
import pytest
from scipy import optimize, special, stats
from support import reference
from support.assertions import is_covered

import samplecx as sx
from samplecx.api.complexity import compute_exact_sample_size
from samplecx.api.pairs import sample_complexities
from samplecx.errors import InputError

MB, STANDARD_DEVIATION = sx.load("bastani-mb"), 4 * 1.2**3 * 0.1
COIN = reference.create_noise_problem(sx.Noise(0.5, law="rademacher"))


def create_gaussian_problem(mean):
    """Return a problem whose MB draws are `mean` plus standard normal noise."""
    policy = sx.Policy(lambda theta, s: theta, np.zeros(len(mean)))
    return sx.ControlProblem(lambda s, a: s, lambda s, a: s @ a, policy, s0=mean, horizon=1, noise=0, start_noise=1.0)


@pytest.mark.slow
def test_accuracy_interval_covers_the_gaussian_quantile():
    results = [sx.accuracy(MB, n=100, seed=seed) for seed in range(100)]
    assert {result.label for result in results} == {"certified"}
    assert (
        np.mean([is_covered(result.interval, stats.norm.isf(0.025) * STANDARD_DEVIATION / 10) for result in results])
        >= 0.92
    )
    assert np.median([result.interval.high / result.interval.low for result in results]) < 1.11


def test_accuracy_equals_the_numpy_quantile_of_the_same_draws():
    result = sx.accuracy(reference.create_noise_problem(1.0, 3), n=7, delta=0.2)
    z = reference.draw_normals(result.replications, 21, stage="errors 0").reshape(-1, 7, 3)
    assert result.eps == pytest.approx(np.sort(np.linalg.norm(z.mean(axis=1), axis=1))[-int(0.2 * len(z)) - 1])


def test_accuracy_is_exact_for_discrete_and_deterministic_draws():
    assert sx.accuracy(COIN, n=10, delta=0.06).interval == pytest.approx((0.3, 0.3))  # 11% reach 0.3, 2% exceed it
    assert sx.accuracy(sx.load("bastani-fd", sigma=0, step=0.02), n=3).interval == pytest.approx((0.02, 0.02))
    assert sx.accuracy(sx.load("bastani-mb", sigma=0), n=3).interval == (0, 0)


def test_accuracy_tunes_an_unset_step_for_the_specified_n():
    result = sx.accuracy(sx.load("bastani-fd"), n=347, confidence=0.999)
    problem = sx.load("bastani-fd", step=result.settings["step"])
    assert (
        compute_exact_sample_size(problem, "fd", result.interval.high, 0.05)
        <= 347
        <= compute_exact_sample_size(problem, "fd", result.interval.low, 0.05)
    )
    assert compute_exact_sample_size(problem, "fd", 0.051, 0.05) <= 347  # the best step reaches 0.05


@pytest.mark.parametrize("max_draws", [None, 30_000])
def test_target_error_widens_the_accuracy_interval(max_draws):
    problem = sx.from_sampler(lambda rng, size: rng.normal(3, 1, size))
    result = sx.accuracy(problem, n=25, confidence=0.999, max_draws=max_draws)
    assert result.label == ("partial" if max_draws else "conditional")
    assert is_covered(result.interval, stats.norm.isf(0.025) / 5)
    assert (
        result.interval.low < result.eps - result.target.error < result.eps + result.target.error < result.interval.high
    )


def test_hessian_accuracy_uses_the_operator_norm():
    problem, estimator = sx.load("two-states"), sx.Hessian(norm="operator")
    side, result = problem.theta.size, sx.accuracy(problem, estimator, n=5, confidence=0.999)
    means = sx.draw(problem, estimator, 200_000).reshape(-1, 5, side * side).mean(axis=1)
    errors = np.linalg.norm((means - result.target.value).reshape(-1, side, side), 2, axis=(1, 2))
    assert result.interval.low * 0.99 <= np.quantile(errors, 0.95) <= result.interval.high * 1.01
    assert "operator norm" in str(sx.accuracy(problem, estimator, n=10**14))


def test_accuracy_is_infinite_when_draws_overflow():
    problem = sx.from_sampler(lambda rng, size: np.where(rng.random(size) < 0.01, np.nan, 0), truth=0)
    result = sx.accuracy(problem, n=50)
    assert (result.eps, result.interval) == (None, (math.inf, None))
    assert result.overflowed == pytest.approx(0.395 * result.replications, rel=0.15)


def test_fixed_n_results_are_predicted_when_counting_is_infeasible():
    huge, tiny = sx.accuracy(MB, n=10**14, confidence=0.999), sx.accuracy(sx.load("bastani-pg"), n=378, delta=1e-9)
    assert huge.label == tiny.label == "predicted"
    assert is_covered(huge.interval, stats.norm.isf(0.025) * STANDARD_DEVIATION / 1e7)
    assert tiny.eps == pytest.approx(0.5, rel=0.02) and tiny.counted.low < 0.5
    rare = sx.failure_probability(sx.load("bastani-pg"), n=378, eps=0.5, confidence=0.999)
    assert (
        rare.label == "predicted" and is_covered(rare.interval, special.chdtrc(378, 567)) and rare.counted.high < 1e-3
    )


@pytest.mark.parametrize(
    ("n", "expected"), [(10, 1 - stats.binom.pmf(5, 10, 0.5)), (100, 2 * stats.binom.cdf(40, 100, 0.5))]
)
def test_failure_probability_covers_the_exact_value_with_ties(n, expected):
    results = [sx.failure_probability(COIN, n=n, eps=0.1, seed=seed) for seed in range(40)]
    assert {result.label for result in results} == {"certified"}
    assert np.mean([is_covered(result.interval, expected) for result in results]) >= 0.87
    first = results[0]
    assert first.interval == pytest.approx(stats.binomtest(first.failures, first.replications).proportion_ci(0.96))
    assert first.interval.high < 1.12 * first.interval.low


def test_draw_count_for_many_eps_delta_pairs_is_close_to_the_single_pair_maximum():
    pairs = [(0.1, 0.05), (0.05, 0.05), (0.2, 0.01), (0.07, 0.05), (0.06, 0.1), (1e-8, 0.05), (0.1, 0.05)]
    results = sample_complexities(MB, "mb", pairs, confidence=0.999)
    assert [(result.eps, result.delta) for result in results] == pairs
    assert [result.label for result in results] == ["certified"] * 5 + ["predicted", "certified"]
    assert all(is_covered(result.interval, result.exact) for result in results)
    assert all(result.interval.high < 1.2 * result.interval.low + 2 for result in results)
    separate = [sx.sample_complexity(MB, eps=eps, delta=delta, confidence=0.999) for eps, delta in pairs[:5]]
    assert sample_complexities(MB, "mb", pairs[:5], confidence=0.999)[0].draws < 0.55 * sum(x.draws for x in separate)
    assert sample_complexities(MB, "mb", pairs[:1], confidence=0.999) == separate[:1]


def test_expensive_eps_delta_pair_does_not_exhaust_max_draws():
    pairs = [(eps, 0.05) for eps in (0.001, 0.003, 0.005, 0.1, 0.3)]
    results = sample_complexities(MB, "mb", pairs, precision=0.1, max_draws=3 * 10**7, confidence=0.999)
    assert [result.label for result in results] == ["partial"] * 3 + ["certified"] * 2
    assert all(is_covered(x.interval, x.exact, allow_open=True) and x.interval.low > x.exact / 20 for x in results)
    assert results[0].draws <= 3 * 10**7


def test_eps_delta_pairs_are_limited_by_max_draws_and_tuned_per_eps():
    capped = sample_complexities(MB, "mb", [(0.05, 0.05), (0.2, 0.002)], max_draws=3_000_000, confidence=0.999)
    assert all(
        x.draws <= 3_000_000 and x.label == "partial" and is_covered(x.interval, x.exact, allow_open=True)
        for x in capped
    )
    tuned = sample_complexities(sx.load("bastani-fd"), "fd", [(0.05, 0.05), (0.1, 0.05)], confidence=0.999)
    assert [x.settings["step"] for x in tuned] == pytest.approx([0.025, 0.05], rel=0.15)
    assert all(is_covered(x.interval, x.exact) for x in tuned)


def compute_exact_n_for_cosine(dimension, length, cosine, delta=0.05):
    """Return n* from the noncentral t distribution of a Gaussian mean's parallel over its orthogonal component."""
    if dimension == 1:
        return (stats.norm.isf(delta) / length) ** 2
    edge = cosine / math.sqrt(1 - cosine**2) * math.sqrt(dimension - 1)
    return optimize.brentq(lambda x: stats.nct.cdf(edge, dimension - 1, x) - delta, 0, 3 * edge + 9) ** 2 / length**2


@pytest.mark.parametrize(
    ("dimension", "length", "cosine"), [(1, 0.2, 0.9), (2, 0.3, 0.5), (2, 5, 0.9999), (20, 1, 0.9)]
)
def test_cosine_sample_size_matches_the_noncentral_t_distribution(dimension, length, cosine):
    result = sx.sample_complexity(
        create_gaussian_problem(np.full(dimension, length / dimension**0.5)), cosine=cosine, confidence=0.999
    )
    assert result.label == "certified" and result.interval.high < 1.3 * result.interval.low
    assert is_covered(result.interval, math.ceil(compute_exact_n_for_cosine(dimension, length, cosine)))
    extrapolated = sx.sample_complexity(
        create_gaussian_problem(np.full(dimension, 1e-6 / dimension**0.5)), cosine=cosine, confidence=0.999
    )
    assert extrapolated.label == "predicted" and extrapolated.interval.high < 1.1 * extrapolated.interval.low
    assert is_covered(extrapolated.interval, compute_exact_n_for_cosine(dimension, 1e-6, cosine))


def test_cosine_criterion_ignores_bias_in_norm_but_not_in_direction():
    def create_shifted_problem(mean):
        return sx.from_sampler(lambda rng, size: rng.normal(mean, 1, (size, 2)), truth=[1, 0])

    longer = sx.sample_complexity(create_shifted_problem([3, 0]), cosine=0.999, confidence=0.999)
    assert longer.label == "certified" and is_covered(
        longer.interval, math.ceil(compute_exact_n_for_cosine(2, 3, 0.999))
    )
    assert sx.sample_complexity(create_shifted_problem([1, 0.2]), cosine=0.99).label == "unreachable"


def test_zero_mean_fails_the_cosine_criterion():
    problem = sx.from_sampler(lambda rng, size: 0.7 * (rng.random((size, 1)) < 0.1) * [1, 3], truth=[0.07, 0.21])
    assert is_covered(
        sx.sample_complexity(problem, cosine=0.9, confidence=0.999).interval, 29
    )  # 0.9^29 < 0.05 < 0.9^28
    assert is_covered(sx.failure_probability(problem, n=10, cosine=0.9, confidence=0.999).interval, 0.9**10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sx.accuracy(MB, n=0), "n must be at least 1"),
        (lambda: sx.accuracy(MB, n=2.5), "must be an integer"),
        (lambda: sx.failure_probability(MB, n=5), "exactly one"),
        (lambda: sx.sample_complexity(MB, cosine=0.9), "cosine needs a gradient distinguishable from zero"),
        (lambda: sx.sample_complexity(MB, cosine=1), "strictly between"),
        (lambda: sx.sample_complexity(MB, cosine=0.9, eps=1), "exactly one"),
        (lambda: sx.sample_complexity(sx.load("two-states"), sx.Hessian(norm="operator"), cosine=0.9), "for a Hessian"),
        (lambda: sample_complexities(MB, "mb", [0.1]), "list of"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.integration
def test_accuracy_command_output_matches_the_api_result(cli):
    assert json.loads(cli("accuracy", "bastani-mb", "--n", "1e2", "--json").stdout) == sx.accuracy(MB, n=100).to_dict()
    printed = json.loads(cli("accuracy", "bastani-mb", "-n", 100, "--eps", 0.1, "--json").stdout)
    assert printed == sx.failure_probability(MB, n=100, eps=0.1).to_dict()
