"""Recorded rollouts of a control problem, or of a variant with another theta, initial state or noise scale."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.problems.baseline import QuadraticValue, choose_rollout_count, fit_value_function
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.control.system import System
from samplecx.problems.control.trajectory_sampler import build_trajectory_sampler
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampling import draw_rows

TRAJECTORY_STREAMS = Streams(0, "trajectories")


class Trajectories(NamedTuple):
    states: np.ndarray  # [rollout, t, coordinate]
    rewards: np.ndarray  # [rollout, t], discounted


type Simulate = Callable[[ControlProblem], Trajectories]  # every call uses the same random numbers


def create_variant(problem: ControlProblem, **attributes: object) -> ControlProblem:
    """Return a copy of `problem` with `attributes` replaced, without validating or tracing it again."""
    variant = copy.copy(problem)
    vars(variant).update(attributes)
    return variant


def simulate_system(executor: ChunkExecutor, system: System, variant: ControlProblem) -> Trajectories:
    """Return rollouts of `variant`, which must have the functions and the noise distributions of `system`."""
    noises = {name: variant.noises.get(name, noise) for name, noise in system.noises.items()}
    sampler = build_trajectory_sampler(replace(system, problem=variant, noises=noises))
    rows = draw_rows(executor, sampler, TRAJECTORY_STREAMS, 1 if system.is_deterministic else 16, "checking")
    rows = rows.reshape(len(rows), variant.horizon, -1)
    return Trajectories(rows[..., : variant.s0.size], rows[..., -1])


def fit_baseline(executor: ChunkExecutor, system: System, streams: Streams, max_rollouts: float) -> QuadraticValue:
    """Fit PG's baseline to at most `max_rollouts` rollouts of `system`."""
    sampler = build_trajectory_sampler(system)
    size = int(min(choose_rollout_count(sampler), max_rollouts))
    rows = draw_rows(executor, sampler, streams.derive_child("baseline"), size, "baseline")
    return fit_value_function(rows, system.problem.horizon, system.structure.state_size)
