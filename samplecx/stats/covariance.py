"""Estimates of a population's covariance from m sampled rows, with their standard errors.

With Σ the covariance of one row, t1 = tr Σ and t2 = tr Σ². See docs/gradients.md for the method and its coverage.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from samplecx.stats.linalg import compute_norm, compute_squared_row_norms, is_contiguous_float, iterate_blocks

if TYPE_CHECKING:
    from samplecx.problems.samples.array import SampleArrayProblem

_MAX_ROTATED_ROWS, _MAX_COPIED_ELEMENTS = 4096, 1 << 28
_MIN_GRAM_ROWS, _MAX_GRAM_ROWS, _GRAM_OPERATIONS = 64, 1000, 4e9
_CHOLESKY_JITTER = 1e-9
_FLOAT32_VARIANCE_ERROR = 1e-13


def estimate_trace_of_square(m: int, trace: float, trace_of_square: float, fourth_power_sum: float) -> float:
    """Return Himeno and Yamada's unbiased estimate of tr Σ² from tr S, tr S² and Σ‖row − mean‖⁴ of `m` > 3 rows."""
    total = (m - 1) * (m - 2) * trace_of_square + trace**2 - m * fourth_power_sum / (m - 1)
    return (m - 1) / (m * (m - 2) * (m - 3)) * total


@dataclass(frozen=True, eq=False)
class CenteredRows:
    """Rows in orthonormal coordinates, in which row i differs from the sample mean by `unit · (rows[i] − center)`."""

    rows: np.ndarray
    center: np.ndarray
    unit: float
    mean: np.ndarray
    truth: np.ndarray | None
    dimension: int  # in the user's coordinates

    @property
    def mean_direction(self) -> np.ndarray:
        return self.mean / (compute_norm(self.mean) or 1)

    @staticmethod
    def from_problem(problem: SampleArrayProblem, truth: np.ndarray | None) -> CenteredRows:
        """Center `problem.rows` in float32, which suffices for offsets from the mean and is twice as fast to read."""
        rows, mean = problem.rows, problem.mean
        unit = problem.max_offset or 1.0
        if 2 * (len(rows) + 2) < rows.shape[1] and len(rows) <= _MAX_ROTATED_ROWS:
            rows, mean, truth = _project_onto_row_span(rows, mean, unit, truth)
            origin, scale = np.zeros_like(mean), 1.0
        elif rows.size > _MAX_COPIED_ELEMENTS and is_contiguous_float(rows):
            return CenteredRows(rows, mean, 1.0, mean, truth, mean.size)
        else:
            origin, scale = mean, unit
        copied = np.empty(rows.shape, np.float32)
        for block in iterate_blocks(*rows.shape):
            copied[block] = (rows[block] - origin) / scale
        return CenteredRows(copied, copied.mean(axis=0, dtype=float), unit, mean, truth, problem.mean.size)


