"""The variance, the bias and the planning model estimated from a pilot for one failure criterion."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from samplecx.montecarlo.bias import BiasEstimate, iterate_bias_estimates
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.montecarlo.pilot import MAX_SAMPLE_ELEMENTS, MIN_PILOT_SIZE, Pilot
from samplecx.runtime.means import estimate_mean
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import draw_rows
from samplecx.runtime.worker import RunCancelled
from samplecx.stats.extrapolation import Extrapolator, NoPredictionError
from samplecx.stats.linalg import compute_norm
from samplecx.stats.mean_bounds import bound_unsampled_shift
from samplecx.stats.models import GaussianModel

_BIAS_ALPHA_FRACTION = 0.02
_BIAS_TIME_FRACTION = 0.25
_MAX_TAIL_SAMPLE_SIZE = 100_000
_UNKNOWN_MODEL = GaussianModel(math.inf, 0.0, is_reliable=False)


@dataclass(frozen=True)
class PilotAnalysis:
    """The result of `analyze_pilot`. The defaults describe a pilot with no draws."""

    pilot: Pilot
    criterion: FailureCriterion
    variance: float | None = None
    missed_variance: float = 0.0  # a variance that is known analytically, and that the sample underestimates
    bias: BiasEstimate | None = None
    is_bias_unresolved: bool = False  # the sample mean is eps or more from the target, but rare draws may cancel that
    model: GaussianModel = _UNKNOWN_MODEL  # for planning only

    @property
    def is_unreachable(self) -> bool:
        return self.bias is not None and self.bias.lower_bound >= self.criterion.eps * self.criterion.tolerances[-1]

    @property
    def prediction_criterion(self) -> FailureCriterion:
        """The criterion for predictions. For an unbiased estimator it omits the margin for the target's position."""
        tolerances = (self.pilot.is_unbiased and self.criterion.unbiased_tolerances) or self.criterion.tolerances
        return replace(self.criterion, tolerances=tolerances)

    @property
    def prediction_assumption(self) -> str | None:
        """The zero-bias assumption that a prediction requires if the bias estimate is too imprecise, or None."""
        bias = self.bias
        if not bias or self.pilot.analytic_moments or not self.pilot.is_nominally_unbiased:
            return None
        if bias.lower_bound > 0 or bias.standard_error <= self.criterion.eps / 20:
            return None
        return f"that there is no bias, which was measured only to ± {bias.standard_error:.1g}"

    def compute_chebyshev_sample_size(self, delta: float) -> float:
        """Return the n beyond which Chebyshev's bound is at most `delta`, or 0 if the pilot omitted no variance."""
        analytic, criterion = self.pilot.analytic_moments, self.criterion
        if not (self.missed_variance and analytic and self.bias and self.bias.size < criterion.eps):
            return 0.0
        scale = 0.7 / criterion.compute_error(analytic.bias)[1] if criterion.metric.is_angular else 1
        margin = (criterion.eps - self.bias.size) * scale
        return self.missed_variance / delta / margin / margin if analytic.variance else math.inf

    def estimate_min_sample_size(self, delta: float) -> float:
        """Return an approximate lower bound on n* for `delta`. If `model` is unreliable, outliers are excluded."""
        model = self.model
        if self.criterion.metric.is_operator_norm:  # at least the Frobenius norm over √(row count)
            model = replace(model, variance=model.variance / math.sqrt(self.criterion.target.size), bias=0.0)
        if not (model.is_reliable or self.missed_variance):
            bulk_fraction = self.pilot.tail.bulk_fraction
            model = replace(model, variance=model.variance * bulk_fraction if bulk_fraction else 0.0)
        return max(1.0, model.solve_sample_size(delta)) if model.bias < 1 else 1.0

    def build_extrapolator(self) -> Extrapolator:
        """Return a model for extrapolation from the pilot's sample, or raise `NoPredictionError`."""
        pilot, criterion, bias = self.pilot, self.criterion, self.bias
        analytic = pilot.analytic_moments
        if criterion.metric.is_operator_norm:
            raise NoPredictionError("extrapolation does not support the operator norm")
        if self.variance is None and not self.missed_variance:
            raise NoPredictionError(f"max_draws is too small for a pilot: {pilot.max_draws:,} draws remain")
        if self.missed_variance or (analytic and analytic.estimate_unsampled_variance(pilot.moments, criterion.target)):
            size = pilot.moments.draw_count
            raise NoPredictionError(f"rare outliers: a pilot of {size:,} draws omits most of the variance")
        if pilot.tail.warning:
            raise NoPredictionError(pilot.tail.warning)
        if self.is_bias_unresolved:
            raise NoPredictionError("the sample mean is eps or more from the target, due to bias or unsampled draws")
        if not (pilot.is_unbiased or bias):
            cause = ", because the target's error is not below eps" if criterion.is_target_too_inaccurate else ""
            raise NoPredictionError(f"the bias could not be measured{cause}")
        offset, radius = np.zeros_like(criterion.target), 0.0
        if bias and not self.prediction_assumption:
            radius = 2 * bias.standard_error / criterion.compute_error(bias.offset)[1]
            if analytic or bias.lower_bound > 0:
                offset = bias.offset
            elif (error := bias.standard_error) > criterion.eps / 5:
                raise NoPredictionError(
                    f"the bias has standard error {error:.1g}, and may exceed eps={criterion.eps:g}"
                )
            elif not criterion.metric.is_angular:
                radius += compute_norm(bias.offset)
        exact_variance = analytic.variance if analytic and analytic.variance_is_exact else None
        return Extrapolator(pilot.sample, offset, radius, exact_variance, pilot.alpha / 2)


