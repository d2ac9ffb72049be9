"""Replication schedules: the number of replications at each n, which is fixed before sampling begins."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from samplecx.montecarlo.counting import FailureCounts, ReplicationSchedule, compute_bin_ends, select_largest_values
from samplecx.montecarlo.interval_method import SampleSizeEstimate
from samplecx.montecarlo.intervals import SampleSizeInterval, compute_failure_rates, find_n_after_last_bin
from samplecx.montecarlo.pilot_analysis import PilotAnalysis
from samplecx.stats.binomial import compute_min_replications, is_significantly_above, is_significantly_below
from samplecx.stats.models import FailureModel, PowerLawModel
from samplecx.stats.optimize import bisect_integer

MIN_HORIZON = 64
PILOT_ALPHA_FRACTION = 0.04
MAX_EXCESS_WIDTH = 2  # an interval converges at up to this multiple of the requested width
_FIRST_ROUND_ALPHA_FRACTION = 0.8  # each later round gets half of what remains
_DRAWS_PER_REPLICATION = 1.4  # of a tapered schedule, as a multiple of n*
_MAX_PLANNED_BIAS = 0.9  # as a fraction of eps
_REPLICATION_CANDIDATES = np.ceil(100 * 1.05 ** np.arange(700))
_LOCAL_SLOPE_RANGE, _MAX_SLOPE = (0.5, 2.3), 15.0


def fit_power_law(counts: FailureCounts, delta: float) -> PowerLawModel:
    """Fit a power law to the failure rates of `counts` at their last crossing of `delta`, for non-Gaussian draws."""
    rates = compute_failure_rates(counts)
    if (last := find_n_after_last_bin(counts, rates > delta)) is None:
        return PowerLawModel(counts.schedule.max_n, float(rates[-1]), 1.0)
    earlier = find_n_after_last_bin(counts, rates > min(2 * delta, (1 + delta) / 2))
    slope = math.log(2) / math.log(last / earlier) if earlier and earlier < last else math.inf
    # The local slope is noisy, but in high dimensions the overall slope from a rate of 1/2 clearly exceeds its cap.
    half = find_n_after_last_bin(counts, rates > 0.5)
    overall = math.log(0.5 / delta) / math.log((last + 1) / half) if half and half <= last and delta < 0.25 else 0.0
    return PowerLawModel(last - 0.5, delta, max(float(np.clip(slope, *_LOCAL_SLOPE_RANGE)), min(overall, _MAX_SLOPE)))


def compute_required_replications(model: FailureModel, delta: float, alpha: float, precision: float) -> float:
    """Return the minimum replication count at which `model` predicts both bounds within `precision` of its n*."""
    n = min(model.solve_sample_size(delta), 1e300)
    low, high = math.floor(n / (1 + precision)), max(1, math.ceil(n * (1 + precision)))
    rate_at_low, rate_at_high = model.compute_failure_probability(np.array([max(low, 1), high], float))
    candidates = _REPLICATION_CANDIDATES
    is_sufficient = is_significantly_below(candidates * rate_at_high, candidates, delta, alpha)
    if low >= 1:
        is_sufficient &= is_significantly_above(candidates * rate_at_low, candidates, delta, alpha)
    return float(candidates[is_sufficient.argmax() if is_sufficient.any() else -1])


def limit_schedule(schedule: ReplicationSchedule, max_draws: int) -> ReplicationSchedule:
    """Return `schedule` with its replications capped so that it costs at most `max_draws`."""

    def cap_replications(cap: int) -> ReplicationSchedule:
        return ReplicationSchedule(schedule.bin_ends, np.minimum(schedule.replications, cap))

    if schedule.draw_count <= max_draws:
        return schedule
    max_cap = int(schedule.replications[0])
    min_excessive_cap = bisect_integer(lambda cap: cap_replications(cap).draw_count > max_draws, 0, max_cap)
    return cap_replications(max(0, min_excessive_cap - 1))


def compute_outlier_horizon(peaks: np.ndarray, draw_count: int, horizon: float, delta: float) -> float:
    """Return the n up to which outliers may cause failures beyond `horizon`, or 0. `peaks` are in units of eps."""
    frequency = np.arange(1, len(peaks) + 1) / draw_count
    return 2 * float(peaks[0]) if ((peaks > horizon) & (peaks * frequency >= delta / 4)).any() else 0.0


@dataclass(eq=False)
class RoundPlanner:
    """A planner of counting rounds for one criterion and `delta`. Its horizon and replication count never decrease."""

    analysis: PilotAnalysis
    delta: float
    precision: float
    reserved_draws: int = 0  # for the searches that run later on the same pilot

    @np.errstate(all="ignore")
    def __post_init__(self) -> None:
        self.pilot, self.criterion = self.analysis.pilot, self.analysis.criterion
        tolerances, model = self.criterion.tolerances, self.analysis.model
        # Counting far more precisely than the target is known would not narrow the interval.
        self._log_target_width = math.log(min(tolerances[-1] / max(tolerances[0], 1e-9), 100.0))
        self.precision = max(self.precision, min(self._log_target_width / 2, 0.25))
        self.min_n = float(self.analysis.estimate_min_sample_size(self.delta))
        replications = self._compute_replications(replace(model, bias=min(model.bias, _MAX_PLANNED_BIAS)), 0)
        self.expected_draws = _DRAWS_PER_REPLICATION * self.min_n * replications
        self.cost = 0.0 if self.analysis.is_unreachable else self.expected_draws
        errors = np.linalg.norm((self.pilot.sample - self.criterion.target) / self.criterion.eps, axis=1)
        self._pilot_peaks = [(select_largest_values(errors), len(errors))]
        self._horizon, self._replications = float(MIN_HORIZON), 0.0

    @property
    def remaining_draws(self) -> int:
        return self.pilot.remaining_draws - self.reserved_draws

    def compute_alpha(self, round_index: int) -> float:
        """Return the error probability of each bound of the interval from round `round_index`."""
        later_fraction = (1 - _FIRST_ROUND_ALPHA_FRACTION - PILOT_ALPHA_FRACTION) / 2**round_index
        return self.pilot.alpha * (later_fraction if round_index else _FIRST_ROUND_ALPHA_FRACTION) / 2

    def has_excess_overflows(self, counts: FailureCounts) -> bool:
        """Return True if `counts.overflow_count` rules out every n, since an overflow fails at all later n."""
        return bool(counts.overflow_count > max(10, 2 * self.delta * counts.schedule.replications[0]))

    def compute_excess_width(self, interval: SampleSizeInterval) -> float:
        """Return the log width of `interval` over the requested one, net of rounding, n_stable/n* and target error."""
        if interval.high is None or interval.n is None or interval.n_stable is None:
            return math.inf
        log_width = math.log(max(1, (interval.high - 1) / interval.n_stable) * max(1, interval.n / (interval.low + 1)))
        return (log_width - 2 * self._log_target_width) / (2 * math.log1p(self.precision))

    def plan_round(
        self, round_index: int, estimate: SampleSizeEstimate
    ) -> tuple[ReplicationSchedule | None, SampleSizeEstimate]:
        """Return round `round_index`'s schedule (None if finished), and `estimate` with any draw or horizon deficit."""
        if (model := self._select_model(round_index, estimate)) is None:
            return None, estimate
        alpha, n = self.compute_alpha(round_index), model.solve_sample_size(self.delta)
        # Passing is shown at eps minus the target's error, which multiplies the sample size by this factor.
        inflation = min(1 / self.criterion.tolerances[0] ** 2, 100.0)
        self._horizon = max(self._horizon, 2 * n * inflation)
        self._replications = max(self._replications, self._compute_replications(model, round_index))
        horizons = [compute_outlier_horizon(*peaks, self._horizon, self.delta) for peaks in self._pilot_peaks]
        outlier_horizon = max(*horizons, self.analysis.compute_chebyshev_sample_size(self.delta))
        required_horizon = max(self._horizon, outlier_horizon)
        min_replications = compute_min_replications(self.delta, alpha)
        horizon = math.ceil(min(required_horizon, self.remaining_draws / (2 * min_replications)))
        estimate = replace(estimate, has_outliers_beyond_horizon=horizon < outlier_horizon)
        if horizon <= max(1, estimate.interval.low - 1, n):
            required = max(_DRAWS_PER_REPLICATION * n * self._replications, 2 * min_replications * self._horizon)
            return None, replace(estimate, required_draws=required)
        schedule = self._build_schedule(model, inflation, alpha, horizon)
        if schedule.draw_count > self.remaining_draws or horizon < required_horizon:
            estimate = replace(estimate, required_draws=schedule.draw_count * required_horizon / horizon)
        return limit_schedule(schedule, self.remaining_draws), estimate

    def _compute_replications(self, model: FailureModel, round_index: int) -> float:
        return compute_required_replications(model, self.delta, self.compute_alpha(round_index), self.precision)

    def _select_model(self, round_index: int, estimate: SampleSizeEstimate) -> FailureModel | None:
        """Return the model for round `round_index` (None if finished), and increase the horizon and replications."""
        counts = estimate.counts
        is_finished = self.analysis.is_unreachable or estimate.is_inconsistent or estimate.required_draws is not None
        if counts is None or is_finished or self.has_excess_overflows(counts):
            return None
        if round_index == 0:
            self._pilot_peaks.append((counts.peaks, counts.schedule.draw_count))
            return fit_power_law(counts, self.delta) if estimate.expected_n is None else self.analysis.model
        if estimate.is_converged:
            if (replications := self._compute_nonmonotone_replications(estimate.interval, counts)) is None:
                return None
            self._replications = replications
        horizon, draw_count = counts.schedule.max_n, counts.schedule.draw_count
        self._horizon = max(horizon, compute_outlier_horizon(counts.peaks, draw_count, horizon, self.delta))
        if estimate.interval.high is None:
            self._horizon = max(self._horizon, 2 * horizon)
        elif round_index > 1 and self.compute_excess_width(estimate.interval) > MAX_EXCESS_WIDTH:
            self._replications *= 2
        return fit_power_law(counts, self.delta)

    def _compute_nonmonotone_replications(self, interval: SampleSizeInterval, counts: FailureCounts) -> float | None:
        """Return the replication count needed to locate `interval.n_stable` ≫ n*, or None if `counts` suffices."""
        if not (interval.n and interval.n_stable and interval.n_stable > 2 * interval.n + 10):
            return None
        counted = counts.schedule.replications[np.searchsorted(counts.schedule.bin_ends, interval.n_stable - 1)]
        required = min(2 / self.delta / self.precision**2, self.remaining_draws / (5 * counts.schedule.max_n))
        return None if counted > required / 2 or self._replications >= required else required

    @np.errstate(divide="ignore", over="ignore")
    def _build_schedule(self, model: FailureModel, inflation: float, alpha: float, horizon: int) -> ReplicationSchedule:
        """Return a schedule up to `horizon` with the fewest replications expected to certify each n > n* at `alpha`."""
        ends, delta = compute_bin_ends(horizon), self.delta
        rate = np.minimum(model.compute_failure_probability(ends / 1.1 / inflation), delta)
        margin = -special.ndtri(alpha) * math.sqrt(delta * (1 - delta)) + 4.5 * np.sqrt(rate * (1 - rate))
        required = np.minimum(self._replications, np.maximum((margin / (delta - rate)) ** 2, 10 / delta))
        non_increasing = np.maximum.accumulate(required[::-1])[::-1]
        return ReplicationSchedule(ends, np.ceil(non_increasing.clip(max=1e18)).astype(np.int64))
