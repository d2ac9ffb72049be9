"""Estimation of the sample complexity n*. `_run_algorithm` defines the sequence of steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Unpack

from samplecx.api import preparation
from samplecx.api.diagnostics import build_common_fields, diagnose_outcome
from samplecx.api.labels import Label
from samplecx.api.options import AccuracySpec, RunKeywords, RunOptions
from samplecx.api.preparation import PreparedExperiment
from samplecx.api.results.base import Interval
from samplecx.api.results.complexity import Curve, Result
from samplecx.api.run import EstimationRun, RunOutcome, Snapshot, run_with_deadline
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.montecarlo.counting import count_failures_at_n
from samplecx.montecarlo.experiment import FLOAT64_EPSILON, Experiment
from samplecx.montecarlo.interval_method import Estimate, IntervalMethod, SampleSizeEstimate
from samplecx.montecarlo.intervals import compute_failure_rates, find_nonmonotone_range
from samplecx.montecarlo.pilot_analysis import PilotAnalysis
from samplecx.montecarlo.planning import MIN_HORIZON, compute_outlier_horizon
from samplecx.montecarlo.search import ClopperPearsonMethod
from samplecx.montecarlo.target import Target, TargetKind
from samplecx.problems.base import Problem
from samplecx.problems.experiments import create_experiment
from samplecx.runtime.executor import ChunkExecutor, create_interruptible_executor
from samplecx.stats.binomial import run_sequential_test
from samplecx.stats.extrapolation import NoPredictionError, Prediction


def sample_complexity(
    problem: Problem,
    estimator: str | Estimator | None = None,
    *,
    eps: float | None = None,
    rel_eps: float | None = None,
    cosine: float | None = None,
    delta: float = 0.05,
    truth: object = None,
    **keywords: Unpack[RunKeywords],
) -> Result:
    """Return the smallest n with Pr[‖mean of n estimates − target‖₂ ≥ eps] ≤ delta, and a confidence interval for it.

    `rel_eps` specifies eps as a fraction of the target's norm. `cosine` instead sets the mean's minimum cosine with
    the target. `truth` replaces the target. The other keywords are:

    precision=0.05, confidence=0.95: the planned relative half-width of the interval, and its confidence level.
    seed=0, threads=None: `seed` determines the result, on any number of threads or machines.
    max_draws=None: the draw limit, by default about one minute on two cores. If it is far too low, n* is predicted.
    budget=None, checkpoint=None: after `budget` seconds or Ctrl-C the result is partial. With a `checkpoint`
        directory, the same call resumes the run.
    executor=None: a `concurrent.futures.Executor` or a Dask client.
    progress=None: called as `progress(stage, completed_draws, planned_draws)`.
    """
    spec, options = AccuracySpec(eps=eps, rel_eps=rel_eps, cosine=cosine, delta=delta), RunOptions(**keywords)
    experiment = create_experiment(problem, estimator)
    with options.create_executor(experiment) as executor:
        return estimate_sample_sizes(executor, experiment, [spec], options, truth=truth)[0]


def estimate_sample_sizes(
    executor: ChunkExecutor,
    experiment: Experiment,
    specs: Sequence[AccuracySpec],
    options: RunOptions,
    *,
    target: Target | None = None,
    truth: object = None,
    method: IntervalMethod | None = None,
) -> list[Result]:
    """Return one result for each of `specs`, which differ only in eps and delta, from one pass over the draws."""
    steps = partial(_run_algorithm, target=target, method=method or ClopperPearsonMethod())
    run = EstimationRun(executor, experiment, specs, options, truth)
    return [_build_result(outcome) for outcome in run_with_deadline(steps, run, SampleSizeEstimate())]


def _run_algorithm(run: EstimationRun, target: Target | None, method: IntervalMethod) -> Iterator[Snapshot]:
    """Yield a `Snapshot` after each step of `run`. Each is a valid result, so `run` can be cancelled at any step."""
    # 1. Target
    target = target or _compute_shared_target(run)
    yield Snapshot(run.experiment, target)
    # 2. Tuning
    prepared = preparation.prepare_experiment(run.executor, run.experiment, run.specs, run.options, target)
    yield Snapshot(prepared.experiment, target)
    # 3. Pilot
    analyses = run.run_pilot(prepared)
    yield Snapshot(prepared.experiment, target, analyses)
    # 4. Plan, 5. count, 6. interval: the method repeats these in rounds until the intervals reach the precision.
    estimates: Sequence[SampleSizeEstimate] = ()
    if len(analyses[0].pilot.sample):
        for estimates in method.refine_intervals(analyses, [spec.delta for spec in run.specs], run.options.precision):
            yield Snapshot(prepared.experiment, target, analyses, estimates)
    _reject_rounding_artifacts(run, prepared, analyses, estimates)


def _compute_shared_target(run: EstimationRun) -> Target:
    """Return the target for the smallest eps in `run.specs`, or for a larger eps if that has a smaller error."""
    first_spec, *other_specs = sorted(run.specs, key=lambda spec: spec.compute_eps(1.0))
    best = preparation.compute_target(run.executor, run.experiment, first_spec, run.options, run.truth)
    for spec in other_specs:
        tolerance = preparation.build_reference_tolerance(run.experiment, spec, run.options)
        if best.error > tolerance.target_fraction * spec.compute_eps(best.norm):
            candidate = preparation.compute_target(run.executor, run.experiment, spec, run.options, run.truth)
            best = candidate if candidate.error < best.error else best
    return best


def _reject_rounding_artifacts(
    run: EstimationRun, prepared: PreparedExperiment, analyses: list[PilotAnalysis], estimates: Sequence[Estimate]
) -> None:
    """Raise `InputError` if the pilot `analyses` show that a result would reflect only float64 rounding error."""
    for spec, analysis, estimate in zip_longest(run.specs, analyses, estimates):
        criterion, variance = analysis.criterion, analysis.variance or 0.0
        preparation.require_nonzero_target(spec, prepared.target, variance)
        eps, rounding = criterion.eps, FLOAT64_EPSILON * math.sqrt(variance)
        if eps < rounding < math.inf and not (estimate and estimate.overflow_count):
            raise InputError(f"eps = {eps:.3g} is below what float64 can resolve: rounding error is {rounding:.1g}")
        if analysis.is_unreachable and not run.experiment.unset_parameter:
            preparation.reject_rounding_bias(run.executor, prepared.experiment, criterion, spec.delta, run.options)


def _predict_sample_size(estimate: SampleSizeEstimate, delta: float, analysis: PilotAnalysis) -> Prediction:
    """Return the n* for `delta` that the pilot `analysis` predicts, or raise `NoPredictionError`."""
    if estimate.overflow_count:
        raise NoPredictionError(f"{estimate.overflow_count:,} replications overflowed")
    prediction = analysis.build_extrapolator().predict_sample_size(analysis.prediction_criterion, delta)
    counts, interval = estimate.counts, estimate.interval
    horizon = max(prediction.high, MIN_HORIZON)
    if counts and compute_outlier_horizon(counts.peaks, counts.schedule.draw_count, horizon, delta):
        raise NoPredictionError(f"rare outliers: one draw of {counts.peaks[0]:.3g} times eps may make the mean fail")
    if interval.low - 1 > prediction.high or prediction.low > (interval.high or math.inf):
        raise NoPredictionError(f"the failure counts contradict the predicted n* of {prediction.estimate:.3g}")
    return prediction


def _iterate_notes(analysis: PilotAnalysis, estimate: SampleSizeEstimate, delta: float, label: Label) -> Iterator[str]:
    if label is Label.UNREACHABLE and analysis.bias and (moments := analysis.bias.mean):
        yield f"conditional on this: draws too rare to occur among {moments.draw_count:,} do not cancel the bias"
    if label is Label.UNREACHABLE and (n := estimate.interval.n):
        yield f"a small n may pass by chance: the failure rate is first at most delta at n = {n:,}"
    if estimate.is_inconsistent:
        yield "two rounds gave disjoint intervals; check that the draws are independent and identically distributed"
    if estimate.has_outliers_beyond_horizon:
        yield "rare large draws may make the mean fail again beyond the largest n that was simulated"
    analytic, n_bound = analysis.pilot.analytic_moments, analysis.compute_chebyshev_sample_size(delta)
    if label in (Label.PARTIAL, Label.PREDICTED) and 0 < n_bound < math.inf and analytic and analytic.variance_is_exact:
        yield f"by Chebyshev's inequality and the exact variance, every n from {n_bound * 1.005:.3g} on suffices"


def _build_result(outcome: RunOutcome[SampleSizeEstimate]) -> Result:
    experiment, spec, target = outcome.experiment, outcome.spec, outcome.target
    analysis, estimate = outcome.analysis, outcome.estimate
    is_unreachable, advice = False, None
    if analysis and analysis.bias and analysis.bias.lower_bound >= analysis.criterion.eps:
        advice = f"max_draws (--max-draws) = {outcome.run.max_draws:,} is too small to find a bias below eps"
    if analysis and not outcome.run.experiment.unset_parameter:  # otherwise, better tuning might have reached eps
        is_unreachable = analysis.is_unreachable
    diagnosis = diagnose_outcome(outcome, partial(_predict_sample_size, estimate, spec.delta), is_unreachable, advice)
    if analysis:
        search_notes = _iterate_notes(analysis, estimate, spec.delta, diagnosis.label)
        diagnosis = replace(diagnosis, notes=[*search_notes, *diagnosis.notes])

    interval = counted = Interval(estimate.interval.low, estimate.interval.high)
    n, n_stable = estimate.interval.n, estimate.interval.n_stable
    predicted = estimate.expected_n if estimate.is_converged and spec.cosine is None else None
    predicted_interval = None
    if prediction := diagnosis.prediction:
        low, high = math.ceil(prediction.low), None if prediction.high == math.inf else math.ceil(prediction.high)
        predicted, predicted_interval = prediction.estimate, Interval(low, high)
        if diagnosis.label is Label.PREDICTED:
            interval = Interval(max(counted.low, low), high and max(counted.low, high))
            n = n_stable = max(counted.low, math.ceil(prediction.estimate))

    eps = spec.compute_eps(target.norm) if target else spec.eps
    fields = build_common_fields(outcome, diagnosis)
    curve = nonmonotone_range = exact = None
    if (counts := estimate.counts) and eps:
        ends, replications = counts.schedule.bin_ends, counts.schedule.replications
        failures = (compute_failure_rates(counts) * replications).round().astype(int)
        curve = Curve(ends, failures, replications, eps, experiment.name, counts.overflow_count, fields["settings"])
        nonmonotone_range = find_nonmonotone_range(counts, spec.delta)
    if eps and target and target.kind is not TargetKind.GIVEN and spec.cosine is None:
        exact = _solve_exact_distribution(experiment, eps, spec.delta)
    return Result(
        **fields,
        n=n,
        n_stable=n_stable,
        interval=interval,
        counted=counted,
        fails_again=Interval(*nonmonotone_range) if nonmonotone_range else None,
        predicted=predicted,
        predicted_interval=predicted_interval,
        horizon=counts.schedule.max_n if counts else 0,
        rollouts=n and n * experiment.rollouts_per_draw,
        eps=eps,
        delta=spec.delta,
        exact=None if exact is None or exact == math.inf else int(exact),
        curve=curve,
    )


def decide_sample_size(
    problem: Problem, estimator: str | None, n: int, spec: AccuracySpec, options: RunOptions, previous: Result
) -> bool | None:
    """Test `n` against `spec` on new draws, with the target and settings of `previous`. Return None if undecided."""
    experiment, target = create_experiment(problem, estimator), previous.target
    assert target is not None
    if experiment.unset_parameter:
        experiment = experiment.with_scale(previous.settings[experiment.unset_parameter])
    with create_interruptible_executor(options.threads) as executor:
        criterion = preparation.build_failure_criterion(experiment, spec, target)
        sampler = experiment.build_samplers(executor, options.streams, previous.settings["max_draws"]).main

        def count_failures(trials: range) -> tuple[int, int]:
            streams = options.streams.derive_child("sequential").derive_child(str(trials.start))
            counts = count_failures_at_n(executor, sampler, criterion, n, len(trials), streams, f"test at n = {n}")
            return counts.all_failure_count[-1, -1], counts.any_failure_count[0, -1]

        max_trials = options.resolve_max_draws(experiment) // n
        return run_sequential_test(count_failures, spec.delta, options.compute_alpha(target) / 2, max_trials)


def compute_exact_sample_size(problem: Problem, estimator: str | None, eps: float, delta: float) -> float | None:
    """Return n* for `eps` and `delta` from a closed-form error distribution, or None. It is inf if no n suffices."""
    if not problem.exact_distributions:
        return None
    return _solve_exact_distribution(create_experiment(problem, estimator), eps, delta)


def _solve_exact_distribution(experiment: Experiment, eps: float, delta: float) -> float | None:
    solve = experiment.problem.exact_distributions
    return solve(experiment.name, experiment.settings, eps, delta) if solve and not experiment.unset_parameter else None
