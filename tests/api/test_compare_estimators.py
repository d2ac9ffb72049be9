"""Tests of `compare`: its ranking of estimators, its table and its plot."""

from dataclasses import replace

import numpy as np

import samplecx as sx
from samplecx.api.comparison import Comparison


def test_compare_reports_estimator_with_fewest_rollouts_for_shared_target():
    comparison = sx.compare(sx.load("double-integrator"), rel_eps=0.1, precision=0.2)
    table = comparison.to_frame().set_index("estimator")
    assert (comparison.cheapest, list(table.index)) == ("mb", ["mb", "pg", "fd"])
    assert comparison["mb"].target is comparison["pg"].target is comparison["fd"].target
    assert table.loc["fd", "rollouts"] == 4 * table.loc["fd", "n"]
    assert (table[["seconds", "variance"]] > 0).all(axis=None)
    assert min(table.loc["fd", "step"], table.loc["pg", "action_noise"]) > 0
    assert "cheapest in rollouts: mb" in str(comparison)
    assert comparison.plot().get_ylabel() == "rollouts per gradient"


def test_compare_reports_tie_and_limits_draws_for_expensive_estimators():
    estimators = ["mb", sx.MB(), sx.FD(step=1e-7), sx.FD(step=1.0)]
    comparison = sx.compare(sx.load("linear"), estimators, eps=0.2, confidence=0.99)
    assert (comparison.cheapest, comparison.contenders()) == ("tie", ["mb #1", "mb #2"])
    assert (comparison["fd #1"].label, comparison["fd #2"].label) == ("predicted", "unreachable")
    assert comparison["fd #1"].draws < comparison["fd #1"].settings["max_draws"] / 100
    assert {"predicted", "unreachable"} < set(comparison.plot().get_legend_handles_labels()[1])


def test_compare_is_undecided_when_an_estimator_has_no_measured_sample_size():
    first, second = sx.compare(sx.load("linear"), ["mb", "fd"], eps=0.3, precision=0.5).entries
    stopped = replace(second, result=sx.sample_complexity(sx.load("linear"), "fd", eps=0.3, max_draws=10))
    comparison = Comparison((first, stopped))
    assert comparison.cheapest is None
    assert "undecided between: mb, fd" in str(comparison)


def test_compare_reports_each_training_checkpoint():
    problem, thetas = sx.load("linear"), np.array([[-0.1], [-0.3], [-0.6]])
    comparison = sx.compare(problem, ["mb", "fd"], rel_eps=0.2, thetas=thetas, precision=0.3)
    table = comparison.to_frame()
    assert list(table["checkpoint"]) == [0, 0, 1, 1, 2, 2]
    assert list(table["gradient_norm"][::2]) == [sx.true_gradient(problem.at(theta)).norm for theta in thetas]
    assert comparison.plot().get_xlabel() == "checkpoint"
