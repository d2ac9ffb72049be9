"""The constants that a formula may read from its problem, each with an interval that contains its true value."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from samplecx.api.stationary import find_true_stationary_points
from samplecx.claims.problem_factory import copy_with_estimator_settings
from samplecx.claims.quantities import moments, trajectories
from samplecx.claims.quantities.context import MeasurementContext, UnmeasurableError, measure_closed_interval
from samplecx.claims.quantities.registry import MeasureFunction
from samplecx.errors import InputError
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.stats.intervals import IntervalEstimate

_TWO_ACTION_DERIVATIVE_NORMS = (math.sqrt(2), 0.5, 0.272)  # the maxima for log pi with two tabular actions, by order


@dataclass(frozen=True)
class Constant(IntervalEstimate[float]):
    """A constant's estimate and interval. `kind` is the displayed name of the method that produced them."""

    kind: str = "sampled estimate"
    assumption: str | None = None

    @staticmethod
    def from_exact(value: float, kind: str = "exact") -> Constant:
        return Constant(kind, low=value, estimate=value, high=value)


class ProblemConstants:
    """The values of `PROBLEM_CONSTANTS` for one context, each computed on first use."""

    def __init__(self, context: MeasurementContext) -> None:
        self.context = context
        self._cache: dict[str, Constant] = {}

    def __getitem__(self, name: str) -> Constant:
        if name in self.context.problem.declared_constants and not self.control_problem.theta.any():
            return Constant.from_exact(self.control_problem.declared_constants[name], "as the paper takes it")
        if name not in self._cache:
            try:
                value = PROBLEM_CONSTANTS[name].compute(self)
            except UnmeasurableError as error:
                raise UnmeasurableError(f"constant {name!r}: {error}") from None
            self._cache[name] = value if isinstance(value, Constant) else Constant.from_exact(value)
        return self._cache[name]

    @property
    def control_problem(self) -> ControlProblem:
        return self.context.require_type(self.context.problem, ControlProblem, "a dynamical system")

    @property
    def sequential_problem(self) -> ControlProblem | TabularProblem:
        if self.context.is_mdp:
            return self.context.mdp
        return self.context.require_type(self.context.problem, ControlProblem, "a dynamical system or an MDP")

    @cached_property
    def _max_slopes(self) -> dict[str, np.ndarray]:
        return trajectories.estimate_max_slopes(self.context)

    def estimate_lipschitz(self, function: str, with_gradient: bool) -> Constant:
        slope, gradient_slope = self._max_slopes[function].tolist()
        value = max(slope, gradient_slope, 1.0) if with_gradient else slope
        if trajectories.is_function_affine(trajectories.build_memoryless_system(self.context), function):
            return Constant.from_exact(value)
        return Constant(low=value, estimate=value, high=math.inf)

    def count_parameters(self) -> int:
        if count := self.context.problem.parameter_count:
            return count
        rows = self.context.rows  # the sampler of a wide array has fewer coordinates
        return self.context.experiment.build_untuned_sampler().dimension if rows is None else rows.shape[1]

    def compute_noise_scale(self) -> float:
        noise = self.control_problem.noises["process"]
        if noise.df <= 2 and noise.scales.any():
            return math.inf
        return float((np.linalg.norm(noise.scales, axis=2) if noise.scales.ndim == 3 else noise.scales).max())

    def is_sub_gaussian(self) -> Constant | bool:
        """Return whether all noise is sub-Gaussian. A black box may add internal noise, so it is false or unknown."""
        problem = self.control_problem
        if any(noise.distribution == "student-t" and noise.scales.any() for noise in problem.noises.values()):
            return False
        return not problem.black_box or Constant("unknown for a black box", low=0, estimate=1, high=1)

    def is_deterministic(self) -> bool:
        estimator = self.context.experiment.estimator
        return trajectories.get_system(self.context).is_deterministic and not (estimator and estimator.perturbs_actions)

    def get_action_noise(self) -> float:
        experiment = self.context.experiment
        if not (action_noise := experiment.settings.get("action_noise")):
            raise UnmeasurableError(f"PG with action_noise is required, but {experiment.name} has no action_noise")
        return action_noise

    def bound_log_policy_derivative(self, index: int) -> Constant:
        """Return a bound on the norm of the derivative of log pi of order `index` + 1."""
        policy = self.context.mdp.policy
        action_count = int(policy.available.sum(axis=1).max())
        distance = policy.max_feature_distance
        if policy.features is None:
            low = _TWO_ACTION_DERIVATIVE_NORMS[index] if action_count > 1 else 0.0
            high = (distance, 1.0, 3 * math.sqrt(action_count))[index]
        elif action_count <= 2:
            low = high = (distance, distance**2 / 4, distance**3 / (6 * math.sqrt(3)))[index]
        else:
            low = float(policy.compute_derivative_norms(MarkovChain.from_problem(self.context.mdp).pi)[index][0])
            high = distance ** (index + 1) / (2 if index else 1)
        return Constant("exact" if low == high else "upper bound", low=low, estimate=high, high=high)

    def measure_moment(self, measure: MeasureFunction, **estimator_settings: object) -> Constant:
        problem = copy_with_estimator_settings(self.context.problem, estimator_settings)
        context = replace(self.context, problem=problem, alpha=self.context.alpha / 2)
        moment = measure_closed_interval(partial(measure, context))
        if moment.is_exact:
            return Constant.from_exact(moment.estimate)
        low = max(0.0, moment.low)
        return Constant(low=low, estimate=moment.estimate, high=moment.high, assumption=moment.assumption)

    def measure_gradient_norm(self) -> Constant | float:
        if not (target := self.context.target).error:
            return target.norm
        low, high = target.bound_norm()
        return Constant(low=low, estimate=target.norm, high=high, assumption=target.assumption)

    def compute_min_curvature(self) -> float:
        if "radius" not in self.context.parameters:
            raise InputError("constant 'zeta' requires the key radius under [claim.over]")
        points = find_true_stationary_points(self.context.mdp, self.context.parameters["radius"])
        return min((float(np.abs(point.eigenvalues).min()) for point in points), default=0.0)


