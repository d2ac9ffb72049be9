"""The search for n* by counting failures in independent replications, with Clopper-Pearson intervals."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.montecarlo import planning
from samplecx.montecarlo.counting import FailureCounts, ReplicationSchedule, compute_bin_ends, count_failures
from samplecx.montecarlo.interval_method import IntervalMethod, SampleSizeEstimate
from samplecx.montecarlo.intervals import SampleSizeInterval, compute_failure_rates, compute_sample_size_interval
from samplecx.montecarlo.pilot import PILOT_OPERATIONS
from samplecx.montecarlo.pilot_analysis import PilotAnalysis
from samplecx.montecarlo.planning import MAX_EXCESS_WIDTH, MIN_HORIZON, RoundPlanner, compute_outlier_horizon
from samplecx.stats.binomial import compute_min_replications

_MODEL_CHECK_ALPHA = 1e-4
_MODEL_CHECK_DRAW_FRACTION = 0.15
_MIN_PILOT_HORIZON = 16
_MIN_REPLICATIONS, _LOWER_BOUND_REPLICATIONS, _DEFAULT_REPLICATIONS = 4, 32, 200
_MAX_ROUNDS = 5
_MAX_EXCESS_WIDTH_AT_DRAW_LIMIT = 1.3
type _Estimates = dict[RoundPlanner, SampleSizeEstimate]


class ClopperPearsonMethod(IntervalMethod):
    """An interval method, exact for any distribution, that adds rounds while an interval is unbounded or too wide."""

    def refine_intervals(
        self, analyses: Sequence[PilotAnalysis], deltas: Sequence[float], precision: float
    ) -> Iterator[Sequence[SampleSizeEstimate]]:
        """Search jointly for the `analyses` within the draw limit, then divide the remaining draws among the others."""
        pilot = analyses[0].pilot
        planners = [RoundPlanner(analysis, delta, precision) for analysis, delta in zip(analyses, deltas, strict=True)]
        by_cost = sorted(planners, key=lambda planner: planner.cost)
        feasible = [planner for planner in by_cost if planner.cost <= pilot.remaining_draws / 2]
        groups = [group for group in (feasible, *([planner] for planner in by_cost[len(feasible) :])) if group]
        estimates = dict.fromkeys(planners, SampleSizeEstimate())
        for index, group in enumerate(groups):
            if group is not feasible:
                later_count = len(groups) - index - 1
                group[0].reserved_draws = pilot.remaining_draws * later_count // (later_count + 1)
            streams = pilot.streams.derive_child(f"group {index}") if index else pilot.streams
            for updates in _search_planner_group(group, streams):
                estimates |= updates
                yield list(estimates.values())


def _search_planner_group(planners: Sequence[RoundPlanner], streams: Streams) -> Iterator[_Estimates]:
    """Yield the estimates after each step. `planners` have separate schedules and alphas, but share their draws."""
    pilot, estimates = planners[0].pilot, dict.fromkeys(planners, SampleSizeEstimate())
    for planner in planners:
        for estimate in _iterate_pilot_estimates(planner):
            estimates[planner] = estimate
            yield estimates
    for round_index in range(_MAX_ROUNDS):
        schedules = {}
        for planner in planners:  # plan
            schedule, estimates[planner] = planner.plan_round(round_index, estimates[planner])
            if schedule is not None:
                schedules[planner] = schedule
        yield estimates
        if not (planners := list(schedules)):
            return
        all_counts = list(_count_failures_jointly(schedules, streams.derive_child(f"round {round_index}")))  # count
        is_cancelled = pilot.executor.cancellation.is_cancelled
        for planner, counts in zip(planners, all_counts, strict=True):  # interval
            estimate = estimates[planner]
            if counts.schedule.replications[0] < schedules[planner].replications[0] and not is_cancelled:
                estimate = replace(estimate, required_draws=sum(schedule.draw_count for schedule in schedules.values()))
            estimates[planner] = _update_estimate(planner, round_index, estimate, counts, is_cancelled)
        yield estimates


def _iterate_pilot_estimates(planner: RoundPlanner) -> Iterator[SampleSizeEstimate]:
    """Yield the estimates of `planner` that precede the first round. The last is final if no n can be certified."""
    pilot, model = planner.pilot, planner.analysis.model
    is_predictive = model.is_reliable and model.bias < 1 and planner.min_n < math.inf
    estimate = SampleSizeEstimate(expected_n=planner.min_n if is_predictive else None)
    short_count_draws = _DEFAULT_REPLICATIONS * MIN_HORIZON
    if planner.analysis.is_unreachable:
        yield _compute_lower_bound(planner, estimate, MIN_HORIZON, short_count_draws)
        return
    min_draws = 3 * planner.min_n * compute_min_replications(planner.delta, planner.compute_alpha(0))
    if min_draws <= planner.remaining_draws and not planner.criterion.is_target_too_inaccurate:
        yield from _verify_planner_model(planner, estimate)
        return
    estimate = replace(
        estimate, required_draws=planner.expected_draws, is_infeasible=pilot.exceeds_draw_limits(min_draws)
    )
    yield estimate
    if model.is_reliable:
        pilot.enlarge_sample()
    pilot_draws = max(
        PILOT_OPERATIONS / pilot.sampler.operations_per_draw, _MIN_PILOT_HORIZON * _LOWER_BOUND_REPLICATIONS
    )
    if planner.criterion.is_target_too_inaccurate:
        yield _compute_lower_bound(planner, estimate, MIN_HORIZON, min(pilot_draws, short_count_draws))
    else:
        max_draws = pilot_draws if estimate.is_infeasible else math.inf
        yield _compute_lower_bound(planner, estimate, planner.min_n, max_draws)


def _run_failure_count(
    planner: RoundPlanner, estimate: SampleSizeEstimate, horizon: int, size: int
) -> SampleSizeEstimate:
    """Count `size` replications up to `horizon`. Every call reuses the same draws, so the lower bound is one test."""
    pilot, criterion, is_first = planner.pilot, planner.criterion, estimate.counts is None
    streams = pilot.streams.derive_child("pilot")
    schedule = ReplicationSchedule.create_uniform_schedule(compute_bin_ends(horizon), size)
    counts = count_failures(pilot.executor, pilot.sampler, criterion, schedule, streams, "pilot", partial=is_first)
    interval = compute_sample_size_interval(counts, planner.delta, pilot.alpha * planning.PILOT_ALPHA_FRACTION)
    return estimate.with_counts(counts, replace(interval, high=None))


def _compute_lower_bound(
    planner: RoundPlanner, estimate: SampleSizeEstimate, max_n: float, max_draws: float
) -> SampleSizeEstimate:
    """Return `estimate` with a lower bound on n*, from at most `max_draws` draws for n up to `max_n`."""
    max_draws = min(max_draws, planner.remaining_draws)
    horizon = max(_MIN_PILOT_HORIZON, min(max_n, max_draws // _LOWER_BOUND_REPLICATIONS))
    replications = int(min(max_draws // int(horizon), max(_DEFAULT_REPLICATIONS, 100 / planner.delta)))
    if replications < _MIN_REPLICATIONS:
        return estimate
    estimate = _run_failure_count(planner, estimate, int(horizon), replications)
    # Few replications or an imprecise target give no point estimate, but a small n may pass despite a bias.
    n = estimate.interval.n if planner.analysis.is_unreachable and replications * planner.delta >= 5 else None
    return replace(estimate, interval=SampleSizeInterval(estimate.interval.low, n=n))


def _verify_planner_model(planner: RoundPlanner, estimate: SampleSizeEstimate) -> Iterator[SampleSizeEstimate]:
    """Double the horizon until the counts confirm `estimate.expected_n`, or suffice to fit a power law instead."""
    delta, max_draws = planner.delta, int(_MODEL_CHECK_DRAW_FRACTION * planner.remaining_draws)
    replications = int(min(max(_DEFAULT_REPLICATIONS, 10 / delta), max_draws // _MIN_PILOT_HORIZON))
    if replications < _MIN_REPLICATIONS:
        return
    horizon = int(max(_MIN_PILOT_HORIZON, min(2 * (estimate.expected_n or 0), max_draws // replications)))
    while True:
        estimate = _run_failure_count(planner, estimate, horizon, replications)
        counts = estimate.counts
        assert counts is not None
        if estimate.expected_n is not None:
            wide_interval = compute_sample_size_interval(counts, delta, _MODEL_CHECK_ALPHA)
            if not wide_interval.low - 1 <= estimate.expected_n <= (wide_interval.high or math.inf):
                estimate = replace(estimate, expected_n=None)
        yield estimate
        max_draws -= counts.schedule.draw_count
        is_fittable = compute_failure_rates(counts)[-1] <= delta / 4 or 2 * counts.schedule.draw_count > max_draws
        if estimate.expected_n is not None or is_fittable or planner.has_excess_overflows(counts):
            return
        horizon *= 2


def _count_failures_jointly(
    schedules: dict[RoundPlanner, ReplicationSchedule], streams: Streams
) -> Iterator[FailureCounts]:
    """Yield the counts for each of `schedules` from one shared pass. Criteria differ only in eps and tolerances."""
    first = next(iter(schedules))
    pilot, unit = first.pilot, first.criterion.eps
    scaled_tolerances = [np.array(x.criterion.tolerances) * (x.criterion.eps / unit) for x in schedules]
    all_tolerances = np.unique(np.concatenate(scaled_tolerances))
    criterion = replace(first.criterion, tolerances=tuple(all_tolerances.tolist()))
    ends = np.unique(np.concatenate([schedule.bin_ends for schedule in schedules.values()]))
    replications = [np.r_[x.replications, 0][np.searchsorted(x.bin_ends, ends)] for x in schedules.values()]
    union = planning.limit_schedule(ReplicationSchedule(ends, np.max(replications, axis=0)), first.remaining_draws)
    joint = count_failures(pilot.executor, pilot.sampler, criterion, union, streams, "counting", partial=True)
    for (planner, schedule), tolerances in zip(schedules.items(), scaled_tolerances, strict=True):
        rows, bins = np.searchsorted(all_tolerances, tolerances), slice(np.searchsorted(ends, schedule.max_n) + 1)
        completed = ReplicationSchedule(ends[bins], joint.schedule.replications[bins])
        any_count, all_count = joint.any_failure_count[rows, bins], joint.all_failure_count[rows, bins]
        peaks = joint.peaks * (unit / planner.criterion.eps)
        yield FailureCounts(completed, any_count, all_count, peaks, joint.overflow_count)


def _update_estimate(
    planner: RoundPlanner, round_index: int, previous: SampleSizeEstimate, counts: FailureCounts, is_cancelled: bool
) -> SampleSizeEstimate:
    """Combine the interval from `counts` with `previous`. The lower bounds of all rounds hold simultaneously."""
    interval = compute_sample_size_interval(counts, planner.delta, planner.compute_alpha(round_index))
    low = max(previous.interval.low, interval.low)
    previous = replace(previous, is_converged=False)
    if interval.high is not None and previous.interval.low > interval.high:
        return replace(previous.with_counts(counts, SampleSizeInterval()), is_inconsistent=True)
    if is_cancelled and _is_less_informative(counts, previous):
        return replace(previous, interval=previous.interval.with_lower_bound(min(low, previous.interval.high or low)))
    estimate = previous.with_counts(counts, interval.with_lower_bound(low))
    if compute_outlier_horizon(counts.peaks, counts.schedule.draw_count, counts.schedule.max_n, planner.delta):
        estimate = replace(estimate, has_outliers_beyond_horizon=True)
    if is_cancelled or estimate.has_outliers_beyond_horizon:
        return estimate
    excess_width = planner.compute_excess_width(estimate.interval)
    if estimate.required_draws is not None:
        return replace(estimate, is_converged=excess_width <= _MAX_EXCESS_WIDTH_AT_DRAW_LIMIT)
    if round_index == _MAX_ROUNDS - 1 and not planner.has_excess_overflows(counts):
        return replace(estimate, is_converged=interval.high is not None)
    return replace(estimate, is_converged=excess_width <= MAX_EXCESS_WIDTH)


def _is_less_informative(counts: FailureCounts, previous: SampleSizeEstimate) -> bool:
    """Return True if the cancelled `counts` has a smaller schedule than `previous`. Outcomes would bias the choice."""
    if previous.counts is None or counts.schedule.max_n > 2 * previous.counts.schedule.max_n:
        return False
    return bool(counts.schedule.replications[0] < previous.replications / (1 if previous.interval.high else 4))
