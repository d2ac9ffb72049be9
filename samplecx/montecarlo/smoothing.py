"""Reference runs of an estimator whose bias vanishes with its *scale*: FD with its step, or PG with its action noise.

They apply where J is differentiable but MB is biased by discontinuities, or has high variance, as in chaotic dynamics.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samplecx.montecarlo import reference
from samplecx.montecarlo.pilot import compute_pilot_size
from samplecx.montecarlo.reference import ReferenceEstimate, ReferenceTolerance, compute_cached_means
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.means import return_columns
from samplecx.runtime.sampler import Sampler
from samplecx.stats.linalg import compute_norm
from samplecx.stats.moments import RunningMoments

BIAS_PER_CHANGE = 2.5  # if the bias is proportional to the square root of the scale; for a smooth J it is 1/3
_SCALES = 0.25 * 4.0 ** np.arange(-12, 1)  # relative to `theta_scale`
_MAX_PILOT_OPERATIONS = 2e10
_MIN_PILOT_SIZE, _MAX_PILOT_SIZE = 32, 8192
_MAX_ATTEMPTS = 8
_MIN_DRAWS_FOR_BOUND = 100
_MAX_RELATIVE_ERROR = 0.05  # a coarser run cannot distinguish a converged mean from one that a large scale shrinks


@dataclass(frozen=True)
class SmoothedEstimator:
    create_sampler: Callable[[float], Sampler]
    scale: float  # the first to try
    variance: float  # of the pilot at that scale
    discontinuity: float  # half of the largest discontinuity in the return that the pilots may have crossed

    @property
    def variance_cost(self) -> float:
        """The variance times the operations per draw, which is proportional to the cost of reaching a given error."""
        return self.variance * self.create_sampler(self.scale).operations_per_draw


def are_means_consistent(
    smaller: RunningMoments, larger: RunningMoments, scale_ratio: float, tolerance: float = 0.0
) -> bool:
    """Return True if the pilot means `smaller` and `larger` agree within `tolerance` plus their sampling errors.

    The smaller scale crosses a discontinuity `scale_ratio` times less often, so its pilot may contain no crossing.
    """
    error = smaller.standard_error + larger.standard_error + larger.max_distance * scale_ratio / larger.draw_count
    return compute_norm(larger.value - smaller.value) <= tolerance + 4 * error


def select_scale(
    executor: ChunkExecutor, create_sampler: Callable[[float], Sampler], theta_scale: float, operations: float
) -> SmoothedEstimator | None:
    """Select the largest scale whose pilot mean agrees with those at all smaller scales (Lepski's method).

    Return None if `operations` do not suffice for the pilots.
    """
    max_size = min(operations, _MAX_PILOT_OPERATIONS) / (len(_SCALES) * create_sampler(1.0).operations_per_draw)
    if (size := int(min(_MAX_PILOT_SIZE, max_size))) < _MIN_PILOT_SIZE:
        return None
    pilots: dict[float, RunningMoments] = {}
    for scale in (theta_scale * _SCALES).tolist():
        [mean] = compute_cached_means(executor, [create_sampler(scale)], range(size), return_columns)
        has_new_overflows = any(mean.overflow_count > pilot.overflow_count for pilot in pilots.values())
        if has_new_overflows or not all(
            are_means_consistent(x, mean, scale / smaller) for smaller, x in pilots.items()
        ):
            break
        pilots[scale] = mean
    scale = max(pilots)
    return SmoothedEstimator(create_sampler, scale, pilots[scale].variance, pilots[scale].max_distance * scale)


def compute_value_and_difference(
    smaller: np.ndarray, larger: np.ndarray, control: np.ndarray | float = 0.0
) -> Sequence[np.ndarray]:
    return smaller - control, larger - smaller


def run_smoothed_reference(
    executor: ChunkExecutor,
    estimator: SmoothedEstimator,
    tolerance: ReferenceTolerance,
    control: tuple[Sampler, ReferenceEstimate] | None = None,
) -> tuple[ReferenceEstimate, float]:
    """Halve `estimator.scale` until the bias is below the sampling error, and return the reference and that scale.

    The error is the sum of the sampling error, a bias bound from the change on doubling the scale, and the effect of
    three unsampled discontinuity crossings. `control` is a control variate with its estimated mean.
    """
    run = _SmoothedRun(executor, estimator, replace(tolerance, alpha=tolerance.alpha / _MAX_ATTEMPTS), control)
    results: list[tuple[ReferenceEstimate, float]] = []
    for attempts_left in reversed(range(_MAX_ATTEMPTS)):
        operations = run.tolerance.max_operations
        means = run.estimate_means(stops_for_bias=bool(attempts_left))
        latest = run.build_reference(means)
        # A smaller scale has less bias, so it replaces any earlier result that it contradicts.
        results = [x for x in results if compute_norm(x[0].value - latest.value) <= x[0].error + latest.error]
        results.append((latest, run.scale))
        if not (attempts_left and run.is_bias_dominant(means)) or run.tolerance.max_operations < operations / 3:
            break
        run.halve_scale(means)
    best, scale = min(results, key=lambda x: x[0].error)
    return replace(best, draw_count=latest.draw_count), scale


@dataclass
class _SmoothedRun:
    """The state of a smoothed reference run across its successive scales."""

    executor: ChunkExecutor
    estimator: SmoothedEstimator
    tolerance: ReferenceTolerance
    control: tuple[Sampler, ReferenceEstimate] | None
    draw_count: int = 0
    max_size: float = 1.0  # the draw limit of the current attempt
    discontinuity: float = 0.0

    def __post_init__(self) -> None:
        self.scale = 2 * self.estimator.scale
        samplers = self._create_samplers()
        max_draws = self.tolerance.max_operations / samplers[0].operations_per_draw
        size = max(2, compute_pilot_size(samplers[0], max_draws, _MAX_PILOT_SIZE))
        self.halve_scale(compute_cached_means(self.executor, samplers, range(size), compute_value_and_difference))
        self.discontinuity = self.estimator.discontinuity  # the outliers at the doubled scale may be curvature

    def _create_samplers(self) -> list[Sampler]:
        controls = [self.control[0]] if self.control else []
        return [*map(self.estimator.create_sampler, (self.scale, 2 * self.scale)), *controls]

    def halve_scale(self, means: list[RunningMoments]) -> None:
        """Halve `scale` and set `min_bias` from `means`, because two scales can agree near a maximum of the bias."""
        self.min_bias = _compute_significant_norm(means[1]) / 4
        self.discontinuity = max(self.discontinuity, means[0].max_distance * self.scale)
        self.scale /= 2

    def _get_corrected_mean(self, mean: RunningMoments) -> np.ndarray:
        return mean.value + self.control[1].value if self.control else mean.value

    def _get_eps(self, mean: RunningMoments) -> float:
        gradient_norm = compute_norm(self._get_corrected_mean(mean)) + mean.standard_error
        eps = self.tolerance.compute_eps(gradient_norm)
        return eps if self.control else min(eps, _MAX_RELATIVE_ERROR / self.tolerance.target_fraction * gradient_norm)

    def is_bias_dominant(self, means: list[RunningMoments]) -> bool:
        mean, change = means
        radius = mean.compute_confidence_radius(self.tolerance.alpha)
        final_radius = radius * math.sqrt(min(1, mean.draw_count / self.max_size))
        bias = max(_compute_significant_norm(change), self.min_bias)
        return bias > max(self.tolerance.target_fraction * self._get_eps(mean), final_radius)

    def estimate_means(self, stops_for_bias: bool) -> list[RunningMoments]:
        """Return the means of the estimate and its change on doubling `scale`. Deduct their cost from `tolerance`."""
        samplers = self._create_samplers()
        operations_per_draw = sum(sampler.operations_per_draw for sampler in samplers)
        self.max_size = max(1.0, self.tolerance.max_operations / operations_per_draw)
        should_stop = self.is_bias_dominant if stops_for_bias else None
        size = int(np.clip(self.max_size / 8, _MAX_PILOT_SIZE, 1_000_000))  # leaves draws for a smaller scale
        means = reference.estimate_reference_means(
            self.executor, samplers, self.tolerance, self._get_eps, size, compute_value_and_difference, should_stop
        )
        self.draw_count += means[0].draw_count
        remaining = self.tolerance.max_operations - means[0].draw_count * operations_per_draw
        self.tolerance = replace(self.tolerance, max_operations=remaining)
        return means

    def build_reference(self, means: list[RunningMoments]) -> ReferenceEstimate:
        mean, change = means
        control = self.control[1] if self.control else ReferenceEstimate(np.zeros(0), 0.0, 0)
        bias = compute_norm(change.value) + (BIAS_PER_CHANGE - 1) * _compute_significant_norm(change)
        error = math.hypot(control.error, mean.compute_confidence_radius(self.tolerance.alpha))
        error += max(bias, self.min_bias)
        has_bound = mean.finite_count >= _MIN_DRAWS_FOR_BOUND
        error += 3 * self.discontinuity / (self.scale * mean.draw_count) if has_bound else math.inf
        overflow_count = max(mean.overflow_count, control.overflow_count)
        return ReferenceEstimate(
            self._get_corrected_mean(mean), error, control.draw_count + self.draw_count, overflow_count
        )


def _compute_significant_norm(mean: RunningMoments) -> float:
    return max(0.0, compute_norm(mean.value) - 2 * mean.standard_error)
