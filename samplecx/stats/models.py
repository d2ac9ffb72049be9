"""Models of the failure probability p(n). They affect the cost and width of an interval, never its validity."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from samplecx.stats.chisquare import compute_concentration_factor
from samplecx.stats.linalg import compute_norm, compute_squared_row_norms
from samplecx.stats.optimize import bisect_log_scale

type FailureModel = PowerLawModel | GaussianModel
_MAX_GRAM_ROWS = 400
DOMINANT_FRACTION = 0.02  # of the sum of squares


def is_dominant_draw(square: float, total: float, sample_size: int) -> bool:
    """Return True if one draw's `square` is so large a fraction of `total` that the sample variance is unreliable."""
    return bool(square > max(DOMINANT_FRACTION, 4 / math.sqrt(sample_size), 30 / sample_size) * total)


def _estimate_traces(gram: np.ndarray, dimension: int) -> tuple[float, float]:
    """Estimate tr C² and tr C³. With fewer rows than `dimension`, the diagonal of `gram` would bias them upward."""
    if 8 < len(gram) < dimension:
        gram = gram - np.diag(gram.diagonal())
        second = max(float(np.vdot(gram, gram)), 1 / dimension)
        return second, float(np.clip(np.vdot(gram @ gram, gram), second**2, second**1.5))
    return float(np.vdot(gram, gram)) or 1.0, float(np.vdot(gram @ gram, gram)) or 1.0


@dataclass(frozen=True)
class PowerLawModel:
    """The model p(n) = `probability` · (n / `reference_n`)^−`exponent`."""

    reference_n: float
    probability: float
    exponent: float

    def compute_failure_probability(self, n: np.ndarray) -> np.ndarray:
        return np.minimum(1.0, self.probability * (n / self.reference_n) ** -self.exponent)

    def solve_sample_size(self, delta: float) -> float:
        return self.reference_n * (self.probability / delta) ** (1 / self.exponent)


@dataclass(frozen=True)
class GaussianModel:
    """A model of the error as bias + N(0, S/n) in units of eps, with a three-moment chi-square fit to its square."""

    variance: float  # the trace of S
    bias: float
    traces: tuple[float, float] = (1.0, 1.0)  # of C² and C³, where C = S / variance
    bias_forms: tuple[float, float] = (1.0, 1.0)  # u·Cu and u·C²u for the unit vector u along the bias
    is_reliable: bool = True  # no single draw dominates the sample

    @staticmethod
    @np.errstate(all="ignore")
    def from_sample(sample: np.ndarray, eps: float, bias: np.ndarray) -> GaussianModel:
        is_finite = np.isfinite(sample).all(axis=1)
        bias_norm = compute_norm(bias) / eps
        if is_finite.sum() < 2:
            return GaussianModel(math.inf, bias_norm, is_reliable=False)
        centered = (sample[is_finite] - sample[is_finite].mean(axis=0)) / eps
        squares = compute_squared_row_norms(centered)
        total = float(squares.sum())
        if not 1e-200 < total < math.inf:
            return GaussianModel(0.0 if total <= 1e-200 else math.inf, bias_norm, is_reliable=bool(is_finite.all()))
        rows = centered[:_MAX_GRAM_ROWS] if centered.shape[1] > _MAX_GRAM_ROWS else centered
        rows = rows / math.sqrt(squares[: len(rows)].sum() or total)
        gram = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows  # no d × d matrix when d is large
        projections = rows @ (bias / (bias_norm * eps)) if 0 < bias_norm < math.inf else np.zeros(len(rows))
        return GaussianModel(
            variance=total / (len(centered) - 1),
            bias=bias_norm,
            traces=_estimate_traces(gram, rows.shape[1]),
            bias_forms=(float(projections @ projections), float(np.sum((projections @ rows) ** 2))),
            is_reliable=bool(is_finite.all() and not is_dominant_draw(squares.max(), total, len(squares))),
        )

    @np.errstate(all="ignore")
    def compute_failure_probability(self, n: np.ndarray) -> np.ndarray:
        variance, squared_bias = np.clip(self.variance / n, 1e-60, 1e60), min(self.bias, 1e30) ** 2
        second = variance**2 * self.traces[0] + 2 * variance * squared_bias * self.bias_forms[0]
        third = variance**3 * self.traces[1] + 3 * variance**2 * squared_bias * self.bias_forms[1]
        df = np.minimum(second * (second / third) ** 2, 1e12)
        return special.chdtrc(df, np.maximum(0, (1 - variance - squared_bias) * np.sqrt(df / second) + df))

    def compute_error_quantile(self, n: float, delta: float) -> float:
        """Return the multiple of eps that the error of the mean of `n` draws exceeds with probability `delta`."""
        bound = self.bias + math.sqrt(self.variance / n * compute_concentration_factor(delta))

        def is_radius_sufficient(radius: float) -> bool:
            scaled = replace(self, variance=self.variance / radius / radius, bias=self.bias / radius)
            return bool(scaled.compute_failure_probability(np.array(n)) <= delta)

        return (
            min(bound, bisect_log_scale(is_radius_sufficient, bound * 1e-6, bound, 1e-4))
            if 0 < bound < math.inf
            else bound
        )

    def solve_sample_size(self, delta: float) -> float:
        """Return the real n at which the failure probability equals `delta`, or infinity if there is no solution."""
        if not self.bias < 1 or self.variance == math.inf:
            return math.inf
        if not self.variance:
            return 0.0
        low, high = math.log(self.variance) - 30, math.log(self.variance) + 80
        for _ in range(4):
            grid = np.linspace(low, min(high, 700), 64)
            last_failing = np.nonzero(self.compute_failure_probability(np.exp(grid[:-1])) > delta)[0].max(initial=0)
            low, high = grid[last_failing], grid[last_failing + 1]
        return math.exp(high)
