"""A problem whose draws are random vectors with known distributions, for testing concentration lemmas."""

import math
from collections.abc import Callable

import numpy as np

from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.noise import Noise
from samplecx.problems.policies import Policy
from samplecx.stats import distributions
from samplecx.validation import validate_choice, validate_float, validate_integer


def build_noise(d: int = 1, sigma: float = 1.0, law: str = "gaussian", form: str = "plain") -> ControlProblem:
    """One MB draw is a zero-mean vector X, or (X1, ..., X1), X² minus its mean, or X·Y, depending on `form`."""
    d, sigma = validate_integer("d", d, maximum=10_000), validate_float("sigma", sigma, minimum=0)
    forms: dict[str, tuple[int, Callable, distributions.ErrorDistribution | None]] = {
        "plain": (d, lambda s: s, distributions.GaussianError(0.0, sigma, d)),
        "repeated": (1, lambda s: s[0] * np.ones(d), distributions.GaussianError(0.0, sigma * math.sqrt(d))),
        "square": (d, lambda s: s**2 - sigma * sigma, distributions.ChiSquareError(sigma * sigma) if d == 1 else None),
        "product": (2 * d, lambda s: s[:d] * s[d:], None),
    }
    size, transform, exact = forms[validate_choice("form", form, forms)]
    law = validate_choice("law", law, ("gaussian", "rademacher", "uniform"))
    policy, noise = Policy(lambda theta, s: theta, np.zeros(d)), Noise(sigma, law=law)
    problem = ControlProblem(
        lambda s, a: s, lambda s, a: a @ transform(s), policy, s0=np.zeros(size), horizon=1, noise=0, start_noise=noise
    )
    sample_size = distributions.restrict_to_mb(exact) if exact and law == "gaussian" else None
    return problem.with_metadata(exact_gradient=np.zeros_like, exact_distributions=sample_size)
