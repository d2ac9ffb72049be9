"""The steps before the pilot: the target, the failure criterion and tuning, with their checks on float64 rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from samplecx.api.options import REFERENCE_ALPHA_FRACTION, AccuracySpec, RunOptions
from samplecx.errors import InputError
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.montecarlo.experiment import Experiment, SamplerSet
from samplecx.montecarlo.metrics import ChordMetric, ConeMetric, ErrorMetric, OperatorNormMetric
from samplecx.montecarlo.reference import ReferenceTolerance
from samplecx.montecarlo.target import MarginInputs, Target
from samplecx.montecarlo.tuning import ScaleTuner, compute_min_perturbation
from samplecx.runtime.executor import ChunkExecutor
from samplecx.stats.linalg import compute_norm

_REFERENCE_TIME_FRACTION = 0.5
_MAX_REFERENCE_ERROR = 1 / 8  # as a fraction of eps; with a larger error, no n can be shown to pass
_TIE_TOLERANCE = 1e-9  # an error this close below eps is a tie, and fails
_MIN_EPS = 1e-300
_MAX_TINY_STEP = 1e-7  # as a fraction of max|theta|


@dataclass(frozen=True)
class PreparedExperiment:
    """A tuned experiment with its target, its samplers and one failure criterion for each `AccuracySpec`."""

    experiment: Experiment
    target: Target
    samplers: SamplerSet
    criteria: Sequence[FailureCriterion]


def prepare_experiment(
    executor: ChunkExecutor,
    experiment: Experiment,
    specs: Sequence[AccuracySpec],
    options: RunOptions,
    target: Target | None = None,
    margin_inputs: MarginInputs | None = None,
) -> PreparedExperiment:
    """Compute `target` if it is None, build a criterion for each of `specs`, and tune for the smallest eps."""
    target = target or compute_target(executor, experiment, specs[0], options)
    criteria = [build_failure_criterion(experiment, spec, target, margin_inputs) for spec in specs]
    criterion, spec = min(zip(criteria, specs, strict=True), key=lambda item: item[0].eps)
    experiment = tune_experiment(executor, experiment.with_target(target), criterion, spec.delta, options)
    samplers = experiment.build_samplers(executor, options.streams, options.resolve_max_draws(experiment))
    return PreparedExperiment(experiment, target, samplers, criteria)


def build_reference_tolerance(experiment: Experiment, spec: AccuracySpec, options: RunOptions) -> ReferenceTolerance:
    """Return the reference run's tolerance for `spec`, with a cost limit of half that of the search."""
    alpha = (1 - options.confidence) * REFERENCE_ALPHA_FRACTION
    operations = options.resolve_max_draws(experiment) / 2 * experiment.build_untuned_sampler().operations_per_draw
    error_fraction, is_cosine = options.precision / 5, spec.cosine is not None
    return ReferenceTolerance(spec.compute_eps, error_fraction, alpha, operations, _MAX_REFERENCE_ERROR, is_cosine)


def compute_target(
    executor: ChunkExecutor, experiment: Experiment, spec: AccuracySpec, options: RunOptions, truth: object = None
) -> Target:
    """Return the target of `experiment`. Calls share a reference run, so its draws are excluded from `max_draws`."""
    tolerance = build_reference_tolerance(experiment, spec, options)
    if truth is not None:
        return experiment.build_given_target(truth, tolerance)
    with executor.exclude_draws(), executor.deadline.limit_stage_time(_REFERENCE_TIME_FRACTION):
        return experiment.compute_target(executor, tolerance)


