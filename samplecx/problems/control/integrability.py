"""Validation that the objective has a finite mean under Student-t noise.

Student-t noise has moments only of order below `df`, so a return that grows as |w|^p in any single noise value w has a
mean only if p < df. No sample detects this when the noise is small, so p is measured by scaling noise values.
"""

import bisect
import math
from dataclasses import replace
from functools import cache

import numpy as np
from scipy import special

from samplecx.errors import InputError
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.control.trajectories import Simulate, Trajectories, create_variant

_RATIO = 4.0  # between the two noise scales that give an exponent
_MIN_PROBABILITY = 1e-15  # no simulation draws a rarer noise value
_MAX_COORDINATE_GROUPS = 16
_THETA_OFFSET = 1e-3  # relative to `theta_scale`
_MAX_LINEAR_EXPONENT = 1.5  # states that grow faster in the noise count as superlinear
_EXPONENT_MARGIN = 0.999  # lower-order terms keep a measured exponent just below its limit
_PARAMETER_NAMES = {"process": "noise", "start": "start_noise", "observation": "observation_noise"}


def require_finite_mean(
    problem: ControlProblem, simulate: Simulate, max_magnitude: float, max_groups: int
) -> list[str]:
    """Raise InputError if J of `problem` has no finite mean. Return the assumptions that the target must state.

    Noise values are scaled up to `max_magnitude` times the magnitude of the state, in at most `max_groups` groups.

    Explicit integration of a superlinear force diverges from a large enough state, so such a J never has a mean under
    Student-t noise. That is accepted, as a stated assumption, if no simulation can draw so large a value.
    """
    assumptions = []
    for name, noise in problem.noises.items():
        if noise.df == math.inf or not noise.scales.any():
            continue
        probe, scale = _GrowthProbe(problem, simulate, name), float(np.abs(noise.scales).max())
        max_factor = max_magnitude * max(1.0, float(np.abs(problem.s0).max()), scale) / scale
        if probe.has_superlinear_states(max_factor):
            quantiles = special.stdtrit(noise.df, [_MIN_PROBABILITY, 0.05])
            max_factor = min(max_factor, quantiles[0] / quantiles[1])
            rare_values = f"values of {_PARAMETER_NAMES[name]} with probability below {_MIN_PROBABILITY:g}"
            assumptions.append(f"{rare_values}, at which the dynamics may diverge, can be neglected")
        if exponent := probe.find_divergent_exponent(max_factor, max_groups):
            raise InputError(
                f"the objective J has no finite mean, so it has no gradient and no n*: {_PARAMETER_NAMES[name]} is "
                f"Student-t with df={noise.df:g}, which has moments only of order below {noise.df:g}, but the return "
                f"grows at least as |noise|^{exponent:.3g}; increase df, or bound the reward or the state"
            )
    return assumptions


class _GrowthProbe:
    """A probe that scales one noise source over ranges of steps and coordinates, and measures the return's growth."""

    def __init__(self, problem: ControlProblem, simulate: Simulate, name: str) -> None:
        # J must have a mean near theta too, and a gain of exactly zero would hide the growth.
        offsets = _THETA_OFFSET * problem.theta_scale * np.random.default_rng(0).uniform(0.5, 1, problem.theta.size)
        self.problem = problem.at(problem.theta + offsets)
        self.simulate, self.name = simulate, name
        self.noise = problem.noises[name]
        step_count = {"start": 1, "process": max(problem.horizon - 1, 1)}.get(name, problem.horizon)
        self.steps, self.coordinates = range(step_count), range(self.noise.dimension)
        scales = self.noise.scales[:step_count]
        self.scales = np.broadcast_to(scales, (step_count, *scales.shape[1:]))

    def _simulate_scaled_noise(self, steps: range, coordinates: range, factor: float) -> Trajectories:
        scales = self.scales.copy()
        scales[steps.start : steps.stop, ..., coordinates.start : coordinates.stop] *= factor
        if len(scales) > 1 and self.name == "process":
            scales = np.concatenate([scales, scales[-1:]])  # a table has a row for the last step, which is unused
        noises = {**self.problem.noises, self.name: replace(self.noise, scales=scales)}
        return self.simulate(create_variant(self.problem, noises=noises))

    @np.errstate(all="ignore")
    def has_superlinear_states(self, factor: float) -> bool:
        runs = (self._simulate_scaled_noise(self.steps, self.coordinates, x) for x in (factor / _RATIO, factor))
        smaller, larger = (np.abs(run.states).max() for run in runs)
        return not (larger < math.inf and larger <= _RATIO**_MAX_LINEAR_EXPONENT * smaller)

    @np.errstate(all="ignore")
    def _measure_exponent(self, steps: range, coordinates: range, max_factor: float) -> tuple[float, bool]:
        """Return (growth exponent at the largest non-overflowing factor ≤ `max_factor`, whether any overflowed)."""

        @cache
        def get_max_return(index: int) -> float:
            trajectories = self._simulate_scaled_noise(steps, coordinates, max_factor / _RATIO**index)
            return float(np.abs(trajectories.rewards.sum(axis=1)).max())

        def is_return_finite(index: int) -> bool:
            return get_max_return(index) < math.inf

        index_count = max(1, int(math.log(max_factor, _RATIO)))
        index = 0 if is_return_finite(0) else bisect.bisect_left(range(index_count), True, key=is_return_finite)
        if index == index_count or not 0 < get_max_return(index + 1) < math.inf or not get_max_return(index):
            return 0.0, index > 0
        return math.log(get_max_return(index) / get_max_return(index + 1), _RATIO), index > 0

    def find_divergent_exponent(self, max_factor: float, max_groups: int) -> float | None:
        """Return a growth exponent ≥ df in a single noise value, or None, testing at most `max_groups` groups.

        A group's exponent bounds those of its members, but a product of independent values has a mean at any degree.
        A group is therefore bisected while its exponent is too large or it overflows. Later steps are tested first,
        because they overflow least often.
        """
        width = math.ceil(len(self.coordinates) / _MAX_COORDINATE_GROUPS)
        groups = [(self.steps, self.coordinates[i : i + width]) for i in self.coordinates[::width]]
        for _ in range(max_groups):
            if not groups:
                break
            steps, coordinates = groups.pop()
            exponent, overflowed = self._measure_exponent(steps, coordinates, max_factor)
            is_divergent = exponent >= _EXPONENT_MARGIN * self.noise.df
            if len(steps) == len(coordinates) == 1:
                if is_divergent:
                    return exponent
            elif is_divergent or overflowed:
                if middle := len(coordinates) // 2:
                    groups += [(steps, coordinates[:middle]), (steps, coordinates[middle:])]
                else:
                    groups += [(steps[: len(steps) // 2], coordinates), (steps[len(steps) // 2 :], coordinates)]
        return None
