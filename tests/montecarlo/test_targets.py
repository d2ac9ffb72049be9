"""Tests of targets: reference runs, discontinuities and `rel_eps`."""

import math

import numpy as np
import pytest
from scipy import stats
from support import reference

import samplecx as sx
from samplecx.montecarlo import reference as reference_runs
from samplecx.problems.control.system import System


def create_one_step_problem(reward, theta=0.0, sigma=1.0):
    policy = sx.Policy(lambda theta, s: theta, [theta])
    return sx.ControlProblem(lambda s, a: s + a, lambda s, a: reward(s[0]), policy, s0=[0.0], horizon=2, noise=sigma)


def compute_unit_step(x):
    return np.where(x > 0, 1, 0)


def test_reference_run_widens_interval_and_reports_assumption():
    result = sx.sample_complexity(create_one_step_problem(np.sin, 0.3), eps=0.05, confidence=0.999)
    assert result.label == "conditional"
    assert "sample variance" in result.notes[0]
    assert abs(result.target.value[0] - math.cos(0.3) * math.exp(-0.5)) <= result.target.error <= 0.05 / 100
    variance = (1 + math.cos(0.6) * math.exp(-2)) / 2 - math.cos(0.3) ** 2 * math.exp(-1)
    assert result.interval.low <= variance * (1.96 / 0.05) ** 2 <= result.interval.high
    assert (result.variance, result.bias) == (pytest.approx(variance, rel=0.03), 0)
    assert result.noise_scale == pytest.approx(result.variance / result.gradient_norm**2)


def test_cached_reference_returns_identical_result(monkeypatch):
    problem = create_one_step_problem(np.sin, 0.7)
    first = sx.sample_complexity(problem, eps=0.1)
    monkeypatch.setattr(
        reference_runs, "estimate_means", lambda *_, **__: pytest.fail("the cached means were recomputed")
    )
    assert sx.sample_complexity(problem, eps=0.1) == first
    assert sx.sample_complexity(problem, "fd", eps=0.2, seed=1).label == "conditional"


@pytest.mark.slow
def test_explicit_action_noise_selects_noisy_policy_target():
    problem = sx.ControlProblem(
        lambda s, a: s, lambda s, a: np.sin(a[0]), sx.Policy(lambda theta, s: theta, [0.0]), s0=[0], horizon=1, noise=0
    )
    fixed = sx.sample_complexity(problem, sx.PG(action_noise=0.5), eps=0.1)
    assert "noisy" in fixed.target.of
    assert abs(fixed.target.value[0] - math.exp(-1 / 8)) <= fixed.target.error
    assert sx.compare(problem, [sx.PG(action_noise=0.5)], eps=0.1)["pg"].label == "unreachable"
    tuned = sx.sample_complexity(problem, "pg", eps=0.1)
    assert (tuned.target.value[0], tuned.label) == (1, "certified")
    assert tuned.bias < 0.05


@pytest.mark.slow
def test_eps_is_unreachable_for_mb_but_not_pg_with_a_discontinuous_reward():
    problem = create_one_step_problem(compute_unit_step)
    mb, pg = (sx.sample_complexity(problem, name, eps=0.1) for name in ("mb", "pg"))
    assert abs(mb.target.value[0] - stats.norm.pdf(0)) <= mb.target.error < 0.005
    assert (mb.label, mb.n_stable) == ("unreachable", None)
    assert pg.label == "conditional"
    assert 100 < pg.n <= pg.interval.high < 2000


@pytest.mark.parametrize(
    ("reward", "theta", "sigma", "gradient"),
    [
        (compute_unit_step, 0, 1e-6, 1e6 * stats.norm.pdf(0)),
        (compute_unit_step, 0, 300.0, stats.norm.pdf(0) / 300),
        (lambda x: 100 * compute_unit_step(x - 3), 0, 1, 100 * stats.norm.pdf(3)),
        (lambda x: np.sign(x) + x**3, 0.5, 1, 2 * stats.norm.pdf(0.5) + 3.75),
        (lambda x: x % 1, 0.1, 0.2, 1 - stats.norm.pdf(np.arange(-2, 3), 0.1, 0.2).sum()),
        (lambda x: 1e6 * compute_unit_step(x), 0, 1e6, stats.norm.pdf(0)),
        (lambda x: 0.5 * (x + 1) / abs(x + 1), 0.1, 1, stats.norm.pdf(1.1)),
        (lambda x: 0.5 * np.tanh(1e9 * x), 0, 1, stats.norm.pdf(0)),
        (lambda x: np.where(x > 0, x, 0), 0.2, 1, stats.norm.cdf(0.2)),
    ],
)
def test_reference_includes_discontinuities_at_any_scale(reward, theta, sigma, gradient):
    target = sx.true_gradient(create_one_step_problem(reward, theta, sigma), rel_error=0.02)
    assert abs(target.value[0] - gradient) <= target.error < 0.08 * abs(gradient)


def wrap_angle(x, centre=np.pi):
    return (x + np.pi) % (2 * np.pi) - centre


