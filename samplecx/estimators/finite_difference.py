"""The finite-difference estimator and its stencils."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from samplecx import validation
from samplecx.estimators.base import Estimator


class Stencil(NamedTuple):
    """A stencil for the slope along u: (J(theta + step·u) − J(theta + subtracted_offset·step·u)) / (width·step)."""

    subtracted_offset: int | None  # None if no return is subtracted
    width: int
    bias_order: int


STENCILS = {"central": Stencil(-1, 2, 2), "forward": Stencil(0, 1, 1), "one-point": Stencil(None, 1, 2)}


@dataclass(frozen=True)
class FD(Estimator):
    """The finite-difference estimator, from returns at theta ± `step`·u. If `step` is None, it is tuned on the pilot.

    `directions`: "coordinate" iterates u over every axis; "sphere" samples one uniform unit vector
    and multiplies by the dimension d; "gaussian" samples one standard normal vector.
    `scheme`: "central" is (J₊ − J₋) / 2·step, "forward" is (J₊ − J₀) / step, "one-point" is J₊ / step
    (along an axis, with a random sign). With `common_noise` all rollouts of a draw share their noise.
    """

    tuned_parameter = "step"
    perturbs_parameters = True
    step: float | None = None
    common_noise: bool = False
    directions: str = "coordinate"
    scheme: str = "central"

    def __post_init__(self) -> None:
        self._store_validated_fields(
            step=None if self.step is None else validation.validate_float("step", self.step, above=0),
            common_noise=validation.validate_bool("common_noise", self.common_noise),
            directions=validation.validate_choice("directions", self.directions, ("coordinate", "sphere", "gaussian")),
            scheme=validation.validate_choice("scheme", self.scheme, STENCILS),
        )

    @property
    def stencil(self) -> Stencil:
        return STENCILS[self.scheme]

    @property
    def bias_order(self) -> int:
        return self.stencil.bias_order

    def count_rollouts(self, parameter_count: int) -> int:
        count = parameter_count if self.directions == "coordinate" else 1
        if (offset := self.stencil.subtracted_offset) is None:
            return count
        return 2 * count if offset else count + 1  # all directions share the rollout at theta

    def with_independent_noise(self) -> Self:
        return replace(self, common_noise=False)

    def with_common_random_numbers(self) -> Self:
        return replace(self, common_noise=True, scheme="central" if self.scheme == "one-point" else self.scheme)
