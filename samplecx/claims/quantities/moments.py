"""The variance, second moment and bias of one draw, or of the mean of n draws."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from samplecx.claims.evidence import Evidence, EvidenceKind
from samplecx.claims.quantities import sampling
from samplecx.claims.quantities.context import Column, Measurement, MeasurementContext
from samplecx.claims.quantities.registry import TARGETS, register_quantity
from samplecx.claims.quantities.sampling import estimate_outlier_size, estimate_rounding_error
from samplecx.runtime.sampler import Sampler
from samplecx.stats.linalg import compute_norm
from samplecx.stats.mean_bounds import are_draws_constant, bound_distance
from samplecx.stats.moments import RunningMoments

_TAIL_SAMPLE_ELEMENTS, _MIN_TAIL_SAMPLE_SIZE = 2_000_000, 256


@np.errstate(all="ignore")
def _measure_mean_square(
    context: MeasurementContext, round_index: int, transform: Callable[[np.ndarray], np.ndarray]
) -> Measurement:
    """Return the expected squared norm of a row of `transform(draws)`."""
    block_squares, block_means = [], []
    for block in sampling.iterate_draws(context, context.sampler, "moments", round_index):
        rows = transform(block)
        block_squares.append(np.einsum("ij,ij->i", rows, rows))
        block_means.append(RunningMoments.from_columns(block.T))
    squares = np.concatenate(block_squares)
    mean: RunningMoments = reduce(add, block_means)
    rounding = estimate_rounding_error(context)
    outlier_size = estimate_outlier_size(context, mean)
    if are_draws_constant(mean, rounding) and not outlier_size and np.isfinite(squares).all():
        evidence = Evidence(EvidenceKind.SAMPLING, f"{mean.draw_count:,} equal draws")
        return Measurement.from_exact(float(squares.mean()), evidence, float(np.ptp(squares)) + rounding**2)
    outlier_range = 0.0, (math.sqrt(squares.min()) + outlier_size) ** 2
    column = Column.from_exact(squares)
    measured = sampling.measure_expectation(context, column, mean.draw_count, (0.0, math.inf), outlier_range)
    return replace(measured, low=measured.low - rounding**2)


def _measure_mean_distance(
    context: MeasurementContext, round_index: int, sampler: Sampler, point: np.ndarray, *, for_bias: bool = False
) -> Measurement:
    block_means, tail_blocks = [], list[np.ndarray]()
    for block in sampling.iterate_draws(context, sampler, "bias", round_index):
        block_means.append(RunningMoments.from_columns(block.T))
        if sum(map(len, tail_blocks)) < max(_MIN_TAIL_SAMPLE_SIZE, _TAIL_SAMPLE_ELEMENTS // block.shape[1]):
            tail_blocks.append(block)
    mean: RunningMoments = reduce(add, block_means)
    if mean.overflow_count:
        return Measurement.from_failure(f"{mean.overflow_count:,} of {mean.draw_count:,} draws overflowed")
    outlier_size = estimate_outlier_size(context, mean, for_bias=for_bias)
    bounds = bound_distance(mean, np.concatenate(tail_blocks), point, context.tail_alpha, outlier_size)
    return sampling.summarize_interval(context, bounds, compute_norm(mean.value - point), mean.draw_count, outlier_size)


def _compute_exact_variance(context: MeasurementContext) -> Measurement | None:
    if context.rows is None and context.moments and context.moments.variance_is_exact:
        error = estimate_rounding_error(context) ** 2
        return Measurement.from_exact(context.moments.variance or 0.0, Evidence(EvidenceKind.EXACT_RECURSION), error)
    if distribution := context.exact_distribution:
        return Measurement.from_exact(distribution.variance, Evidence(EvidenceKind.EXACT_DISTRIBUTION))
    return None


@register_quantity("variance", "variance", takes_batch_size=True)
def measure_variance(context: MeasurementContext, round_index: int) -> Measurement:
    """Return the trace of the covariance of the mean of `context.batch_size` draws."""
    rows = context.rows
    row_mean = None if rows is None else rows.mean(axis=0, dtype=float)

    def center_draws(block: np.ndarray) -> np.ndarray:
        if rows is not None:  # differences of row pairs would halve an array's sample size
            return (block - row_mean) * math.sqrt(len(rows) / (len(rows) - 1))
        pair_count = len(block) // 2
        return (block[:pair_count] - block[pair_count : 2 * pair_count]) / math.sqrt(2)

    measured = _compute_exact_variance(context) or _measure_mean_square(context, round_index, center_draws)
    n = context.batch_size
    return replace(measured, low=measured.low / n, estimate=measured.estimate / n, high=measured.high / n)


@register_quantity("second_moment", "second moment", takes_batch_size=True, against_values=TARGETS)
def measure_second_moment(context: MeasurementContext, round_index: int) -> Measurement:
    """Return E‖mean of n draws‖², which is ‖μ‖² + variance / n, for n = `context.batch_size`."""
    if variance := _compute_exact_variance(context):
        moments, distribution = context.moments, context.exact_distribution
        if (moments or not (distribution and distribution.bias)) and not context.target.error:
            mean_norm = compute_norm(context.target.value + (moments.bias if moments else 0))
            value = variance.estimate / context.batch_size + mean_norm**2
            return Measurement.from_exact(value, variance.evidence, estimate_rounding_error(context) ** 2)
    if context.batch_size == 1:
        return _measure_mean_square(context, round_index, lambda block: block)
    half_alpha = replace(context, alpha=context.alpha / 2)
    variance = measure_variance(half_alpha, round_index)
    origin = np.zeros(context.sampler.dimension if context.rows is None else context.rows.shape[1])
    norm = _measure_mean_distance(half_alpha, round_index, context.sampler, origin)
    if math.isnan(norm.estimate):
        return norm
    return replace(
        norm,
        low=max(0.0, norm.low) ** 2 + variance.low,
        estimate=norm.estimate * norm.estimate + variance.estimate,
        high=norm.high * norm.high + variance.high,
        unbounded_reason=norm.unbounded_reason or variance.unbounded_reason,
    )


@register_quantity("bias", "bias", takes_batch_size=True)
def measure_bias(context: MeasurementContext, round_index: int) -> Measurement:
    """Return the bias ‖μ − target‖, which is independent of n. It is measured even for an unbiased estimator."""
    has_independent_target = context.problem.estimator or getattr(context.problem, "truth", None) is not None
    if context.against == "mean" or not has_independent_target:
        evidence = Evidence(EvidenceKind.CALCULATION, "definition: the target is the draws' own mean")
        return Measurement.from_exact(0.0, evidence)
    target, moments = context.target, context.moments
    margin = target.error + 1e-12 * target.norm + estimate_rounding_error(context)
    if context.rows is None and moments and not moments.bias_error:
        return Measurement.from_exact(moments.bias_size, Evidence(EvidenceKind.EXACT_RECURSION), margin)
    sampler = context.samplers.bias_sampler or context.sampler
    measured = _measure_mean_distance(context, round_index, sampler, target.value, for_bias=True)
    measured = measured.with_assumptions(target.assumption if target.error else None)
    return replace(measured, low=max(0.0, measured.low - margin), high=measured.high + margin)
