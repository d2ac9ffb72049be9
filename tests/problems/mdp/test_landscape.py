"""Tests of suprema and stationary points over a ball of parameters."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import samplecx as sx
from samplecx.api.stationary import find_true_stationary_points
from samplecx.compiler.codegen.rng import Streams
from samplecx.problems.experiments import create_experiment
from samplecx.problems.mdp import estimands, exact
from samplecx.problems.mdp.landscape.common_random_numbers import CoupledSampler
from samplecx.problems.mdp.landscape.trajectory_classes import TrajectoryClasses
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.runtime.executor import ChunkExecutor


def compute_coupled_means(problem, name, thetas, replications, n):
    compute_means = CoupledSampler(problem, create_experiment(problem, name).estimator).bind_streams(
        Streams(0), n, np.zeros(1, np.int64)
    )
    return compute_means(MarkovChain.from_problem(problem, thetas).pi, np.asarray(replications)[:, None])[..., 0]


@pytest.mark.parametrize("name", ["value", "reinforce", "gpomdp", "hessian", "liu-hessian"])
def test_common_random_numbers_preserve_mean_at_each_theta(name):
    problem = sx.load("two-states", horizon=5)
    for theta in np.random.default_rng(0).normal(size=(2, 4, 1)):
        means = compute_coupled_means(problem, name, np.repeat(theta, 400, axis=1), range(400), 101)
        expected = estimands.compute_mean(
            create_experiment(problem, name).estimator, MarkovChain.from_problem(problem, theta)
        )
        assert (np.abs(means.mean(axis=1) - expected[:, 0]) <= 4.5 * means.std(axis=1) / 20 + 1e-12).all()


def test_actions_are_sampled_by_inverse_cdf():
    """On fixed random words, the bandit's return is then monotone in the probability of the rewarded action."""
    [values] = compute_coupled_means(
        sx.load("bandit"), "value", np.outer([1, 0], np.linspace(-2, 2, 500)), [7] * 500, 37
    )
    assert np.diff(values).min() == 0 < np.diff(values).max()


def test_searched_supremum_matches_kolmogorov_distribution():
    """For one coin toss, the value's error over all thetas is that of an empirical distribution function."""
    result = sx.uniform(sx.load("coin"), n=200, radius=4, replications=400)
    assert 0.9 < np.median(result.suprema) / stats.kstwo(200).median() < 1.03
    assert result.interval[0] < stats.kstwo(200).isf(0.05) < 1.05 * result.searched_interval[1]
    for_eps = sx.uniform(sx.load("coin"), eps=stats.kstwo(200).isf(0.05), radius=4)
    assert for_eps.interval[0] <= 200 <= for_eps.searched_interval[1] < 2 * for_eps.interval[0]


@pytest.mark.slow
def test_uniform_result_reports_bias_and_sampling_error_separately():
    result = sx.uniform(sx.load("bandit"), "value", n=1000, threads=1)
    assert result.bias == pytest.approx(10 * 0.9**10 / (1 + math.exp(-math.sqrt(2))), rel=1e-3)
    assert (result.sampling_error, result.eps) == pytest.approx((0.09, result.bias + 0.05), abs=0.03)
    assert all(phrase in str(result) for phrase in ("common random numbers", "lower bound"))
    assert result.to_dict() == sx.uniform(sx.load("bandit"), "value", n=1000, threads=3).to_dict()
    assert sx.uniform(sx.load("bandit"), "value", eps=2).label == "unreachable"


def test_truncation_shifts_corridor_maximum():
    result = sx.stationary_points(sx.load("corridor", H=5), n=10**10, radius=2)
    [point] = result.points
    assert (point.theta[0], *result.values, *point.eigenvalues) == pytest.approx((0.39145865, 3.95467556, -1.24309167))
    assert result.distance == pytest.approx(0.16433, abs=2e-5)
    truncated = [
        find_true_stationary_points(sx.load("corridor", H=H, target="truncated"), 2)[0].theta[0] for H in (5, 10, 20)
    ]
    assert truncated == pytest.approx([0.55578424, 0.44402165, 0.40014294])


