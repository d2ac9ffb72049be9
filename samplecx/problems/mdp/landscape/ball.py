"""Derivative-free maximisation over a ball, for functions that are discontinuous due to common random numbers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_INITIAL_STEP, _FINAL_STEP = 0.3, 0.005  # relative to the radius


@dataclass(frozen=True)
class Ball:
    """A Euclidean ball centered at theta = 0."""

    dimension: int
    radius: float

    def draw_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` points as columns: the center, then alternately boundary and interior points."""
        directions = rng.normal(size=(count, self.dimension)).T
        norms = np.where(np.arange(count) % 2, 1.0, rng.random(count) ** (1 / self.dimension))
        norms[0] = 0.0
        if self.dimension == 1:  # the sphere has only two points
            return self.radius * np.append(0.0, np.linspace(-1, 1, count - 1))[None]
        return self.radius * norms * directions / np.linalg.norm(directions, axis=0)

    def find_maxima(
        self,
        objective: Callable[[np.ndarray], np.ndarray],
        thetas: np.ndarray,
        values: np.ndarray,
        step_count: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return the maximum that a random search finds for each function i, from `values[i]` at `thetas[:, i]`."""
        for step_size in self.radius * np.geomspace(_INITIAL_STEP, _FINAL_STEP, step_count):
            proposals = thetas + step_size * rng.normal(size=thetas.shape)
            proposals *= self.radius / np.maximum(self.radius, np.linalg.norm(proposals, axis=0))
            is_accepted = (proposal_values := objective(proposals)) > values
            thetas, values = np.where(is_accepted, proposals, thetas), np.where(is_accepted, proposal_values, values)
        return values