@pytest.mark.parametrize(
    ("reward", "is_discontinuous"),
    [
        (lambda x: wrap_angle(x) ** 2, False),
        (lambda x: abs(np.arctan2(np.sin(x), np.cos(x))) + np.clip(x, 0, 1), False),
        (lambda x: wrap_angle(x, 3) ** 2, True),
        (lambda x: wrap_angle(x) ** 3, True),
        (lambda x: (wrap_angle(x) - 1) ** 2, True),
        (lambda x: np.arctan2(np.sin(x), np.cos(2 * x)) ** 2, True),
        (wrap_angle, True),
        (lambda x: np.arctan(1 / x), True),
        (lambda x: x * (x * x) ** -0.5, True),
        (lambda x: x / np.sqrt(x * x + 1e-6) + 1 / (1 + np.exp(x)) + 1 / (2 - np.cos(x) ** 2), False),
    ],
)
def test_only_provably_continuous_rewards_are_classified_continuous(reward, is_discontinuous):
    assert System.from_problem(create_one_step_problem(reward)).may_be_discontinuous == is_discontinuous


def test_reference_error_covers_rarely_crossed_discontinuity():
    target = sx.true_gradient(create_one_step_problem(lambda x: 3.36e5 * compute_unit_step(x - 5)), rel_error=0.1)
    assert abs(target.value[0] - 3.36e5 * stats.norm.pdf(5)) <= target.error < 10


@pytest.mark.parametrize("centre", [1e5, 4.2e7, 1e9])
def test_exact_gradient_and_baseline_are_invariant_to_state_offset(centre):
    def create_problem(c):
        policy = sx.Policy(lambda theta, s: theta[0] * (s - c) + theta[1], [-0.3, 0.1])
        return sx.ControlProblem(
            lambda s, a: s + a, lambda s, a: -0.3 * (s[0] - c) ** 2, policy, s0=[c + 1], horizon=10, noise=0.1
        )

    assert sx.true_gradient(create_problem(centre)).value == pytest.approx(
        sx.true_gradient(create_problem(0)).value, rel=1e-5
    )
    np.testing.assert_allclose(*(sx.draw(create_problem(c), sx.PG(0.1), 50) for c in (centre, 0)), atol=1e-3)


def test_eps_is_unreachable_for_mb_with_discontinuous_dynamics():
    policy = sx.Policy(lambda theta, s: theta, [0.0])
    problem = sx.ControlProblem(
        lambda s, a: np.sign(s + a), lambda s, a, t: s[0] * t, policy, s0=[0.0], horizon=2, noise=0, start_noise=1
    )
    assert sx.sample_complexity(problem, "mb", eps=0.3).label == "unreachable"


def test_target_error_is_infinite_when_draw_limit_prevents_discontinuity_probe():
    result = sx.sample_complexity(create_one_step_problem(compute_unit_step), "mb", eps=0.1, max_draws=1000)
    assert (result.label, result.interval.high, result.target.error) == ("partial", None, math.inf)
    assert result.n is None


@pytest.mark.parametrize("huge_value", [0.0, 1e308])
def test_overflow_in_a_reference_run_does_not_mark_every_replication_as_overflowed(huge_value):
    """One draw in 1,000 is infinite, and one in 10,000 is so large that the sum of the finite ones overflows."""

    def draw_samples(rng, size):
        u = rng.random(size)
        return np.where(u < 1e-3, np.inf, np.where(u > 1 - 1e-4, huge_value, rng.standard_normal(size)))

    curve = sx.failure_curve(sx.from_sampler(draw_samples), eps=0.5, n_max=50, replications=4000)
    assert np.isfinite(curve.target.value).all()
    assert curve.overflowed / 4000 == pytest.approx(0.05, abs=0.02)


def test_rel_eps_is_scaled_by_gradient_norm():
    relative = sx.sample_complexity(sx.load("bastani-pg", beta=2, T=4), rel_eps=0.5)
    assert (relative.eps, relative.exact) == (2, 30)


@pytest.mark.parametrize(
    "problem",
    [
        sx.load("bastani-mb"),
        create_one_step_problem(np.cos),
        create_one_step_problem(lambda x: (x - 0.3 + 0.1) ** 2, 0.2),
    ],
)
def test_rel_eps_is_rejected_when_gradient_is_indistinguishable_from_zero(problem):
    with pytest.raises(ValueError, match="pass eps instead"):
        sx.sample_complexity(problem, rel_eps=0.1, max_draws=10**8)


def test_sampler_without_truth_uses_its_mean_as_target():
    problem = sx.from_sampler(lambda rng, size: rng.normal([3, -1], 1, (size, 2)))
    result = sx.sample_complexity(problem, eps=0.3, confidence=0.999)
    assert result.label == "conditional"
    assert result.interval.low <= math.ceil(stats.chi2.isf(0.05, 2) / 0.09) <= result.interval.high
    assert reference.is_within_sampling_error(sx.draw(problem, size=10_000), [3, -1])


@pytest.mark.parametrize("reward", [np.cos, lambda x: np.where(x > 0, np.cos(x), np.cos(-x))])
def test_reference_resolves_small_gradient_near_maximum(reward):
    target = sx.sample_complexity(create_one_step_problem(reward, 0.005), eps=0.05).target
    assert abs(target.value[0] + math.sin(0.005) * math.exp(-0.5)) <= target.error < 0.002