@pytest.mark.slow
def test_ladder_stationary_points_match_reference_values():
    ladder = sx.load("ladder")
    result = sx.stationary_points(ladder, n=10**6, radius=2, replications=3000)
    assert [point.theta[0] for point in result.points] == pytest.approx(np.array([-1, 1]) * math.log(2 + math.sqrt(3)))
    assert [point.index for point in result.points] == [1, 0]
    assert (*result.values, result.zeta) == pytest.approx((0.52191343, 0.28808657, 0.11691343))
    assert exact.compute_liu_hessian(
        MarkovChain.from_problem(ladder.at(result.points[1].theta))
    ).item() == pytest.approx(-0.14404, abs=1e-5)
    scaled = 1000 * result.distances
    medians = *np.median(scaled, axis=0), np.median(scaled.max(axis=1)), 1000 * result.distance
    assert medians == pytest.approx((2.3365, 2.3365, 3.64, 7.75), rel=0.07)
    assert sx.stationary_points(ladder, n=100, radius=2, replications=3000).missed == pytest.approx(0.14, abs=0.025)


def test_saddle_points_are_found_in_two_dimensions():
    """The start state selects one of two ladders, each of which has a separate parameter."""
    ladder = sx.load("ladder")
    P, features = np.zeros((14, 2, 14)), np.zeros((14, 2, 2))
    for k in range(2):
        block = slice(7 * k, 7 * k + 7)
        P[block, :, block], features[block, :, k] = (
            ladder.transitions.sparse_matrix.reshape(7, 2, 7),
            ladder.policy.features[..., 0],
        )
    R, start = np.tile(ladder.transitions.mean_reward, (2, 1)), np.isin(range(14), [0, 7]) / 2
    result = sx.stationary_points(
        sx.TabularProblem(P, R, gamma=0.9, horizon=3, start=start, features=features),
        n=10**6,
        radius=2.5,
        replications=20,
    )
    assert sorted(point.index for point in result.points) == [0, 1, 1, 2]
    assert result.distances.max() < 0.03


def test_simulated_and_enumerated_trajectory_classes_match_exact_objective():
    problem, thetas = sx.load("corridor", H=6), np.array([[-0.5, 0.0, 0.7]])
    with ChunkExecutor() as executor:
        simulated, enumerated = (
            TrajectoryClasses.from_simulation(executor, problem, Streams(0), 200_000),
            TrajectoryClasses.from_enumeration(problem),
        )
    expected = exact.compute_value(MarkovChain.from_problem(problem, thetas), 6)
    assert enumerated.compute_weighted_means(enumerated.probabilities[:, None], thetas)[0] == pytest.approx(expected)
    assert simulated.compute_weighted_means(simulated.probabilities[:, None], thetas)[0] == pytest.approx(
        expected, rel=0.02
    )


def test_tabular_softmax_has_only_degenerate_stationary_points():
    assert "a tabular softmax has none" in str(sx.stationary_points(sx.load("flat-bandit"), n=100))


def test_uniform_command_prints_json(cli):
    result = json.loads(cli("uniform", "bandit", "--n", 50, "-e", "hessian", "--set", "norm=operator", "--json").stdout)
    assert (result["coupling"], result["settings"]["norm"], len(result["suprema"])) == (
        "common random numbers",
        "operator",
        200,
    )


def test_stationary_command_prints_points_and_writes_figure(cli, tmp_path):
    assert "index=1" in cli("stationary", "ladder", "--n", "1e4", "--radius", 2, "--out", "out").stdout
    assert (tmp_path / "out/stationary.png").exists()


def test_uniform_command_rejects_control_problem(cli):
    assert "must be an MDP" in cli("uniform", "linear", "--n", 5).stderr


@pytest.mark.parametrize("radius", [25, 3000])
def test_stationary_points_are_found_when_radius_is_much_larger_than_feature_scale(radius):
    result = [point.theta[0] for point in find_true_stationary_points(sx.load("ladder"), radius)]
    assert result == pytest.approx([-1.3169579, 1.3169579])


@pytest.mark.parametrize(("name", "n"), [("ladder", 3), ("ladder", 10_000), ("flat-bandit", 100)])
def test_stationary_points_are_equal_after_save_and_load(name, n, tmp_path):
    """At n=3 most replications have an unmatched point, so the distances include infinity."""
    result = sx.stationary_points(sx.load(name), n=n, radius=2, replications=20)
    loaded = sx.read_result(result.save(tmp_path))
    assert loaded == result
    assert repr(loaded) == repr(result)
    assert np.isinf(loaded.distances).any() == (n == 3)
    np.testing.assert_array_equal(loaded.distances, result.distances)
