"""PG and FD in NumPy, on the rollouts of a black box."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial, singledispatch

import numpy as np

from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.estimators.finite_difference import FD
from samplecx.estimators.policy_gradient import PG
from samplecx.problems.baseline import QuadraticValue, compute_reward_to_go
from samplecx.problems.blackbox.rollout import RolloutRunner, StopCheck, Tape
from samplecx.runtime.python_sampler import DrawFunction, PythonSampler
lazy from samplecx.isolation.recording import AccessLog

_MAX_ROUNDING_ERROR = 0.01  # relative to the change in the actions that FD's step causes
_MAX_BATCH_ELEMENTS = 1 << 22


class UnresolvedStepError(InputError):
    """Raised if FD's `step` perturbs the actions by less than their dtype can resolve."""


@dataclass(frozen=True)
class RolloutBatch:
    """The source of the rollouts for `size` draws. `run_rollouts` takes (thetas, seed, action_noise)."""

    runner: RolloutRunner
    run_rollouts: Callable[[np.ndarray, int, float | None], Tape]
    rng: np.random.Generator
    size: int

    def draw_seed(self) -> int:
        return int(self.rng.integers(1 << 62))


@dataclass(frozen=True)
class BlackBoxSampler(PythonSampler):
    runner: RolloutRunner
    compute_draws: Callable[[RolloutBatch], np.ndarray]
    dimension: int
    operations_per_draw: float

    @property
    def min_batch_size(self) -> int:
        batch_size = min(self.runner.problem.simulator.batch_size, _MAX_BATCH_ELEMENTS // self.dimension)
        return max(1, batch_size // self.lane_count)

    @property
    def access_log(self) -> AccessLog:
        return self.runner.replicator.access_log

    def create_draw_function(self) -> DrawFunction:
        get_vector_env = lru_cache(maxsize=4)(self.runner.problem.simulator.create_vector_env)

        @np.errstate(all="ignore")
        def draw_batch(rng: np.random.Generator, size: int, check_stopped: StopCheck) -> np.ndarray:
            run_rollouts = partial(self.runner.run_rollouts, get_vector_env(size), check_stopped)
            return self.compute_draws(RolloutBatch(self.runner, run_rollouts, rng, size))

        return draw_batch


def draw_trajectories(action_noise: float | None, batch: RolloutBatch) -> np.ndarray:
    """Return one row per rollout of `batch`: each step's observation and reward, then the episode length."""
    problem = batch.runner.problem
    tape = batch.run_rollouts(problem.theta[None], batch.draw_seed(), action_noise)
    rows = np.zeros((batch.size, problem.horizon, problem.observation.size + 1))
    rows[:, : len(tape.rewards)] = np.dstack([np.array(tape.observations), np.array(tape.rewards)]).swapaxes(0, 1)
    return np.column_stack([rows.reshape(batch.size, -1), np.sum(tape.is_active, axis=0)])


@singledispatch
def draw_gradients(estimator: Estimator, batch: RolloutBatch, baseline: QuadraticValue | None) -> np.ndarray:
    """Return `batch.size` draws of `estimator`. Each estimator that supports black boxes registers a function."""
    raise NotImplementedError(f"estimator {estimator.name!r} has no black-box implementation")


@draw_gradients.register
def _draw_pg_gradients(estimator: PG, batch: RolloutBatch, baseline: QuadraticValue | None) -> np.ndarray:
    tape = batch.run_rollouts(batch.runner.problem.theta[None], batch.draw_seed(), estimator.action_noise)
    weights = compute_reward_to_go(np.array(tape.rewards))
    if estimator.whole_return:
        weights[:] = weights[0]
    if baseline:
        weights -= [baseline.compute_values(t, observations) for t, observations in enumerate(tape.observations)]
    return batch.runner.backpropagate_scores(tape, weights)


@draw_gradients.register
def _draw_fd_gradients(estimator: FD, batch: RolloutBatch, baseline: QuadraticValue | None) -> np.ndarray:
    theta, step, stencil = batch.runner.problem.theta[None], estimator.step or 1.0, estimator.stencil
    common_seed = batch.draw_seed()
    normals = batch.rng.standard_normal((batch.size, theta.size))
    rounding_sums = np.zeros(2)

    def run_offset_rollouts(offset: np.ndarray | float) -> Tape:
        return batch.run_rollouts(theta + offset, common_seed if estimator.common_noise else batch.draw_seed(), None)

    base_returns = run_offset_rollouts(0.0).returns if stencil.subtracted_offset == 0 else 0.0

    def compute_slope(direction: np.ndarray) -> np.ndarray:
        tape, sign = run_offset_rollouts(step * direction), stencil.subtracted_offset
        rounding_sums[:] += batch.runner.measure_rounding_error(tape)
        subtracted = run_offset_rollouts(sign * step * direction).returns if sign else base_returns
        return (tape.returns - subtracted) / (stencil.width * step)

    if estimator.directions == "coordinate":
        signs = np.where(normals < 0, -1.0, 1.0) if stencil.subtracted_offset is None else np.ones_like(theta)
        draws = np.column_stack([compute_slope(signs * np.eye(1, theta.size, i)) for i in range(theta.size)]) * signs
    elif estimator.directions == "gaussian":
        draws = compute_slope(normals)[:, None] * normals
    else:
        unit_vectors = normals / np.linalg.norm(normals, axis=1, keepdims=True)
        draws = theta.size * compute_slope(unit_vectors)[:, None] * unit_vectors
    change, error = np.sqrt(rounding_sums)
    if error > _MAX_ROUNDING_ERROR * change and (limits := batch.runner.problem.simulator.action_limits):
        raise UnresolvedStepError(
            f"FD step={step:g} is too small for the environment's {limits[0].dtype} actions: rounding alters the "
            f"change in the actions by {error / change:.0%}; use a larger step, or a float64 action space"
        )
    return draws
