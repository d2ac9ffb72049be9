"""Tests of `train`."""

import numpy as np
import pytest

import samplecx as sx


def test_noiseless_mb_training_matches_gradient_ascent():
    problem, theta = sx.load("double-integrator", sigma=0), np.array([0.2, 0.8])
    run = sx.train(problem, "mb", rate=0.01, steps=7, clip=2, every=3)
    for _ in range(7):
        gradient = sx.true_gradient(problem.at(theta)).value
        theta += 0.01 * gradient * min(1, 2 / np.linalg.norm(gradient))
    assert list(run.steps) == [0, 3, 6, 7]
    assert run.thetas[0, -1] == pytest.approx(theta)
    assert (np.diff(run.returns[0]) > 0).all()


@pytest.mark.parametrize("estimator", [sx.PG(0.1), sx.FD(0.02, directions="sphere")])
def test_training_converges_to_optimal_gain_for_any_thread_count(estimator):
    options = {"rate": 0.003, "steps": 3000, "clip": 5, "every": 1000, "starts": [[-0.3], [-1.2]]}
    runs = [sx.train(sx.load("linear", sigma=0.01), estimator, threads=threads, **options) for threads in (1, 2)]
    assert runs[0].thetas[:, -1, 0] == pytest.approx([-0.9, -0.9], abs=0.05)
    assert runs[0].to_frame().equals(runs[1].to_frame())


def test_pg_training_is_invariant_to_reward_offset():
    """The moving-average baseline cancels a constant that is added to every reward."""

    def create_problem(offset):
        return sx.ControlProblem(
            lambda s, a: s, lambda s, a: offset - a[0] ** 2, sx.LinearPolicy([[1.0]]), s0=[1.0], horizon=3, noise=0
        )

    plain, shifted = (
        sx.train(create_problem(offset), sx.PG(0.1), rate=0.001, steps=500).thetas for offset in (0, 1000)
    )
    assert shifted == pytest.approx(plain)
    assert plain[0, -1, 0] < 0.2
