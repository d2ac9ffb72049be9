"""A Pareto fit to a sample's extreme draws, which detects tails that are too heavy for a Gaussian model."""

import math
from dataclasses import dataclass

import numpy as np

from samplecx.stats.linalg import compute_squared_row_norms
from samplecx.stats.models import is_dominant_draw

_HEAVY_HILL_INDEX, _HEAVY_SHAPE = 0.4, 0.2  # the variance is infinite from 0.5 on
_MIN_TAIL_COUNT = 25
_HEAVY_TAILS = "heavy tails or rare outliers"


@dataclass(frozen=True)
class TailFit:
    """A generalised Pareto distribution for a draw's distance from the mean, fitted above `threshold`."""

    warning: str | None  # the reason, if any, to reject a light-tailed model
    bulk_fraction: float = 1.0  # the fraction of the sum of squares that is not due to the largest draws
    threshold: float = math.inf
    exceedance_rate: float = 0.0
    scale: float = 1.0
    shape: float = 0.0

    @staticmethod
    @np.errstate(all="ignore")
    def from_sample(sample: np.ndarray) -> TailFit:
        size = len(sample)
        if overflow_count := int((~np.isfinite(sample).all(axis=1)).sum()):
            return TailFit(f"{overflow_count:,} of {size:,} draws overflowed", 0.0)
        unit = float(np.abs(sample).max()) or 1.0
        centered = sample / unit
        centered -= centered.mean(axis=0)
        squares = compute_squared_row_norms(centered)
        if not (total := float(squares.sum())) > 1e-28 * size:
            return TailFit(None)
        count = min(int(2 * math.sqrt(size)), size - 1)
        distances = np.sqrt(np.sort(np.partition(squares, -count - 1)[-count - 1 :]))
        threshold, largest = distances[0], distances[1:]
        bulk_fraction = max(0.0, 1 - float(largest @ largest) / total)
        warning = None
        if is_dominant_draw(max_square := distances[-1] ** 2, total, size):
            warning = f"{_HEAVY_TAILS}: one of {size:,} draws has {max_square / total:.0%} of the variance"
        excess = largest - threshold
        if count < _MIN_TAIL_COUNT or not excess.mean() > 1e-9 * threshold:
            return TailFit(warning, bulk_fraction)
        # Probability-weighted moments (Hosking and Wallis). Hill's index has the lower variance for power laws.
        first, second = excess.mean(), excess @ (1 - (np.arange(count) + 0.65) / count) / count
        shape, scale = 2 - first / (first - 2 * second), 2 * first * second / (first - 2 * second)
        hill_index = float(np.log(largest / threshold).mean())
        if not warning and hill_index > _HEAVY_HILL_INDEX and shape > _HEAVY_SHAPE:
            warning = f"{_HEAVY_TAILS}: Hill's tail index is {hill_index:.2f}, so the variance may be infinite"
        return TailFit(warning, bulk_fraction, threshold * unit, count / size, scale * unit, shape)

    def compute_exceedance_probability(self, distance: float) -> float:
        """Return the extrapolated probability that a draw exceeds `distance`, or 0 if `distance` ≤ `threshold`."""
        excess = (distance - self.threshold) / self.scale
        if not excess > 0 or self.shape * excess <= -1:
            return 0.0
        return self.exceedance_rate * math.exp(-math.log1p(self.shape * excess) / self.shape if self.shape else -excess)
