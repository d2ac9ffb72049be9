"""The exact estimand and mean of each estimator on an MDP, as arrays indexed by [coordinate, policy]."""

import math
from functools import singledispatch

import numpy as np

from samplecx.estimators.base import ErrorNorm, Estimand, Estimator
from samplecx.estimators.derivatives import Hessian
from samplecx.problems.mdp.exact import compute_gradient, compute_hessian, compute_liu_hessian, compute_value
from samplecx.problems.mdp.markov_chain import MarkovChain

_SOLVERS = {Estimand.VALUE: compute_value, Estimand.GRADIENT: compute_gradient, Estimand.HESSIAN: compute_hessian}


def compute_estimand(estimator: Estimator, chain: MarkovChain, horizon: int | None) -> np.ndarray:
    return _SOLVERS[estimator.estimand](chain, horizon).reshape(-1, chain.pi.shape[-1]) + 0.0  # no negative zeros


@singledispatch
def compute_mean(estimator: Estimator, chain: MarkovChain) -> np.ndarray:
    """Return the expectation of one draw of `estimator`. A biased estimator must register its own function."""
    if not estimator.is_unbiased:
        raise NotImplementedError(f"estimator {estimator.name!r} is biased and has no registered compute_mean")
    return compute_estimand(estimator, chain, chain.problem.horizon)


@compute_mean.register
def _compute_hessian_mean(hessian: Hessian, chain: MarkovChain) -> np.ndarray:
    if hessian.unbiased:
        return compute_estimand(hessian, chain, chain.problem.horizon)
    return compute_liu_hessian(chain).reshape(-1, chain.pi.shape[-1])


def compute_error_norms(estimator: Estimator | None, errors: np.ndarray) -> np.ndarray:
    """Return the norm of each column of `errors`, in the norm `estimator.error_norm`."""
    if estimator and estimator.error_norm is ErrorNorm.OPERATOR:
        size = math.isqrt(len(errors))
        return np.abs(np.linalg.eigvalsh(errors.T.reshape(-1, size, size))).max(axis=1)
    return np.linalg.norm(errors, axis=0)
