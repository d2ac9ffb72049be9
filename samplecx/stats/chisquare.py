"""The generalised chi-square distribution of ‖bias + N(0, S/n)‖², accurate to several digits in the extreme tail."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from samplecx.stats.optimize import bisect_log_scale

_UNGROUPED_COUNT, _GROUP_COUNT = 48, 16
_MIN_RELATIVE_VARIANCE, _UNDERFLOW_EXPONENT = 1e-24, -700
# The contour is a hyperbola through the saddlepoint, on which the trapezoid rule converges geometrically
# (Boyarchenko and Levendorskii's sinh-acceleration). At an angle above 45°, every factor decays along it.
_STEP, _ANGLE = 0.08, math.radians(67)
_NODES = _STEP * (np.arange(130) + 0.5)
_CONTOUR = math.cos(_ANGLE) * (np.cosh(_NODES) - 1) + 1j * math.sin(_ANGLE) * np.sinh(_NODES)
_TANGENT = math.cos(_ANGLE) * np.sinh(_NODES) + 1j * math.sin(_ANGLE) * np.cosh(_NODES)


def compute_concentration_factor(delta: float) -> float:
    """Return a bound on the 1 − `delta` quantile of ‖X‖² / E‖X‖² for any centered Gaussian vector X."""
    return 2 - 4 * math.log(delta)


@dataclass(frozen=True)
class GeneralizedChiSquare:
    """The error distribution of a Gaussian mean. Each array has one element for each eigenspace of the covariance."""

    eigenvalues: np.ndarray
    multiplicities: np.ndarray
    squared_biases: np.ndarray

    @property
    def bias(self) -> float:
        return math.sqrt(self.squared_biases.sum())

    @property
    def variance(self) -> float:
        return float(self.eigenvalues @ self.multiplicities)

    @cached_property
    def _grouped_spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The per-eigenspace arrays in descending order. Adjacent small eigenvalues are merged, preserving the sum."""
        order = np.argsort(-self.eigenvalues)
        starts = np.arange(len(order))
        if len(order) > _UNGROUPED_COUNT + _GROUP_COUNT:
            group_starts = np.linspace(_UNGROUPED_COUNT, len(order), _GROUP_COUNT, endpoint=False)
            starts = np.r_[:_UNGROUPED_COUNT, group_starts.astype(int)]
        arrays = self.eigenvalues * self.multiplicities, self.multiplicities, self.squared_biases
        totals, multiplicities, squared_biases = (np.add.reduceat(array[order], starts) for array in arrays)
        return totals / multiplicities, multiplicities, squared_biases

    def _compute_log_mgf(self, s: np.ndarray, n: float, radius: float) -> np.ndarray:
        """Return log E exp(s·(‖error‖²/radius² − 1)) for the mean of `n` draws."""
        eigenvalues, multiplicities, squared_biases = self._grouped_spectrum
        factors = 1 - 2 * s[:, None] * (eigenvalues / n / radius / radius)
        return -0.5 * np.log(factors) @ multiplicities + s * ((1 / factors) @ (squared_biases / radius / radius) - 1)

    def _find_saddlepoint(self, n: float, radius: float) -> tuple[float, float]:
        """Return the inversion contour's real-axis crossing for `n` and `radius`, and the integrand's width there."""
        eigenvalues, multiplicities, squared_biases = self._grouped_spectrum
        scaled, shifts = eigenvalues / n / radius / radius, squared_biases / radius / radius
        pole = 0.5 / scaled[0]
        is_upper_tail = scaled @ multiplicities + shifts.sum() < 1
        low, high = -70.0, 30.0 if is_upper_tail else 70.0
        for _ in range(4):
            grid = np.linspace(low, high, 41)
            points = pole * special.expit(grid) if is_upper_tail else -pole * np.exp(grid)
            best = int(np.argmin(self._compute_log_mgf(points, n, radius) - np.log(np.abs(points))))
            low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        s = float(points[best])
        factors = 1 - 2 * s * scaled
        curvature = 2 * (scaled / factors) ** 2 @ multiplicities + 4 * (scaled / factors**3) @ shifts + 1 / s / s
        return s, min(1 / math.sqrt(curvature), pole - s)

    @np.errstate(all="ignore")
    def compute_failure_probability(self, n: float, radius: float) -> float:
        """Return Pr[‖error‖ ≥ `radius`] for the mean of `n` draws."""
        if not self.variance / n / radius / radius > _MIN_RELATIVE_VARIANCE:
            return float(self.bias >= radius)
        s, width = self._find_saddlepoint(n, radius)
        points = s + width * np.r_[0, _CONTOUR]
        exponents = self._compute_log_mgf(points, n, radius)
        residue = 1.0 if s < 0 else 0.0
        if exponents[0].real < _UNDERFLOW_EXPONENT:
            return residue
        integral = (np.exp(exponents[1:]) / points[1:] @ _TANGENT).imag * width * _STEP / math.pi
        return float(np.clip(integral + residue, 0, 1))

    def solve_sample_size(self, radius: float, delta: float) -> float:
        """Return the smallest real n at which the error reaches `radius` with probability at most `delta`."""
        if not self.bias < radius:
            return math.inf
        margin = radius - self.bias
        max_n = self.variance / margin / margin * compute_concentration_factor(delta)
        if not 1e-200 < max_n < 1e300:
            return 0.0 if max_n < 1 else math.inf
        return bisect_log_scale(lambda n: self.compute_failure_probability(n, radius) <= delta, max_n * 1e-16, max_n)

    def compute_error_quantile(self, n: float, delta: float) -> float:
        """Return the error that the mean of `n` draws exceeds with probability `delta`."""
        if not (bound := self.bias + math.sqrt(self.variance / n * compute_concentration_factor(delta))):
            return 0.0
        return bisect_log_scale(lambda r: self.compute_failure_probability(n, r) <= delta, bound * 1e-8, bound * 1.001)

    def compute_sensitivities(self, n: float, radius: float) -> np.ndarray:
        """Return d log `n` / d variance for one direction of each eigenspace, at fixed Pr[‖error‖ ≥ `radius`]."""
        s = self._find_saddlepoint(n, radius)[0] / radius / radius
        factors = 1 - 2 * s * self.eigenvalues / n
        weights = np.abs(1 / factors + 2 * s * self.squared_biases / self.multiplicities / factors**2)
        return weights / (weights * self.multiplicities @ self.eigenvalues)
