"""Tests of exact values, derivatives and moments on MDPs."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.mdps import (
    SINGLE_ROLLOUT_ESTIMATORS,
    compute_log_policy,
    compute_moments,
    compute_reference_value,
    generate_mdps,
)

import samplecx as sx
from samplecx.estimators.base import Estimator
from samplecx.problems.experiments import create_experiment
from samplecx.problems.mdp import exact
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.moments import compute_exact_moments


def compute_eigenvalues(flat):
    return np.linalg.eigvalsh(flat.reshape(2 * [math.isqrt(flat.size)]))


@given(generate_mdps() | generate_mdps(states=(9, 12)), st.booleans())
def test_exact_derivatives_match_finite_differences(mdp, infinite):
    P, R, options = mdp
    infinite &= options["gamma"] < 1
    problem, horizon = sx.TabularProblem(P, R, **options), None if infinite else options["horizon"]
    theta, moves = options["theta"], 1e-5 * np.eye(len(options["theta"]))
    chain, forward, backward = (
        MarkovChain.from_problem(problem, theta[:, None] + x) for x in (np.zeros((1, 1)), moves, -moves)
    )
    assert exact.compute_value(chain, horizon)[0] == pytest.approx(
        compute_reference_value(P, R, options, theta, horizon or 70)
    )
    for function, derivative in (
        (exact.compute_value, exact.compute_gradient),
        (exact.compute_gradient, exact.compute_hessian),
    ):
        differences = (function(forward, horizon) - function(backward, horizon)) / 2e-5
        assert derivative(chain, horizon)[..., 0] == pytest.approx(differences, abs=1e-7)


@given(generate_mdps(states=(1, 2), horizon=3))
def test_exact_moments_match_enumeration_of_trajectories(mdp):
    P, R, options = mdp
    problem, gamma, horizon = sx.TabularProblem(P, R, **options), options["gamma"], options["horizon"]
    pi = np.exp(compute_log_policy(P, options, options["theta"]))
    features = np.eye(pi.size).reshape(*pi.shape, -1) if options["features"] is None else options["features"]
    scores = features - np.einsum("sa,sai->si", pi, features)[:, None]
    values = [
        [compute_reference_value(P, R, options | {"start": s}, options["theta"], horizon - t) for s in np.eye(len(P))]
        for t in range(horizon)
    ]
    probabilities, terms = [], {name: [] for name in SINGLE_ROLLOUT_ESTIMATORS}
    for first, *rest in itertools.product(range(len(P)), *[list(np.ndindex(P.shape[1:]))] * horizon):
        states, actions = [first, *(s for _, s in rest)], [a for a, _ in rest]
        steps = states[:-1], actions, states[1:]
        probabilities.append(options["start"][first] * (pi[steps[:2]] * P[steps]).prod())
        reward_to_go, step_scores = np.cumsum((gamma ** np.arange(horizon) * R[steps])[::-1])[::-1], scores[steps[:2]]
        curvature = -np.einsum("ta,tai,taj->ij", pi[steps[0]], scores[steps[0]], scores[steps[0]])
        baseline, total = [gamma**t * values[t][s] for t, s in enumerate(steps[0])], step_scores.sum(axis=0)
        hessians = reward_to_go[0] * (np.outer(total, total) + curvature), reward_to_go[0] * curvature
        for name, term in zip(
            SINGLE_ROLLOUT_ESTIMATORS,
            (
                reward_to_go[0],
                (reward_to_go - baseline) @ step_scores,
                reward_to_go @ step_scores,
                reward_to_go[0] * total,
                *hessians,
            ),
            strict=True,
        ):
            terms[name].append(np.ravel(term))
    for name, draws in terms.items():
        (mean, variance), expected = compute_moments(problem, name), np.array(probabilities) @ draws
        assert mean == pytest.approx(expected, abs=1e-9)
        if "hessian" not in name:
            assert variance == pytest.approx(np.array(probabilities) @ ((draws - expected) ** 2).sum(axis=1), abs=1e-8)


def test_bandits_match_reference_values():
    flat, bandit = sx.load("flat-bandit"), sx.load("bandit")
    assert (
        create_experiment(flat, "value").compute_target(None, None).norm,
        compute_moments(flat, "value")[0],
    ) == pytest.approx((10, 6.513215599))
    assert compute_moments(flat, "reinforce")[1] == pytest.approx(212.1098872)
    assert compute_eigenvalues(sx.draw(flat, "liu-hessian", 1)) == pytest.approx([-32.566078, 0])
    assert sx.true_gradient(bandit).value == pytest.approx([2.5, -2.5])
    assert exact.compute_hessian(MarkovChain.from_problem(bandit), None) == pytest.approx(0)
    assert compute_moments(bandit, "value")[0] == pytest.approx(3.2566078)
    assert np.append(*compute_moments(bandit, "reinforce")) == pytest.approx([1.6283039, -1.6283039, 62.9534997])
    assert compute_eigenvalues(compute_moments(bandit, "liu-hessian")[0]) == pytest.approx([-16.283039, 0])


def test_two_state_mdp_matches_reference_values():
    problem = sx.load("two-states")
    assert exact.compute_value(MarkovChain.from_problem(problem), None) == pytest.approx(4.188166135272, abs=1e-11)
    assert sx.true_gradient(problem).value == pytest.approx([-0.8196479888, 0.8196479888, -1.0461092487, 1.0461092487])
    assert compute_eigenvalues(exact.compute_hessian(MarkovChain.from_problem(problem), None)) == pytest.approx(
        [-0.43996188, 0, 0, 0.29482797]
    )
    mean, variance = compute_moments(problem, "reinforce")
    actual = compute_moments(problem, "value")[0][0], np.linalg.norm(mean), variance
    assert actual == pytest.approx((3.594014994632, 1.599168120624, 115.9598681), rel=1e-9)
    assert compute_eigenvalues(compute_moments(problem, "liu-hessian")[0]) == pytest.approx(
        [-15.0266633, -13.2383861, 0, 0]
    )
    assert sx.sample_complexity(sx.load("two-states", H=52), eps=1, precision=0.1).n == pytest.approx(1200, rel=0.15)


def test_frozen_lake_matches_reference_values_with_per_transition_rewards():
    lake = sx.load("frozen-lake")
    targets = [
        create_experiment(lake, x).compute_target(None, None).norm for x in ("value", "pg", sx.Hessian(norm="operator"))
    ]
    assert targets == pytest.approx([0.004477260688, 0.002165776428, 0.000893452364], abs=1e-12)
    assert compute_moments(lake, "value")[0] == pytest.approx(0.004477244540, abs=1e-12)
    rows = lake.transitions
    averaged = sx.TabularProblem(rows.sparse_matrix.reshape(16, 4, 16), rows.mean_reward, gamma=0.9, horizon=50)
    assert [compute_moments(x, "reinforce")[1] for x in (lake, averaged)] == pytest.approx(
        [0.0649914, 0.0381010], abs=1e-7
    )


def test_large_sparse_mdp_has_exact_gradient_and_rejects_hessian():
    problem = sx.load("garnet", states=10_000, actions=10)
    gradient, move = sx.true_gradient(problem).value, 1e-4 * np.random.default_rng(0).normal(size=(100_000, 1))
    forward, backward = exact.compute_value(MarkovChain.from_problem(problem, np.hstack([move, -move])), 400)
    assert gradient @ move[:, 0] == pytest.approx((forward - backward) / 2, rel=1e-6)
    with pytest.raises(ValueError, match=r"100,000 × 100,000 \(80,000 MB"):
        sx.sample_complexity(problem, "hessian", eps=1)


def test_slowly_mixing_sparse_chain_preserves_relative_precision():
    problem = sx.load("chain", states=600, gamma=0.999, horizon=None)
    assert exact.compute_value(MarkovChain.from_problem(problem), None)[0] == pytest.approx(
        0.5**600 * 0.999**599, rel=1e-9, abs=0
    )


def test_variance_has_no_catastrophic_cancellation_for_large_rewards():
    P, R = np.full((2, 2, 2), 0.5), np.array([[0.0, 1.0], [0.5, 0.2]])
    unshifted, shifted = (sx.TabularProblem(P, R + offset, gamma=0.9, horizon=5) for offset in (0, 1e7))
    assert compute_moments(shifted, "value")[1] == pytest.approx(compute_moments(unshifted, "value")[1], rel=1e-7)
    assert sx.sample_complexity(shifted, "pg", eps=0.1).variance == pytest.approx(
        compute_moments(unshifted, "pg")[1], rel=0.05
    )


def test_biased_estimator_without_registered_mean_raises_not_implemented_error():
    class Biased(Estimator):
        pass

    chain = MarkovChain.from_problem(sx.load("bandit"))
    with pytest.raises(NotImplementedError, match="'biased' is biased and has no registered compute_mean"):
        compute_exact_moments(Biased(), chain, np.zeros(2))
