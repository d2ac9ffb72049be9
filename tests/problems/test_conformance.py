"""The sample mean of every estimator on every problem family, compared with a value computed without samplecx."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy import special
from support import reference

import samplecx as sx
from samplecx.estimators.base import Estimator
from samplecx.estimators.registry import NAMED_ESTIMATORS

MAX_STANDARD_ERRORS = 4.5
MAX_RELATIVE_TOLERANCE = 0.25  # a larger tolerance could hide a wrong factor, so the case needs more draws
STEP, ACTION_NOISE = 0.4, 0.5

A, B = np.array([[0.9, 0.2], [-0.1, 0.8]]), np.array([[0.0], [0.5]])
Q, R = np.array([[1, 0.2], [0.2, 2]]), 0.5
GAIN, S0 = np.array([0.3, 0.4]), np.array([1.0, -1.0])
REGULATOR_HORIZON, PROCESS_NOISE = 4, 0.3

TRANSITIONS = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.7, 0.3], [0.1, 0.9]]])
REWARDS = np.array([[0.1, -0.4], [0.5, 1.0]])
LOGITS = np.array([0.5, -0.5, 0.0, 1.0])
MDP_HORIZON, GAMMA = 3, 0.9

SAMPLE_MEAN = np.array([1.0, -2.0, 0.5])
SAMPLE_ROWS = np.random.default_rng(0).exponential(size=(50, 3)) * SAMPLE_MEAN


def create_regulator(**options):
    return sx.lqr(A, B, Q, [[R]], K=[GAIN], s0=S0, horizon=REGULATOR_HORIZON, noise=PROCESS_NOISE, **options)


def compute_regulator_return(gain, action_noise=0.0):
    """Return J at `gain`, by the recursion for the second moment of the state."""
    loop = A - B * gain
    moment, total = np.outer(S0, S0), 0.0
    for _ in range(REGULATOR_HORIZON):
        total -= np.trace((Q + R * np.outer(gain, gain)) @ moment) + R * action_noise**2
        moment = loop @ moment @ loop.T + PROCESS_NOISE**2 * np.eye(2) + action_noise**2 * B @ B.T
    return total


def compute_regulator_gradient(action_noise=0.0):
    return reference.differentiate_numerically(partial(compute_regulator_return, action_noise=action_noise), GAIN)


def create_mdp():
    return sx.TabularProblem(TRANSITIONS, REWARDS, gamma=GAMMA, horizon=MDP_HORIZON, theta=LOGITS)


def iterate_trajectories(logits):
    """Yield the probability, the discounted return and the states of every trajectory of the MDP."""
    policy = special.softmax(logits.reshape(2, 2), axis=1)
    for successors in itertools.product(range(2), repeat=MDP_HORIZON - 1):
        states = np.array([0, *successors])
        for actions in map(np.array, itertools.product(range(2), repeat=MDP_HORIZON)):
            probability = policy[states, actions].prod() * TRANSITIONS[states[:-1], actions[:-1], states[1:]].prod()
            yield probability, GAMMA ** np.arange(MDP_HORIZON) @ REWARDS[states, actions], states


def compute_mdp_return(logits=LOGITS):
    return sum(probability * total for probability, total, _ in iterate_trajectories(logits))


def compute_mdp_gradient(logits=LOGITS):
    return reference.differentiate_numerically(compute_mdp_return, logits, 1e-2)


def compute_mdp_hessian():
    return reference.differentiate_numerically(compute_mdp_gradient, LOGITS, 1e-2)


def compute_liu_hessian_mean():
    """Return E[G·K], where K sums the Hessians of log π, which do not depend on the action."""
    policy = special.softmax(LOGITS.reshape(2, 2), axis=1)
    hessians = np.array([np.kron(np.diag(np.eye(2)[s]), np.outer(p, p) - np.diag(p)) for s, p in enumerate(policy)])
    return sum(p * total * hessians[states].sum(axis=0) for p, total, states in iterate_trajectories(LOGITS))


def compute_fd_mean(compute_return, theta, estimator):
    """Return the mean of FD. For random directions, theta must have size 2 and J must be a low-degree polynomial."""
    if estimator.directions == "coordinate":
        offsets = STEP * np.eye(theta.size)
        if estimator.scheme == "forward":
            return [(compute_return(theta + offset) - compute_return(theta)) / STEP for offset in offsets]
        return [(compute_return(theta + offset) - compute_return(theta - offset)) / (2 * STEP) for offset in offsets]
    if estimator.directions == "sphere":
        rule = [(np.array([np.cos(angle), np.sin(angle)]), 2 / 16) for angle in np.arange(16) * np.pi / 8]
    else:
        nodes, weights = np.polynomial.hermite_e.hermegauss(8)
        rule = [(nodes[[i, j]], weights[i] * weights[j] / (2 * np.pi)) for i in range(8) for j in range(8)]
    return sum(weight * u * compute_return(theta + STEP * u) / STEP for u, weight in rule)


def draw_normal_samples(rng, size):
    return rng.normal(SAMPLE_MEAN, 2.0, (size, 3))


PROBLEMS = {
    "control": create_regulator,
    "black box": partial(create_regulator, black_box=True),
    "mdp": create_mdp,
    "sample array": partial(sx.from_samples, SAMPLE_ROWS),
    "sample function": partial(sx.from_sampler, draw_normal_samples),
}


class Case(NamedTuple):
    family: str
    estimator: Estimator | None
    compute_expected: Callable[[], object]
    draw_count: int


PG_VARIANTS = {
    "exact": sx.PG(ACTION_NOISE, "exact"),
    "fitted": sx.PG(ACTION_NOISE, "fitted"),
    "gpomdp": sx.PG(ACTION_NOISE, "none"),
    "reinforce": sx.PG(ACTION_NOISE, "none", whole_return=True),
}
FD_VARIANTS = [
    sx.FD(STEP, common_noise, directions, scheme)
    for common_noise in (False, True)
    for directions in ("coordinate", "sphere", "gaussian")
    for scheme in ("central", "forward", "one-point")
]
AXIS_FD_VARIANTS = [fd for fd in FD_VARIANTS if fd.directions == "coordinate"]
BLACK_BOX_PG_NAMES = "fitted", "gpomdp", "reinforce"
BLACK_BOX_FD_VARIANTS = [
    sx.FD(STEP),
    sx.FD(STEP, common_noise=True, scheme="forward"),
    sx.FD(STEP, common_noise=True, directions="sphere"),
    sx.FD(STEP, common_noise=True, directions="gaussian"),
]
compute_noisy_gradient = partial(compute_regulator_gradient, ACTION_NOISE)
compute_regulator_fd_mean = partial(compute_fd_mean, compute_regulator_return, GAIN)
compute_mdp_fd_mean = partial(compute_fd_mean, compute_mdp_return, LOGITS)

CASES = [
    Case("control", sx.MB(), compute_regulator_gradient, 2_000_000),
    *(Case("control", pg, compute_noisy_gradient, 2_000_000) for pg in PG_VARIANTS.values()),
    *(Case("control", fd, partial(compute_regulator_fd_mean, fd), 1_000_000) for fd in FD_VARIANTS),
    *(Case("black box", PG_VARIANTS[name], compute_noisy_gradient, 40_000) for name in BLACK_BOX_PG_NAMES),
    *(Case("black box", fd, partial(compute_regulator_fd_mean, fd), 5_000) for fd in BLACK_BOX_FD_VARIANTS),
    Case("black box", sx.FD(STEP, scheme="one-point"), partial(compute_regulator_fd_mean, sx.FD(STEP)), 20_000),
    *(Case("mdp", NAMED_ESTIMATORS[name], compute_mdp_gradient, 500_000) for name in ("pg", "gpomdp", "reinforce")),
    *(Case("mdp", fd, partial(compute_mdp_fd_mean, fd), 500_000) for fd in AXIS_FD_VARIANTS),
    Case("mdp", sx.Value(), compute_mdp_return, 500_000),
    Case("mdp", sx.Hessian(), compute_mdp_hessian, 500_000),
    Case("mdp", sx.Hessian(unbiased=False), compute_liu_hessian_mean, 500_000),
    Case("sample array", None, partial(SAMPLE_ROWS.mean, axis=0), 200_000),
    Case("sample function", None, SAMPLE_MEAN.copy, 200_000),
]


def create_parameter(case):
    settings = [case.estimator.name, *vars(case.estimator).values()] if case.estimator else []
    marks = [pytest.mark.slow] if case.family == "black box" else []
    return pytest.param(case, id="-".join(map(str, [case.family, *settings])), marks=marks)


@pytest.mark.parametrize("case", [create_parameter(case) for case in CASES])
def test_sample_mean_matches_exact_mean(case):
    draws = sx.draw(PROBLEMS[case.family](), case.estimator, case.draw_count)
    expected = np.ravel(case.compute_expected())
    tolerance = MAX_STANDARD_ERRORS * draws.std(axis=0) / np.sqrt(case.draw_count) + 1e-9
    assert np.linalg.norm(tolerance) < MAX_RELATIVE_TOLERANCE * np.linalg.norm(expected)
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - expected), tolerance)


def test_every_named_estimator_has_a_conformance_case():
    assert {case.estimator.name for case in CASES if case.estimator} == NAMED_ESTIMATORS.keys()


@pytest.mark.parametrize(
    ("family", "action_noise", "compute_expected"),
    [
        ("control", None, compute_regulator_gradient),
        ("control", ACTION_NOISE, compute_noisy_gradient),
        ("mdp", None, compute_mdp_gradient),
    ],
)
def test_exact_target_matches_independent_gradient(family, action_noise, compute_expected):
    target = sx.true_gradient(PROBLEMS[family](), action_noise=action_noise)
    assert target.error == 0
    assert target.value == pytest.approx(compute_expected(), rel=1e-9 if family == "control" else 1e-7)
