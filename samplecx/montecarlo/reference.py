"""Reference runs, which estimate a gradient by simulation and bound the error of that estimate.

Their random streams do not depend on the seed, so that later calls can reuse the cached means.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.montecarlo.pilot import compute_pilot_size
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.means import estimate_means, iterate_geometric_ranges, return_columns
from samplecx.runtime.sampler import KernelSampler, Sampler
from samplecx.runtime.sampling import compute_sampler_digest
from samplecx.stats.linalg import compute_norm
from samplecx.stats.moments import RunningMoments
from samplecx.storage import cache as disk_cache
from samplecx.storage.fingerprint import compute_digest

_STREAMS = Streams(0, "reference")
_MIN_DISK_CACHE_OPERATIONS = 2e9
_MAX_MEMORY_CACHE_ENTRIES = 4096
_MIN_COMPARISON_SIZE = 32
_MIN_ANTITHETIC_GAIN = 2.5  # the variance ratio at which a pair, which costs two draws, is preferred
_TIME_FRACTION = 0.65  # of the target's time limit, as a correction for discontinuities may follow
_memory_cache: dict[str, bytes] = {}

type CombineDraws = Callable[..., Sequence[np.ndarray]]  # maps each sampler's draws to the arrays to be averaged


@dataclass(frozen=True)
class ReferenceTolerance:
    """The accuracy that a reference run must reach, and the limit on its cost."""

    compute_eps: Callable[[float], float]  # maps the gradient's norm to eps
    target_fraction: float  # the run stops once its error is this fraction of eps
    alpha: float  # the probability that its error bound fails
    max_operations: float
    max_fraction: float = 0.5  # the run stops early if its error cannot fall below this fraction of eps
    is_direction_only: bool = False  # only the gradient's direction is required

    def estimate_eps(self, mean: RunningMoments) -> float:
        """Return eps for a gradient whose norm is that of `mean` plus one standard error."""
        return self.compute_eps(compute_norm(mean.value) + mean.standard_error)


@dataclass(frozen=True)
class ReferenceEstimate:
    value: np.ndarray
    error: float
    draw_count: int
    overflow_count: int = 0


def compute_cached_means(
    executor: ChunkExecutor, samplers: Sequence[Sampler], indices: range, combine: CombineDraws, truncate: bool = False
) -> list[RunningMoments]:
    """Return the moments of `combine(*draws)` over `indices`. With `truncate`, sampling stops on a stage timeout."""
    estimate = partial(estimate_means, executor, samplers, _STREAMS, indices, "reference", combine)
    kernels = [sampler for sampler in samplers if isinstance(sampler, KernelSampler)]
    if len(kernels) < len(samplers):  # a Python function may have changed since the last call
        return estimate(allow_stage_timeout=truncate)
    key = compute_digest(indices, combine.__qualname__, [(k.lane_count, compute_sampler_digest(k)) for k in kernels])
    uses_disk = len(indices) * sum(k.operations_per_draw for k in kernels) > _MIN_DISK_CACHE_OPERATIONS
    cached = _memory_cache.get(key) or (disk_cache.read_cache_entry(key) if uses_disk else None)
    if not cached:
        moments = estimate(allow_stage_timeout=truncate)
        if moments[0].draw_count < len(indices):
            return moments
        cached = np.array([mean.to_row() for mean in moments]).tobytes()
        if uses_disk:
            disk_cache.write_cache_entry(key, cached)
    _memory_cache[key] = cached
    if len(_memory_cache) > _MAX_MEMORY_CACHE_ENTRIES:
        del _memory_cache[next(iter(_memory_cache))]
    return [RunningMoments.from_row(row) for row in np.frombuffer(cached).reshape(-1, 4 + samplers[0].dimension)]


def estimate_reference_means(
    executor: ChunkExecutor,
    samplers: Sequence[Sampler],
    tolerance: ReferenceTolerance,
    get_eps: Callable[[RunningMoments], float],
    initial_size: int,
    combine: CombineDraws,
    should_stop: Callable[[list[RunningMoments]], bool] | None = None,
) -> list[RunningMoments]:
    """Estimate the means of `combine(*draws)` on sample sizes that grow by a factor of √2.

    Stop when the confidence radius of the first mean is at most `tolerance.target_fraction * eps`, when it cannot reach
    `tolerance.max_fraction * eps` within `tolerance.max_operations`, when `should_stop` is true, or on a stage timeout.
    """
    max_size = int(tolerance.max_operations / sum(sampler.operations_per_draw for sampler in samplers))
    first_size = max(2, min(max_size, *(compute_pilot_size(sampler, math.inf, initial_size) for sampler in samplers)))
    totals: list[RunningMoments] = []
    with executor.deadline.limit_stage_time(_TIME_FRACTION):
        for indices in iterate_geometric_ranges(first_size, max_size):
            if totals and (totals[0].draw_count < indices.start or executor.deadline.check_stage_timeout()):
                break
            truncate = bool(totals) or samplers[0].is_python_callback
            latest = compute_cached_means(executor, samplers, indices, combine, truncate)
            totals = [a + b for a, b in zip(totals, latest, strict=True)] if totals else latest
            radius, eps = totals[0].compute_confidence_radius(tolerance.alpha), get_eps(totals[0])
            if radius <= tolerance.target_fraction * eps or (should_stop and should_stop(totals)):
                break
            if not radius * math.sqrt(indices.stop / max(max_size, 1)) < tolerance.max_fraction * eps:
                # No n can be certified, but a prediction still needs the norm to 1% if eps is relative to it.
                needs_norm = not tolerance.compute_eps(0.0) and compute_norm(totals[0].value) / 100 < radius < math.inf
                if not (needs_norm and indices.stop < max_size / 16):
                    break
    return totals


def _average_antithetic_pair(draws: np.ndarray, antithetic_draws: np.ndarray) -> Sequence[np.ndarray]:
    return draws / 2 + antithetic_draws / 2, draws


@dataclass(frozen=True)
class ReferencePilot:
    """The first draws of an unbiased estimator. Two samplers are an antithetic pair, whose draws are averaged."""

    samplers: Sequence[Sampler]
    mean: RunningMoments

    @property
    def variance_cost(self) -> float:
        """The variance times the operations per draw, which is proportional to the cost of reaching a given error."""
        return self.mean.variance * sum(sampler.operations_per_draw for sampler in self.samplers)


def run_reference_pilot(
    executor: ChunkExecutor, sampler: Sampler, tolerance: ReferenceTolerance, antithetic: Sampler | None = None
) -> ReferencePilot:
    """Run a pilot of `sampler`, paired with its noise-negated variant `antithetic` if pairing lowers the cost."""
    indices = range(max(2, compute_pilot_size(sampler, tolerance.max_operations / sampler.operations_per_draw, 4096)))
    if antithetic is None or len(indices) < _MIN_COMPARISON_SIZE:
        return ReferencePilot([sampler], *compute_cached_means(executor, [sampler], indices, return_columns))
    pair, single = compute_cached_means(executor, [sampler, antithetic], indices, _average_antithetic_pair)
    if _MIN_ANTITHETIC_GAIN * pair.variance < single.variance:
        return ReferencePilot([sampler, antithetic], pair)
    return ReferencePilot([sampler], single)


def estimate_reference(
    executor: ChunkExecutor, samplers: Sampler | Sequence[Sampler], tolerance: ReferenceTolerance
) -> ReferenceEstimate:
    """Estimate the mean of `samplers`, an unbiased sampler or an antithetic pair, to within `tolerance`."""
    samplers = samplers if isinstance(samplers, Sequence) else [samplers]
    combine = _average_antithetic_pair if len(samplers) > 1 else return_columns
    mean = estimate_reference_means(executor, samplers, tolerance, tolerance.estimate_eps, 100_000, combine)[0]
    error = mean.compute_confidence_radius(tolerance.alpha)
    return ReferenceEstimate(mean.value, error, len(samplers) * mean.draw_count, mean.overflow_count)
