"""The base classes of problems."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.estimators.registry import resolve_estimator
lazy from samplecx.montecarlo.experiment import Experiment
lazy from samplecx.problems.policies import Policy

# (estimator name, its settings, eps, delta) -> n*; infinity if no n suffices, None if no closed form is known
type ExactSampleSize = Callable[[str, Mapping[str, Any], float, float], float | None]


class ProblemMetadata(TypedDict, total=False):
    name: str
    settings: Mapping[str, Any]
    estimator: str
    estimator_settings: Mapping[str, Any]
    exact_gradient: Callable[[np.ndarray], np.ndarray] | None
    exact_distributions: ExactSampleSize | None
    declared_constants: Mapping[str, float]


class Problem:
    """The base class of problems, which define an objective or a distribution of draws. Instances are immutable."""

    theta: np.ndarray  # absent if the problem has no parameters
    name = "custom"
    settings: Mapping[str, Any] = {}  # the keywords with which `load` reconstructs it
    setting_names: tuple[str, ...] = ()  # the keywords that `with_settings` accepts
    estimator: str | None = "mb"  # the default; None if the draws are already estimates
    gradient_estimators: tuple[str, ...] = ()  # the estimators that `compare` uses by default
    estimator_settings: Mapping[str, Any] = {}  # defaults for the settings that an estimator leaves unset
    exact_distributions: ExactSampleSize | None = None
    declared_constants: Mapping[str, float] = {}  # for claims, at theta = 0, as the problem's source defines them

    @property
    def parameter_count(self) -> int:
        """Return the size of theta, or 0 if the problem has no parameters."""
        return self.theta.size if hasattr(self, "theta") else 0

    def create_experiment(self, estimator: str | Estimator | None, deterministic_target: bool = False) -> Experiment:
        """Return the `Experiment` that runs `estimator` on this problem. None selects the default estimator."""
        raise NotImplementedError

    def resolve_estimator(self, estimator: str | Estimator | None) -> Estimator:
        """Return `estimator`, or the default estimator if it is None, with `estimator_settings` applied."""
        return resolve_estimator(str(self.estimator) if estimator is None else estimator, self.estimator_settings)

    def with_settings(self, **changes: Any) -> Problem:
        """Return the problem reconstructed with `changes`, whose keys must be in `setting_names`."""
        return copy.copy(self)

    def with_metadata(self, **metadata: Unpack[ProblemMetadata]) -> Self:
        """Return a copy whose name, settings, estimator defaults or closed forms are replaced by `metadata`."""
        problem = copy.copy(self)
        vars(problem).update(metadata)
        return problem

    def with_truth(self, truth: ArrayLike | None = None) -> Self:
        """Return a copy whose target is `truth`, or the mean if `truth` is None. Only sample arrays store a target."""
        return self

    def at(self, theta: ArrayLike) -> Self:
        """Return a copy of the problem with parameters `theta`. No kernel is recompiled."""
        problem = copy.copy(self)
        values = problem._assign_theta(theta)
        problem.exact_distributions = None
        if "theta" in self.settings:
            problem.settings = {**self.settings, "theta": values.squeeze().tolist()}
        return problem

    def _assign_theta(self, theta: ArrayLike) -> np.ndarray:
        """Validate `theta`, store it in this instance, which must be a new copy, and return it flattened."""
        raise InputError(f"theta cannot be set, because problem {self.name!r} has no parameters")

    def __repr__(self) -> str:
        return f"<problem {self.name}{''.join(f' {name}={value}' for name, value in self.settings.items())}>"


class PolicyProblem(Problem):
    """A problem whose parameters are those of a `Policy`."""

    policy: Policy

    @property
    def theta(self) -> np.ndarray:  # type: ignore[override]
        """Return the policy's parameters, flattened in the order of the gradient."""
        return self.policy.theta.flatten()

    @property
    def theta_scale(self) -> float:
        """Return the reference magnitude by which relative perturbations of theta are scaled."""
        return max(1.0, float(np.abs(self.theta).max()))

    def _assign_theta(self, theta: ArrayLike) -> np.ndarray:
        self.policy = self.policy.at(theta)
        return self.theta
