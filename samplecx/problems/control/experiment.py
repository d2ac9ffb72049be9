"""The experiment that runs an estimator on a traced system."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from samplecx.compiler.codegen.rng import Streams
from samplecx.estimators.base import Estimator
from samplecx.estimators.model_based import MB
from samplecx.estimators.policy_gradient import PG
from samplecx.montecarlo.experiment import Experiment, SamplerSet
from samplecx.montecarlo.reference import ReferenceTolerance
from samplecx.montecarlo.target import Target
from samplecx.problems.control import linear_quadratic, stability
from samplecx.problems.control.gradient import compute_gradient_target
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.control.samplers import build_return_sampler, build_sampler
from samplecx.problems.control.system import System
from samplecx.problems.control.trajectories import fit_baseline, simulate_system
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import Sampler

_MAX_PERTURBED_DIRECTIONS = 16


@dataclass(frozen=True)
class ControlExperiment(Experiment):
    problem: ControlProblem
    estimator: Estimator
    system: System
    is_linear_quadratic: bool

    @staticmethod
    def from_problem(problem: ControlProblem, estimator: Estimator, deterministic_target: bool) -> ControlExperiment:
        system = System.from_problem(problem)
        is_solvable = linear_quadratic.is_linear_quadratic(system)
        if not isinstance(estimator, PG):
            return ControlExperiment(problem, estimator, system, is_solvable)
        baselines = ("exact", "fitted", "none") if is_solvable else ("fitted", "none")
        reason = "the value function is known for linear-quadratic problems only"
        estimator = estimator.resolve_baseline(baselines, reason)
        has_noisy_target = estimator.action_noise is not None and not deterministic_target
        return _PolicyGradientExperiment(problem, estimator, system, is_solvable, has_noisy_target)

    @property
    def has_monotone_bias(self) -> bool:
        return self.is_linear_quadratic

    def _build_target_system(self) -> System:
        return self.system

    def build_return_sampler(self) -> Sampler | None:
        return build_return_sampler(self.estimator, self.system)

    def build_untuned_sampler(self) -> Sampler:
        return build_sampler(self.estimator.with_tuned_value(1.0), self.system)

    def compute_target(self, executor: ChunkExecutor, tolerance: ReferenceTolerance) -> Target:
        return compute_gradient_target(executor, self._build_target_system(), tolerance)

    def describe_instability(self, executor: ChunkExecutor) -> str | None:
        if self.is_linear_quadratic:
            return stability.describe_linear_instability(self.system)
        simulate = partial(simulate_system, executor, self._build_target_system())
        return stability.describe_instability(self.problem, simulate, _MAX_PERTURBED_DIRECTIONS)

    def build_samplers(self, executor: ChunkExecutor, streams: Streams, max_draws: float) -> SamplerSet:
        if self.estimator.is_unbiased and not self.system.may_be_discontinuous:
            return SamplerSet(build_sampler(self.estimator, self.system), None)
        build = partial(build_sampler, system=self.system)
        return SamplerSet.from_estimators(build, self.estimator, self.estimator.with_common_random_numbers())


@dataclass(frozen=True)
class _PolicyGradientExperiment(ControlExperiment):
    estimator: PG
    has_noisy_target: bool  # the target is the gradient of the policy with the given action noise
    is_pathwise: bool = True  # as in `Target`

    def _build_noisy_system(self) -> System:
        assert self.estimator.action_noise
        return self.system.with_action_noise(self.estimator.action_noise)

    def _build_target_system(self) -> System:
        return self._build_noisy_system() if self.has_noisy_target else self.system

    def build_untuned_sampler(self) -> Sampler:
        return build_sampler(self.estimator, self.system.with_action_noise(1.0))

    def with_target(self, target: Target) -> Self:
        return replace(self, is_pathwise=target.is_pathwise)

    def build_samplers(self, executor: ChunkExecutor, streams: Streams, max_draws: float) -> SamplerSet:
        system, baseline = self._build_noisy_system(), None
        if self.estimator.baseline == "exact":
            baseline = linear_quadratic.compute_exact_solution(system)[1]
        elif self.estimator.baseline == "fitted":
            baseline = fit_baseline(executor, system, streams, max_draws / 20)
        main = build_sampler(self.estimator, system, baseline)
        if self.has_noisy_target:
            return SamplerSet(main, None)
        if self.system.may_be_discontinuous or not self.is_pathwise:
            return SamplerSet(main, main)
        return SamplerSet(main, build_sampler(MB(), system), is_bias_sampler_pathwise=not self.is_linear_quadratic)
