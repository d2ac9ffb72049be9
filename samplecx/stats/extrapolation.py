"""Predictions from a sample's covariance and cumulants, for sample sizes at which counting is infeasible."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from samplecx.stats.chisquare import GeneralizedChiSquare
from samplecx.stats.covariance import estimate_trace_of_square
from samplecx.stats.intervals import IntervalEstimate
from samplecx.stats.linalg import compute_norm, compute_squared_row_norms
from samplecx.stats.saddlepoint import estimate_inflation_factor, find_worst_direction
from samplecx.stats.tails import TailFit

if TYPE_CHECKING:
    from samplecx.montecarlo.criterion import FailureCriterion

_MIN_TILT_DISTANCE, _NEGLIGIBLE_NOISE_MARGIN = 1e-3, 1e3  # in standard deviations
_MIN_GAUSSIAN_DELTA, _MAX_SADDLEPOINT_DELTA = 1e-3, 0.3  # below the first, a saddlepoint correction is required
_MIN_PROBABILITY = 1e-15
_CONE_ELEMENTS, _MAX_CONE_DRAWS, _MIN_CONE_FAILURES = 4e6, 400_000, 20


class NoPredictionError(Exception):
    """Raised if no prediction can be extrapolated from the sample. The message states the reason."""


@dataclass(frozen=True, kw_only=True)
class Prediction(IntervalEstimate[float]):
    """An extrapolated value, with an interval that covers the sampling error but not the model error."""

    method: str


@dataclass(frozen=True)
class _ShrunkCovariance:
    """The sample covariance times `sample_weight`, plus the multiple of the identity that restores its trace."""

    axes: np.ndarray  # the sample's eigenvectors as rows, by descending eigenvalue
    eigenvalues: np.ndarray
    sample_weight: float

    @staticmethod
    def from_rows(rows: np.ndarray) -> _ShrunkCovariance:
        """Shrink the sample eigenvalues, which are overdispersed, until tr Σ² equals its unbiased estimate."""
        size, dimension = rows.shape
        values, vectors = np.linalg.eigh(rows.T @ rows if dimension <= size else rows @ rows.T)  # the smaller matrix
        kept = np.nonzero(values > 1e-13 * values[-1])[0][::-1]
        axes = vectors.T[kept] if dimension <= size else vectors.T[kept] @ rows / np.sqrt(values[kept])[:, None]
        values, squares = values[kept] / (size - 1), compute_squared_row_norms(rows)
        isotropic = values.sum() ** 2 / dimension
        unbiased = estimate_trace_of_square(size, values.sum(), values @ values, squares @ squares) - isotropic
        observed = values @ values - isotropic
        weight = math.sqrt(np.clip(unbiased / observed, 0, 1)) if observed > 1e-9 * isotropic else 1.0
        return _ShrunkCovariance(axes, values, weight)

    @property
    def isotropic_variance(self) -> float:
        return (1 - self.sample_weight) * float(self.eigenvalues.sum()) / self.axes.shape[1]

    def to_distribution(self, bias: np.ndarray) -> GeneralizedChiSquare:
        squared_biases = (self.axes @ bias) ** 2
        eigenvalues = self.sample_weight * self.eigenvalues + self.isotropic_variance
        multiplicities = np.ones(len(eigenvalues))
        if (nullity := self.axes.shape[1] - len(self.axes)) > 0:
            eigenvalues, multiplicities = np.r_[eigenvalues, self.isotropic_variance], np.r_[multiplicities, nullity]
            squared_biases = np.r_[squared_biases, max(0.0, bias @ bias - squared_biases.sum())]
        return GeneralizedChiSquare(eigenvalues, multiplicities, squared_biases)


class Extrapolator:
    """A model of `sample`, whose bias is within `bias_radius` of `bias`. Each bound has error rate about `alpha`."""

    def __init__(
        self, sample: np.ndarray, bias: np.ndarray, bias_radius: float, variance: float | None, alpha: float
    ) -> None:
        self._tail = TailFit.from_sample(sample)
        if self._tail.warning:
            raise NoPredictionError(self._tail.warning)
        scale = float(np.abs(sample).max()) or 1.0
        rows = sample / scale
        rows -= rows[0].copy()  # so that equal draws have a variance of exactly 0
        rows -= rows.mean(axis=0)
        standard_deviation = math.sqrt(np.vdot(rows, rows) / (len(rows) - 1))
        unit = standard_deviation * scale if variance is None else math.sqrt(variance)
        self._is_constant = not (standard_deviation and unit)
        self._is_variance_exact = variance is not None
        self._unit = unit or 1.0  # the other lengths are in units of one draw's standard standard_deviation
        self._rows = rows / (standard_deviation or 1.0)
        self._bias, self._bias_radius = bias / self._unit, bias_radius / self._unit
        self._t_quantile = -float(special.stdtrit(len(rows) - 1, alpha))

    @cached_property
    def _covariance(self) -> _ShrunkCovariance:
        return _ShrunkCovariance.from_rows(self._rows)

    @cached_property
    def _error_distribution(self) -> GeneralizedChiSquare:
        return self._covariance.to_distribution(self._bias)

    def _compute_radii(self, criterion: FailureCriterion) -> list[float]:
        """Return the maximum, nominal and minimum tolerance of `criterion`, in standard deviations."""
        tolerances = criterion.tolerances[-1], criterion.nominal_tolerance, criterion.tolerances[0]
        return [criterion.eps * tolerance / self._unit for tolerance in tolerances]

    def predict_sample_size(self, criterion: FailureCriterion, delta: float) -> Prediction:
        radii = self._compute_radii(criterion)
        bias = compute_norm(criterion.compute_error(self._bias * self._unit)[0]) / self._unit
        if not bias < radii[1]:
            raise NoPredictionError(f"the estimated bias, {bias * self._unit:.3g}, is at least eps={criterion.eps:.3g}")
        is_noise_negligible = radii[2] - bias - self._bias_radius > _NEGLIGIBLE_NOISE_MARGIN
        if self._is_constant or (is_noise_negligible and not criterion.metric.is_angular):
            return Prediction(low=1.0, estimate=1.0, high=1.0, method="a sample with negligible variance")
        if criterion.metric.is_angular:
            return self._predict_cone_sample_size(
                criterion.target / self._unit, radii, delta, criterion.metric.has_fixed_angle
            )
        initial_n = _validate_sample_size(self._error_distribution.solve_sample_size(radii[1], delta))
        models, method = self._fit_models(max(initial_n, 1.0), radii[1], delta)
        low, n, high = (max(1.0, model.solve_sample_size(r, delta)) for model, r in zip(models, radii, strict=True))
        self._reject_heavy_tail(n, radii[1], delta)
        return Prediction(low=min(low, n), estimate=n, high=max(high, n), method=method)

    def predict_accuracy(self, n: float, delta: float) -> Prediction:
        if self._is_constant:
            bias, error = compute_norm(self._bias) * self._unit, self._bias_radius * self._unit
            return Prediction(low=max(0.0, bias - error), estimate=bias, high=bias + error, method="a constant sample")
        radius = self._error_distribution.compute_error_quantile(n, delta)
        for _ in range(3):  # the correction depends weakly on the radius
            models, method = self._fit_models(n, radius, delta)
            previous_radius, radius = radius, models[1].compute_error_quantile(n, delta)
            if abs(radius / previous_radius - 1) < 1e-3:
                break
        self._reject_heavy_tail(n, radius, delta)
        low, high = (model.compute_error_quantile(n, delta) * self._unit for model in models[::2])
        return Prediction(low=low, estimate=radius * self._unit, high=high, method=method)

    def predict_failure_probability(self, criterion: FailureCriterion, n: float) -> Prediction:
        if self._is_constant:
            raise NoPredictionError(f"cannot extrapolate from {len(self._rows):,} pilot draws with zero variance")
        if criterion.metric.is_angular:
            raise NoPredictionError("extrapolation of the failure probability does not support cosine")
        radii = [max(radius, 1e-150) for radius in self._compute_radii(criterion)]
        initial_p = self._error_distribution.compute_failure_probability(n, radii[1])
        models, method = self._fit_models(n, radii[1], max(initial_p, _MIN_PROBABILITY**2))
        low, p, high = (model.compute_failure_probability(n, r) for model, r in zip(models, radii, strict=True))
        if p < _MIN_PROBABILITY:
            raise NoPredictionError(f"the failure probability at n={n:,.0f} is below the limit {_MIN_PROBABILITY:g}")
        self._reject_heavy_tail(n, radii[1], p)
        return Prediction(low=min(low, p), estimate=p, high=max(high, p), method=method)

    def _reject_heavy_tail(self, n: float, radius: float, delta: float) -> None:
        distance = n * (radius - self._error_distribution.bias) * self._unit
        if n * self._tail.compute_exceedance_probability(distance) > delta / 2:
            raise NoPredictionError(f"heavy tails: at delta={delta:.3g}, one outlier can cause the failure")

    def _fit_models(self, n: float, radius: float, delta: float) -> tuple[list[GeneralizedChiSquare], str]:
        """Return the lower, central and upper Gaussian approximation near `n` and `radius`, and the method's name."""
        base, method = self._error_distribution, "a generalised chi-square"
        error = self._estimate_log_n_error(n, radius)
        one_inflated, all_inflated = base.eigenvalues.copy(), base.eigenvalues
        if correction := self._estimate_correction(n, radius, delta):
            # Only the worst direction is measured. The others need between no correction and the same one.
            factor, relative_error, direction = correction
            weights = (self._covariance.axes @ direction) ** 2
            axis = int(weights.argmax())
            worst = factor * float(weights @ base.eigenvalues[: len(weights)])
            all_inflated = np.minimum(factor * all_inflated, np.maximum(all_inflated, worst))
            inflated = factor * one_inflated[axis] if factor < 1 else max(one_inflated[axis], worst)
            one_inflated[axis] = all_inflated[axis] = inflated
            elasticity = float(base.compute_sensitivities(n, radius)[axis] * base.eigenvalues[axis])
            error = max(error, relative_error * max(elasticity, min(1.0, abs(math.log(factor)) * 5)))
            method = "a saddlepoint approximation" if abs(factor - 1) > 0.01 else method
        margin = math.exp(min(self._t_quantile * error, 50))
        low = replace(self._shift_bias(-1), eigenvalues=np.minimum(one_inflated, all_inflated) / margin)
        high = replace(self._shift_bias(1), eigenvalues=np.maximum(one_inflated, all_inflated) * margin)
        return [low, replace(base, eigenvalues=np.sqrt(one_inflated * all_inflated)), high], method

    def _shift_bias(self, sign: int) -> GeneralizedChiSquare:
        """Return the error distribution with the norm of the bias shifted by `sign` times its confidence radius."""
        norm = compute_norm(self._bias)
        direction = self._bias / norm if norm else self._covariance.axes[0]
        return self._covariance.to_distribution(max(0.0, norm + sign * self._bias_radius) * direction)

    def _estimate_log_n_error(self, n: float, radius: float) -> float:
        """Return the standard error of log `n`, by the delta method."""
        axes, weight = self._covariance.axes, self._covariance.sample_weight
        sensitivities = self._error_distribution.compute_sensitivities(n, radius)
        isotropic = (1 - weight) * (sensitivities @ self._error_distribution.multiplicities) / self._rows.shape[1]
        influence = weight * (self._rows @ axes.T) ** 2 @ sensitivities[: len(axes)]
        influence += (isotropic - 1 if self._is_variance_exact else isotropic) * compute_squared_row_norms(self._rows)
        return float(influence.std()) / math.sqrt(len(influence)) + 2 / len(influence)

    def _estimate_correction(self, n: float, radius: float, delta: float) -> tuple[float, float, np.ndarray] | None:
        """Return the saddlepoint variance inflation at `n` and `radius`, its relative error and direction, or None."""
        rows, axes, bias = self._rows, self._covariance.axes, self._error_distribution.bias
        max_deviation = math.sqrt(self._error_distribution.eigenvalues[0])
        # In many dimensions, one direction contributes only a part of the radius.
        distance = min(radius, bias - 2 * float(special.ndtri(delta / 2)) * max_deviation / math.sqrt(n))
        if distance - bias < _MIN_TILT_DISTANCE * max_deviation or delta > _MAX_SADDLEPOINT_DELTA:
            return None
        direction = axes[0]
        if rows.shape[1] > 1:  # select the direction and measure it on disjoint draws
            training, rows = np.split(rows, [len(rows) // 3])
            principal = _ShrunkCovariance.from_rows(training).axes[:2] if training.any() else axes[:1]
            vectors = np.r_[principal, training[np.argsort(-compute_squared_row_norms(training))[:2]], [self._bias]]
            candidates = np.array([vector / norm for vector in vectors if (norm := compute_norm(vector))])
            direction = find_worst_direction(training, self._bias, distance, candidates)
        inflation = estimate_inflation_factor(rows @ direction, float(self._bias @ direction), distance, delta)
        if inflation is None and delta < _MIN_GAUSSIAN_DELTA:
            raise NoPredictionError(f"extrapolation to delta={delta:.3g} depends on the sample's largest draws")
        return (*inflation, direction) if inflation else None

    def _predict_cone_sample_size(
        self, target: np.ndarray, radii: list[float], delta: float, fixed_angle: bool
    ) -> Prediction:
        """Predict n* for a cosine to `target` by simulation. A cone is convex, so each error enters it at one n."""
        covariance, dimension, target_norm = self._covariance, target.size, compute_norm(target)
        size = int(min(_MAX_CONE_DRAWS, _CONE_ELEMENTS / dimension))
        if size * delta < _MIN_CONE_FAILURES:
            limit = _MIN_CONE_FAILURES / size
            raise NoPredictionError(f"cosine in {dimension:,} dimensions requires delta ≥ {limit:.2g}, got {delta:g}")
        rng, axis = np.random.default_rng(0), target / target_norm
        noise = rng.standard_normal((size, len(covariance.axes)))
        noise = noise * np.sqrt(covariance.sample_weight * covariance.eigenvalues) @ covariance.axes
        noise += math.sqrt(covariance.isotropic_variance) * rng.standard_normal((size, dimension))
        center, axial_noise = 1 + self._bias @ axis / target_norm, noise @ axis
        radial_bias = (self._bias - (self._bias @ axis) * axis) / target_norm
        radial_noise = noise - np.outer(axial_noise, axis)
        cross_terms, radial_squares = radial_noise @ radial_bias, compute_squared_row_norms(radial_noise)

        def solve_sample_size(radius: float, probability: float) -> float:
            axial, chord = (center + radius / radii[1] - 1, radii[1]) if fixed_angle else (center, radius)
            slope = math.tan(2 * math.asin(np.clip(chord / target_norm / 2, 0, 0.7071))) ** 2
            a, b = slope * axial**2 - radial_bias @ radial_bias, slope * axial * axial_noise - cross_terms
            if not (a > 0 and axial > 0):
                return math.inf
            roots = (np.sqrt(np.maximum(b * b - a * (slope * axial_noise**2 - radial_squares), 0)) - b) / a
            root = max(0.0, float(np.quantile(roots, 1 - min(probability, 1.0)))) / target_norm
            return root * root

        axial_squares = (self._rows @ axis) ** 2
        components = axial_squares, compute_squared_row_norms(self._rows) - axial_squares
        errors = [squares.std() / squares.mean() for squares in components if squares.mean() > 0.2 / dimension]
        error = errors[-1] if dimension > 9 else max(errors)  # in many dimensions the radial component dominates
        margin = math.exp(self._t_quantile * error / math.sqrt(len(self._rows)))
        delta_error = self._t_quantile * math.sqrt(delta * (1 - delta) / size)
        radius_error = self._bias_radius / max(center, 1e-9)
        low = solve_sample_size(radii[0] + radius_error, delta + delta_error) / margin
        high = solve_sample_size(radii[2] - radius_error, max(delta - delta_error, 0.0)) * margin
        n = _validate_sample_size(solve_sample_size(radii[1], delta))
        return Prediction(low=max(1.0, low), estimate=max(1.0, n), high=max(1.0, high), method="a Gaussian model")


def _validate_sample_size(n: float) -> float:
    if n == math.inf:
        raise NoPredictionError("the predicted n* exceeds the numerical limit 1e300")
    return n
