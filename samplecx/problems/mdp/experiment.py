"""An estimator on an MDP, for which the target, the bias and most variances are computed without sampling."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.errors import InputError
from samplecx.estimators.base import ErrorNorm, Estimand, Estimator
from samplecx.estimators.policy_gradient import PG
from samplecx.montecarlo.bias import AnalyticMoments
from samplecx.montecarlo.experiment import Experiment, SamplerSet
from samplecx.montecarlo.reference import ReferenceTolerance
from samplecx.montecarlo.target import Target
from samplecx.problems.mdp import estimands, exact
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.moments import compute_exact_moments
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.problems.mdp.rollout import MDPRolloutTables
from samplecx.problems.mdp.samplers import build_policy_tables, build_sampler
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import Sampler
from samplecx.stats.linalg import compute_norm


@dataclass(frozen=True)
class TabularExperiment(Experiment):
    problem: TabularProblem
    estimator: Estimator
    chain: MarkovChain
    _cache: dict[Hashable, Any] = field(default_factory=dict, compare=False)  # shared by the copies that tuning makes

    @staticmethod
    def from_problem(problem: TabularProblem, estimator: Estimator) -> TabularExperiment:
        if build_sampler.dispatch(type(estimator)) is build_sampler.dispatch(object):
            raise InputError(f"estimator {estimator.name!r} does not support an MDP; use estimator='pg' or 'fd'")
        if estimator.estimand is Estimand.HESSIAN:
            exact.validate_hessian_size(problem)
        if isinstance(estimator, PG):
            if estimator.action_noise is not None:
                raise InputError(f"action_noise must be None for pg on an MDP, got {estimator.action_noise:g}")
            estimator = estimator.resolve_baseline(("exact", "none"), "an MDP has an exact baseline")
        return TabularExperiment(problem, estimator, MarkovChain.from_problem(problem))

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings.items() if name != "action_noise"}

    @property
    def uses_operator_norm(self) -> bool:
        return self.estimator.error_norm is ErrorNorm.OPERATOR

    def _get_cached_value[T](self, key: Hashable, compute_value: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute_value()
        return self._cache[key]

    def _get_estimand(self, horizon: int | None) -> np.ndarray:
        return self._get_cached_value(
            horizon, lambda: estimands.compute_estimand(self.estimator, self.chain, horizon)[:, 0]
        )

    def _compute_norm(self, x: np.ndarray) -> float:
        if self.uses_operator_norm:
            return float(estimands.compute_error_norms(self.estimator, x[:, None])[0])
        return compute_norm(x)

    def build_untuned_sampler(self) -> Sampler:
        tables = build_policy_tables(self.estimator, self.problem, self.chain.pi)
        if self.settings.get("baseline") == "exact":
            tables["baseline"] = self._get_cached_value(
                "baseline", lambda: exact.compute_values_by_step(self.chain)[..., 0]
            )
        return build_sampler(
            self.estimator, self.problem, self._get_cached_value("rollout", self._build_rollout), **tables
        )

    def _build_rollout(self) -> MDPRolloutTables:
        if self.estimator.perturbs_parameters:
            return MDPRolloutTables.build_policy_independent_tables(self.problem)
        return MDPRolloutTables.build_fixed_policy_tables(self.problem, self.chain.pi[..., 0])

    def compute_target(self, executor: ChunkExecutor, tolerance: ReferenceTolerance) -> Target:
        horizon = self.problem.target_horizon
        value = self._get_estimand(horizon)
        objective = f"sum over {horizon:,} steps" if horizon else "infinite sum"
        description = f"the {self.estimator.estimand} of the {objective}"
        return Target(value, 0.0, description, "exact, by dynamic programming", explicit_norm=self._compute_norm(value))

    def build_samplers(self, executor: ChunkExecutor, streams: Streams, max_draws: float) -> SamplerSet:
        return SamplerSet(self.build_untuned_sampler(), None, self.compute_moments)

    def compute_moments(self, target: np.ndarray) -> AnalyticMoments:
        moments = compute_exact_moments(self.estimator, self.chain, self._get_estimand(self.problem.horizon))
        bias = moments.mean - target
        bias_norm = self._compute_norm(bias)
        return AnalyticMoments(bias, bias_norm, moments.mean_error, moments.variance, moments.is_variance_exact)
