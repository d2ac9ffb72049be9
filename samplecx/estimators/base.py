"""The `Estimator` base class, whose properties let generic code avoid type checks."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import ClassVar, Self


class Estimand(StrEnum):
    VALUE = "value"
    GRADIENT = "gradient"
    HESSIAN = "Hessian"


class ErrorNorm(StrEnum):
    FROBENIUS = "frobenius"  # the Euclidean norm of the flattened error
    OPERATOR = "operator"


@dataclass(frozen=True)
class Estimator:
    """An immutable estimator whose dataclass fields are its settings. Each problem family builds its sampler."""

    estimand: ClassVar[Estimand] = Estimand.GRADIENT
    tuned_parameter: ClassVar[str | None] = None  # a positive setting, tuned if None; the bias must vanish with it
    is_pathwise: ClassVar[bool] = False  # it differentiates the dynamics, as MB does
    perturbs_actions: ClassVar[bool] = False  # it weights scores of random actions, as PG does
    perturbs_parameters: ClassVar[bool] = False  # it subtracts returns at perturbed parameters, as FD does

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def error_norm(self) -> ErrorNorm:
        return ErrorNorm.FROBENIUS

    @property
    def is_unbiased(self) -> bool:
        """Return True if the estimator is known to be unbiased for the simulated policy on a differentiable system."""
        return False

    @property
    def bias_order(self) -> int:
        """Return the exponent p for which the bias is asymptotically proportional to (tuned parameter)^p."""
        return 2

    @property
    def tuned_value(self) -> float | None:
        return getattr(self, self.tuned_parameter) if self.tuned_parameter else None

    def with_tuned_value(self, value: float) -> Self:
        """Return a copy whose tuned parameter is `value`, or this estimator if it has no tuned parameter."""
        return replace(self, **{self.tuned_parameter: value}) if self.tuned_parameter else self

    def with_common_random_numbers(self) -> Self:
        """Return the common-random-numbers variant, which has the same mean and usually the minimum variance."""
        return self

    def with_independent_noise(self) -> Self:
        """Return the variant in which the rollouts of a draw use independent noise."""
        return self

    def count_rollouts(self, parameter_count: int) -> int:
        """Return the number of rollouts in one draw, for a policy with `parameter_count` parameters."""
        return 1

    def _store_validated_fields(self, **settings: object) -> None:
        vars(self).update(settings)  # a frozen dataclass rejects assignment
