"""The functions `accuracy` and `failure_probability`, which estimate eps or delta at a fixed sample size n."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from samplecx import validation
from samplecx.api.diagnostics import Predictor, build_common_fields, diagnose_outcome, get_nonzero_norm
from samplecx.api.labels import Label
from samplecx.api.options import AccuracySpec, RunKeywords, RunOptions
from samplecx.api.preparation import compute_target, prepare_experiment, require_nonzero_target
from samplecx.api.results.base import Interval
from samplecx.api.results.fixed_n import Accuracy, FailureProbability
from samplecx.api.run import EstimationRun, RunOutcome, Snapshot, run_with_deadline
from samplecx.estimators.base import Estimator
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.montecarlo.experiment import Experiment
from samplecx.montecarlo.fixed_n import FixedSizeEstimate, refine_probability, refine_quantile
from samplecx.montecarlo.pilot import MIN_PILOT_SIZE, compute_pilot_size
from samplecx.montecarlo.pilot_analysis import PilotAnalysis
from samplecx.montecarlo.target import MarginInputs, Target
from samplecx.montecarlo.tuning import ScaleTuner, compute_min_perturbation
from samplecx.problems.base import Problem
from samplecx.problems.experiments import create_experiment
from samplecx.runtime.sampling import draw_rows
from samplecx.stats.extrapolation import NoPredictionError, Prediction
from samplecx.stats.linalg import compute_norm
from samplecx.stats.moments import RunningMoments
from samplecx.stats.optimize import bisect_log_scale

_MAX_N = 1e300
_UNBOUNDED_EPS = 1e150  # a reference run for this eps stops after its first draws
_MAX_TUNING_ITERATIONS = 3
_ERROR_ESTIMATE_TIME_FRACTION = 0.15
type _Outcome = RunOutcome[FixedSizeEstimate]


def accuracy(
    problem: Problem,
    estimator: str | Estimator | None = None,
    *,
    n: int,
    delta: float = 0.05,
    truth: object = None,
    **keywords: Unpack[RunKeywords],
) -> Accuracy:
    """Return the smallest `.eps` with Pr[‖mean of n estimates − target‖₂ > eps] ≤ delta, with an exact `.interval`.

    An unset step or action noise is tuned for `n`. The other keywords are those of `sample_complexity`.
    """
    n, experiment = validation.validate_integer("n", n, maximum=_MAX_N), create_experiment(problem, estimator)
    spec, options = AccuracySpec(eps=_UNBOUNDED_EPS, delta=delta), RunOptions(**keywords)
    with options.create_executor(experiment) as executor:
        executor.enable_memoization()
        run = EstimationRun(executor, experiment, [spec], options, truth)
        [outcome] = run_with_deadline(partial(_run_accuracy_steps, n), run, FixedSizeEstimate())
    target, estimate, margin_inputs = outcome.target, outcome.estimate, MarginInputs(delta=spec.delta, n=n)
    if outcome.analysis and target:
        estimate = _widen_interval(estimate, target, outcome.analysis.criterion.eps, margin_inputs)
        if outcome.analysis.criterion.is_target_too_inaccurate:
            estimate = replace(estimate, value=None, is_converged=False)

    def predict_error(analysis: PilotAnalysis) -> Prediction:
        assert target is not None
        prediction = analysis.build_extrapolator().predict_accuracy(n, spec.delta)
        effective_target = replace(target, error=0.0) if analysis.pilot.is_unbiased else target
        return _widen_interval(prediction, effective_target, analysis.criterion.eps, margin_inputs)

    eps, fields = _build_result_fields(replace(outcome, estimate=estimate), n, predict_error)
    del fields["settings"]["eps"]
    eps = None if eps == math.inf else eps
    rel_eps = eps / target_norm if eps is not None and (target_norm := get_nonzero_norm(target)) else None
    return Accuracy(**fields, eps=eps, rel_eps=rel_eps, delta=spec.delta, tail=estimate.summarize_tail())


def failure_probability(
    problem: Problem,
    estimator: str | Estimator | None = None,
    *,
    n: int,
    eps: float | None = None,
    rel_eps: float | None = None,
    cosine: float | None = None,
    truth: object = None,
    **keywords: Unpack[RunKeywords],
) -> FailureProbability:
    """Return Pr[‖mean of n estimates − target‖₂ ≥ eps] as `.probability`, with a Clopper-Pearson `.interval`.

    An unset step or action noise is tuned for delta = 0.05. The other keywords are those of `sample_complexity`.
    """
    n, experiment = validation.validate_integer("n", n, maximum=_MAX_N), create_experiment(problem, estimator)
    spec, options = AccuracySpec(eps=eps, rel_eps=rel_eps, cosine=cosine), RunOptions(**keywords)
    with options.create_executor(experiment) as executor:
        run = EstimationRun(executor, experiment, [spec], options, truth)
        [outcome] = run_with_deadline(partial(_run_probability_steps, n), run, FixedSizeEstimate())
    min_high = outcome.target.compute_min_probability(n) if outcome.target else 0.0
    estimate = replace(outcome.estimate, high=max(min(outcome.estimate.high, 1.0), min_high))

    def predict_probability(analysis: PilotAnalysis) -> Prediction:
        return analysis.build_extrapolator().predict_failure_probability(analysis.prediction_criterion, n)

    probability, fields = _build_result_fields(replace(outcome, estimate=estimate), n, predict_probability)
    del fields["settings"]["delta"]
    eps = outcome.analysis.criterion.eps if outcome.analysis else spec.eps
    return FailureProbability(**fields, probability=probability, failures=estimate.failures, eps=eps)


def _run_probability_steps(n: int, run: EstimationRun) -> Iterator[Snapshot]:
    executor, [spec], options = run.executor, run.specs, run.options
    target = compute_target(executor, run.experiment, spec, options, run.truth)
    yield Snapshot(run.experiment, target)
    margin_inputs = MarginInputs(spec.relative_eps, n=n)
    prepared = prepare_experiment(executor, run.experiment, [spec], options, target, margin_inputs)
    yield Snapshot(prepared.experiment, target)
    [analysis] = run.run_pilot(prepared)
    yield Snapshot(prepared.experiment, target, [analysis])
    require_nonzero_target(spec, target, analysis.variance or 0.0)
    for estimate in refine_probability(analysis, n, run.options.precision):
        yield Snapshot(prepared.experiment, target, [analysis], [estimate])


def _run_accuracy_steps(n: int, run: EstimationRun) -> Iterator[Snapshot]:
    """Alternate between tuning and the reference run, because the error at `n` sets the target's required accuracy."""
    executor, [spec], options = run.executor, run.specs, run.options
    # An error in the target changes eps by the same fraction, but n* by twice that fraction.
    reference_options = replace(options, precision=min(2 * options.precision, 10))
    target = compute_target(executor, run.experiment, spec, options, run.truth)
    for _ in range(_MAX_TUNING_ITERATIONS):
        yield Snapshot(run.experiment, target)
        experiment = _tune_for_sample_size(run, target, n, spec.delta)
        spec = replace(spec, eps=(eps := _estimate_error(run, experiment, target, n)))
        if 0 < (previous_error := target.error) < math.inf:
            candidate = compute_target(executor, run.experiment, spec, reference_options, run.truth)
            target = candidate if candidate.error < target.error else target
        if not run.experiment.unset_parameter or previous_error <= max(eps / 10, 2 * target.error):
            break
    yield Snapshot(experiment, target)
    prepared = prepare_experiment(executor, experiment, [spec], options, target, MarginInputs(delta=spec.delta, n=n))
    [analysis] = run.run_pilot(prepared)
    yield Snapshot(prepared.experiment, target, [analysis])
    for estimate in refine_quantile(analysis, n, spec.delta, options.precision):
        yield Snapshot(prepared.experiment, target, [analysis], [estimate])


