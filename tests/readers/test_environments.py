"""Gymnasium tables and black-box simulators agree with independent references for the same systems."""

import math

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest

import samplecx as sx
from samplecx.errors import InputError
from samplecx.problems.experiments import create_experiment


def compute_value(problem):
    return sx.sample_complexity(problem, "value", eps=1e6, max_draws=1).target.value[0]


def assert_mean_matches(draws, expected):
    error = draws.std(axis=0, ddof=1) / math.sqrt(len(draws))
    assert np.linalg.norm(error) < np.linalg.norm(expected) / 8  # otherwise the test has no power
    assert (np.abs(draws.mean(axis=0) - expected) <= 4.5 * error + 1e-9).all()


def test_frozen_lake_matches_reference_value_and_gradient():
    for problem in (sx.load("gym:FrozenLake-v1", gamma=0.9), sx.from_gymnasium(gym.make("FrozenLake-v1"), gamma=0.9)):
        assert compute_value(problem) == pytest.approx(0.004477260688, rel=1e-9)
        assert sx.true_gradient(problem).norm == pytest.approx(0.002165776428, rel=1e-9)
        assert problem.theta.size == 64


@pytest.mark.parametrize(("name", "keywords"), [("CliffWalking", {"is_slippery": True}), ("Taxi", {})])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tabular_environment_value_matches_bellman_recursion(name, keywords):
    env, values = gym.make(name, **keywords).unwrapped, None
    for _ in range(30):
        values = [
            sum(p * (r + (0.95 * values[t] if values and not done else 0)) for o in row.values() for p, t, r, done in o)
            / len(row)
            for row in env.P.values()
        ]
    problem = sx.load(f"gym:{name}", gamma=0.95, horizon=30, **keywords)
    assert compute_value(problem) == pytest.approx(env.initial_state_distrib @ values, rel=1e-12)
    assert problem.theta.size == env.observation_space.n * env.action_space.n


def test_wrapped_tabular_environment_runs_as_black_box_with_same_gradient():
    """The episodes end early, the actions are discrete, and the rewards are the wrapper's."""
    lake_settings = {"desc": ["SG", "HF"], "is_slippery": False}
    table = sx.from_gymnasium("FrozenLake-v1", gamma=0.9, horizon=4, **lake_settings)
    doubled = gym.wrappers.TransformReward(gym.make("FrozenLake-v1", **lake_settings), lambda reward: 2 * reward)
    black_box_problem = sx.from_gymnasium(doubled, gamma=0.9, horizon=4, policy=sx.LinearPolicy(np.zeros((4, 4))))
    assert_mean_matches(
        sx.draw(black_box_problem, "pg", 3000), 2 * sx.true_gradient(table).value.reshape(4, 4).T.ravel()
    )


@pytest.mark.slow
def test_cart_pole_pg_matches_fd_and_is_independent_of_thread_count():
    problem = sx.load("gym:CartPole-v1", horizon=20)
    draws = sx.draw(problem, "pg", 30_000)
    slopes = sx.draw(problem, sx.FD(0.3, common_noise=True), 3000)
    assert_mean_matches(slopes, draws.mean(axis=0))
    assert (sx.draw(problem, "gpomdp", 200, threads=1) == sx.draw(problem, "gpomdp", 200, threads=3)).all()


def test_pendulum_gradient_matches_compiled_dynamics():
    def step_pendulum(s, a):
        speed = np.clip(s[1] + 0.05 * (15 * np.sin(s[0]) + 3 * np.clip(a[0], -2, 2)), -8, 8)
        return np.array([s[0] + 0.05 * speed, speed])

    def compute_reward(s, a):
        return -(((s[0] + np.pi) % (2 * np.pi) - np.pi) ** 2) - 0.1 * s[1] ** 2 - 0.001 * np.clip(a[0], -2, 2) ** 2

    policy = sx.Policy(lambda w, s: w @ np.array([np.cos(s[0]), np.sin(s[0]), s[1], 1.0]), np.zeros(4))
    start = sx.Noise(np.array([np.pi, 1]) / math.sqrt(3), law="uniform")
    compiled = sx.ControlProblem(
        step_pendulum, compute_reward, policy, s0=[0, 0], horizon=5, noise=0, start_noise=start
    )
    slopes = sx.draw(sx.load("gym:Pendulum-v1", horizon=5), sx.FD(0.01, common_noise=True), 320)
    assert_mean_matches(slopes, sx.draw(compiled, "mb", 200_000).mean(axis=0))


