"""Monte-Carlo sample complexity of policy-gradient estimators, and verdicts on claimed bounds.

Each public name is imported on first use, so that a program imports only the libraries that it requires.
"""
# ruff: noqa: F401

lazy from importlib import metadata as _metadata

from samplecx import concurrency as _concurrency  # its fork handlers must cover the first lazy import
lazy from samplecx.api.comparison import compare
lazy from samplecx.api.complexity import sample_complexity
lazy from samplecx.api.draws import draw, failure_curve, true_gradient
lazy from samplecx.api.fixed_n import accuracy, failure_probability
lazy from samplecx.api.labels import Label
lazy from samplecx.api.pairs import sample_complexities
lazy from samplecx.api.results.base import BaseResult, Interval
lazy from samplecx.api.results.comparison import Comparison
lazy from samplecx.api.results.complexity import Curve, Result
lazy from samplecx.api.results.fixed_n import Accuracy, FailureProbability
lazy from samplecx.api.stationary import StationaryPoints, stationary_points
lazy from samplecx.api.training import Training, train
lazy from samplecx.api.uniform import Uniform, uniform
lazy from samplecx.claims.bounds import Bound, bounds_beside, solve_bound
lazy from samplecx.claims.evidence import VerdictKind
lazy from samplecx.claims.results import SavedVerdict, Verdict, Verdicts
lazy from samplecx.claims.schema import Claim, claim
lazy from samplecx.claims.sweep import sweep
lazy from samplecx.claims.sweep_result import Sweep
lazy from samplecx.claims.verification import verify
lazy from samplecx.compiler.tracing.call import TracingError
lazy from samplecx.errors import ClusterError, InputError
lazy from samplecx.estimators.base import Estimator
lazy from samplecx.estimators.derivatives import Hessian, Value
lazy from samplecx.estimators.finite_difference import FD
lazy from samplecx.estimators.model_based import MB
lazy from samplecx.estimators.policy_gradient import PG
lazy from samplecx.montecarlo.target import Target
lazy from samplecx.problems.base import Problem
lazy from samplecx.problems.builtin.linear import lqr
lazy from samplecx.problems.control.problem import ControlProblem
lazy from samplecx.problems.mdp.problem import TabularProblem
lazy from samplecx.problems.noise import Noise
lazy from samplecx.problems.policies import AffinePolicy, LinearPolicy, MLPPolicy, OpenLoopPolicy, Policy
lazy from samplecx.problems.samples.array import from_samples
lazy from samplecx.problems.samples.function import from_sampler
lazy from samplecx.readers.environments import from_gymnasium
lazy from samplecx.readers.loader import load
lazy from samplecx.readers.statespace import from_statespace
lazy from samplecx.report.plots.claims import plot_slack
lazy from samplecx.report.plots.style import colour
lazy from samplecx.serialization import Listing, read_result

__all__ = [name for name in dir() if not name.startswith("_") and name != "concurrency"]


def __getattr__(name: str) -> str:
    if name != "__version__":
        raise AttributeError(f"module 'samplecx' has no attribute {name!r}")
    return _metadata.version(__name__)
