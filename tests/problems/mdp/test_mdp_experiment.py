"""Tests of sample-size results on MDPs."""

import pytest

import samplecx as sx


def test_coin_failure_probability_is_nonmonotone_in_n():
    failing = sx.failure_curve(sx.load("coin"), eps=0.1, n_max=110, replications=1_500_000).rate > 0.05
    assert [n for n in range(88, 111) if failing[n - 1]] == [88, 89, 90, 91, 93, 95, 96, 98, 100, 105]


def test_eps_below_truncation_or_liu_hessian_bias_is_unreachable():
    truncated = sx.sample_complexity(sx.load("bandit"), eps=1)
    assert (truncated.label, truncated.bias, truncated.bias_error) == (
        "unreachable",
        pytest.approx(1.23276, abs=1e-5),
        0,
    )
    assert sx.sample_complexity(sx.load("bandit", target="truncated"), eps=1).label == "certified"
    assert sx.sample_complexity(sx.load("flat-bandit"), "liu-hessian", eps=30).label == "unreachable"


@pytest.mark.slow
def test_compare_ranks_estimators_at_default_horizon():
    problem = sx.load("two-states", H=None, gamma=0.5)
    assert (problem.horizon, problem.target) == (20, "infinite")
    frame = sx.compare(problem, rel_eps=0.5, precision=0.2).to_frame().set_index("estimator")
    assert list(frame["label"]) == ["certified"] * 4
    assert frame["n"]["pg"] < frame["n"]["gpomdp"] < frame["n"]["reinforce"]


@pytest.mark.parametrize(
    ("estimator", "variance_ratio"),
    [("value", 1), ("pg", 9.5), ("reinforce", 10), (sx.FD(step=0.1), 2100), ("hessian", None)],
)
@pytest.mark.parametrize("tolerance", [{"rel_eps": 0.1}, {"eps": 1e-5}])
def test_rare_reward_is_not_certified(estimator, variance_ratio, tolerance):
    """The reward has probability 2^-20. The Hessian has no exact variance, and the sample's is not reported."""
    result = sx.sample_complexity(sx.load("chain"), estimator, **tolerance, max_draws=30_000)
    assert (result.label, result.n, result.n_stable, result.interval.high) == ("partial", None, None, None)
    assert result.variance == (None if variance_ratio is None else pytest.approx(variance_ratio * 2**-20, rel=1e-3))
    assert result.bias < 1e-8


def test_interval_includes_failures_caused_by_rare_reward():
    """One rollout in 1,024 has a reward, so the failure probability exceeds delta again from about n = 53."""
    result = sx.sample_complexity(sx.load("chain", states=10, horizon=10), "value", eps=0.002, precision=0.3)
    assert (result.n, result.label) == (1, "certified")
    assert result.interval.high > 1000


@pytest.mark.slow
def test_draw_count_is_bounded_when_pilot_has_fewer_draws_than_parameters():
    result = sx.sample_complexity(sx.load("garnet", states=3000, actions=10, horizon=10), rel_eps=1)
    assert result.label == "certified" and result.draws < 2000 * result.n + 20_000


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        ("mb", "estimator 'mb' does not support an MDP"),
        (sx.PG(action_noise=0.1), "action_noise must be None.*got 0.1"),
        (sx.PG(baseline="fitted"), "baseline='fitted' is not supported"),
    ],
)
def test_unsupported_estimator_raises_value_error(estimator, message):
    with pytest.raises(ValueError, match=message):
        sx.draw(sx.load("bandit"), estimator, 1)
