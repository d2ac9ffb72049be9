"""Tests of the checks for objectives without a mean or a gradient, and for unstable closed loops."""

import re

import numpy as np
import pytest

import samplecx as sx


def compute_quadratic_reward(s, a):
    return -s @ s


def create_problem(reward=compute_quadratic_reward, step=lambda s, a: 0.6 * s + a, gain=-0.2, horizon=6, **options):
    return sx.ControlProblem(
        step, reward, sx.LinearPolicy([[gain]]), s0=[1.0], horizon=horizon, **{"noise": 0} | options
    )


def create_noise(df, scale=1e-4):
    return sx.Noise(scale, law="student-t", df=df)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("noise", {"noise": create_noise(2)}),
        ("noise", {"noise": create_noise(1.5, 1e-4 * (np.arange(40) == 17)), "horizon": 40}),
        ("noise", {"noise": create_noise(3.5), "reward": lambda s, a: -(s[0] ** 4)}),
        ("noise", {"noise": create_noise(20), "reward": lambda s, a: -np.exp(s[0])}),
        ("noise", {"noise": create_noise(3), "step": lambda s, a: 0.6 * s + a - 0.1 * s**3}),
        ("noise", {"noise": create_noise(1.5), "black_box": True}),
        ("start_noise", {"start_noise": create_noise(1), "reward": lambda s, a: -abs(s[0])}),
        ("observation_noise", {"observation_noise": create_noise(1.5), "gain": 0.0}),
    ],
)
def test_objective_with_undefined_mean_raises_value_error(name, options):
    with pytest.raises(ValueError, match=f"no finite mean.*: {name} is Student-t"):
        sx.sample_complexity(create_problem(**options), rel_eps=0.1)


@pytest.mark.parametrize(
    ("df", "reward"),
    [
        (1.5, lambda s, a: s[0]),
        (1.5, lambda s, a: -abs(s[0])),
        (1.5, lambda s, a: -(np.clip(s[0], -3, 3) ** 2)),
        (9, lambda s, a: -(s[0] ** 4)),
    ],
)
def test_objective_with_finite_mean_is_accepted(df, reward):
    target = sx.true_gradient(create_problem(reward, noise=create_noise(df)), rel_error=0.1)
    assert target.value == pytest.approx(sx.true_gradient(create_problem(reward)).value, rel=0.01)


def test_product_of_independent_heavy_tailed_values_is_accepted():
    policy = sx.Policy(lambda theta, s: theta, [1.0])
    problem = sx.ControlProblem(
        lambda s, a: s,
        lambda s, a: a[0] * (1 + s[0] * s[1]),
        policy,
        s0=[0, 0],
        horizon=1,
        noise=0,
        start_noise=create_noise(1.5),
    )
    assert sx.true_gradient(problem, rel_error=0.1).value == pytest.approx([1], rel=0.01)


def test_negligibly_rare_divergence_is_reported_as_assumption():
    problem = create_problem(step=lambda s, a: 0.6 * s + a - 0.1 * s**3, noise=create_noise(8))
    assert "may diverge" in sx.true_gradient(problem, rel_error=0.1).assumption


def create_noise_free_problem(objective, theta):
    policy = sx.Policy(lambda theta, s: theta, [theta])
    return sx.ControlProblem(lambda s, a: s, lambda s, a: objective(a[0]), policy, s0=[0], horizon=1, noise=0)


@pytest.mark.parametrize(
    "problem",
    [
        create_noise_free_problem(np.sign, 0.0),
        create_noise_free_problem(lambda x: x + np.where(x > 0.3, 1, 0), 0.3),
        create_noise_free_problem(lambda x: 100 + x + 1e-4 * np.floor(x), 2.0),
        sx.ControlProblem(
            lambda s, a: s + a,
            lambda s, a: s[0],
            sx.Policy(lambda theta, s: np.sign(theta), [0.0]),
            s0=[0],
            horizon=3,
            noise=1,
        ),
    ],
)
def test_discontinuity_at_theta_raises_value_error(problem):
    with pytest.raises(ValueError, match="J is discontinuous at theta"):
        sx.true_gradient(problem)


@pytest.mark.parametrize(
    ("objective", "theta", "expected"),
    [
        (lambda x: x + np.where(x > 1e-9, 1, 0), 0.0, 1),
        (np.sign, 1.0, 0),
        (np.cos, 0.0, 0),
        (lambda x: x * abs(x), 0.0, 0),
        (lambda x: np.tanh(1e20 * x), 0.0, 1e20),
        (lambda x: 1e9 + np.sin(x), 0.3, np.cos(0.3)),
    ],
)
def test_differentiable_noise_free_objective_is_exact(objective, theta, expected):
    target = sx.true_gradient(create_noise_free_problem(objective, theta))
    assert (target.value[0], target.error) == (pytest.approx(expected), 0)


def test_target_error_at_a_nondifferentiable_point_covers_both_one_sided_derivatives():
    target = sx.true_gradient(create_noise_free_problem(lambda x: abs(x) + 5 * x, 0.0))
    assert max(abs(target.value[0] - slope) for slope in (4, 6)) <= target.error
    assert "exact" not in target.method


def test_chaotic_noise_free_target_is_not_reported_as_exact():
    target = sx.true_gradient(create_problem(step=lambda s, a: 4 * np.sin(s) + a, gain=0.01, horizon=100))
    assert target.error > target.norm / 2


def get_growth_factor(notes):
    matches = [re.search(r"unstable.* about (\S+) per step", note) for note in notes]
    return next((float(match[1]) for match in matches if match), None)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (create_problem(gain=0.5, noise=0.1), 1.1),
        (create_problem(gain=-1.9, noise=0.1), 1.3),
        (create_problem(step=lambda s, a, t: (3.0 if t % 2 else 0.75) * s + a, gain=0.0, horizon=7), 1.5),
        (create_problem(step=lambda s, a: 1.2 * s + np.tanh(a), gain=0.0, horizon=20, noise=0.1), 1.2),
        (create_problem(gain=0.6, horizon=12, black_box=True), 1.2),
        (create_problem(noise=0.1), None),
        (create_problem(step=lambda s, a: 1.2 * s + 5 * np.tanh(a), horizon=20, noise=0.1), None),
        (sx.load("double-integrator").at([0, 0]), None),  # its growth is polynomial
        (sx.load("cartpole"), None),
    ],
)
def test_unstable_closed_loop_is_reported_with_its_growth_factor(problem, expected):
    result = sx.sample_complexity(problem, eps=1, truth=np.zeros(problem.theta.size), max_draws=10)
    assert get_growth_factor(result.notes) == (expected and pytest.approx(expected, rel=0.01))


def test_instability_is_reported_by_every_public_function():
    problem, options = create_problem(gain=0.5, noise=0.1), {"precision": 0.5}
    for result in (
        sx.true_gradient(problem),
        sx.accuracy(problem, n=5, **options),
        sx.failure_probability(problem, n=5, rel_eps=0.1, **options),
        sx.compare(problem, ["mb"], rel_eps=0.3, **options)["mb"],
    ):
        assert "the closed loop is unstable" in str(result)
    with pytest.raises(ValueError, match=r"float64.*the closed loop is unstable"):
        sx.sample_complexity(create_problem(gain=2.0, horizon=50, noise=0.1), eps=0.1)
