"""`MeasurementContext`, which is the input of every measurement, and the types that measurements return."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from samplecx.api.results.complexity import Result
from samplecx.api.stationary import StationaryPoints
from samplecx.claims.evidence import Evidence
from samplecx.compiler.codegen.rng import Streams
from samplecx.errors import InputError
from samplecx.montecarlo.bias import AnalyticMoments
from samplecx.montecarlo.experiment import Experiment, SamplerSet
from samplecx.montecarlo.reference import ReferenceTolerance
from samplecx.montecarlo.target import Target
from samplecx.problems.base import Problem
from samplecx.problems.control.outliers import widen_reference_error
from samplecx.problems.experiments import create_experiment
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import draw_rows
from samplecx.stats import distributions
from samplecx.stats.intervals import IntervalEstimate

ROUND_COUNT = 3  # a close comparison is measured again, on more and independent draws
RELATIVE_ROUNDING = 1e-9
_FIRST_ROUND_OPERATIONS, _OPERATION_GROWTH = 1e9, 12


class UnmeasurableError(InputError):
    """Raised when a quantity is undefined for the problem or estimator, which makes the claim inapplicable."""


class ProblemKind(StrEnum):
    """The valid values of a claim's `problem_kind` key."""

    CONTROL = "control"  # includes black boxes
    MDP = "mdp"
    SAMPLES = "samples"

    @classmethod
    def from_problem(cls, problem: Problem) -> ProblemKind:
        if problem.estimator is None:
            return cls.SAMPLES
        return cls.MDP if isinstance(problem, TabularProblem) else cls.CONTROL


class Column(NamedTuple):
    """A variable's estimate and its lower and upper bounds for each sample. If it is exact, all three are one array."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def from_exact(values: np.ndarray) -> Column:
        return Column(values, values, values)

    @staticmethod
    def from_norms(values: np.ndarray, error: float | np.ndarray) -> Column:
        """Return the column of the non-negative `values`, each with an absolute error of at most `error`."""
        if not np.any(error):
            return Column.from_exact(values)
        return Column(values, np.maximum(0, values - error), values + error)


@dataclass(frozen=True)
class Measurement(IntervalEstimate[float]):
    """A quantity's estimate and confidence interval, with their evidence and assumptions."""

    evidence: Evidence
    _: KW_ONLY
    is_final: bool = False  # more draws would not narrow the interval
    is_exact: bool = False  # `low` and `high` differ only by rounding error
    searched: bool = False  # it is the maximum that a search found, so `high` does not bound the true value
    assumption: str | None = None
    is_low_unconditional: bool = False  # `low` needs no `assumption`
    unbounded_reason: str | None = None  # why an endpoint is infinite
    result: Result | None = None  # for n*, the search that it was read from
    detail: StationaryPoints | None = None  # for the distance of stationary points, their full result

    @property
    def bounds(self) -> tuple[float, float]:
        """The interval that contains the true value, which is unbounded above for a searched supremum."""
        return self.low, math.inf if self.searched else self.high

    def with_assumptions(self, *assumptions: str | None) -> Measurement:
        """Return a copy whose assumption also includes `assumptions`, without duplicate clauses."""
        clauses = (clause for text in (self.assumption, *assumptions) if text for clause in text.split(" and "))
        return replace(self, assumption=" and ".join(dict.fromkeys(clauses)) or None)

    @classmethod
    def from_exact(cls, value: float, evidence: Evidence, error: float = 0.0) -> Measurement:
        """Return a measurement that equals `value` up to rounding and the absolute `error`."""
        error += RELATIVE_ROUNDING * abs(value)
        return cls(evidence, low=value - error, estimate=value, high=value + error, is_final=True, is_exact=True)

    @classmethod
    def from_failure(cls, reason: str, low: float = -math.inf, high: float = math.inf, final: bool = True) -> Self:
        """Return a measurement without an estimate, of a quantity whose range is [`low`, `high`]."""
        return cls(Evidence.from_reason(reason), low=low, estimate=math.nan, high=high, is_final=final)


def measure_closed_interval(measure: Callable[[int], Measurement], round_index: int = 0) -> Measurement:
    """Return `measure(round_index)`, or the next round's larger measurement if an endpoint is infinite."""
    measured = measure(round_index)
    return measure(round_index + 1) if measured.unbounded_reason and not measured.is_final else measured