def _project_onto_row_span(
    rows: np.ndarray, mean: np.ndarray, unit: float, truth: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the m centered `rows`, `mean` and `truth` in m + 2 coordinates, by factoring their Gram matrix."""
    vectors = np.array([mean, np.zeros_like(mean) if truth is None else truth - mean])
    scales = np.abs(vectors).max(axis=1).clip(1e-300)[:, None]
    gram = np.zeros((len(rows) + 2,) * 2)
    for block in iterate_blocks(rows.shape[1], len(rows) // 4 + 1):
        columns = np.vstack([vectors[:, block] / scales, (rows[:, block] - mean[block]) / unit])
        gram += columns @ columns.T
    norms = np.sqrt(gram.diagonal())
    divisors = np.where(norms > 0, norms, 1.0)
    factor = np.linalg.cholesky(gram / divisors / divisors[:, None] + _CHOLESKY_JITTER * np.eye(len(gram)))
    factor *= norms[:, None]
    mean, offset = factor[:2] * scales
    return factor[2:], mean, None if truth is None else mean + offset


@dataclass(frozen=True, eq=False)
class CovarianceSummary:
    """Statistics of the rows' covariance. Variances are in units of t1, which prevents overflow."""

    row_count: int
    standard_deviation: float  # √t1, in the user's units
    t2: float  # unbiased
    sample_t2: float  # biased by t1² / m
    degrees_of_freedom: float  # of the chi-square that has the skewness of the rows' squared error
    parallel_variance: float  # along the sample mean
    t1_error: float  # the standard error of t1
    root_t2_error: float  # the standard error of √t2
    error_degrees_of_freedom: float  # of `t1_error`

    @staticmethod
    def from_rows(centered: CenteredRows) -> CovarianceSummary:
        rows, direction = centered.rows, centered.mean_direction
        m, width = rows.shape
        squares, projections = np.empty((2, m))
        for block in iterate_blocks(m, width):
            deviations = rows[block] - centered.center
            squares[block], projections[block] = compute_squared_row_norms(deviations), deviations @ direction
        if not (t1 := float(squares.sum()) / (m - 1)):
            return CovarianceSummary(m, 0.0, 1.0, 1.0, 1.0, 0.0, 0.0, 0.0, m - 1)
        squares /= t1
        k = int(min(m, _MAX_GRAM_ROWS, max(_MIN_GRAM_ROWS, math.sqrt(_GRAM_OPERATIONS / width))))
        selected, weights, correction = np.arange(m), np.ones(m), 1.0
        if k < m:  # select in proportion to the squared norm, so that rare large rows are included
            selected = np.searchsorted(squares.cumsum(), (np.arange(k) + 0.5) / k * squares.sum())
            weights, correction = squares.sum() / k / squares[selected], k / (k - 1)
        deviations = (rows[selected] - centered.center) * np.sqrt(weights / t1)[:, None]
        gram = deviations @ deviations.T
        off_diagonal = np.where(selected[:, None] == selected, 0.0, gram * gram).sum(axis=1) * correction
        fourth_power_sum = float(squares @ squares)
        sample_t2 = (off_diagonal.sum() + fourth_power_sum) / (m - 1) ** 2
        t2 = estimate_trace_of_square(m, 1.0, sample_t2, fourth_power_sum) if m > 3 else 1.0
        t2 = float(np.clip(t2, 1 / centered.dimension, 1))
        forms = off_diagonal / weights / (m - 1)  # xᵀΣx for each selected row x
        form_variance = np.average((forms - np.average(forms, weights=weights)) ** 2, weights=weights)
        residuals = squares - squares.mean()
        second, fourth = float(residuals @ residuals), float((residuals**4).sum())
        return CovarianceSummary(
            row_count=m,
            standard_deviation=math.sqrt(t1) * centered.unit,
            t2=t2,
            sample_t2=max(sample_t2, t2),
            degrees_of_freedom=float(np.vdot(gram, gram) ** 3 / np.vdot(gram @ gram, gram) ** 2),
            parallel_variance=float(projections @ projections) / (m - 1) / t1,
            t1_error=math.sqrt(max(second / (m - 1), 2 * t2) / (m - 1)),
            root_t2_error=math.sqrt(max(form_variance / t2, 2 * t2 / max(1.0, 1 / t2)) / (m - 1)),
            error_degrees_of_freedom=float(np.clip(2 * second**2 / (fourth or 1), min(3, m - 1), m - 1)),
        )

    def compute_t_quantile(self, alpha: float, degrees_of_freedom: float | None = None) -> float:
        """Return the two-sided Student's t quantile for `alpha`. `degrees_of_freedom` defaults to m − 1."""
        return -float(special.stdtrit(degrees_of_freedom or self.row_count - 1, alpha / 2))

    def compute_confidence_radius(self, alpha: float) -> float:
        """Return a 1 − `alpha` confidence bound on the sample mean's error, using the one-dimensional quantile."""
        z = self.compute_t_quantile(alpha)
        return self.standard_deviation * math.sqrt((1 + (z * z - 1) * math.sqrt(self.t2)) / self.row_count)

    def estimate_mean_norm(self, sample_norm: float, alpha: float) -> tuple[float, float, float]:
        """Return (lower bound, estimate, upper bound) for the norm of the population mean μ.

        `sample_norm`² − t1/m differs from ‖μ‖² by 2 μ·e + (‖e‖² − t1/m), where e is the error of the sample mean.
        """
        if not self.standard_deviation > 1e-100 * sample_norm:
            return sample_norm, sample_norm, sample_norm
        z = self.compute_t_quantile(alpha)
        scaled_norm = sample_norm / self.standard_deviation
        square = max(0.0, scaled_norm * scaled_norm - 1 / self.row_count)
        noise = math.sqrt(self.t2) / self.row_count
        axial_error = z * scaled_norm * math.sqrt(self.parallel_variance / self.row_count)
        max_error = z * math.sqrt(noise)
        min_square = max(0.0, scaled_norm * scaled_norm - 1 / self.row_count - (z * z - 1) * noise)
        low = max(math.sqrt(max(0.0, min_square - 2 * axial_error)), math.sqrt(max_error**2 + min_square) - max_error)
        high = math.sqrt(square + (z * z + 1) * noise + 2 * axial_error)
        unit = self.standard_deviation
        return low * unit, math.sqrt(square) * unit, high * unit

    def estimate_failure_probability(self, n: float, eps: float) -> float:
        """Return the approximate probability that the mean of `n` draws has an error of at least `eps`."""
        df, unit = self.degrees_of_freedom, self.standard_deviation
        excess = (n * min(eps / unit, 1e3) ** 2 - 1) / math.sqrt(self.t2) if unit else math.inf
        return float(special.chdtrc(df, max(0.0, df + excess * math.sqrt(df))))

    def bound_error_ratio(
        self, eps: float, delta: float, alpha: float, n: float | None = None, min_relative_error: float = 0.0
    ) -> tuple[float, float]:
        """Return bounds on the ratio of the population's 1 − `delta` error quantile to the resampled one.

        For `n` draws that quantile's square is about (t1 + k √t2) / n, with a relative standard error of at least
        `min_relative_error`. Resampling overstates t2, because it repeats rows.
        """
        if not self.standard_deviation:  # identical rows give no bound if other values could have been missed
            return 1.0, 1.0 if (1 - delta) ** self.row_count <= alpha else math.inf
        df = self.degrees_of_freedom
        k = max(0.0, float(special.chdtri(df, delta)) - df) / math.sqrt(df)
        square = 1 + k * math.sqrt(self.t2)
        n = n or max(1.0, square * min(self.standard_deviation / eps, 1e100) ** 2)
        repeat_factor = 1 + 2 * (1 - self.t2 / self.sample_t2) / n  # repeat counts are integers
        inflation = (1 + k * math.sqrt(self.sample_t2)) / square * repeat_factor
        error = max((self.t1_error + k * self.root_t2_error) / square, min_relative_error)
        z = -float(special.ndtri(delta / 2))
        # For small n and delta, the quantile depends on the few largest rows. The factor is that for Gaussian rows.
        tilt = float(np.clip(z * z / (n + 1), 1e-3, 200))
        tail_factor = math.sqrt(2 * (math.expm1(tilt) - tilt)) / tilt
        low = math.exp(-self.compute_t_quantile(alpha) * error * min(tail_factor, 3)) / inflation
        log_high = self.compute_t_quantile(alpha, self.error_degrees_of_freedom) * error * tail_factor
        return math.sqrt(low), math.exp(min(log_high, 200) / 2)


@dataclass(frozen=True, eq=False)
class DirectionalVariance:
    """The uncertainty of the variances parallel and orthogonal to the mean. Its two passes run only for `cosine`."""

    summary: CovarianceSummary
    relative_errors: tuple[float, float] = (0.0, 0.0)  # parallel, orthogonal
    rotation_error: float = 0.0  # of the log orthogonal standard deviation, as one row rotates a mean of norm √t1

    @staticmethod
    def from_rows(centered: CenteredRows, summary: CovarianceSummary) -> DirectionalVariance:
        if not summary.standard_deviation:
            return DirectionalVariance(summary)
        rows, direction = centered.rows, centered.mean_direction
        m, width = rows.shape
        unit = summary.standard_deviation / centered.unit
        parallel, orthogonal_squares, rotations = np.empty((3, m))
        cross_covariance = np.zeros(width)
        for block in iterate_blocks(m, width):
            deviations = rows[block] - centered.center
            parallel[block] = deviations @ direction
            deviations -= np.outer(parallel[block], direction)
            orthogonal_squares[block] = compute_squared_row_norms(deviations)
            cross_covariance += parallel[block] @ deviations
        if not orthogonal_squares.sum() > _FLOAT32_VARIANCE_ERROR * unit * unit * m:
            orthogonal_squares[:] = 0
        cross_covariance /= orthogonal_squares.sum() or math.inf
        for block in iterate_blocks(m, width):
            rotations[block] = (rows[block] - centered.center) @ cross_covariance
        errors = _compute_relative_error(parallel * parallel), _compute_relative_error(orthogonal_squares)
        return DirectionalVariance(summary, errors, float(rotations.std()) / unit)

    def compute_relative_error(self, delta: float, cosine: float, sine: float) -> float:
        """Return the relative standard error of the variance that causes failures at the angle (`cosine`, `sine`)."""
        z, parallel = -float(special.ndtri(delta / 2)), self.summary.parallel_variance
        weights = z * math.sqrt(parallel) * sine, math.sqrt(max(0.0, 1 - parallel)) * cosine
        return float(np.average(self.relative_errors, weights=weights))

    def bound_orthogonal_ratio(self, mean_norm: float, alpha: float) -> float:
        """Return a bound at `alpha` on the ratio of the noise orthogonal to the population mean and the sample mean."""
        error = self.summary.compute_t_quantile(alpha) * self.rotation_error * self.summary.standard_deviation
        return math.exp(min(error / mean_norm / math.sqrt(self.summary.row_count), 99))


def _compute_relative_error(values: np.ndarray) -> float:
    """Return the relative standard error of the mean of `values`."""
    return float((values / values.mean()).std()) / math.sqrt(len(values) - 1) if values.any() else 0.0