class _Definition(NamedTuple):
    compute: Callable[[ProblemConstants], Constant | float]
    description: str = ""  # for a flag, shown where it does not hold


PROBLEM_CONSTANTS: dict[str, _Definition] = {
    **dict.fromkeys(("T", "H", "horizon"), _Definition(lambda c: c.sequential_problem.horizon)),
    **dict.fromkeys(("d", "dTheta"), _Definition(ProblemConstants.count_parameters)),
    "gamma": _Definition(lambda c: c.sequential_problem.gamma),
    "variance": _Definition(lambda c: c.measure_moment(moments.measure_variance)),
    "second_moment": _Definition(lambda c: c.measure_moment(moments.measure_second_moment)),
    "bias": _Definition(lambda c: c.measure_moment(moments.measure_bias)),
    "fresh_variance": _Definition(lambda c: c.measure_moment(moments.measure_variance, common_noise=False)),
    "gradient_norm": _Definition(ProblemConstants.measure_gradient_norm),
    "dS": _Definition(lambda c: c.control_problem.s0.size),
    "dA": _Definition(lambda c: c.control_problem.build_calls()["policy"][0].output_sizes[0]),
    "sigma": _Definition(ProblemConstants.compute_noise_scale),
    "sigma_xi": _Definition(ProblemConstants.get_action_noise),
    "smooth": _Definition(
        lambda c: trajectories.is_system_smooth(c.context), "no kink or jump in step, reward or policy"
    ),
    "linear": _Definition(
        lambda c: trajectories.is_system_linear(c.context), "step and policy are affine in the state"
    ),
    "deterministic": _Definition(ProblemConstants.is_deterministic, "there is no noise of any kind"),
    "sub_gaussian": _Definition(ProblemConstants.is_sub_gaussian, "all noise is sub-Gaussian"),
    **{
        f"{prefix}_{name}": _Definition(partial(ProblemConstants.estimate_lipschitz, function=name, with_gradient=flag))
        for name in trajectories.COMPONENTS
        for prefix, flag in (("L", False), ("Lbar", True))
    },
    "S": _Definition(lambda c: c.context.mdp.transitions.state_count),
    "A": _Definition(lambda c: c.context.mdp.transitions.action_count),
    "reward_min": _Definition(lambda c: float(c.context.mdp.transitions.reward.min())),
    "reward_max": _Definition(lambda c: float(c.context.mdp.transitions.reward.max())),
    "infinite": _Definition(lambda c: c.context.mdp.target == "infinite", "the setting target is 'infinite'"),
    "tabular": _Definition(lambda c: c.context.mdp.policy.features is None, "the policy has no features"),
    "G_g": _Definition(lambda c: c.bound_log_policy_derivative(0)),
    "G_h": _Definition(lambda c: c.bound_log_policy_derivative(1)),
    "G_t": _Definition(lambda c: c.bound_log_policy_derivative(2)),
    "zeta": _Definition(ProblemConstants.compute_min_curvature),
}
