"""The experiment of PG or FD on a black box, whose target requires a reference run."""

import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.estimators.finite_difference import FD
from samplecx.estimators.policy_gradient import PG
from samplecx.montecarlo.experiment import Experiment, SamplerSet
from samplecx.montecarlo.reference import (
    ReferenceEstimate,
    ReferenceTolerance,
    compute_cached_means,
    estimate_reference,
    estimate_reference_means,
)
from samplecx.montecarlo.smoothing import BIAS_PER_CHANGE, compute_value_and_difference
from samplecx.montecarlo.target import Target, create_estimated_target
from samplecx.problems.baseline import QuadraticValue, choose_rollout_count, fit_value_function
from samplecx.problems.blackbox.problem import BlackBoxProblem
from samplecx.problems.blackbox.rollout import RolloutRunner
from samplecx.problems.blackbox.samplers import BlackBoxSampler, UnresolvedStepError, draw_gradients, draw_trajectories
from samplecx.problems.blackbox.untraced import convert_to_black_box
from samplecx.problems.control import stability
from samplecx.problems.control.integrability import require_finite_mean
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.control.trajectories import Trajectories
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampling import draw_rows
from samplecx.runtime.worker import RunCancelled
from samplecx.stats.linalg import compute_norm

type _Problem = BlackBoxProblem | ControlProblem
_MAX_FIT_OPERATIONS, _FIT_TIME_FRACTION = 6e10, 0.3
_REFERENCE_STEPS = (0.03, 0.006, 0.001, 0.0002)  # relative; float32 observations cannot resolve a smaller step
_PROBE_ROLLOUT_COUNT = 4
_MAX_PERTURBED_DIRECTIONS = 4
_MAX_NOISE_MAGNITUDE, _MAX_NOISE_GROUPS = 1e6, 24  # Python code may loop for a time proportional to the state


class BlackBoxTarget(Target):
    """A target whose reference run may be imprecise. A norm within its error bound yields a partial result."""

    advice = "its reference run needs a larger max_draws and budget"
    has_specific_advice = True

    def require_nonzero_norm(self, option_name: str, rounding_error: float) -> None:
        if not (option_name and self.norm > max(rounding_error, 1e-100)):
            super().require_nonzero_norm(option_name, rounding_error)


