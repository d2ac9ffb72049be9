"""Multistart Newton search for non-degenerate stationary points in a ball, and the matching of two sets of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from samplecx.problems.mdp.landscape.ball import Ball

# (thetas[parameter, i], function_indices[i]) -> (gradients[parameter, i], hessians[row, column, i])
type Derivatives = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
_MAX_ITERATIONS, _MAX_SCALE_COUNT = 60, 16
_MAX_STEP, _STEP_TOLERANCE, _DUPLICATE_TOLERANCE = 0.25, 1e-10, 1e-6  # relative to a region's `length_scale`
_MIN_EIGENVALUE_RATIO = 1e-9


@dataclass(frozen=True)
class StationaryPoint:
    theta: np.ndarray
    eigenvalues: np.ndarray

    @property
    def morse_index(self) -> int:
        """Return the number of negative eigenvalues of the Hessian, which is 0 at a minimum."""
        return int((self.eigenvalues < 0).sum())


@dataclass(frozen=True)
class Region:
    ball: Ball
    length_scale: float  # a distance in theta that changes the policy substantially; at most the radius
    eigenvalue_tolerance: float

    def draw_initial_points(self) -> np.ndarray:
        """Return points in balls of radii from `length_scale` upward, because a softmax saturates at large theta."""
        scale_count = 1 + math.ceil(math.log(self.ball.radius / self.length_scale, 3))
        radii = np.geomspace(self.length_scale, self.ball.radius, scale_count)[:_MAX_SCALE_COUNT]
        count, rng = min(24 * self.ball.dimension, 200), np.random.default_rng(0)
        return np.hstack([replace(self.ball, radius=radius).draw_points(count, rng) for radius in radii])


@np.errstate(all="ignore")
def find_stationary_points(
    derivatives: Derivatives, function_count: int, region: Region, initial_points: np.ndarray
) -> list[list[StationaryPoint]]:
    """Return each function's distinct stationary points, sorted by theta, from the columns of `initial_points`."""
    points: list[list[StationaryPoint]] = [[] for _ in range(function_count)]
    thetas = np.tile(initial_points, function_count)
    indices = np.repeat(np.arange(function_count), initial_points.shape[1])
    for _ in range(_MAX_ITERATIONS):
        if not len(indices):
            break
        gradients, hessians = derivatives(thetas, indices)
        eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(hessians.T, nan=0, posinf=0, neginf=0))
        tolerance = np.maximum(region.eigenvalue_tolerance, _MIN_EIGENVALUE_RATIO * np.abs(eigenvalues).max(axis=1))
        steps = np.einsum("bij,bj->ib", vectors, np.einsum("bij,ib->bj", vectors, gradients) / eigenvalues)
        step_norms = np.linalg.norm(steps, axis=0) / np.maximum(region.length_scale, np.linalg.norm(thetas, axis=0))
        thetas = thetas - steps * np.minimum(1, _MAX_STEP / np.maximum(step_norms, _STEP_TOLERANCE))
        radii = np.linalg.norm(thetas, axis=0) / region.ball.radius
        is_regular = np.abs(eigenvalues).min(axis=1) > tolerance
        for i in np.flatnonzero(is_regular & (step_norms <= _STEP_TOLERANCE) & (radii <= 1)):
            distances = (np.abs(thetas[:, i] - point.theta).max() for point in points[indices[i]])
            if min(distances, default=math.inf) > _DUPLICATE_TOLERANCE * region.length_scale:
                points[indices[i]].append(StationaryPoint(thetas[:, i], eigenvalues[i]))
        is_active = is_regular & (step_norms > _STEP_TOLERANCE) & (radii <= 1 + 2 * _MAX_STEP)
        thetas, indices = thetas[:, is_active], indices[is_active]
    return [sorted(function_points, key=lambda point: point.theta.tolist()) for function_points in points]


def match_points(true: list[StationaryPoint], empirical: list[StationaryPoint]) -> list[StationaryPoint | None]:
    """Return an `empirical` point of equal Morse index for each `true` point, or None, matching nearest first."""
    pairs = [(np.linalg.norm(a.theta - b.theta), i, j) for i, a in enumerate(true) for j, b in enumerate(empirical)]
    matches: dict[int, int] = {}
    for _, i, j in sorted(pairs):
        if true[i].morse_index == empirical[j].morse_index and i not in matches and j not in matches.values():
            matches[i] = j
    return [empirical[matches[i]] if i in matches else None for i in range(len(true))]
