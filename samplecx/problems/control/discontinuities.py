"""The gradient term that MB omits at discontinuities: central differences minus MB, with common random numbers."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from samplecx.estimators.model_based import MB
from samplecx.montecarlo.reference import ReferenceEstimate, ReferenceTolerance, compute_cached_means
from samplecx.montecarlo.smoothing import SmoothedEstimator, are_means_consistent, run_smoothed_reference
from samplecx.problems.control.samplers import build_common_noise_sampler, build_sampler
from samplecx.problems.control.system import System
from samplecx.runtime.executor import ChunkExecutor
from samplecx.stats.linalg import compute_norm
from samplecx.stats.moments import RunningMoments

_RATIO = 4.0  # between successive steps
_STEPS = _RATIO ** np.arange(-14, 14)  # relative to theta's size: about 4e-9 up to 7e7
_MAX_PROBE_OPERATIONS = 3e10
_MIN_PROBE_SIZE, _MAX_PROBE_SIZE = 8, 8192
_MIN_Z_SCORE = 5  # of a significant difference
_MIN_ERROR_DECAY, _MAX_ROUNDING_GROWTH = 1.5, 1.1  # of the standard error, from one step to the next
_MAX_OUTLIER_COUNT, _MAX_OUTLIER_FRACTION = 128, 1 / 32
_MIN_RELIABLE_OUTLIER_COUNT, _LOOKAHEAD_STEPS = 16, 3  # with fewer outliers, this many larger steps are compared


@dataclass(frozen=True)
class Probe:
    """The pilot of FD − MB at the largest step whose mean is consistent with those of all smaller steps."""

    step: float
    difference: RunningMoments
    discontinuity_size: float  # half of the largest change in the return that this step or the next may have crossed
    tolerance: float  # the bias that counted as agreement

    def exceeds_tolerance(self, tolerance: float) -> bool:
        return compute_norm(self.difference.value) > tolerance + _MIN_Z_SCORE * self.difference.standard_error


def _compute_difference(pathwise: np.ndarray, differences: np.ndarray) -> list[np.ndarray]:
    return [differences - pathwise]


def run_probe(
    executor: ChunkExecutor, system: System, pathwise_pilot: RunningMoments, max_error: float, operations: float
) -> Probe | None:
    """Increase FD's step while its bias is below `max_error`. Return None if the limit `operations` is too low.

    A bias comparable to the draws of `pathwise_pilot` is rejected, or a large `max_error` would admit any step.
    """
    tolerance = min(max_error, (compute_norm(pathwise_pilot.value) + math.sqrt(pathwise_pilot.variance)) / 10)
    steps, pathwise = system.problem.theta_scale * _STEPS, build_sampler(MB(), system)
    draw_operations = build_common_noise_sampler(system, 1.0).operations_per_draw
    max_size = min(operations, _MAX_PROBE_OPERATIONS) / (len(steps) * draw_operations)
    if (size := int(min(_MAX_PROBE_SIZE, max_size))) < _MIN_PROBE_SIZE:
        return None

    @cache
    def get_pilot(index: int) -> RunningMoments:
        differences = build_common_noise_sampler(system, steps[index])
        return compute_cached_means(executor, [pathwise, differences], range(size), _compute_difference)[0]

    def has_acceptable_variance(index: int) -> bool:
        """Return True if the variance at `index` is small, or decreases with the step as at a discontinuity."""
        pilot, previous_error = get_pilot(index), get_pilot(index - 1).standard_error
        rounding_error = min(2 * get_pilot(0).standard_error, _MAX_ROUNDING_GROWTH * previous_error)
        if pilot.standard_error <= max(tolerance, rounding_error, previous_error / _MIN_ERROR_DECAY):
            return True
        outlier_count = pilot.scatter / pilot.max_distance / pilot.max_distance if pilot.max_distance else math.inf
        lookahead = _LOOKAHEAD_STEPS if outlier_count < _MIN_RELIABLE_OUTLIER_COUNT else 1
        larger_errors = (get_pilot(i).standard_error for i in range(index + 1, min(index + 1 + lookahead, len(steps))))
        has_few_outliers = outlier_count <= min(_MAX_OUTLIER_COUNT, _MAX_OUTLIER_FRACTION * size)
        return has_few_outliers and any(error < pilot.standard_error for error in larger_errors)

    index = 1
    while (
        index + 1 < len(steps)
        and get_pilot(index).overflow_count <= get_pilot(0).overflow_count
        and has_acceptable_variance(index)
        and all(
            are_means_consistent(get_pilot(i), get_pilot(index), _RATIO ** (index - i), tolerance) for i in range(index)
        )
    ):
        index += 1
    discontinuity_size = max(float(get_pilot(i).max_distance * steps[i]) for i in (index - 1, index))
    return Probe(float(steps[index - 1]), get_pilot(index - 1), discontinuity_size, tolerance)


def correct_reference(
    executor: ChunkExecutor,
    system: System,
    pathwise: ReferenceEstimate,
    probe: Probe | None,
    tolerance: ReferenceTolerance,
) -> ReferenceEstimate:
    """Return `pathwise` plus the mean of FD − MB, which requires few draws if no discontinuity is crossed."""
    if probe is None:
        return replace(pathwise, error=math.inf)
    factory = partial(build_common_noise_sampler, system)
    estimator = SmoothedEstimator(factory, probe.step / 2, probe.difference.variance, probe.discontinuity_size)
    reference, _ = run_smoothed_reference(executor, estimator, tolerance, (build_sampler(MB(), system), pathwise))
    return replace(reference, error=max(reference.error, 2 * probe.tolerance))