def _tune_for_sample_size(run: EstimationRun, target: Target, n: int, delta: float) -> Experiment:
    experiment, streams = run.experiment, run.options.streams
    if not experiment.unset_parameter:
        return experiment
    unit = max(target.norm, target.error if target.error < math.inf else 0) or 1.0
    min_scale = compute_min_perturbation(run.executor, experiment, 1e-7 * unit, streams, run.max_draws)
    margin = min(target.error / unit, 1.0)
    criterion = FailureCriterion(target.search_center, unit, (1 - margin, 1.0, 1 + margin))
    max_draws = run.max_draws - run.draw_count
    tuner = ScaleTuner(run.executor, experiment.with_target(target), criterion, streams, max_draws, min_scale, n)
    return experiment.with_scale(tuner.find_best_scale(delta) or tuner.initial_scale)


def _estimate_error(run: EstimationRun, experiment: Experiment, target: Target, n: int) -> float:
    """Return the error at `n` to within a small constant factor, bounded below by the resolution of the draws."""
    executor, streams = run.executor, run.options.streams
    error = variance = 0.0
    if (size := compute_pilot_size(experiment.build_untuned_sampler(), run.max_draws, 4096)) >= MIN_PILOT_SIZE:
        samplers = experiment.build_samplers(executor, streams, run.max_draws)
        with executor.deadline.limit_stage_time(_ERROR_ESTIMATE_TIME_FRACTION):
            rows = draw_rows(executor, samplers.main, streams.derive_child("rough"), size, "pilot", allow_timeout=True)
        moments = RunningMoments.from_columns(rows.T)
        variance = moments.variance
        bias = compute_norm(moments.value - target.search_center) - 4 * moments.standard_error - target.error
        if samplers.compute_moments:
            analytic = samplers.compute_moments(target.search_center)
            variance, bias = max(variance, analytic.variance or 0.0), analytic.bias_size
        error = max(bias, 0.0) + 1.5 * math.sqrt(variance / n)
    if not 0 < error < _UNBOUNDED_EPS:
        error = target.norm if target.norm < _UNBOUNDED_EPS else 0.0
    draw_norm = target.norm + (math.sqrt(variance) if variance < math.inf else 0)
    resolution = 1000 * experiment.relative_precision * draw_norm
    return max(error, resolution if resolution < math.inf else 0.0) or 1.0