@dataclass(frozen=True)
class BlackBoxExperiment(Experiment):
    problem: _Problem
    estimator: Estimator
    control_problem: ControlProblem | None  # `problem`, unless that is an environment
    runner: RolloutRunner
    rollout_operations: float
    has_noisy_target: bool  # the target is the gradient of the stochastic policy that PG runs
    _baselines: dict[tuple[float | None, int], QuadraticValue] = field(default_factory=dict, compare=False)

    @classmethod
    def from_problem(cls, problem: _Problem, estimator: Estimator, deterministic_target: bool) -> Self:
        if draw_gradients.dispatch(type(estimator)) is draw_gradients.dispatch(Estimator):
            raise InputError(
                f"estimator {estimator.name!r} requires a model of the dynamics, but problem {problem.name!r} is a "
                "black box; use pg or fd"
            )
        system, black_box = (
            (problem, convert_to_black_box(problem)) if isinstance(problem, ControlProblem) else (None, problem)
        )
        runner = RolloutRunner(black_box)
        has_noisy_target = black_box.is_discrete
        if isinstance(estimator, PG):
            estimator = estimator.resolve_baseline(("fitted", "none"), "a black box has no exact baseline")
            if black_box.is_discrete and (noise := estimator.action_noise):
                raise InputError(f"action_noise must be None for pg with discrete (softmax) actions, got {noise}")
            has_noisy_target |= estimator.action_noise is not None and not deterministic_target
        operations = _estimate_step_count(runner) * runner.step_operation_count
        return cls(problem, estimator, system, runner, operations, has_noisy_target)

    @property
    def settings(self) -> dict[str, Any]:
        unused = "action_noise" if self.runner.problem.is_discrete else None
        return {name: value for name, value in super().settings.items() if name != unused}

    def _build_sampler(self, estimator: Estimator, baseline: QuadraticValue | None = None) -> BlackBoxSampler:
        size = self.problem.parameter_count
        compute_draws = partial(draw_gradients.dispatch(type(estimator)), estimator, baseline=baseline)
        operations = estimator.count_rollouts(size) * self.rollout_operations
        return BlackBoxSampler(self.runner, compute_draws, size, operations)

    def _build_trajectory_sampler(self, runner: RolloutRunner, action_noise: float | None) -> BlackBoxSampler:
        dimension = runner.problem.horizon * (runner.problem.observation.size + 1) + 1
        return BlackBoxSampler(runner, partial(draw_trajectories, action_noise), dimension, self.rollout_operations)

    def build_untuned_sampler(self) -> BlackBoxSampler:
        return self._build_sampler(self.estimator)

    def _fit_baseline(self, executor: ChunkExecutor, max_rollouts: float) -> QuadraticValue:
        """Fit PG's baseline on at most `max_rollouts` seed-independent rollouts, so the reference run can share it."""
        problem, action_noise = self.runner.problem, self.settings.get("action_noise")
        sampler = self._build_trajectory_sampler(self.runner, action_noise)
        max_size = max(32, _MAX_FIT_OPERATIONS / sampler.operations_per_draw)
        size = int(min(choose_rollout_count(sampler), max_size, max(max_rollouts, 1)))
        if baseline := self._baselines.get((action_noise, size)):
            return baseline
        with executor.deadline.limit_stage_time(_FIT_TIME_FRACTION):
            rows = draw_rows(executor, sampler, Streams(0, "baseline"), size, "baseline", allow_timeout=True)
        baseline = fit_value_function(rows[:, :-1], problem.horizon, problem.observation.size, rows[:, -1])
        if len(rows) == size:
            self._baselines[action_noise, size] = baseline
        return baseline

    def build_samplers(self, executor: ChunkExecutor, streams: Streams, max_draws: float) -> SamplerSet:
        if not self.estimator.perturbs_actions:
            low_variance = self.estimator.with_common_random_numbers()
            return SamplerSet.from_estimators(self._build_sampler, self.estimator, low_variance)
        is_fitted = self.settings.get("baseline") == "fitted"
        main = self._build_sampler(self.estimator, self._fit_baseline(executor, max_draws / 20) if is_fitted else None)
        return SamplerSet(main, None if self.has_noisy_target else main)

    def compute_target(self, executor: ChunkExecutor, tolerance: ReferenceTolerance) -> Target:
        assumptions = []
        if system := self.control_problem:
            simulate = partial(self._simulate_variant, executor)
            assumptions = require_finite_mean(system, simulate, _MAX_NOISE_MAGNITUDE, _MAX_NOISE_GROUPS)
        run_reference = self._run_pg_reference if self.has_noisy_target else self._run_fd_reference
        return BlackBoxTarget(**vars(run_reference(executor, tolerance).with_assumptions(assumptions)))

    def can_resolve_scale(self, executor: ChunkExecutor, scale: float) -> bool:
        if self.estimator.perturbs_parameters and self.runner.problem.simulator.action_limits:
            try:  # half the step leaves a margin for other draws
                _draw_rows_on_current_thread(
                    executor, self._build_sampler(self.estimator.with_tuned_value(scale / 2)), 1
                )
            except UnresolvedStepError:
                return False
        return True

    def describe_instability(self, executor: ChunkExecutor) -> str | None:
        if not (system := self.control_problem):  # an environment's initial state cannot be perturbed
            return None
        simulate = partial(self._simulate_variant, executor)
        return stability.describe_instability(system, simulate, _MAX_PERTURBED_DIRECTIONS)

    def _simulate_variant(self, executor: ChunkExecutor, variant: ControlProblem) -> Trajectories:
        runner = copy.copy(self.runner)
        runner.policy = replace(runner.policy, problem=convert_to_black_box(variant))
        sampler = self._build_trajectory_sampler(runner, None)
        try:
            rows = _draw_rows_on_current_thread(executor, sampler, _PROBE_ROLLOUT_COUNT)
        except InputError:  # the user's functions may reject a state that only the variant reaches
            rows = np.full((1, sampler.dimension), np.nan)
        rows = rows[:, :-1].reshape(len(rows), variant.horizon, -1)
        return Trajectories(rows[..., :-1], rows[..., -1])

    def _run_pg_reference(self, executor: ChunkExecutor, tolerance: ReferenceTolerance) -> Target:
        baseline = self._fit_baseline(executor, tolerance.max_operations / self.rollout_operations / 10)
        sampler = self._build_sampler(PG(self.settings.get("action_noise")), baseline)
        quantity = f"the {'softmax' if self.runner.problem.is_discrete else 'noisy'} policy's gradient"
        estimate = estimate_reference(executor, sampler, tolerance)
        return create_estimated_target(estimate, quantity, "a reference run of PG")

    def _run_fd_reference(self, executor: ChunkExecutor, tolerance: ReferenceTolerance) -> Target:
        """Run FD at the largest step that is consistent with its double, as a smaller one may miss discontinuities."""
        estimate_eps, combine = tolerance.estimate_eps, compute_value_and_difference
        for relative_step in _REFERENCE_STEPS:
            step = relative_step * self.problem.theta_scale
            samplers = [self._build_sampler(FD(factor * step, common_noise=True)) for factor in (1, 2)]
            max_size = tolerance.max_operations / (2 * samplers[0].operations_per_draw)
            mean, change = compute_cached_means(executor, samplers, range(int(np.clip(max_size / 8, 2, 32))), combine)
            min_error = mean.standard_error * np.sqrt(mean.draw_count / max(max_size, 1))
            final_error = max(tolerance.target_fraction * estimate_eps(mean), min_error)
            if not compute_norm(change.value) > max(3 * change.standard_error, final_error / BIAS_PER_CHANGE):
                break
        mean, change = estimate_reference_means(executor, samplers, tolerance, estimate_eps, 64, combine)
        error = mean.compute_confidence_radius(tolerance.alpha) + BIAS_PER_CHANGE * compute_norm(change.value)
        return create_estimated_target(
            ReferenceEstimate(mean.value, error, 2 * mean.draw_count, mean.overflow_count),
            "the deterministic policy's gradient",
            f"a reference run of FD with common noise and a step of {step:.2g}",
            "FD's bias decreases at least as the square root of its step",
        )


def _draw_rows_on_current_thread(executor: ChunkExecutor, sampler: BlackBoxSampler, size: int) -> np.ndarray:
    """Return `size` draws, which may be fewer than a block. An exception in `sampler` does not stop `executor`."""

    def check_stopped() -> None:
        if executor.check_cancellation():
            raise RunCancelled

    return sampler.create_draw_function()(np.random.default_rng(0), size, check_stopped)


@np.errstate(all="ignore")
def _estimate_step_count(runner: RolloutRunner) -> int:
    """Estimate the maximum episode length in a batch of `runner`, from a few rollouts with a fixed seed."""
    problem = runner.problem
    if not problem.simulator.can_terminate:
        return problem.horizon
    env = problem.simulator.create_vector_env(_PROBE_ROLLOUT_COUNT)
    tape = runner.run_rollouts(env, lambda: None, problem.theta[None], 0, None)
    return min(problem.horizon, 3 * len(tape.rewards))
