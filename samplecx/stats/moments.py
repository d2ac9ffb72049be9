"""The sample mean and variance, in a form that can be merged across chunks of draws."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

_MAX_ALPHA = 0.2  # the limit of the result by Székely and Bakirov


@dataclass(frozen=True)
class RunningMoments:
    """The mean of the finite draws and their sum of squared deviations. Adding two instances merges their moments."""

    finite_count: int
    value: np.ndarray
    scatter: float
    overflow_count: int = 0
    max_distance: float = 0.0  # approximate after pooling, because each part measures it from its own mean

    @staticmethod
    @np.errstate(all="ignore")
    def from_columns(columns: np.ndarray) -> RunningMoments:
        """Compute the moments of `columns`, which has shape (dimension, draw_count)."""
        draw_count = columns.shape[1]
        total = columns.sum(axis=1)
        if not np.isfinite(total).all():
            columns = columns[:, np.isfinite(columns).all(axis=0)]
            total = columns.sum(axis=1)
        count = columns.shape[1]
        mean = total / max(count, 1) if np.isfinite(total).all() else (columns / count).sum(axis=1)
        centered = columns - mean[:, None]
        squares = np.einsum("ij,ij->j", centered, centered)
        return RunningMoments(count, mean, float(squares.sum()), draw_count - count, math.sqrt(squares.max(initial=0)))

    @np.errstate(all="ignore")
    def __add__(self, other: RunningMoments) -> RunningMoments:
        count = self.finite_count + other.finite_count
        weight = other.finite_count / max(count, 1)
        shift = other.value - self.value
        between_groups = float(shift @ shift) * self.finite_count * weight if self.finite_count and weight else 0.0
        weighted_mean = self.value * (1 - weight) + other.value * weight
        mean = np.where(np.isfinite(shift), self.value + shift * weight, weighted_mean)
        scatter = self.scatter + other.scatter + between_groups
        overflow_count = self.overflow_count + other.overflow_count
        return RunningMoments(count, mean, scatter, overflow_count, max(self.max_distance, other.max_distance))

    def to_row(self) -> np.ndarray:
        return np.concatenate([[self.finite_count, self.scatter, self.overflow_count, self.max_distance], self.value])

    @staticmethod
    def from_row(row: np.ndarray) -> RunningMoments:
        return RunningMoments(int(row[0]), row[4:], float(row[1]), int(row[2]), float(row[3]))

    @property
    def draw_count(self) -> int:
        return self.finite_count + self.overflow_count

    @property
    def variance(self) -> float:
        return self.scatter / (self.finite_count - 1) if self.finite_count > 1 and self.scatter >= 0 else math.inf

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance / max(self.finite_count, 1))

    def compute_confidence_radius(self, alpha: float) -> float:
        """Return the radius of a Student confidence ball that contains the expectation with probability 1 − `alpha`.

        Among Gaussian vectors of equal total variance, the one-dimensional one has the heaviest tail for `alpha`
        below 0.2 (Székely and Bakirov, 2003), so one quantile is valid in every dimension.
        """
        return -float(special.stdtrit(max(self.finite_count - 1, 1), min(alpha, _MAX_ALPHA) / 2)) * self.standard_error
