"""Problems and helpers that the tests of claims share."""

import numpy as np

import samplecx as sx
from samplecx.problems.base import Problem


def verify_claim(*, max_draws=None, **keys):
    """Return the verdict on the claim that has these `keys`."""
    return sx.verify(sx.claim(**keys), max_draws=max_draws).claims[0]


def load_without_exact_distribution(beta=1.0, T=5, sigma=0.1, **settings):
    """Return bastani-mb without its exact distribution, so that every verdict comes from simulation."""
    problem: Problem = sx.load("bastani-mb", beta=beta, T=T, sigma=sigma, **settings)
    problem.exact_distributions = None
    return problem


def create_pendulum(activation=np.sin):
    def step(s, a):
        return np.array([s[0] + 0.05 * s[1], s[1] + 0.05 * (activation(s[0]) + a[0])])

    return sx.ControlProblem(
        step, lambda s, a: np.cos(s[0]), sx.LinearPolicy([[-3.0, -2.0]]), s0=[0.5, 0], horizon=10, noise=0.05
    )
