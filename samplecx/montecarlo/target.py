"""The target: the vector with which estimates are compared, and a bound on its error."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple

import numpy as np

from samplecx import validation
from samplecx.errors import InputError
from samplecx.montecarlo.reference import ReferenceEstimate
from samplecx.stats.linalg import compute_norm


class TargetKind(StrEnum):
    COMPUTED = auto()  # from the problem's model
    ESTIMATED = auto()  # from draws
    GIVEN = auto()  # by the user, as `truth`


class MarginInputs(NamedTuple):
    """The inputs of `Target.compute_margins` other than eps. Of `delta` and `n`, the one to be estimated is None."""

    relative: float | None = None
    delta: float | None = None
    n: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    value: np.ndarray
    error: float  # a bound on the distance from the true value; 0 if exact
    of: str  # the quantity, for display
    method: str  # for display; code branches on `kind`
    assumption: str | None = None  # the condition under which `error` is a valid bound
    draws: int = 0
    explicit_norm: float | None = None  # set if the norm is not the Euclidean norm of `value`
    is_pathwise: bool = True  # False if the reference run found MB biased or too noisy on this system
    notes: tuple[str, ...] = ()
    kind: TargetKind = TargetKind.COMPUTED

    advice = "raise max_draws or eps"  # the advice if `error` is too large for any n to pass
    is_resampled = False  # if True, the draws are centered on the target by construction, so only its norm is uncertain

    @property
    def has_specific_advice(self) -> bool:
        """Whether `advice` replaces the default advice to increase the search's `max_draws`."""
        return self.is_resampled

    @property
    def norm(self) -> float:
        return compute_norm(self.value) if self.explicit_norm is None else self.explicit_norm

    @property
    def formatted_norm(self) -> str:
        return f"{self.norm:.6g}" + (f" ± {self.error:.2g}" if self.error else "")

    def __repr__(self) -> str:
        notes = "".join(f"\nnote: {note}" for note in self.notes)
        return f"{self.of}, norm {self.formatted_norm} ({self.method}):\n{self.value}{notes}"

    @property
    def search_center(self) -> np.ndarray:
        """The target in the coordinates of the search's sampler."""
        return self.value

    def bound_norm(self) -> tuple[float, float]:
        """Return a lower and an upper bound on the norm of the true value."""
        return max(0.0, self.norm - self.error), self.norm + self.error

    def with_assumptions(self, assumptions: list[str]) -> Target:
        return replace(self, assumption=" and ".join(filter(None, [self.assumption, *assumptions])) or None)

    def require_nonzero_norm(self, option_name: str, rounding_error: float) -> None:
        """Raise InputError, naming `option_name`, unless the norm exceeds twice `error` and twice `rounding_error`."""
        uncertainty = max(self.error, rounding_error)
        if not self.norm > max(2 * uncertainty, 1e-300):
            advice = ", or increase max_draws and budget for its reference run" if self.draws else ""
            raise InputError(
                f"{option_name} needs a gradient distinguishable from zero, but its norm is {self.norm:.3g} ± "
                f"{uncertainty:.3g}; pass eps instead{advice}"
            )

    def compute_margins(self, eps: float, inputs: MarginInputs) -> tuple[float, float]:
        """Return the margins below `eps` for the pass test and above `eps` for the failure test, relative to `eps`."""
        margin = min(self.error * (1 + (inputs.relative or 0)) / eps, 1e100)
        return margin, margin

    def compute_min_probability(self, n: float) -> float:
        """Return the smallest upper bound that can be certified for the failure probability of `n` draws."""
        return 0.0

    def to_dict(self) -> dict[str, Any]:
        return {"of": self.of, "method": self.method, "norm": self.norm, "error": self.error, "draws": self.draws}


def format_with_bounds(value: float, low: float, high: float) -> str:
    return f"{value:.4g}" + (f" (between {low:.3g} and {high:.3g})" if low < high else "")


def create_given_target(truth: object, dimension: int) -> Target:
    return Target(validation.validate_truth(truth, dimension), 0.0, "the given vector", "given", kind=TargetKind.GIVEN)


def create_estimated_target(reference: ReferenceEstimate, quantity: str, method: str, *assumptions: str) -> Target:
    assumption = " and ".join(["the reference run's sample variance is right", *assumptions])
    if reference.overflow_count:
        assumption += f" and its {reference.overflow_count:,} overflowed rollouts can be left out"
    target = Target(reference.value, reference.error, quantity, method, assumption, reference.draw_count)
    return replace(target, kind=TargetKind.ESTIMATED)