@np.errstate(all="ignore")
def analyze_pilot(pilot: Pilot, criterion: FailureCriterion) -> PilotAnalysis:
    """Return the analysis of `pilot` for `criterion`. A cancelled run uses the latest bias estimate."""
    if not len(pilot.sample):
        return PilotAnalysis(pilot, criterion)
    analysis = PilotAnalysis(pilot, criterion, pilot.moments.variance)
    if analytic := pilot.analytic_moments:
        missed_variance = analytic.estimate_unsampled_variance(pilot.moments, criterion.target)
        variance = analytic.variance if missed_variance or analytic.variance_is_exact else analysis.variance
        analysis = PilotAnalysis(pilot, criterion, variance, missed_variance, analytic.to_bias_estimate(criterion))
    elif pilot.bias_sampler is not None and not criterion.is_target_too_inaccurate:
        with suppress(RunCancelled), pilot.executor.deadline.limit_stage_time(_BIAS_TIME_FRACTION):
            for bias, is_unresolved in _measure_bias(pilot, pilot.bias_sampler, criterion):
                analysis = replace(analysis, bias=bias, is_bias_unresolved=is_unresolved)
                if analysis.is_unreachable and not is_unresolved:
                    break
    return replace(analysis, model=_fit_planning_model(analysis))


def _fit_planning_model(analysis: PilotAnalysis) -> GaussianModel:
    pilot, criterion, bias = analysis.pilot, analysis.criterion, analysis.bias
    is_biased = bias and (pilot.analytic_moments or bias.lower_bound > 0)
    offset = bias.offset if bias and is_biased else np.zeros_like(criterion.target)
    if pilot.analytic_moments and not criterion.metric.is_angular:
        model = pilot.analytic_moments.build_gaussian_model(pilot.sample, criterion.target, criterion.eps)
    else:
        sample = criterion.linearise_sample(pilot.sample, offset)
        model = GaussianModel.from_sample(sample, criterion.eps, criterion.compute_error(offset)[0])
    if analysis.missed_variance:
        return replace(model, variance=analysis.missed_variance / criterion.eps / criterion.eps, is_reliable=False)
    return replace(model, is_reliable=False) if criterion.metric.is_operator_norm or pilot.tail.warning else model


def _measure_bias(pilot: Pilot, sampler: Sampler, criterion: FailureCriterion) -> Iterator[tuple[BiasEstimate, bool]]:
    """Yield (bias, is_unresolved) on growing samples of `sampler`, with a heavy-tail correction, until convergence."""
    executor, streams = pilot.executor, pilot.streams.derive_child("moments")
    initial, tail_sample = pilot.moments, pilot.sample
    if sampler is not pilot.sampler:
        initial = estimate_mean(executor, sampler, streams, range(min(initial.draw_count, 4096)), "bias")
        tail_sample = tail_sample[:0]
    max_draws = pilot.max_draws // 20
    alpha = pilot.alpha * _BIAS_ALPHA_FRACTION
    threshold = criterion.eps * min(criterion.nominal_tolerance, 1.0)
    max_tail_size = int(np.clip(MAX_SAMPLE_ELEMENTS / sampler.dimension, 8 * MIN_PILOT_SIZE, _MAX_TAIL_SAMPLE_SIZE))
    for bias in iterate_bias_estimates(executor, sampler, criterion, streams, initial, max_draws, alpha):
        if bias.mean and bias.lower_bound >= threshold:
            if (row_count := min(bias.mean.draw_count, max_tail_size) - len(tail_sample)) > 0:
                tail_streams = pilot.streams.derive_child(f"tail {len(tail_sample)}")
                rows = draw_rows(executor, sampler, tail_streams, row_count, "bias", allow_timeout=True)
                tail_sample = np.concatenate([tail_sample, rows])
            outlier_size = pilot.estimate_outlier_size(bias.mean)
            shift = bound_unsampled_shift(bias.mean, tail_sample, alpha, -bias.vector, outlier_size)
            shift *= criterion.compute_error(bias.offset)[1]
            bias = replace(bias, lower_bound=max(0.0, bias.lower_bound - shift))
            if bias.lower_bound < threshold:
                yield replace(bias, standard_error=max(bias.standard_error, shift)), True
                if shift == math.inf and len(tail_sample) >= max_tail_size:
                    return
                continue
        yield bias, False
        is_precise = bias.standard_error <= (criterion.eps - (bias.size if bias.lower_bound > 0 else 0.0)) / 40
        # If one replication needs more than `max_draws` draws, nothing will be counted near n* either.
        min_error = initial.standard_error * math.sqrt(initial.draw_count / max_draws)
        is_insignificant = bias.size < 2 * bias.standard_error and bias.standard_error < 4 * min_error
        if is_precise or (is_insignificant and min_error > criterion.eps / 4) or not bias.standard_error:
            return
