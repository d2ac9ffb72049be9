"""Liu's estimators of the objective and of its Hessian."""

from dataclasses import dataclass

from samplecx import validation
from samplecx.estimators.base import ErrorNorm, Estimand, Estimator


@dataclass(frozen=True)
class Value(Estimator):
    """The estimator of the objective J. Each draw is the discounted return G of one rollout."""

    estimand = Estimand.VALUE
    is_unbiased = True


@dataclass(frozen=True)
class Hessian(Estimator):
    """The Hessian estimator G·(MMᵀ + K), where M and K sum the first and second derivatives of log π over a rollout.

    With `unbiased=False` it is Liu's G·K, whose mean is not the Hessian of J. `norm` is "frobenius" or "operator".
    """

    estimand = Estimand.HESSIAN
    unbiased: bool = True
    norm: str = "frobenius"

    def __post_init__(self) -> None:
        self._store_validated_fields(unbiased=validation.validate_bool("unbiased", self.unbiased))
        self._store_validated_fields(norm=validation.validate_choice("norm", self.norm, ErrorNorm))

    @property
    def name(self) -> str:
        return "hessian" if self.unbiased else "liu-hessian"

    @property
    def error_norm(self) -> ErrorNorm:
        return ErrorNorm(self.norm)

    @property
    def is_unbiased(self) -> bool:
        return self.unbiased
