"""Tests of confidence bounds on expectations, and of the verdicts and labels that depend on them."""

import math

import numpy as np
import pytest
from scipy import stats

import samplecx as sx
from samplecx.claims.formulas.interval_arithmetic import evaluate_on_columns
from samplecx.claims.formulas.parser import Formula
from samplecx.claims.quantities.context import Column
from samplecx.stats.mean_bounds import bound_distance, compute_mean_lower_bound
from samplecx.stats.moments import RunningMoments


def draw_importance_weights(rng, size, horizon=50):
    """Return importance weights with mean 1 and variance 1.64^`horizon` - 1."""
    return 0.2**horizon * 9.0 ** rng.binomial(horizon, 0.5, size)


DISTRIBUTIONS = {  # a sampler and its mean
    "normal": (lambda rng, size: rng.normal(size=size), 0.0),
    "log-normal": (lambda rng, size: rng.lognormal(0, 3, size), math.exp(4.5)),
    "Pareto": (lambda rng, size: rng.pareto(1.2, size), 5.0),
    "Student-t": (lambda rng, size: rng.standard_t(1.5, size), 0.0),
    "importance weights": (draw_importance_weights, 1.0),
    "lattice": (lambda rng, size: draw_importance_weights(rng, size, 15), 1.0),
    "outliers": (lambda rng, size: rng.normal(size=size) + 500 * (rng.random(size) < 0.002), 1.0),
}


def verify_claim(problem, **keys):
    return sx.verify(sx.claim(problem=problem, **keys), max_draws=200_000).claims[0]


def get_point(verdict):
    [point] = verdict.to_dict()["points"]
    return point


def create_one_step_problem(reward):
    """Return a problem whose J is the expectation of `reward(theta + Z)` at theta = 0, for a standard normal Z."""
    policy = sx.Policy(lambda theta, s: theta, [0.0])
    return sx.ControlProblem(
        lambda s, a: s, lambda s, a: reward(s[0] + a[0]), policy, s0=[0.0], horizon=1, noise=0, start_noise=1
    )


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_confidence_bounds_cover_the_true_mean(name):
    draw, expected = DISTRIBUTIONS[name]
    rng, miss_counts = np.random.default_rng(0), np.zeros(4)
    for _ in range(200):
        values = draw(rng, 3000)
        low, high = bound_distance(
            RunningMoments.from_columns(values[None]), values[:, None], np.array([expected + 1]), 0.01
        )
        miss_counts += [
            compute_mean_lower_bound(values, 0.01) > expected,
            -compute_mean_lower_bound(-values, 0.01) < expected,
            low > 1,
            high < 1,
        ]
    assert miss_counts.max() <= stats.binom.isf(1e-3, 200, 0.01)


def test_light_tailed_bound_is_close_to_the_student_t_bound():
    values = np.random.default_rng(0).normal(size=100_000)
    assert values.mean() - compute_mean_lower_bound(values, 0.01) < 1.1 * stats.norm.isf(0.01) / math.sqrt(len(values))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"quantity": "variance", "upper": "1e9"}, "undecided"),
        ({"quantity": "variance", "lower": "1e10"}, "undecided"),
        ({"quantity": "second_moment", "upper": "1e9"}, "undecided"),
        ({"quantity": "second_moment", "upper": "1e7", "over": {"n": 100}}, "undecided"),
        ({"quantity": "mean", "of": "x1", "upper": "0.9"}, "undecided"),
        ({"quantity": "mean", "of": "-x1", "upper": "-0.9"}, "undecided"),
        ({"quantity": "bias", "upper": "0.01"}, "undecided"),
        ({"quantity": "variance", "upper": "1e-3"}, "violated"),
        ({"quantity": "mean", "of": "x1", "lower": "1e-3"}, "holds"),
        ({"quantity": "mean", "of": "min(abs(x1), 1)", "upper": "0.5"}, "holds"),
    ],
)
def test_heavy_tail_verdict_is_decided_only_on_the_bounded_side(keys, expected):
    verdict = verify_claim(sx.from_sampler(draw_importance_weights, truth=1), **keys)
    assert verdict.verdict == expected
    assert ("too heavy" in verdict.format_summary()) == (expected == "undecided")


def test_verdict_reports_the_tail_assumption_only_when_it_is_used():
    problem = sx.from_sampler(lambda rng, size: rng.standard_t(5, size), truth=0)
    upper, lower = (verify_claim(problem, quantity="variance", **side) for side in ({"upper": "2"}, {"lower": "1.5"}))
    assert (upper.format_summary(), lower.format_summary()) == (
        "at 1 of 1 point; if the tails continue as sampled",
        "at 1 of 1 point",
    )
    assert (upper.verdict, lower.verdict) == ("holds", "holds")


def test_heavy_tailed_constant_has_no_upper_bound():
    problem = sx.from_sampler(draw_importance_weights, truth=1)
    assert verify_claim(problem, quantity="largest", of="1e10", upper="variance").verdict == "undecided"


