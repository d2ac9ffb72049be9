"""The gradient of a traced system: exact where possible, and otherwise from the minimum-variance estimator."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.compiler.ir.interpreter import compute_degree
from samplecx.estimators.model_based import MB
from samplecx.estimators.policy_gradient import PG
from samplecx.montecarlo.reference import (
    ReferencePilot,
    ReferenceTolerance,
    compute_cached_means,
    estimate_reference,
    run_reference_pilot,
)
from samplecx.montecarlo.smoothing import run_smoothed_reference, select_scale
from samplecx.montecarlo.target import Target, create_estimated_target
from samplecx.problems.control import discontinuities, linear_quadratic
from samplecx.problems.control.differentiability import measure_slope_error
from samplecx.problems.control.integrability import require_finite_mean
from samplecx.problems.control.samplers import build_common_noise_sampler, build_sampler
from samplecx.problems.control.system import System
from samplecx.problems.control.trajectories import TRAJECTORY_STREAMS, fit_baseline, simulate_system
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.means import return_columns
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import draw_rows
from samplecx.stats.linalg import compute_norm
from samplecx.stats.models import is_dominant_draw

_MIN_NOISE_SCALE = 30  # variance / ‖gradient‖² of MB below which no other estimator is tried
_SHORT_RUN_OPERATIONS = 5e10  # below this cost, the search for a better estimator takes longer than it saves
_SMOOTHING_PENALTY = 16  # bounding a bias takes a second sampler and a smaller scale
_CORRECTION_PENALTY = 64  # the same for the correction for discontinuities, whose probe ends at a large step
_MIN_PARAMETERS_FOR_PG = 8  # with fewer, the 2d rollouts of an FD draw cost little
_ACCEPTED_RELATIVE_ERROR = 0.01  # of the norm; an MB reference this accurate is final, whatever eps
_RADIUS_MULTIPLIER, _FD_BIAS_DIVISOR = 3, 10  # a pilot's error bound: 3 standard errors, plus norm / 10 for FD's bias
_BASELINE_DIVISOR, _SCALE_SEARCH_DIVISOR, _PROBE_DIVISOR = 20, 8, 6  # each stage may use `max_operations` / divisor
_MAX_NOISE_MAGNITUDE, _MAX_NOISE_GROUPS = 1e12, 64
_SQUARED_ERROR_RATIO = 8  # of a reference's error bound to its standard error, both squared
_STREAMS = Streams(0, "reference")


def compute_gradient_target(executor: ChunkExecutor, system: System, tolerance: ReferenceTolerance) -> Target:
    """Return the gradient of the policy of `system`, including any action noise, to within `tolerance`."""
    problem, simulate = system.problem, partial(simulate_system, executor, system)
    assumptions = []
    if not linear_quadratic.is_linear_quadratic(system):
        assumptions = require_finite_mean(problem, simulate, _MAX_NOISE_MAGNITUDE, _MAX_NOISE_GROUPS)
    quantity = f"the {'noisy' if 'action' in system.noises else 'deterministic'} policy's gradient"
    if target := _compute_exact_target(executor, system, quantity):
        return target
    return _ReferenceSelection(executor, system, tolerance, quantity).compute_target().with_assumptions(assumptions)


def _compute_exact_target(executor: ChunkExecutor, system: System, quantity: str) -> Target | None:
    problem, is_smooth = system.problem, True
    if problem.exact_gradient and "action" not in system.noises:
        with np.errstate(all="ignore"):
            value, method = problem.exact_gradient(problem.theta), "exact, in closed form"
    elif linear_quadratic.has_linear_quadratic_form(system):  # J has a mean, so infinite variances enter linearly
        value, method = linear_quadratic.compute_exact_solution(system)[0], "exact, by the linear-quadratic recursion"
        is_smooth = all(compute_degree(graph, (0,)) < math.inf for graph in system.functions["policy"].graphs)
    elif system.is_deterministic:
        value, method, is_smooth = _draw_pathwise_gradient(executor, system), "exact, with no noise", False
    else:
        return None
    if not np.isfinite(value).all():
        return None
    simulate = partial(simulate_system, executor, system)
    if is_smooth or not (error := measure_slope_error(problem, simulate, _draw_pathwise_gradient(executor, system))):
        return Target(value, 0.0, quantity, method)
    assumption = "the target approximates a gradient, although J has a kink at theta or is chaotic"
    return Target(value, error, quantity, "by differentiation, but the slopes of J do not match it", assumption)


def _draw_pathwise_gradient(executor: ChunkExecutor, system: System) -> np.ndarray:
    """Return the pathwise gradient of the first rollout that `simulate_system` generates for `system`."""
    return draw_rows(executor, build_sampler(MB(), system), TRAJECTORY_STREAMS, 1, "reference")[0]


def _is_low_cost_run(pilot: ReferencePilot, tolerance: ReferenceTolerance) -> bool:
    """Return True if `pilot` predicts that a run reaches `tolerance` within `_SHORT_RUN_OPERATIONS`."""
    gradient_norm = max(0.0, compute_norm(pilot.mean.value) - 2 * pilot.mean.standard_error)
    error = _RADIUS_MULTIPLIER * math.sqrt(pilot.variance_cost / min(_SHORT_RUN_OPERATIONS, tolerance.max_operations))
    return error <= tolerance.target_fraction * tolerance.compute_eps(gradient_norm) and error < math.inf


class _ReferenceSelection:
    """A selector that runs the estimator of minimum *cost*, defined as variance times operations per draw."""

    def __init__(self, executor: ChunkExecutor, system: System, tolerance: ReferenceTolerance, quantity: str) -> None:
        self.executor, self.system, self.tolerance, self.quantity = executor, system, tolerance, quantity
        self.has_action_noise = "action" in system.noises
        self.may_be_discontinuous = system.may_be_discontinuous
        antithetic = build_sampler(MB(), system.make_antithetic())
        self.pathwise_pilot = run_reference_pilot(executor, build_sampler(MB(), system), tolerance, antithetic)

    def compute_target(self) -> Target:
        tolerance, pilot = self.tolerance, self.pathwise_pilot
        mean = pilot.mean
        min_norm, max_norm = self._estimate_norm_range()
        gradient_norm = min(max(compute_norm(mean.value), min_norm), max_norm)
        compute_eps = tolerance.compute_eps
        pathwise_tolerance = replace(tolerance, compute_eps=lambda x: compute_eps(min(max(x, min_norm), max_norm)))
        max_square = mean.max_distance * mean.max_distance
        is_heavy_tailed = is_dominant_draw(max_square, mean.scatter, max(mean.finite_count, 1))
        is_noisy = not mean.variance <= _MIN_NOISE_SCALE * gradient_norm * gradient_norm
        is_inefficient = is_noisy and (is_heavy_tailed or not _is_low_cost_run(pilot, pathwise_tolerance))
        tries_alternatives = is_inefficient or (self.has_action_noise and self.may_be_discontinuous)
        if tries_alternatives and (target := self._run_alternative_estimator(pilot.variance_cost)):
            return target
        target = self._run_mb_reference(pilot, pathwise_tolerance)
        max_error = tolerance.max_fraction * tolerance.compute_eps(target.norm)
        if target.error <= max(max_error, _ACCEPTED_RELATIVE_ERROR * target.norm):
            return target
        # The full run can sample outliers or discontinuities that the pilots did not. FD alone has no advantage over a
        # correction that fit the operation limit, since the correction includes FD.
        if not (self.has_action_noise or (not tries_alternatives and (target.is_pathwise or target.error == math.inf))):
            return target
        cost = target.error * target.error / _SQUARED_ERROR_RATIO * target.draws * pilot.samplers[0].operations_per_draw
        alternative = self._run_alternative_estimator(cost, is_corrected=True)
        return alternative if alternative and alternative.error < target.error else target

    def _compute_max_error(self, pilot: ReferencePilot) -> float:
        return self.tolerance.target_fraction * self.tolerance.compute_eps(compute_norm(pilot.mean.value))

    def _run_alternative_estimator(self, pathwise_cost: float, is_corrected: bool = False) -> Target | None:
        """Return a reference from an estimator other than MB, if one has a lower cost than `pathwise_cost`.

        `is_corrected` is True if `pathwise_cost` includes the correction for discontinuities.
        """
        if self.has_action_noise:
            target = self._run_pg_reference(pathwise_cost, self.may_be_discontinuous and not is_corrected)
        else:
            target = self._run_smoothed_reference(pathwise_cost)
        return target and replace(target, is_pathwise=False)

    def _create_pg_sampler_factory(self) -> Callable[[System], Sampler]:
        max_rollouts = max(1.0, self.tolerance.max_operations / self.system.rollout_operations / _BASELINE_DIVISOR)
        return partial(build_sampler, PG(), baseline=fit_baseline(self.executor, self.system, _STREAMS, max_rollouts))

    def _run_pg_reference(self, pathwise_cost: float, adds_correction: bool) -> Target | None:
        """Return a reference from PG, which is unbiased with action noise, if its cost is below `pathwise_cost`."""
        executor, tolerance = self.executor, self.tolerance
        pilot = run_reference_pilot(executor, self._create_pg_sampler_factory()(self.system), tolerance)
        probe = self._run_probe(self._compute_max_error(pilot)) if self.may_be_discontinuous else None
        unsampled_error = probe.discontinuity_size / (probe.step * probe.difference.draw_count) if probe else 0.0
        if unsampled_error > pilot.mean.standard_error and self.pathwise_pilot.variance_cost <= pilot.variance_cost:
            return None  # the probe's large steps found a discontinuity that is too rare for PG's pilot
        if adds_correction and probe and not _is_low_cost_run(pilot, tolerance):
            operations = build_common_noise_sampler(self.system, 1.0).operations_per_draw
            pathwise_cost += _CORRECTION_PENALTY * (probe.difference.variance * operations)
        elif adds_correction:
            pathwise_cost = math.inf
        if not pilot.variance_cost < pathwise_cost:
            return None
        reference = estimate_reference(executor, pilot.samplers, tolerance)
        return create_estimated_target(reference, self.quantity, "a reference run of PG")

    def _run_smoothed_reference(self, pathwise_cost: float) -> Target | None:
        executor, system, tolerance = self.executor, self.system, self.tolerance
        factories: dict[str, Callable[[float], Sampler]] = {
            "FD with common noise and a step": partial(build_common_noise_sampler, system)
        }
        if system.structure.parameter_count >= _MIN_PARAMETERS_FOR_PG:
            create_pg_sampler = self._create_pg_sampler_factory()
            factories["PG with an action noise"] = lambda scale: create_pg_sampler(system.with_action_noise(scale))
        operations = tolerance.max_operations / _SCALE_SEARCH_DIVISOR
        candidates = {
            name: estimator
            for name, factory in factories.items()
            if (estimator := select_scale(executor, factory, system.problem.theta_scale, operations))
            and _SMOOTHING_PENALTY * estimator.variance_cost < pathwise_cost
        }
        if not candidates:
            return None
        name = min(candidates, key=lambda name: candidates[name].variance_cost)
        reference, scale = run_smoothed_reference(executor, candidates[name], tolerance)
        method = f"a reference run of {name} of {scale:.2g}"
        return create_estimated_target(reference, self.quantity, method, "doubling its scale reveals its bias")

    def _run_probe(self, max_error: float) -> discontinuities.Probe | None:
        """Run the discontinuity probe for `max_error`. Pilots are memoised, so a repeated call does not sample."""
        operations = self.tolerance.max_operations / _PROBE_DIVISOR
        return discontinuities.run_probe(self.executor, self.system, self.pathwise_pilot.mean, max_error, operations)

    def _estimate_norm_range(self) -> tuple[float, float]:
        """Return bounds on the gradient's norm if discontinuities make it differ from that of MB's mean."""
        needs_probe = self.may_be_discontinuous and self.pathwise_pilot.mean.variance < math.inf
        probe = self._run_probe(self._compute_max_error(self.pathwise_pilot)) if needs_probe else None
        if not (probe and probe.exceeds_tolerance(0.0)):
            return 0.0, math.inf
        sampler = build_common_noise_sampler(self.system, probe.step)
        [mean] = compute_cached_means(self.executor, [sampler], range(probe.difference.draw_count), return_columns)
        radius = _RADIUS_MULTIPLIER * mean.standard_error + compute_norm(mean.value) / _FD_BIAS_DIVISOR
        return compute_norm(mean.value) - radius, compute_norm(mean.value) + radius

    def _run_mb_reference(self, pilot: ReferencePilot, pathwise_tolerance: ReferenceTolerance) -> Target:
        """Return a reference from MB. `pathwise_tolerance` derives eps from MB's mean instead of the gradient."""
        executor, system, tolerance = self.executor, self.system, self.tolerance
        halved = replace(tolerance, alpha=tolerance.alpha / 2, max_operations=tolerance.max_operations / 2)
        pathwise = replace(halved, compute_eps=pathwise_tolerance.compute_eps)
        reference = estimate_reference(executor, pilot.samplers, pathwise if self.may_be_discontinuous else tolerance)
        # A continuous system is probed too: MB misses a slope that is too steep for any of its draws to sample.
        max_error = tolerance.target_fraction * pathwise_tolerance.compute_eps(compute_norm(reference.value))
        probe = self._run_probe(max_error) if reference.error < math.inf else None
        if not (self.may_be_discontinuous or (probe and probe.exceeds_tolerance(max_error))):
            unchecked = [] if probe else ["no slope is too steep for its draws to sample"]
            return create_estimated_target(reference, self.quantity, "a reference run of MB", *unchecked)
        corrected = discontinuities.correct_reference(executor, system, reference, probe, halved)
        method = "a reference run of MB, corrected for discontinuities by finite differences"
        assumption = "the reference run sampled every significant discontinuity"
        return replace(create_estimated_target(corrected, self.quantity, method, assumption), is_pathwise=False)