def test_long_horizon_extends_time_limit_only_for_environment_id():
    def get_time_limit(**settings):
        return sx.load("gym:MountainCar-v0", **settings).simulator.env.spec.max_episode_steps

    assert (get_time_limit(horizon=50), get_time_limit(horizon=300)) == (200, 300)
    with pytest.raises(InputError, match="time limit, 200, got 300"):
        sx.from_gymnasium(gym.make("MountainCar-v0"), horizon=300)


def test_imprecise_reference_run_returns_no_upper_bound():
    result = sx.sample_complexity(sx.load("gym:Pendulum-v1", horizon=5), sx.PG(0.01), rel_eps=0.5, max_draws=700)
    assert result.target.error > result.target.norm / 2
    assert result.label in ("predicted", "partial")
    assert (result.interval.high, result.noise_scale) == (None, None)


def build_control_problem(black_box):
    def step_system(s, a, mass, rng=None):
        return [0.8 * s[0] + a[0] / mass + (0.3 * rng.normal() if black_box else 0)]

    policy = sx.Policy(lambda w, s, m: (w[0] * s + w[1] * m, 0.5 * m + w[1] * s), [-0.2, 0.3], memory=0.5)
    options = {"observation_noise": 0.1, "randomize": {"mass": (0.8, 1.2)}, "gamma": 0.9, "black_box": black_box}
    noise = 0 if black_box else 0.3
    return sx.ControlProblem(step_system, lambda s, a: -(s[0] ** 2), policy, s0=[1], horizon=4, noise=noise, **options)


@pytest.mark.parametrize(
    "estimator",
    [
        sx.PG(0.5),
        sx.PG(0.5, "none", whole_return=True),
        sx.FD(0.2),
        sx.FD(0.2, True, "sphere", "forward"),
        sx.FD(0.2, True, "gaussian"),
        sx.FD(0.5, scheme="one-point"),
    ],
)
def test_black_box_draws_match_compiled_distribution(estimator):
    draws, compiled = (
        sx.draw(build_control_problem(True), estimator, 2500),
        sx.draw(build_control_problem(False), estimator, 100_000),
    )
    assert_mean_matches(draws, compiled.mean(axis=0))
    assert np.median(np.abs(draws)) == pytest.approx(np.median(np.abs(compiled)), rel=0.15)


@pytest.mark.slow
def test_untraceable_step_is_rejected_unless_black_box_is_set():
    def step_with_branch(s, a):
        return [0.9 * s[0] + a[0] if s[0] < 1e9 else 0.0]

    traced = sx.ControlProblem(
        step_with_branch, lambda s, a: -(s[0] ** 2), sx.LinearPolicy(-0.3), s0=[1], horizon=3, noise=0.1
    )
    with pytest.raises(InputError, match=r"cannot be traced.*black_box=True"):
        sx.true_gradient(traced)
    black_box_problem = traced.with_settings(black_box=True)
    builtin = sx.load("linear", horizon=3)
    estimator = sx.FD(0.01, common_noise=True)
    result = sx.sample_complexity(black_box_problem, estimator, eps=0.4, precision=0.3, max_draws=40_000)
    assert abs(result.target.value - sx.true_gradient(builtin).value) <= result.target.error < 0.1
    assert result.interval.low <= sx.sample_complexity(builtin, estimator, eps=0.4).n <= result.interval.high
    sampler = create_experiment(black_box_problem, estimator).build_untuned_sampler()
    unpickled = cloudpickle.loads(cloudpickle.dumps(sampler))
    assert np.array_equal(
        *(x.create_draw_function()(np.random.default_rng(0), 4, lambda: None) for x in (sampler, unpickled))
    )
    with pytest.raises(InputError, match="use pg or fd"):
        sx.draw(black_box_problem, "mb", 1)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("FrozenLake-v1", {}, "requires the discount gamma"),
        ("FrozenLak-v1", {}, "Did you mean"),
        ("FrozenLake-v1", {"slippery": False}, "did you mean 'is_slippery'"),
        ("Blackjack-v1", {}, "no time limit"),
        ("CartPole-v1", {"policy": sx.LinearPolicy(np.ones(4))}, "a logit for each of 2 actions"),
        ("Taxi", {"fickle_passenger": True, "black_box": False}, "fickle_passenger=True"),
    ],
)
def test_invalid_environment_raises_input_error(name, settings, message):
    with pytest.raises(InputError, match=message):
        sx.load(f"gym:{name}", **settings)