def _widen_interval[T: (FixedSizeEstimate, Prediction)](
    bounds: T, target: Target, scale: float, inputs: MarginInputs
) -> T:
    """Return `bounds` widened by the margins for the error of `target`. `scale` is a typical eps."""
    low, high = bounds.low, bounds.high
    if not any(target.compute_margins(scale, inputs)):
        return bounds
    if 0 < low < math.inf:
        low = bisect_log_scale(lambda x: x * (1 + target.compute_margins(x, inputs)[1]) >= bounds.low, low * 1e-9, low)
        low = 0.0 if target.error == math.inf or low < 2e-9 * bounds.low else low * (1 - 1e-6)
    if high < math.inf:
        start = max(high, 1e-9 * scale)
        stop = max(start, min(target.error, 1e200)) * 1e3
        high = bisect_log_scale(lambda x: x * (1 - target.compute_margins(x, inputs)[0]) >= start, start, stop)
    return replace(bounds, low=low, high=high)


def _build_result_fields(outcome: _Outcome, n: int, predict: Predictor) -> tuple[float | None, dict[str, Any]]:
    """Return the point estimate, and the keyword arguments that `Accuracy` and `FailureProbability` share."""
    estimate = outcome.estimate

    def compute_checked_prediction(analysis: PilotAnalysis) -> Prediction:
        prediction = predict(analysis)
        if prediction.high < estimate.low or prediction.low > estimate.high:
            counted = f"[{estimate.low:.3g}, {estimate.high:.3g}]"
            raise NoPredictionError(f"the interval {counted} contradicts the prediction {prediction.estimate:.3g}")
        return prediction

    def convert_to_interval(bounds: FixedSizeEstimate | Prediction) -> Interval:
        return Interval(bounds.low, bounds.high if bounds.high < math.inf else None)

    if outcome.is_cut_short:
        outcome = replace(outcome, estimate=replace(estimate, required_draws=None))
    diagnosis = diagnose_outcome(outcome, None if estimate.overflow_count else compute_checked_prediction)
    prediction = diagnosis.prediction
    reported = prediction if diagnosis.label is Label.PREDICTED else None
    fields: dict[str, Any] = build_common_fields(outcome, diagnosis) | {
        "n": n,
        "interval": convert_to_interval(reported or estimate),
        "counted": convert_to_interval(estimate),
        "predicted": prediction and prediction.estimate,
        "predicted_interval": prediction and convert_to_interval(prediction),
        "replications": estimate.replications,
        "rollouts": n * outcome.experiment.rollouts_per_draw,
    }
    fields["settings"]["n"] = n
    return reported.estimate if reported else estimate.value, fields
