"""Tests of the estimators' kernels on MDPs."""

import math

import numpy as np
import pytest
from hypothesis import given
from support.mdps import SINGLE_ROLLOUT_ESTIMATORS, compute_moments, compute_reference_value, generate_mdps

import samplecx as sx
from samplecx.compiler.codegen.rng import Streams
from samplecx.montecarlo.counting import ReplicationSchedule, count_failures
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.montecarlo.final_errors import sample_final_errors
from samplecx.montecarlo.metrics import ChordMetric, ErrorMetric
from samplecx.problems.experiments import create_experiment
from samplecx.runtime.executor import ChunkExecutor


@pytest.mark.parametrize(
    "estimator", [*SINGLE_ROLLOUT_ESTIMATORS, sx.FD(step=0.3), sx.FD(step=0.3, scheme="forward", common_noise=True)]
)
@given(mdp=generate_mdps(states=(3, 3)))
@pytest.mark.slow
def test_sample_means_match_exact_means(mdp, estimator):
    problem = sx.TabularProblem(*mdp[:2], **mdp[2])
    sample, (mean, variance) = sx.draw(problem, estimator, 8000), compute_moments(problem, estimator)
    assert np.linalg.norm(sample.mean(axis=0) - mean) <= 4.5 * math.sqrt(sample.var(axis=0).sum() / 8000) + 1e-9
    if variance is not None:
        squares = ((sample - mean) ** 2).sum(axis=1)
        assert abs(squares.mean() - variance) <= 5 * squares.std() / math.sqrt(8000) + 1e-8


@pytest.mark.parametrize("rewards", [(200, 2), (200, 2, 200)])
def test_rollouts_are_correct_with_32_bit_tape_indices(rewards):
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.full(200, 0.3), (200, 2)), 1 + rng.normal(size=rewards)
    options = {"gamma": 0.9, "horizon": 3, "start": np.eye(200)[199], "features": rng.normal(size=(200, 2, 2))}
    problem, R = sx.TabularProblem(P, R, **options), R.reshape(200, 2, -1)
    gradient = [
        (compute_reference_value(P, R, options, x, 3) - compute_reference_value(P, R, options, -x, 3)) / 2e-5
        for x in 1e-5 * np.eye(2)
    ]
    for estimator in ("pg", sx.FD(step=0.05, common_noise=True)):
        sample = sx.draw(problem, estimator, 200_000)
        assert (np.abs(sample.mean(axis=0) - gradient) < 4 * sample.std(axis=0) / math.sqrt(len(sample))).all()


@pytest.mark.parametrize(("estimator", "actions"), [("pg", 3), ("reinforce", 10), ("gpomdp", 2)])
def test_sparse_and_dense_accumulators_produce_equal_counts(estimator, actions, monkeypatch):
    """Half of all transitions are self-loops, so the runs of a sparse draw overlap."""
    rng = np.random.default_rng(0)
    P = (rng.dirichlet(np.ones(30), (30, actions)) + np.eye(30)[:, None]) / 2
    problem = sx.TabularProblem(P, rng.normal(size=(30, actions)), gamma=0.9, horizon=6)
    experiment = create_experiment(problem, estimator)
    sampler, target, plan = (
        experiment.build_untuned_sampler(),
        sx.true_gradient(problem),
        ReplicationSchedule.create_uniform_schedule(np.arange(1, 300), 50),
    )

    def count_with_metric(is_angular):
        criterion = FailureCriterion(
            target.value, 0.7 * target.norm, (0.5, 1.0, 2.0), ChordMetric() if is_angular else ErrorMetric()
        )
        with ChunkExecutor(1) as executor:
            counts = count_failures(executor, sampler, criterion, plan, Streams(0), "")
            errors = sample_final_errors(executor, sampler, criterion, Streams(0), 20, 50, 50)
        return np.concatenate([counts.any_failure_count.ravel(), counts.peaks, errors.largest])

    sparse = [count_with_metric(False), count_with_metric(True)]
    monkeypatch.setattr("samplecx.montecarlo.accumulators._MAX_SPARSE_TARGET_NORM", 0)
    assert sampler.sparse_sampler and len(set(sparse[0][:900])) > 10
    np.testing.assert_allclose(sparse, [count_with_metric(False), count_with_metric(True)], rtol=1e-9)


@pytest.mark.slow
def test_estimators_are_unbiased_when_rollouts_visit_few_states():
    problem = sx.load("garnet", states=30, horizon=4).at(np.random.default_rng(0).normal(size=90))
    for estimator in ("pg", "reinforce", sx.FD(step=0.01, directions="sphere", common_noise=True)):
        sample = sx.draw(problem, estimator, 100_000)
        error = np.linalg.norm(sample.mean(axis=0) - sx.true_gradient(problem).value)
        assert error < 2 * math.sqrt(sample.var(axis=0).sum() / len(sample))


def test_operator_norm_failure_rate_matches_numpy():
    problem, estimator = sx.load("garnet", states=2, horizon=3), sx.Hessian(norm="operator")
    errors = (
        sx.draw(problem, estimator, 100_000) - create_experiment(problem, estimator).compute_target(None, None).value
    )
    sizes = np.abs(np.linalg.eigvalsh(errors.reshape(-1, 6, 6))).max(axis=1)
    for eps in np.quantile(sizes, [0.2, 0.9]) * 1.0001:
        rate = sx.failure_curve(problem, estimator, eps=eps, n_max=1, replications=100_000).rate[0]
        assert rate == pytest.approx((sizes >= eps).mean(), abs=0.008)
        assert (np.linalg.norm(errors, axis=1) >= eps).mean() > rate + 0.01


@pytest.mark.parametrize("has_features", [False, True])
@pytest.mark.parametrize("estimator", SINGLE_ROLLOUT_ESTIMATORS)
def test_terminal_state_contributes_no_score(estimator, has_features):
    """Every episode ends after one step, so any horizon gives the draws of a one-step bandit."""
    P, R = np.eye(2)[[[1, 1, 1], [0, 0, 1]]], [[1, 0, 3], [7, 8, 9]]
    features = np.random.default_rng(0).normal(size=(2, 3, 2)) if has_features else None
    options = {"gamma": 0.9, "features": features, "theta": np.linspace(-1, 1, 2 if has_features else 6)}
    episodic = sx.TabularProblem(P, R, horizon=9, terminal=[1], **options)
    one_step = sx.TabularProblem(P, R, horizon=1, **options)
    for actual, expected in zip(
        compute_moments(episodic, estimator), compute_moments(one_step, estimator), strict=True
    ):
        assert actual == pytest.approx(expected, abs=1e-12)
    actual, expected = (np.unique(sx.draw(x, estimator, 500).round(9), axis=0) for x in (episodic, one_step))
    assert actual == pytest.approx(expected)
