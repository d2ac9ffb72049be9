"""The `Experiment` base class, which provides the target and the samplers for a problem and an estimator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.estimators.base import Estimator
from samplecx.montecarlo.bias import AnalyticMoments
from samplecx.montecarlo.reference import ReferenceTolerance
from samplecx.montecarlo.target import Target, create_given_target
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.means import estimate_mean
from samplecx.runtime.sampler import Sampler
from samplecx.stats.linalg import compute_norm

if TYPE_CHECKING:
    from samplecx.problems.base import Problem

FLOAT64_EPSILON = float(np.finfo(float).eps)
_MAX_COMPARISON_SIZE = 1024


@dataclass(frozen=True)
class SamplerSet:
    main: Sampler
    bias_sampler: Sampler | None  # has the mean of `main` and a low variance; None if there is no bias to measure
    compute_moments: Callable[[np.ndarray], AnalyticMoments] | None = None  # maps the target to the analytic moments
    raw_sampler: Sampler | None = None  # draws in the user's coordinates, if `main` uses others
    is_bias_sampler_pathwise: bool = False  # it is MB, which can be noisier than `main` or miss a steep slope

    @classmethod
    def from_estimators[E](cls, build_sampler: Callable[[E], Sampler], estimator: E, low_variance: E) -> Self:
        """Return the samplers of `estimator`, whose bias is measured on `low_variance`, a variant with equal mean."""
        main = build_sampler(estimator)
        return cls(main, main if low_variance == estimator else build_sampler(low_variance))

    def select_bias_sampler(self, executor: ChunkExecutor, streams: Streams, size: int, stage: str) -> Sampler | None:
        """Return `bias_sampler`, or `main` if `size` pilot draws show a pathwise one to have bias or more variance."""
        if not (self.bias_sampler and self.is_bias_sampler_pathwise):
            return self.bias_sampler
        indices = range(max(2, min(size, _MAX_COMPARISON_SIZE)))
        main = estimate_mean(executor, self.main, streams, indices, stage)
        pathwise = estimate_mean(executor, self.bias_sampler, streams, indices, stage)
        is_consistent = compute_norm(main.value - pathwise.value) <= 4 * (main.standard_error + pathwise.standard_error)
        return self.bias_sampler if is_consistent and pathwise.variance < main.variance else self.main


@dataclass(frozen=True)
class Experiment(ABC):
    """The base class of experiments. `estimator` is None if the problem's draws are themselves the estimates."""

    problem: Problem
    estimator: Estimator | None

    @property
    def has_monotone_bias(self) -> bool:
        """Whether the bias is monotone in the step or action noise, so that the tuning cost has one minimum."""
        return False

    @property
    def name(self) -> str:
        return self.estimator.name if self.estimator else "samples"

    @property
    def settings(self) -> dict[str, Any]:
        return dict(vars(self.estimator)) if self.estimator else {}

    @property
    def rollouts_per_draw(self) -> int:
        return self.estimator.count_rollouts(self.problem.parameter_count) if self.estimator else 1

    @property
    def max_abs_theta(self) -> float:
        return float(np.abs(self.problem.theta).max())

    @property
    def relative_precision(self) -> float:
        """The machine epsilon of the dtype in which draws are computed."""
        return FLOAT64_EPSILON

    @property
    def uses_operator_norm(self) -> bool:
        """Whether draws are symmetric matrices whose error is the largest absolute eigenvalue."""
        return False

    @property
    def unset_parameter(self) -> str | None:
        """The name of the estimator's parameter that is unset and must be tuned, or None."""
        return next((name for name, value in self.settings.items() if value is None), None)

    @property
    def independent_rows(self) -> np.ndarray | None:
        """The deduplicated rows if the problem is a sample array, and otherwise None."""
        return None

    def with_scale(self, scale: float) -> Self:
        """Return a copy whose estimator has `scale` as its tuned parameter."""
        return replace(self, estimator=self.estimator and self.estimator.with_tuned_value(scale))

    def can_resolve_scale(self, executor: ChunkExecutor, scale: float) -> bool:
        """Return False if the actions' precision is too low to resolve a step or action noise of size `scale`."""
        return True

    def with_target(self, target: Target) -> Self:
        """Return an experiment whose samplers use the results of the reference run for `target`."""
        return self

    def widen_target_bounds(self, target: Target) -> Target:
        """Return `target` with its error widened for draws that are too rare to appear in `independent_rows`."""
        return target

    def describe_instability(self, executor: ChunkExecutor) -> str | None:
        """Return a warning message if the problem's closed loop is unstable."""
        return None

    def build_return_sampler(self) -> Sampler | None:
        """Return a sampler of the returns that FD subtracts, or None if their rounding error is irrelevant."""
        return None

    def build_given_target(self, truth: object, tolerance: ReferenceTolerance) -> Target:
        """Return the `Target` for the user-supplied vector `truth`."""
        return create_given_target(truth, self.build_untuned_sampler().dimension)

    @abstractmethod
    def build_untuned_sampler(self) -> Sampler:
        """Return a sampler with the final dimension and approximately the final cost, without running a simulation."""

    @abstractmethod
    def compute_target(self, executor: ChunkExecutor, tolerance: ReferenceTolerance) -> Target:
        """Compute the target exactly, or estimate it to within `tolerance` by a reference run."""

    @abstractmethod
    def build_samplers(self, executor: ChunkExecutor, streams: Streams, max_draws: float) -> SamplerSet:
        """Return the samplers of the tuned estimator. Fitting a baseline may use a fraction of `max_draws`."""
