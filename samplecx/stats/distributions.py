"""Closed-form error distributions. Their exact n* is reported in addition to the simulated n*, never in place of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from scipy import special

from samplecx.stats.optimize import bisect_integer

_NONCENTRAL_RESOLUTION = 1e-10  # the noncentral tail is computed as 1 − cdf


@dataclass(frozen=True)
class GaussianError:
    """The error distribution of a draw with `dimension` independent, identically distributed normal coordinates."""

    mean: float
    standard_deviation: float
    dimension: int = 1

    @property
    def bias(self) -> float:
        return math.sqrt(self.dimension) * abs(self.mean)

    @property
    def variance(self) -> float:
        return self.dimension * self.standard_deviation * self.standard_deviation

    @property
    def min_probability(self) -> float:
        """The smallest failure probability that is computed reliably."""
        return _NONCENTRAL_RESOLUTION if self.dimension > 1 and self.mean else 1e-300

    def compute_failure_probability(self, n: float, eps: float) -> float:
        mean, scale = abs(self.mean) / eps, abs(self.standard_deviation) / eps
        if scale < 1e-100:
            return float(self.bias >= eps)
        radius = math.sqrt(n) / scale
        if self.dimension == 1:
            return special.ndtr((mean - 1) * radius) + special.ndtr(-(mean + 1) * radius)
        if not mean:
            return special.chdtrc(self.dimension, radius * radius)
        return 1 - special.chndtr(radius * radius, self.dimension, self.dimension * (mean * radius) * (mean * radius))


@dataclass(frozen=True)
class ChiSquareError:
    """The error distribution `gain` · (χ²ₙ/n − 1) of the mean of n draws."""

    gain: float
    bias, min_probability = 0.0, 1e-300

    @property
    def variance(self) -> float:
        return 2 * self.gain * self.gain

    def compute_failure_probability(self, n: float, eps: float) -> float:
        relative_eps = eps / abs(self.gain) if self.gain else math.inf
        return special.chdtrc(n, n * (1 + relative_eps)) + special.chdtr(n, n * max(1 - relative_eps, 0))


ErrorDistribution = GaussianError | ChiSquareError


def compute_exact_sample_size(distribution: ErrorDistribution, eps: float, delta: float) -> float | None:
    """Return n* for `eps` and `delta`: infinity if no n suffices, and None if it cannot be computed."""
    if distribution.bias >= eps:
        return math.inf if delta <= 0.5 else None
    if delta < distribution.min_probability:
        return None

    def is_n_sufficient(n: int) -> bool:  # monotone in n for these distributions
        return distribution.compute_failure_probability(float(n), eps) <= delta

    high = 1
    while not is_n_sufficient(high):
        if (high := 2 * high) > 1e300:
            return None
    return bisect_integer(is_n_sufficient, high // 2, high, significant_bits=50)


@dataclass(frozen=True)
class ExactDistributions:
    """The type of a problem's `exact_distributions`. `lookup` maps an estimator name and settings to a distribution."""

    lookup: Callable[[str, Mapping[str, Any]], ErrorDistribution | None]

    def find_distribution(self, estimator: str, settings: Mapping[str, Any]) -> ErrorDistribution | None:
        distribution = self.lookup(estimator, settings)
        return distribution if distribution and all(map(math.isfinite, vars(distribution).values())) else None

    def __call__(self, estimator: str, settings: Mapping[str, Any], eps: float, delta: float) -> float | None:
        distribution = self.find_distribution(estimator, settings)
        return None if distribution is None else compute_exact_sample_size(distribution, eps, delta)


def restrict_to_mb(distribution: ErrorDistribution) -> ExactDistributions:
    return ExactDistributions(lambda estimator, settings: distribution if estimator == "mb" else None)
