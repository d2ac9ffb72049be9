"""Sampling of the draws for a measured expectation, and its confidence bounds."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samplecx.claims.evidence import Evidence, EvidenceKind
from samplecx.claims.quantities.context import RELATIVE_ROUNDING, Column, Measurement, MeasurementContext
from samplecx.claims.quantities.trajectories import get_system
from samplecx.problems.control import outliers
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import draw_rows
from samplecx.stats.linalg import compute_norm
from samplecx.stats.mean_bounds import compute_mean_lower_bound
from samplecx.stats.moments import RunningMoments

type Bounds = tuple[float, float]
_MIN_SAMPLE_SIZE, _SCREENING_SAMPLE_SIZE, _FIRST_SAMPLE_SIZE, _SAMPLE_GROWTH = 64, 100_000, 500_000, 5
_BLOCK_ELEMENTS, _MIN_BLOCK_ROWS = 2_000_000, 64
TAIL_ASSUMPTION = "the tails continue as sampled"
_HEAVY_TAIL = "the sample's tail is too heavy, or the sample too small, to bound its expectation on that side"
_RARE_DRAWS = "the sample varies less than expected, so the draws that dominate may be too rare to occur in it"


def choose_sample_size(context: MeasurementContext, round_index: int, operations_per_draw: float) -> int:
    max_size = _SCREENING_SAMPLE_SIZE if context.is_screening else _FIRST_SAMPLE_SIZE * _SAMPLE_GROWTH**round_index
    return max(_MIN_SAMPLE_SIZE, min(max_size, context.compute_max_count(round_index, operations_per_draw)))


def iterate_draws(context: MeasurementContext, sampler: Sampler, stage: str, round_index: int) -> Iterator[np.ndarray]:
    """Yield the draws of round `round_index` in blocks. An array problem yields its rows without resampling."""
    if context.rows is not None:
        yield from iterate_row_batches(context.rows, 1)
        return
    size = choose_sample_size(context, round_index, sampler.operations_per_draw)
    streams = context.create_streams(stage, round_index)
    block_count = math.ceil(size / max(_MIN_BLOCK_ROWS, _BLOCK_ELEMENTS // sampler.dimension))
    for index in range(block_count):
        yield draw_rows(context.executor, sampler, streams.derive_child(str(index)), size // block_count, stage)


def iterate_row_batches(rows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """Yield blocks of means of `batch_size` disjoint `rows`, after a fixed shuffle because `rows` may be sorted."""
    batch_count = len(rows) // batch_size
    batches = np.random.default_rng(0).permutation(len(rows))[: batch_count * batch_size].reshape(-1, batch_size)
    for indices in np.array_split(batches, min(batch_count, math.ceil(rows.size / _BLOCK_ELEMENTS))):
        yield rows[indices].mean(axis=1, dtype=float)


def estimate_rounding_error(context: MeasurementContext) -> float:
    """Return an upper estimate of the norm of a draw's rounding error."""
    if context.is_mdp:
        mdp = context.mdp
        magnitude = np.abs(mdp.transitions.reward).max() * mdp.horizon * max(mdp.policy.max_feature_distance, 1)
    elif return_sampler := context.experiment.build_return_sampler():
        magnitude = np.abs(context.draw_rows(return_sampler, "returns", 0, 32)).max()
    else:
        return 0.0
    return float(1e-14 * magnitude / min(context.experiment.settings.get("step", 1), 1))


def estimate_outlier_size(context: MeasurementContext, mean: RunningMoments, *, for_bias: bool = False) -> float:
    """Return the estimated magnitude of unsampled outliers, which is infinite if `mean` contradicts a known moment."""
    if context.rows is None and context.moments:
        return math.inf if context.moments.estimate_unsampled_variance(mean, context.target.value) else 0.0
    size = outliers.estimate_outlier_size(context.executor, context.experiment, mean, for_bias=for_bias)
    return math.inf if not size and _has_unsampled_gradient(context, mean) else size


def _has_unsampled_gradient(context: MeasurementContext, mean: RunningMoments) -> bool:
    """Return True if MB's `mean` contradicts the target. On a continuous system, that implies unsampled outliers."""
    estimator = context.experiment.estimator
    if context.is_screening or not (estimator and estimator.is_pathwise):
        return False
    system = get_system(context)
    if system.may_be_discontinuous or system.is_deterministic or outliers.is_system_polynomial(system):
        return False
    target = context.approximate_target
    radius = mean.compute_confidence_radius(context.tail_alpha) + target.error + RELATIVE_ROUNDING * target.norm
    return compute_norm(mean.value - target.value) > radius


def summarize_interval(
    context: MeasurementContext, bounds: Bounds, estimate: float, count: int, outlier_size: float
) -> Measurement:
    low, high = bounds
    is_array = context.rows is not None
    unbounded_reason = _RARE_DRAWS if outlier_size == math.inf else _HEAVY_TAIL
    return Measurement(
        Evidence(EvidenceKind.SAMPLING, f"{count:,} {'rows' if is_array else 'draws'}"),
        low=min(low, estimate) - RELATIVE_ROUNDING * abs(estimate),
        estimate=estimate,
        high=max(high, estimate) + RELATIVE_ROUNDING * abs(estimate),
        is_final=is_array,
        assumption=f"the rows are independent draws and {TAIL_ASSUMPTION}" if is_array else TAIL_ASSUMPTION,
        unbounded_reason=None if high - low < math.inf else unbounded_reason,
    )


def measure_expectation(
    context: MeasurementContext, column: Column, count: int, support: Bounds, outlier_range: Bounds | None
) -> Measurement:
    """Return a confidence interval for the expectation of `column`, which is a scalar function of `count` draws.

    The function's range is `support`, and it attains `outlier_range`, possibly with a probability too low to sample.
    """
    if invalid_count := np.count_nonzero(~np.isfinite(column.value)):
        return Measurement.from_failure(f"{invalid_count:,} of {len(column.value):,} samples are infinite or NaN")
    outlier_low, outlier_high = outlier_range or (math.inf, -math.inf)
    low = compute_mean_lower_bound(column.low, context.tail_alpha, support[0], outlier_low)
    high = -compute_mean_lower_bound(-column.high, context.tail_alpha, -support[1], -outlier_high)
    estimate = float(RunningMoments.from_columns(column.value[None]).value[0])
    measured = summarize_interval(context, (low, high), estimate, count, outlier_high - outlier_low)
    return replace(measured, is_low_unconditional=support[0] > -math.inf and context.rows is None)
