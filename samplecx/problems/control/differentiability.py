"""Validation of one rollout's MB gradient against one-sided differences of its return."""

import math

import numpy as np

from samplecx.errors import InputError
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.control.trajectories import Simulate
from samplecx.stats.linalg import compute_norm

_STEPS = 10.0 ** -np.array([7, 4, 5, 6, 8, 9, 10, 11, 12, 13, 14])  # relative; the first suffices for most systems
_RELATIVE_TOLERANCE = 1e-3  # of the gradient's norm
_ROUNDING_MARGIN = 1000  # a residual is significant above this multiple of its rounding error
_MAX_STATIONARY_SLOPE_RATIO = 1e-4  # of the slope's error at the best step to that at the largest
_MAX_RESIDUAL_DECAY = 1e3  # from the largest step to the smallest, for a discontinuity
_MIN_DISCONTINUITY_RATIO = 100  # of a discontinuity to the change that the gradient explains
_ROUNDING = 1e-15  # of a return, relative to the sum of its absolute rewards


@np.errstate(all="ignore")
def measure_slope_error(problem: ControlProblem, simulate: Simulate, gradient: np.ndarray) -> float:
    """Return the approximate distance from `gradient` to the one-sided slopes of J, or 0 if it matches both.

    Raise InputError if J is discontinuous at theta. The slopes are along one random direction, which crosses any
    discontinuity or kink through theta with probability 1.
    """
    theta, rng = problem.theta, np.random.default_rng(0)
    direction = rng.uniform(0.5, 1, theta.size) * rng.choice([-1, 1], theta.size)
    rewards = simulate(problem).rewards[0]
    magnitude, gradient_norm = float(np.abs(rewards).sum()), compute_norm(gradient)
    # A steep J is linear only over the distance in which it changes by a small fraction.
    length = min(problem.theta_scale, 10 * (magnitude or 1.0) / gradient_norm if gradient_norm else math.inf)
    measurements = []  # (step, residual, rounding error of the residual)
    for step in np.maximum(length * _STEPS, 8 * np.spacing(np.abs(theta).max())):
        points = [theta + step * direction, theta - step * direction]
        sides = [simulate(problem.at(point)).rewards[0] for point in points]
        residuals = [(x - rewards).sum() - gradient @ (point - theta) for point, x in zip(points, sides, strict=True)]
        if not np.isfinite(residuals).any():
            continue
        residual = float(np.nanmax(np.abs(residuals)))
        if residual <= _RELATIVE_TOLERANCE * gradient_norm * step:
            return 0.0
        measurements.append((float(step), residual, _ROUNDING * magnitude))
    if not measurements:
        return math.inf
    step, residual, rounding = min(measurements, key=lambda x: (x[1] + x[2]) / x[0])
    # At a stationary point the slopes tend to zero, in proportion to the step, until rounding hides them.
    (smallest_step, smallest_residual, _), (largest_step, largest_residual, _) = min(measurements), max(measurements)
    is_stationary = residual / step < _MAX_STATIONARY_SLOPE_RATIO * largest_residual / largest_step
    if residual <= _ROUNDING_MARGIN * rounding or is_stationary:
        return 0.0
    explained = max(_MIN_DISCONTINUITY_RATIO * gradient_norm * smallest_step, _ROUNDING_MARGIN * rounding)
    if smallest_residual > max(largest_residual / _MAX_RESIDUAL_DECAY, explained):
        raise InputError(
            f"J is discontinuous at theta, so it has no gradient: a change of {smallest_step:.1g} in theta changes "
            f"the return by {smallest_residual:.3g}; change theta, or add noise that smooths the discontinuity"
        )
    return 2 * residual / step
