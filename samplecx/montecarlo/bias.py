"""Estimates of an estimator's bias, from its draws or from its analytic moments."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.means import estimate_mean, iterate_geometric_ranges
from samplecx.runtime.sampler import Sampler
from samplecx.stats.linalg import compute_norm
from samplecx.stats.models import GaussianModel
from samplecx.stats.moments import RunningMoments

_MIN_DRAWS_FOR_BOUND = 30


@dataclass(frozen=True)
class BiasEstimate:
    vector: np.ndarray
    standard_error: float
    lower_bound: float  # a lower confidence bound on the norm
    size: float
    offset: np.ndarray  # mean − target; `vector` differs from it if only the direction counts
    mean: RunningMoments | None = None  # the moments of the draws that it was measured on; None if it is analytic


@dataclass(frozen=True)
class AnalyticMoments:
    """Analytically computed moments, which include the contribution of draws too rare for the pilot to sample."""

    bias: np.ndarray
    bias_size: float  # in the criterion's norm
    bias_error: float = 0.0  # a standard error; 0 if the bias is exact
    variance: float | None = None
    variance_is_exact: bool = False

    @np.errstate(all="ignore")
    def estimate_unsampled_variance(self, moments: RunningMoments, target: np.ndarray) -> float:
        """Return an approximate lower bound on the variance if `moments` significantly underestimates it, else 0."""
        mean_norm = compute_norm(moments.value)
        gap = max(compute_norm(moments.value - target - self.bias) - 5 * self.bias_error - 1e-9 * mean_norm, 0.0)
        # Draws that move the mean by `gap`, and are too rare to be in the sample, must be large.
        min_variance = max(self.variance or 0.0, gap * gap * moments.finite_count / 10)
        return min_variance if min_variance > 4 * moments.variance + 1e-12 * mean_norm * mean_norm else 0.0

    def to_bias_estimate(self, criterion: FailureCriterion) -> BiasEstimate:
        error, gain = criterion.compute_error(self.bias)
        size = compute_norm(error) if criterion.metric.is_angular else self.bias_size
        return BiasEstimate(error, self.bias_error * gain, 0.0 if self.bias_error else size, size, self.bias)

    def build_gaussian_model(self, sample: np.ndarray, target: np.ndarray, eps: float) -> GaussianModel:
        """Return a `GaussianModel` of `sample` about `target`, in units of `eps`, corrected by the analytic moments."""
        model = GaussianModel.from_sample(sample, eps, self.bias)
        if missed_variance := self.estimate_unsampled_variance(RunningMoments.from_columns(sample.T), target):
            return GaussianModel(missed_variance / eps / eps, model.bias, is_reliable=False)
        return replace(model, variance=(self.variance or 0.0) / eps / eps) if self.variance_is_exact else model


def iterate_bias_estimates(
    executor: ChunkExecutor,
    sampler: Sampler,
    criterion: FailureCriterion,
    streams: Streams,
    moments: RunningMoments,
    max_draws: int,
    alpha: float,
) -> Iterator[BiasEstimate]:
    """Yield bias estimates on up to `max_draws` draws of `sampler`, extending `moments`, the first draws of `streams`.

    The lower bounds use Student's t. They hold simultaneously with probability 1 − `alpha` if the draws are
    light-tailed; `bound_unsampled_shift` computes the correction for heavy tails.
    """
    for index, index_range in enumerate(iterate_geometric_ranges(moments.draw_count, max_draws), 1):
        if index_range.start:
            if executor.deadline.check_stage_timeout():
                return
            moments += estimate_mean(executor, sampler, streams, index_range, "bias")
        error, gain = criterion.compute_error(offset := moments.value - criterion.target)
        radius = gain * moments.compute_confidence_radius(alpha / (index * (index + 1)))
        if criterion.metric.is_angular:  # a ball around the mean spans this chord, or every direction
            radius = 1.05 * radius if radius < compute_norm(criterion.target) / 2 else math.inf
        bound = compute_norm(error) - radius
        lower_bound = bound if bound > 0 and moments.finite_count >= _MIN_DRAWS_FOR_BOUND else 0.0
        yield BiasEstimate(error, gain * moments.standard_error, lower_bound, compute_norm(error), offset, moments)
        if not moments.standard_error < math.inf:
            return