def build_failure_criterion(
    experiment: Experiment, spec: AccuracySpec, target: Target, margin_inputs: MarginInputs | None = None
) -> FailureCriterion:
    """Return the criterion for `spec`, with thresholds eps − `target.error` to pass and eps + `target.error` to fail.

    `margin_inputs` is required only if n is fixed instead of estimated.
    """
    eps, is_cosine = spec.compute_eps(target.norm), spec.cosine is not None
    if is_cosine and experiment.uses_operator_norm:
        raise InputError(f"cosine={spec.cosine} is undefined in the operator norm; for a Hessian, pass eps or rel_eps")
    require_nonzero_target(spec, target)
    rounding = 4 * experiment.relative_precision * (target.norm + eps)
    if eps < _MIN_EPS or (rounding > eps / 100 and target.error < math.inf):
        precision = "float64" if experiment.relative_precision < 1e-15 else "the precision of the draws"
        raise InputError(
            f"eps = {eps:.3g} is below what {precision} can resolve for a target of norm {target.norm:.3g}; "
            f"use at least {max(200 * rounding, _MIN_EPS):.1g}"
        )
    tie = _TIE_TOLERANCE + min(rounding / eps, 0.01)
    nominal = 1 + tie if is_cosine else 1 - tie  # an error equal to eps fails; a cosine equal to its limit passes

    def build_tolerances(below: float, above: float) -> tuple[float, ...]:
        lowest = max(0.0, nominal - below) if below < 1 else 0.0
        return (lowest, nominal, nominal + above) if below or above else (nominal,)

    margin_inputs = margin_inputs or MarginInputs(spec.relative_eps, spec.delta)
    tolerances = build_tolerances(*target.compute_margins(eps, margin_inputs))
    norm_margin = min(target.error / target.norm, 1e100) if spec.relative_eps else 0.0
    unbiased_margins = replace(target, error=0.0).compute_margins(eps, margin_inputs)
    unbiased_tolerances = build_tolerances(*(max(margin, norm_margin) for margin in unbiased_margins))
    center = target.search_center
    if target.error == math.inf and not compute_norm(center) / eps < 1e140:
        center = np.zeros_like(center)  # it carries no information, and sums of distances from it would overflow
    metric = OperatorNormMetric() if experiment.uses_operator_norm else ErrorMetric()
    if is_cosine:
        metric = ConeMetric() if target.is_resampled else ChordMetric()
    return FailureCriterion(center, eps, tolerances, metric, unbiased_tolerances)


def tune_experiment(
    executor: ChunkExecutor, experiment: Experiment, criterion: FailureCriterion, delta: float, options: RunOptions
) -> Experiment:
    """Return `experiment` with its tuned parameter set, and reject a value that float64 cannot resolve."""
    estimator = experiment.estimator
    if not (estimator and (name := estimator.tuned_parameter) in experiment.settings):
        return experiment
    max_draws = options.resolve_max_draws(experiment)
    min_scale = compute_min_perturbation(executor, experiment, criterion.eps, options.streams, max_draws)
    if (scale := estimator.tuned_value) is not None:
        if scale < (min_scale := max(min_scale, _MIN_EPS)):
            raise InputError(f"{name} = {scale:.3g} is below what float64 can resolve; use {2 * min_scale:.1g} or more")
        return experiment
    if (scale := _create_tuner(executor, experiment, criterion, options, min_scale).find_best_scale(delta)) is None:
        raise InputError(
            f"no {name} >= {min_scale:.1g} has a bias below eps = {criterion.eps:.3g}: eps is below what "
            "float64 can resolve, J is not differentiable at theta, or the horizon truncates the target by eps or more"
        )
    return experiment.with_scale(scale)


def _create_tuner(
    executor: ChunkExecutor, experiment: Experiment, criterion: FailureCriterion, options: RunOptions, min_scale: float
) -> ScaleTuner:
    lowest, highest = criterion.tolerances[0], criterion.tolerances[-1]
    # If the target is too imprecise to measure a bias against, allow for its error instead of subtracting it.
    criterion = replace(criterion, eps=criterion.eps * (highest if lowest < 0.5 else lowest))
    max_draws = options.resolve_max_draws(experiment)
    return ScaleTuner(executor, experiment, criterion, options.streams, max_draws, min_scale)


def require_nonzero_target(spec: AccuracySpec, target: Target, variance: float = 0.0) -> None:
    """Reject a relative tolerance if `target` is zero within its error, or within the rounding error of the draws."""
    if spec.relative_eps:
        rounding_error = 1e-13 * math.sqrt(variance) if variance < math.inf else 0
        target.require_nonzero_norm(spec.relative_option_name, rounding_error)


def reject_rounding_bias(
    executor: ChunkExecutor, experiment: Experiment, criterion: FailureCriterion, delta: float, options: RunOptions
) -> None:
    """Raise `InputError` if the FD step's bias is due to rounding of the state, and a larger step eliminates it."""
    step = experiment.estimator and experiment.estimator.perturbs_parameters and experiment.estimator.tuned_value
    if step and step < _MAX_TINY_STEP * max(1.0, experiment.max_abs_theta):
        tuner = _create_tuner(executor, experiment, criterion, options, 2 * step)
        if larger := tuner.find_best_scale(delta):
            raise InputError(f"step = {step:.3g} is below what float64 can resolve in the state; use {larger:.1g}")