@pytest.mark.parametrize("slope", [0, 1])
@pytest.mark.parametrize("keys", [{"quantity": "variance", "upper": "1000"}, {"quantity": "bias", "lower": "0.1"}])
def test_mb_verdict_is_undecided_when_a_large_gradient_region_is_not_sampled(slope, keys):
    """MB is unbiased, and its variance is 4e7."""
    problem = create_one_step_problem(lambda x: np.clip(1e8 * x, 0, 1) + slope * np.sin(x))
    assert verify_claim(problem, **keys).verdict == "undecided"


def test_bias_across_a_discontinuity_is_decided_unless_the_step_is_too_small_to_cross_it():
    problem = create_one_step_problem(lambda x: np.where(x > 0, 1.0, 0.0))
    assert verify_claim(problem, quantity="bias", lower="0.3").verdict == "holds"
    long, short = (
        verify_claim(problem, estimator="fd", quantity="bias", upper="0.1", over={"step": step}) for step in (0.1, 1e-8)
    )
    assert (long.verdict, short.verdict) == ("holds", "undecided")


def test_constant_draws_of_a_polynomial_system_have_zero_variance():
    assert verify_claim(create_one_step_problem(lambda x: 2 * x), quantity="variance", upper="0").verdict == "holds"


@pytest.mark.parametrize("options", [{"eps": 0.5}, {"cosine": 0.9}])
def test_unbiased_heavy_tailed_estimator_is_not_unreachable(options):
    def draw_pairs(rng, size):
        return np.column_stack([draw_importance_weights(rng, size), np.ones(size)])

    for problem in (
        sx.from_sampler(draw_pairs, [1, 1]),
        sx.from_samples(draw_pairs(np.random.default_rng(0), 5000), [1, 1]),
    ):
        result = sx.sample_complexity(problem, **options, max_draws=400_000)
        assert (result.label, result.interval.high, result.predicted) == ("partial", None, None)


@pytest.mark.parametrize(
    "draw", [lambda rng, size: rng.standard_t(2, size), lambda rng, size: rng.lognormal(0, 2, size)]
)
def test_biased_heavy_tailed_estimator_is_unreachable(draw):
    assert sx.sample_complexity(sx.from_sampler(draw, truth=-3), eps=1).label == "unreachable"


@pytest.mark.parametrize(("of", "expected"), [("draw_error^2", 1.0), ("exp(-draw_error^2)", 3**-0.5)])
def test_error_of_an_estimated_target_widens_the_interval_at_both_endpoints(of, expected):
    point = get_point(verify_claim(sx.from_sampler(lambda rng, size: rng.normal(100, 1, size)), **create_mean_keys(of)))
    error = 0.008  # a lower bound on the radius of a reference run of 100,000 draws
    assert point["low"] < expected - error / 2 and expected + error / 2 < point["high"] < 1.1 * expected


def create_mean_keys(formula):
    return {"quantity": "mean", "of": formula, "upper": "10"}


@pytest.mark.parametrize(
    "text", ["x^2 - x", "abs(x) * y", "1 / x", "sqrt(abs(x)) / y", "sin(3 * x) + max(x, y)", "y^x"]
)
def test_interval_arithmetic_on_columns_encloses_the_formula(text):
    rng, expression = np.random.default_rng(0), Formula.from_text(text).expression
    centers = {"x": rng.normal(size=500), "y": rng.uniform(1, 2, 500)}
    with np.errstate(all="ignore"):
        enclosure = evaluate_on_columns(expression, lambda name: Column(x := centers[name], x - 0.3, x + 0.3))
    for _ in range(20):
        perturbed = {name: Column.from_exact(x + rng.uniform(-0.3, 0.3, 500)) for name, x in centers.items()}
        values = evaluate_on_columns(expression, perturbed.get).value
        assert ((enclosure.low <= values) & (values <= enclosure.high)).all()
    assert np.median(enclosure.high - enclosure.low) < 4


def test_searched_supremum_is_unbounded_above():
    at_n, for_eps = (
        sx.uniform(sx.load("coin"), radius=2, steps=10, **options) for options in ({"n": 50}, {"eps": 0.2})
    )
    for result in (at_n, for_eps):
        assert result.interval == (result.searched_interval[0], None)
        assert result.searched_interval[0] < result.searched_interval[1]
        assert "at least" in str(result).splitlines()[0]


def test_sample_without_outliers_has_no_significant_bias():
    outliers = sx.from_sampler(lambda rng, size: 1e9 * (rng.random(size) < 1e-9), truth=1)
    assert sx.sample_complexity(outliers, eps=0.5, max_draws=400_000).label == "partial"
    threshold = create_one_step_problem(lambda x: np.where(x > 0, 1.0, 0.0))
    short, long = (
        sx.sample_complexity(threshold, sx.FD(step), eps=0.1, max_draws=10**7, truth=stats.norm.pdf(0))
        for step in (1e-8, 3)
    )
    assert (short.label, long.label) == ("partial", "unreachable")
    assert "do not cancel the bias" in str(long)


def test_reference_run_on_heavy_tails_returns_no_upper_bound_on_n():
    result = sx.sample_complexity(sx.from_sampler(draw_importance_weights), eps=0.5, max_draws=2_000_000)
    assert abs(result.target.value[0] - 1) <= result.target.error
    assert (result.label, result.n, result.interval.high) == ("partial", None, None)
