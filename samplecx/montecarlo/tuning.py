"""Tuning of an estimator's *scale*, such as FD's step or PG's action noise, to minimize the predicted n*."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.montecarlo.bias import AnalyticMoments, iterate_bias_estimates
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.montecarlo.experiment import FLOAT64_EPSILON, Experiment
from samplecx.montecarlo.pilot import compute_pilot_size
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.means import estimate_mean
from samplecx.runtime.sampling import draw_rows
from samplecx.stats.linalg import compute_norm
from samplecx.stats.models import GaussianModel
from samplecx.stats.moments import RunningMoments

_TYPICAL_TRIAL_COUNT = 40
_MAX_COST_RATIO = 0.985  # the pattern search moves only if the cost falls to this fraction
_MIN_STRIDE = math.log(1.1)
_SUFFICIENT_N = 0.25  # a predicted n* this small ends the search
_MAX_LOG_SCALE = 650.0
_SIGNIFICANCE = 2.5  # standard errors
_MIN_PEAK_BIAS = 0.4  # as a fraction of the error tolerance; a lower local maximum does not limit the step
_MAX_SCANNED_BIAS = 2.0  # in the same unit
_GRID_SCALES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_PEAK_MARGIN = math.log(1.25)  # the trials locate a maximum of the bias only to about this factor
_MAX_HALVINGS = 8
_MAX_RESTARTS = 4
_MIN_DRAWS_PER_TRIAL = 16
_TIME_FRACTION = 0.3


@np.errstate(all="ignore")
def compute_min_perturbation(
    executor: ChunkExecutor, experiment: Experiment, eps: float, streams: Streams, max_draws: int
) -> float:
    """Return the scale below which rounding in theta, or in the returns that FD subtracts, is of the order of `eps`."""
    min_scale = 1000 * FLOAT64_EPSILON * experiment.max_abs_theta
    if (returns := experiment.build_return_sampler()) is None or max_draws < 1000:
        return min_scale
    magnitudes = np.abs(draw_rows(executor, returns, streams.derive_child("returns"), 32, "pilot")).max(axis=1)
    # Noise dithers the rounding error, so only the constant part of the returns limits a tuned step.
    tuned_on_axes = experiment.unset_parameter and experiment.settings.get("directions") == "coordinate"
    constant_part = magnitudes.mean() - 2 * magnitudes.std() if tuned_on_axes else np.median(magnitudes)
    rounding = 2 * FLOAT64_EPSILON * constant_part * math.sqrt(returns.dimension) / eps
    return max(min_scale, float(rounding)) if np.isfinite(rounding) else min_scale


@dataclass(frozen=True)
class _Trial:
    """The bias estimate and the pilot sample at one scale."""

    draw_sample: Callable[[], np.ndarray]  # cached
    offset: np.ndarray  # mean − target
    offset_error: float  # the standard error of `offset`
    bias: float  # in the criterion's error metric, which ignores length for a cosine
    bias_error: float
    variance: float = 0.0  # from the bias measurement, if that used the estimator's own draws
    moments: AnalyticMoments | None = None

    @property
    def is_biased(self) -> bool:
        return compute_norm(self.offset) > _SIGNIFICANCE * self.offset_error

    @property
    def min_bias(self) -> float:
        return max(0.0, self.bias - _SIGNIFICANCE * self.bias_error)

    @property
    def max_bias(self) -> float:
        return self.bias + _SIGNIFICANCE * self.bias_error


@dataclass
class ScaleTuner:
    """A search for the scale with the lowest cost. Its trials share random streams, so their costs are comparable.

    The cost is the predicted n*, and the bias is resolved relative to `criterion.eps`. With `n`, both refer instead
    to the error of a mean of n draws, and `criterion.eps` is only a unit.
    """

    executor: ChunkExecutor
    experiment: Experiment
    criterion: FailureCriterion
    streams: Streams
    max_draws: int
    min_scale: float
    n: int | None = None

    def __post_init__(self) -> None:
        assert self.experiment.estimator is not None
        self.estimator = self.experiment.estimator
        self.min_log_scale = math.log(max(self.min_scale, 1e-280))
        self.initial_scale = max(0.1 * max(1.0, self.experiment.max_abs_theta), self.min_scale)
        self.draws_per_trial = self.max_draws // 4 // _TYPICAL_TRIAL_COUNT
        self.draw_limit = self.executor.draw_count + self.max_draws // 4 - self.draws_per_trial
        self.trials: dict[float, _Trial | None] = {}  # by log scale; None if the scale could not be measured

    def _get_trial(self, log_scale: float, resolution: float = 30) -> _Trial | None:
        """Return the cached trial at `log_scale`, or run one to a bias standard error of tolerance / `resolution`."""
        key = round(log_scale, 9)
        if key not in self.trials and self.min_log_scale - 1e-9 <= log_scale < _MAX_LOG_SCALE:
            is_exhausted = self.executor.draw_count > self.draw_limit or self.executor.deadline.check_stage_timeout()
            self.trials[key] = None if is_exhausted else self._run_trial(math.exp(log_scale), resolution)
        return self.trials.get(key)

    def _run_trial(self, scale: float, resolution: float) -> _Trial | None:
        executor, streams, criterion = self.executor, self.streams.derive_child("tuning"), self.criterion
        if not self.experiment.can_resolve_scale(executor, scale):
            return None
        samplers = self.experiment.with_scale(scale).build_samplers(executor, streams, 5 * self.draws_per_trial)
        size = compute_pilot_size(samplers.main, 5 * self.draws_per_trial, 2048)
        draw_sample = cache(lambda: draw_rows(executor, samplers.main, streams, size, "tuning"))
        if samplers.compute_moments:
            moments = samplers.compute_moments(criterion.target)
            bias_size = moments.to_bias_estimate(criterion).size
            return _Trial(draw_sample, moments.bias, 0.0, bias_size, 0.0, moments=moments)
        sampler = samplers.select_bias_sampler(executor, streams, size, "tuning") or samplers.main
        first = estimate_mean(executor, sampler, streams, range(min(size, 256)), "tuning")
        default_limit = min(self.draws_per_trial // 2, compute_pilot_size(sampler, math.inf, 1 << 20))
        max_limit = 2 * self.draws_per_trial
        tolerance = criterion.eps
        if self.n:
            tolerance = 2 * math.sqrt(RunningMoments.from_columns(draw_sample().T).variance / self.n)
        initial_draw_count = executor.draw_count - first.draw_count
        for bias in iterate_bias_estimates(executor, sampler, criterion, streams, first, max_limit, 0.01):
            count = executor.draw_count - initial_draw_count
            precision = max(tolerance, bias.lower_bound) / (bias.standard_error or 1e-300)
            # Draws beyond the default limit are spent only if they can resolve the bias to an eighth of the tolerance.
            can_resolve = precision < 8 <= precision * math.sqrt(max_limit / count)
            if (self.n is None and bias.lower_bound >= tolerance) or precision >= resolution:
                break
            if 1.4 * count > default_limit and not can_resolve:
                break
        if not bias.standard_error < math.inf:
            return None
        offset_error = bias.standard_error / criterion.compute_error(bias.offset)[1]
        variance = offset_error * offset_error * count if sampler is samplers.main else 0.0
        return _Trial(draw_sample, bias.offset, offset_error, bias.size, bias.standard_error, variance)

    def _estimate_offset(self, log_scale: float, trial: _Trial) -> np.ndarray:
        """Return `trial.offset`, or if not significant, extrapolate it from the next larger scale with a bias."""
        if trial.is_biased:
            return trial.offset * math.sqrt(1 - (trial.offset_error / compute_norm(trial.offset)) ** 2)
        biased = {key: other for key, other in self.trials.items() if key > log_scale and other and other.is_biased}
        if not biased:
            return np.zeros_like(trial.offset)
        offset = biased[min(biased)].offset
        max_ratio = (compute_norm(trial.offset) + trial.offset_error) / compute_norm(offset)
        return offset * min(math.exp(self.estimator.bias_order * (log_scale - min(biased))), max_ratio)

    def _build_model(self, log_scale: float) -> GaussianModel | None:
        """Return the error model at `log_scale` in units of `criterion.eps`, or None if that scale is unusable."""
        criterion = self.criterion
        if (trial := self._get_trial(log_scale)) is None:
            return None
        if trial.moments and not criterion.metric.is_angular:
            return trial.moments.build_gaussian_model(trial.draw_sample(), criterion.target, criterion.eps)
        offset = self._estimate_offset(round(log_scale, 9), trial)
        error = criterion.compute_error(offset)[0]
        if self.n is None and not compute_norm(error) < criterion.eps:
            return None
        sample = trial.draw_sample()
        model = GaussianModel.from_sample(criterion.linearise_sample(sample, offset), criterion.eps, error)
        # The bias measurement has more draws than the sample, so it includes outliers that the sample lacks.
        sample_variance = RunningMoments.from_columns(sample.T).variance if trial.variance else 0.0
        if 0 < sample_variance < trial.variance:
            model = replace(model, variance=model.variance * trial.variance / sample_variance)
        return model

    def _get_nearby_trial(self, log_scale: float, max_ratio: float) -> _Trial | None:
        """Return a cached trial within a factor of `max_ratio` of `log_scale`, or run one at low resolution."""
        nearest = min(self.trials, key=lambda key: abs(key - log_scale))
        return self._get_trial(nearest if abs(nearest - log_scale) < math.log(max_ratio) else log_scale, resolution=12)

    def _measure_grid_scales(self, log_scale: float, max_bias: float) -> None:
        """Measure `_GRID_SCALES` above `log_scale` up to a bias of `max_bias`, as the cost can have several minima."""
        for larger in map(math.log, _GRID_SCALES):
            smaller = (trial for key, trial in self.trials.items() if trial and log_scale < key <= larger)
            if any(trial.min_bias > max_bias for trial in smaller):
                return
            if larger > log_scale:
                self._get_nearby_trial(larger, 1.1)

    def _measure_smaller_scales(self, log_scale: float, negligible_bias: float) -> None:
        """Run trials at successive halvings of `log_scale`, at least two, until the bias is ≤ `negligible_bias`."""
        for halving_count in range(1, _MAX_HALVINGS + 1):
            trial = self._get_nearby_trial(log_scale - halving_count * math.log(2), 1.45)
            if trial is None or (halving_count >= 2 and trial.min_bias <= negligible_bias):
                return

    def _find_bias_peak(self, negligible_bias: float) -> float:
        """Return the log scale of the first significant local maximum of the bias above `negligible_bias`, or inf."""
        peak: tuple[float, _Trial] | None = None
        smallest_bias = math.inf
        for key, trial in sorted((key, trial) for key, trial in self.trials.items() if trial):
            if peak and trial.max_bias < 0.8 * peak[1].min_bias:
                return peak[0]
            if trial.min_bias > max(negligible_bias, smallest_bias) and (not peak or trial.bias > peak[1].bias):
                peak = key, trial
            smallest_bias = min(smallest_bias, trial.max_bias)
        return math.inf

    def find_best_scale(self, delta: float) -> float | None:
        """Return the scale ≥ `min_scale` with the lowest cost, or None if `n` is None and every bias is at least eps.

        An FD step is limited to below the first local maximum of the bias. A larger step averages over several
        variations of J, so its agreement with the gradient holds only at this theta.
        """
        if self.draws_per_trial < _MIN_DRAWS_PER_TRIAL:
            return self.initial_scale
        criterion, sufficient_cost = self.criterion, _SUFFICIENT_N if self.n is None else 0.0
        max_log_scale = math.inf
        best = math.log(self.initial_scale)

        @cache
        def compute_cached_cost(log_scale: float, biased_trial_count: int) -> float:
            if not (model := self._build_model(log_scale)):
                return math.inf
            if self.n is None:
                return model.solve_sample_size(delta)
            return min(model.compute_error_quantile(self.n, delta), 1e150) ** 2

        def get_cost(log_scale: float) -> float:
            if log_scale > max_log_scale or not (trial := self._get_trial(log_scale)):
                return math.inf
            # An extrapolated bias changes when another trial shows a significant one.
            count = 0 if trial.is_biased else sum(bool(other and other.is_biased) for other in self.trials.values())
            return compute_cached_cost(log_scale, count)

        with self.executor.deadline.limit_stage_time(_TIME_FRACTION):
            for _ in range(_MAX_RESTARTS):
                if (local_best := _run_pattern_search(get_cost, best, self.min_log_scale, sufficient_cost)) is None:
                    return self._get_fallback_scale()
                if self.experiment.has_monotone_bias:
                    best = local_best
                    break
                tolerance = criterion.eps * (1.0 if self.n is None else math.sqrt(get_cost(local_best)))
                if get_cost(local_best) > sufficient_cost:
                    self._measure_grid_scales(local_best, _MAX_SCANNED_BIAS * tolerance)
                if self.estimator.perturbs_parameters:
                    target_error = criterion.eps * (criterion.tolerances[-1] - criterion.nominal_tolerance)
                    negligible_bias = _MIN_PEAK_BIAS * tolerance + 2 * target_error
                    self._measure_smaller_scales(local_best, negligible_bias)
                    max_log_scale = min(max_log_scale, self._find_bias_peak(negligible_bias) - _PEAK_MARGIN)
                best = min([min(local_best, max_log_scale), *self.trials], key=get_cost)
                if get_cost(best) >= _MAX_COST_RATIO * get_cost(local_best):
                    best = local_best
                    break
        return max(self.min_scale, float(f"{math.exp(best):.3g}"))

    def _get_fallback_scale(self) -> float | None:
        """Return `initial_scale`, for use when no cost is finite, or None if the smallest trial's bias is ≥ eps."""
        smallest = self.trials[min(self.trials)] if self.trials else None
        is_biased = smallest and smallest.is_biased and smallest.bias >= self.criterion.eps
        return None if is_biased and self.n is None else self.initial_scale


def _run_pattern_search(
    get_cost: Callable[[float], float], start: float, minimum: float, sufficient_cost: float
) -> float | None:
    """Descend from `start` until `get_cost` is finite, then search with a stride that doubles as the cost decreases."""
    best, stride = start, math.log(4)
    while get_cost(best) == math.inf:
        if best <= minimum:
            return None
        best = max(minimum, best - stride)
        stride = min(2 * stride, math.log(1e4))
    stride, sign = math.log(4), 1
    while stride >= _MIN_STRIDE and get_cost(best) > sufficient_cost:
        for direction in (sign, -sign):
            if get_cost(best + direction * stride) < _MAX_COST_RATIO * get_cost(best):
                best += direction * stride
                stride, sign = stride * (2 if direction == sign and stride > 1 else 1), direction
                break
        else:
            stride /= 2
    return best
