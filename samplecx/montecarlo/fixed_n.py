"""Estimates at one sample size: a quantile of the error, and the failure probability."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from samplecx.montecarlo.counting import count_failures_at_n
from samplecx.montecarlo.final_errors import sample_final_errors
from samplecx.montecarlo.interval_method import Estimate
from samplecx.montecarlo.pilot import PILOT_OPERATIONS, Pilot
from samplecx.montecarlo.pilot_analysis import PilotAnalysis
from samplecx.stats.binomial import compute_clopper_pearson_interval, compute_min_replications, estimate_tail_quantile

_ALPHA_FRACTIONS = (0.8, 0.1, 0.1)  # by round
_MIN_REPLICATIONS = 200
_MIN_PLANNING_FAILURES = 20
_MAX_STORED_ERRORS = 5e6
_MAX_EXCESS_WIDTH = 1.5
_MIN_PLANNED_PROBABILITY = 1e-15


@dataclass(frozen=True, kw_only=True)
class FixedSizeEstimate(Estimate):
    """A confidence interval for an error quantile or a failure probability."""

    value: float | None = None
    low: float = 0.0
    high: float = math.inf
    failures: int = 0
    largest_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))  # descending; for a quantile only

    def summarize_tail(self) -> list[list[float]]:
        """Return [error, exceedance fraction] pairs for log-spaced ranks of `largest_errors`."""
        errors = self.largest_errors
        ranks = np.unique(np.geomspace(1, len(errors) + 1, 200).astype(int))[:-1].tolist()
        return [[float(errors[k - 1]), k / self.replications] for k in ranks if errors[k - 1] < math.inf]


def _compute_fallback_draw_limit(pilot: Pilot) -> float:
    return min(pilot.remaining_draws, 5 * PILOT_OPERATIONS / pilot.sampler.operations_per_draw)


def _plan_quantile_replications(delta: float, alpha: float, precision: float) -> float:
    """Return the replication count for `precision`, assuming a scalar Gaussian error, the light-tailed worst case."""
    z = -special.ndtri(delta / 2)
    slope = z * math.exp(-z * z / 2) * math.sqrt(2 / math.pi) / delta  # of log p against log eps
    required = 1.2 * (special.ndtri(alpha) / slope / precision) ** 2 * (1 - delta) / delta
    return float(max(required, 4 * compute_min_replications(delta, alpha), _MIN_REPLICATIONS))


def refine_quantile(analysis: PilotAnalysis, n: int, delta: float, precision: float) -> Iterator[FixedSizeEstimate]:
    """Yield order-statistic intervals for the error that the mean of `n` draws exceeds with probability `delta`."""
    pilot, criterion = analysis.pilot, analysis.criterion
    estimate, required = FixedSizeEstimate(), 0.0
    for index, fraction in enumerate(_ALPHA_FRACTIONS):
        alpha = pilot.alpha * fraction / 2
        required = max(required, _plan_quantile_replications(delta, alpha, precision))
        required = min(required, max(_MAX_STORED_ERRORS / delta, _MIN_REPLICATIONS))
        replications = min(required, pilot.remaining_draws // n)
        if replications < required:
            estimate = replace(estimate, required_draws=required * n)
        if index == 0 and pilot.exceeds_draw_limits(1.5 * compute_min_replications(delta, alpha) * n):
            estimate = replace(estimate, is_infeasible=True)
            pilot.enlarge_sample()
            replications = _compute_fallback_draw_limit(pilot) // n
        yield estimate
        if replications <= estimate.replications:
            return
        replications, streams = math.ceil(replications), pilot.streams.derive_child(f"errors {index}")
        stored_count = min(replications, int(replications * delta + 10 * math.sqrt(replications * delta) + 50))
        errors = sample_final_errors(pilot.executor, pilot.sampler, criterion, streams, n, replications, stored_count)
        if errors.replications <= estimate.replications:
            return
        low, value, high = estimate_tail_quantile(errors.largest, errors.replications, delta, alpha)
        log_width = math.log(high / low) if 0 < low < math.inf else math.inf
        excess_width = 0.0 if high == low else log_width / (2 * math.log1p(precision))
        is_complete = errors.replications == replications
        is_last = index == len(_ALPHA_FRACTIONS) - 1 and estimate.required_draws is None
        is_converged = is_complete and high < math.inf and (excess_width <= _MAX_EXCESS_WIDTH or is_last)
        estimate = replace(estimate, low=low, value=value, high=high, largest_errors=errors.largest)
        estimate = replace(estimate, replications=errors.replications, overflow_count=errors.overflow_count)
        yield replace(estimate, is_converged=is_converged)
        if is_converged or not is_complete or estimate.required_draws is not None or low == math.inf:
            return
        required *= min(1.5 * excess_width * excess_width, 16)


def refine_probability(analysis: PilotAnalysis, n: int, precision: float) -> Iterator[FixedSizeEstimate]:
    """Yield Clopper-Pearson intervals at `n` from growing preliminary runs and a final run, all independent."""
    pilot, criterion, estimate = analysis.pilot, analysis.criterion, FixedSizeEstimate()

    def update_estimate(max_size: float, stream_name: str, alpha: float) -> tuple[FixedSizeEstimate, bool]:
        """Count up to `max_size` replications and return (the estimate with more replications, is_complete)."""
        if (size := int(min(max_size, pilot.remaining_draws // n))) <= estimate.replications:
            return estimate, False
        executor, streams = pilot.executor, pilot.streams.derive_child(stream_name)
        counts = count_failures_at_n(executor, pilot.sampler, criterion, n, size, streams, "counting", partial=True)
        if (completed := int(counts.schedule.replications[0])) <= estimate.replications:
            return estimate, False
        failures = counts.any_failure_count[:, -1].tolist()
        low, high = compute_clopper_pearson_interval(failures[-1], failures[0], completed, alpha)
        middle = failures[len(failures) // 2]
        value = None if criterion.is_target_too_inaccurate else middle / completed
        updated = replace(estimate, low=low, value=value, high=high, failures=middle)
        return replace(updated, replications=completed, overflow_count=counts.overflow_count), completed == size

    model_rate = float(analysis.model.compute_failure_probability(np.array(float(n))))
    is_infeasible = pilot.exceeds_draw_limits(3 * n / max(model_rate if analysis.model.is_reliable else 1.0, 1e-300))
    max_draws = pilot.remaining_draws / 4
    if is_infeasible := is_infeasible or pilot.exceeds_draw_limits(30 * n):  # unless the counts contradict the model
        pilot.enlarge_sample()
        max_draws = _compute_fallback_draw_limit(pilot)
    replications, index = min(_MIN_REPLICATIONS, max_draws // n), 0
    preliminary_alpha, is_complete = pilot.alpha * (1 - _ALPHA_FRACTIONS[0]) / 2, True
    while is_complete and replications and estimate.failures < _MIN_PLANNING_FAILURES:
        index += 1
        estimate, is_complete = update_estimate(replications, f"rough {index}", preliminary_alpha / index / (index + 1))
        yield estimate
        replications = min(8 * replications, max_draws // n)
    is_infeasible &= estimate.failures < _MIN_PLANNING_FAILURES or pilot.exceeds_draw_limits(30 * n)
    counted = max(estimate.replications, 1)
    rate = estimate.failures / counted if estimate.failures else min(model_rate, 1 / counted)
    alpha = pilot.alpha * _ALPHA_FRACTIONS[0] / 2
    required = 1.1 * (special.ndtri(alpha) / precision) ** 2 * (1 - rate) / max(rate, 1e-290)
    required = max(required, 10 / precision, estimate.replications + 1)
    if required * n > pilot.remaining_draws and (estimate.failures or model_rate > _MIN_PLANNED_PROBABILITY):
        estimate = replace(estimate, required_draws=required * n)
    yield replace(estimate, is_infeasible=is_infeasible)
    if not (is_infeasible or criterion.is_target_too_inaccurate):
        estimate, is_complete = update_estimate(math.ceil(required), "final", alpha)
        yield replace(estimate, is_converged=is_complete and estimate.replications > required / 2)