@dataclass(frozen=True)
class MeasurementContext:
    """A problem and an estimator to measure. Each measured interval has an error probability of at most `alpha`."""

    problem: Problem
    estimator: str | None
    parameters: Mapping[str, float]  # those of the quantity, such as n and eps
    against: str  # "target", the estimator's own "mean", or the "deterministic" policy's gradient
    executor: ChunkExecutor
    alpha: float
    seed: int
    max_draws: int | None
    is_screening: bool  # the estimates only rank candidate points, and the intervals decide nothing

    @property
    def batch_size(self) -> int:
        return int(self.parameters.get("n", 1))

    @property
    def tail_alpha(self) -> float:
        """The error probability of one endpoint of one round's interval. The target uses a quarter of `alpha`."""
        return 0.75 * self.alpha / (2 * ROUND_COUNT)

    def require_type[T](self, value: object, required_type: type[T], description: str) -> T:
        """Return `value` if it is an instance of `required_type`; otherwise raise `UnmeasurableError`."""
        if not isinstance(value, required_type):
            raise UnmeasurableError(f"{description} is required, got problem {self.problem.name!r}")
        return value

    @property
    def is_mdp(self) -> bool:
        return ProblemKind.from_problem(self.problem) is ProblemKind.MDP

    @property
    def mdp(self) -> TabularProblem:
        return self.require_type(self.problem, TabularProblem, "an MDP")

    @cached_property
    def experiment(self) -> Experiment:
        if self.estimator == "mb" and "mb" not in self.problem.gradient_estimators:
            raise UnmeasurableError(f"problem {self.problem.name!r} does not support the estimator 'mb'")
        problem = self.problem.with_truth(None) if self.against == "mean" else self.problem
        return create_experiment(problem, self.estimator, deterministic_target=self.against == "deterministic")

    @property
    def rows(self) -> np.ndarray | None:
        """The independent rows of an array problem, in the user's coordinates; None for any other problem."""
        return self.experiment.independent_rows

    @cached_property
    def samplers(self) -> SamplerSet:
        if name := self.experiment.unset_parameter:
            raise InputError(f"{self.experiment.name}'s {name} is tuned only for a bound on n; set it in [claim.over]")
        return self.experiment.build_samplers(self.executor, Streams(self.seed), self.max_draws or math.inf)

    @property
    def sampler(self) -> Sampler:
        return self.samplers.main

    @cached_property
    def target(self) -> Target:
        """The target. If it is a mean of the draws, its error includes an allowance for their unsampled tail."""
        target = self.experiment.widen_target_bounds(self._compute_target(round_index=1))
        if self.experiment.estimator and self.experiment.estimator.is_pathwise:
            return widen_reference_error(self.executor, self.sampler, target, self.alpha / 4)
        return target

    @cached_property
    def approximate_target(self) -> Target:
        """The target from a reference run with the operation limit of round 0."""
        return self._compute_target(round_index=0)

    def _compute_target(self, round_index: int) -> Target:
        eps = self.parameters.get("eps")
        max_operations = _FIRST_ROUND_OPERATIONS * _OPERATION_GROWTH**round_index
        tolerance = ReferenceTolerance(lambda norm: eps or norm, 0.01 if eps else 0.002, self.alpha / 4, max_operations)
        return self.experiment.compute_target(self.executor, tolerance)

    @cached_property
    def moments(self) -> AnalyticMoments | None:
        return self.samplers.compute_moments(self.target.search_center) if self.samplers.compute_moments else None

    @cached_property
    def exact_distribution(self) -> distributions.ErrorDistribution | None:
        family = self.problem.exact_distributions
        if not isinstance(family, distributions.ExactDistributions) or self.experiment.unset_parameter:
            return None
        return family.find_distribution(self.experiment.name, self.experiment.settings)

    @cached_property
    def error_origin(self) -> np.ndarray:
        """The reference vector from which errors are measured, in the sampler's coordinates."""
        if self.against != "mean" or not (self.moments or self.samplers.bias_sampler):
            return self.target.search_center
        if not self.moments or self.moments.bias_error:
            raise UnmeasurableError(f"against = 'mean' requires {self.experiment.name}'s mean, which is unknown")
        return self.target.search_center + self.moments.bias

    def compute_max_count(self, round_index: int, operations_each: float, draws_each: float = 1) -> int:
        """Return the maximum item count in round `round_index`, at `operations_each` and `draws_each` per item."""
        max_operations = _FIRST_ROUND_OPERATIONS * _OPERATION_GROWTH**round_index
        return int(min(max_operations / operations_each, (self.max_draws or 1e18) / draws_each))

    def create_streams(self, stage: str, round_index: int) -> Streams:
        return Streams(self.seed, f"{stage} {round_index}")

    def draw_rows(self, sampler: Sampler, stage: str, round_index: int, draw_count: int) -> np.ndarray:
        return draw_rows(self.executor, sampler, self.create_streams(stage, round_index), draw_count, stage)
