"""Random MDPs and NumPy reference values for them."""

import numpy as np
from hypothesis import strategies as st
from scipy import special

from samplecx.problems.experiments import create_experiment

SINGLE_ROLLOUT_ESTIMATORS = ("value", "pg", "gpomdp", "reinforce", "hessian", "liu-hessian")


@st.composite
def generate_mdps(draw, states=(1, 4), horizon=4):
    """Generate (P, R, options) with sparse rows, unavailable actions, per-transition rewards and either policy type."""
    rng, size = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(*states))
    P = rng.random((size, 3, size)) * (rng.random((size, 3, size)) < 0.6)
    P[:, 0, 0] += 0.1
    P /= np.maximum(P.sum(axis=2, keepdims=True), 1e-300)
    features = rng.normal(size=(size, 3, 2)) if draw(st.booleans()) else None
    options = {"start": rng.dirichlet(np.ones(size)), "theta": rng.normal(size=3 * size if features is None else 2)}
    options |= {
        "gamma": draw(st.sampled_from([0.0, 0.6, 1.0])),
        "horizon": draw(st.integers(1, horizon)),
        "features": features,
    }
    return P, 5 * rng.normal(size=P.shape), options


def compute_log_policy(P, options, theta):
    logits = theta.reshape(P.shape[:2]) if options["features"] is None else options["features"] @ theta
    return special.log_softmax(np.where(P.any(axis=2), logits, -1e4), axis=1)


def compute_reference_value(P, R, options, theta, horizon):
    pi, values = np.exp(compute_log_policy(P, options, theta)), np.zeros(len(P))
    for _ in range(horizon):
        values = (pi * (P * (R + options["gamma"] * values)).sum(axis=2)).sum(axis=1)
    return options["start"] @ values


def compute_moments(problem, estimator):
    experiment = create_experiment(problem, estimator)
    target = experiment.compute_target(None, None).value
    moments = experiment.compute_moments(target)
    return target + moments.bias, moments.variance
