"""The failure criterion for a mean of draws: its target, its error metric and its tolerances."""

from dataclasses import dataclass, field

import numpy as np

from samplecx.montecarlo.metrics import ErrorMetric, convert_chord_to_angle
from samplecx.stats.linalg import compute_norm

_MAX_PLANNED_CHORD = 1.3  # about 80 degrees; the linearisation fails at a right angle
_PARALLEL_WEIGHT = 0.8


@dataclass(frozen=True)
class FailureCriterion:
    """The criterion that a mean fails if its error ≥ tolerance · `eps`. `tolerances` is in increasing order."""

    target: np.ndarray
    eps: float
    tolerances: tuple[float, ...]
    metric: ErrorMetric = field(default_factory=ErrorMetric)
    unbiased_tolerances: tuple[float, ...] = ()  # the tolerances without their allowance for the target's position

    @property
    def is_target_too_inaccurate(self) -> bool:
        """Whether the target's error bound is at least `eps`, in which case no n can be certified."""
        return self.tolerances[0] <= 0

    @property
    def nominal_tolerance(self) -> float:
        return self.tolerances[len(self.tolerances) // 2]

    @property
    def checkpoint_key(self) -> tuple[object, ...]:
        return self.target, self.eps, self.tolerances, repr(self.metric)

    def build_arguments(self) -> dict[str, float | np.ndarray]:
        """Return the kernel arguments of `metric`, including the factor that converts errors to units of `eps`."""
        shared = {"dimension": self.target.size, "scale": 1 / self.eps, "length": compute_norm(self.target) / self.eps}
        return {"target": self.target, **shared, **self.metric.build_arguments(self.target, self.eps)}

    @np.errstate(all="ignore")
    def compute_error(self, offset: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the error of the mean `target + offset`, and the error's sensitivity to that mean."""
        return self.metric.compute_error(offset, self.target, self.eps)

    @np.errstate(all="ignore")
    def linearise_sample(self, sample: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Return `sample` linearised at `offset`, so that its Euclidean failure rate approximates that of `metric`."""
        if not self.metric.is_angular:
            return sample
        error, gain = self.compute_error(offset)
        length = compute_norm(self.target)
        axis = (self.target + error) / length
        chord = min(self.eps / length, _MAX_PLANNED_CHORD)
        cosine, sine = convert_chord_to_angle(chord)
        parallel = np.outer(sample @ axis, axis)
        return (cosine * (sample - parallel) + _PARALLEL_WEIGHT * sine * parallel) * (gain * chord / sine)
