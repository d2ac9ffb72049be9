"""Failure counts of the replications' running means at each n, computed in one compiled pass over the draws."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from samplecx.compiler.codegen.builder import KernelBuilder
from samplecx.compiler.codegen.rng import Streams
from samplecx.compiler.codegen.values import FLOAT, INT, SimdValue
from samplecx.montecarlo.accumulators import (
    Accumulator,
    AccumulatorStructure,
    describe_accumulator,
    select_summed_sampler,
)
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.runtime.executor import CHUNK_OPERATIONS, ChunkExecutor
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import compute_checkpoint_key, run_driver
from samplecx.runtime.worker import WorkerContext

KEPT_PEAKS = 64
_EXACT_BITS = 15
_MAX_CHUNK_REPLICATIONS = 1 << 16
_MAX_TOLERANCE = 1e140  # its square is finite


def compute_bin_ends(max_n: int) -> np.ndarray:
    """Return each bin's last n, up to `max_n`. Bins have width 1 below n = 2^15, and at most n / 2^14 above."""
    octaves = [np.arange(1, min(max_n, 1 << _EXACT_BITS))]
    for bits in range(_EXACT_BITS, max_n.bit_length()):
        octaves.append(np.arange(1 << bits, min(max_n, 2 << bits), 1 << (bits + 1 - _EXACT_BITS)))
    return np.concatenate([*octaves, [max_n]])


@dataclass(frozen=True)
class ReplicationSchedule:
    """A schedule in which bin i, `bin_ends[i-1]` < n ≤ `bin_ends[i]`, has `replications[i]` replications."""

    bin_ends: np.ndarray
    replications: np.ndarray  # non-increasing

    @staticmethod
    def create_uniform_schedule(ends: np.ndarray, replications: int) -> ReplicationSchedule:
        return ReplicationSchedule(ends, np.broadcast_to(np.int64(replications), ends.shape))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the arrays with delta encoding, which makes them highly compressible."""
        return _restore_schedule, (np.diff(self.bin_ends, prepend=0), np.diff(self.replications, prepend=0))

    @property
    def max_n(self) -> int:
        return int(self.bin_ends[-1])

    @property
    def bin_starts(self) -> np.ndarray:
        return np.concatenate([[0], self.bin_ends[:-1]]) + 1

    @cached_property
    def draw_count(self) -> int:
        widths = np.diff(self.bin_ends, prepend=0)
        approximate_total = float(widths.astype(float) @ self.replications)
        return (
            int(widths @ self.replications) if approximate_total < 9e18 else round(approximate_total)
        )  # int64 overflows above 9.2e18

    def get_draw_counts(self, indices: range) -> np.ndarray:
        """Return the number of draws of each replication in `indices`."""
        if self.replications[-1] >= indices.stop:
            return np.full(len(indices), self.max_n)
        unreached_bins = np.searchsorted(self.replications[::-1], np.arange(indices.start, indices.stop), side="right")
        return self.bin_ends[len(self.bin_ends) - 1 - unreached_bins]


def _restore_schedule(widths: np.ndarray, differences: np.ndarray) -> ReplicationSchedule:
    return ReplicationSchedule(widths.cumsum(), differences.cumsum())


@dataclass(frozen=True)
class FailureCounts:
    """The failure counts of one `ReplicationSchedule`, indexed by tolerance and bin."""

    schedule: ReplicationSchedule
    any_failure_count: np.ndarray  # [tolerance, bin]: replications that fail at some n of the bin
    all_failure_count: np.ndarray  # those that fail at every n of it
    peaks: np.ndarray  # the largest of the replications' largest single errors, in units of eps
    overflow_count: int  # replications that drew NaN or infinity


def _emit_counting_kernel(code: KernelBuilder, structure: AccumulatorStructure) -> None:
    """Emit the counting kernel. Each block writes two tile rows: maximum squared draw error, and NaN on overflow."""
    accumulator = Accumulator.from_structure(code, structure)
    tolerance_count = code.get_scalar("tolerance_count", INT)
    counts, ends = code.get_array("counts", INT), code.get_array("ends", INT)
    bin_index = code.allocate_stack(1, INT, uniform=True)
    peak, maximum, minimum = (code.allocate_stack() for _ in range(3))  # the last two are within the current bin

    def emit_bin_counts(errors: list[SimdValue], unit: SimdValue | float, active: SimdValue) -> None:
        for k in code.emit_loop(tolerance_count):
            limit = code.get_array("limits")[k] * unit
            failing = [(~(error < limit) & active).count_set_lanes() for error in errors]  # NaN fails
            counts[(bin_index[0] * tolerance_count + k) * 2] += failing[0]
            counts[(bin_index[0] * tolerance_count + k) * 2 + 1] += failing[-1]
        bin_index[0] += 1

    for block in code.emit_loop(code.count):
        bin_index[0] = 0
        peak[0] = maximum[0] = 0.0
        minimum[0] = math.inf
        for n, draw in accumulator.iterate_draws(block, code.get_array("block_lengths", INT)[block]):
            active = code.get_array("lengths").view_as_type(FLOAT, code.lanes)[block] >= n.to_float()
            n_squared = n.to_float() * n.to_float()
            draw_error = accumulator.add_draw(draw, active)
            peak[0] = (draw_error > peak[0]).select_value(draw_error, peak[0])
            error = accumulator.emit_squared_error(n.to_float())
            for is_wide_bin in code.emit_switch((ends[bin_index[0]] > bin_index[0] + 1).to_bitmask(), 2):
                if not is_wide_bin:
                    emit_bin_counts([error], n_squared, active)
                    continue
                mean_error = (error < math.inf).select_value(error, math.inf) * (1.0 / n_squared)
                maximum[0] = (mean_error > maximum[0]).select_value(mean_error, maximum[0])
                minimum[0] = (mean_error < minimum[0]).select_value(mean_error, minimum[0])
                with code.emit_if_block(n.is_equal(ends[bin_index[0]])):
                    emit_bin_counts([maximum[0], minimum[0]], 1.0, active)
                    maximum[0], minimum[0] = 0.0, math.inf
        code.tile[block * 2] = peak[0]
        code.tile[block * 2 + 1] = accumulator.emit_overflow_flag()


type _PartialCounts = tuple[np.ndarray, np.ndarray, int]  # counts [bin, tolerance, 2], squared peaks, overflow count


@dataclass(frozen=True)
class _CountingJob:
    sampler: Sampler
    criterion: FailureCriterion
    schedule: ReplicationSchedule
    streams: Streams

    def __call__(self, context: WorkerContext, chunk: range) -> _PartialCounts:
        lanes, tolerances, ends = self.sampler.lane_count, self.criterion.tolerances, self.schedule.bin_ends
        lengths = np.concatenate([self.schedule.get_draw_counts(chunk), np.zeros(-len(chunk) % lanes, np.int64)])
        counts = np.zeros((np.searchsorted(ends, lengths[0]) + 1, len(tolerances), 2), np.int64)
        structure, arguments = describe_accumulator(self.sampler, self.criterion)
        arguments |= {
            "ends": ends,
            "counts": counts,
            "lengths": lengths.astype(float),
            "block_lengths": lengths[::lanes],
        }
        arguments |= {"limits": np.square(np.minimum(tolerances, _MAX_TOLERANCE)), "tolerance_count": len(tolerances)}
        peaks, flags = run_driver(
            context, _emit_counting_kernel, structure, arguments, self.sampler, self.streams, chunk, 2
        )
        return counts.astype(np.min_scalar_type(len(chunk))), select_largest_values(peaks), int(np.isnan(flags).sum())


def select_largest_values(values: np.ndarray, keep: int = KEPT_PEAKS) -> np.ndarray:
    """Return the `keep` largest finite `values` in decreasing order."""
    finite = values[np.isfinite(values)]
    return -np.sort(np.partition(-finite, keep)[:keep] if len(finite) > keep else -finite)


def iterate_chunks(
    executor: ChunkExecutor, sampler: Sampler, schedule: ReplicationSchedule, start: int
) -> Iterator[tuple[range, int]]:
    """Yield (replication range, draw count) chunks of `schedule` from `start`. Chunking does not affect the counts."""
    first, total = start, int(schedule.replications[0])
    while first < total:
        slot_count, size_factor = executor.get_chunk_layout()
        max_length = int(schedule.get_draw_counts(range(first, first + 1))[0])
        # Long chunks come first, for little overhead, and short ones last, so that the threads finish together.
        min_size = min(size_factor * CHUNK_OPERATIONS / (max_length * sampler.operations_per_draw), total / slot_count)
        size = max(min_size, (total - first) / (3 * slot_count))
        size = min(size, 32 * min_size, size_factor * _MAX_CHUNK_REPLICATIONS)
        if (
            executor.deadline.budget or sampler.is_python_callback
        ):  # the chunks that are running at the deadline are lost
            size = min(size, 1 + (first - start) / (4 * slot_count))
        chunk = range(first, min(total, first + sampler.lane_count * math.ceil(size / sampler.lane_count)))
        yield chunk, int(schedule.get_draw_counts(chunk).sum())
        first = chunk.stop


def _merge_counts(state: tuple[Any, ...], _: range, result: _PartialCounts) -> _PartialCounts:
    counts, peaks, overflow_count = result
    totals = state[0].copy()  # a checkpoint may hold the earlier state
    totals[: len(counts)] += counts
    return totals, select_largest_values(np.concatenate([state[1], peaks])), state[2] + overflow_count


def count_failures(
    executor: ChunkExecutor,
    sampler: Sampler,
    criterion: FailureCriterion,
    schedule: ReplicationSchedule,
    streams: Streams,
    stage: str,
    *,
    partial: bool = False,
) -> FailureCounts:
    """Count the failures of `criterion` on `schedule`. With `partial`, a cancelled run returns its completed part."""
    sampler = select_summed_sampler(sampler, criterion)
    progress = executor.reduce_chunks(
        stage,
        _CountingJob(sampler, criterion, schedule, streams),
        lambda first: iterate_chunks(executor, sampler, schedule, first),
        schedule.draw_count,
        (np.zeros((len(schedule.bin_ends), len(criterion.tolerances), 2), np.int64), np.zeros(0), 0),
        _merge_counts,
        checkpoint_key=compute_checkpoint_key(
            executor, [sampler], "counts", streams, schedule.bin_ends, schedule.replications, *criterion.checkpoint_key
        ),
        allow_partial=partial,
    )
    totals, peaks, overflow_count = progress.state
    if progress.next_index < schedule.replications[0]:
        schedule = ReplicationSchedule(schedule.bin_ends, np.minimum(schedule.replications, progress.next_index))
    executor.seconds_per_draw = progress.seconds / progress.draw_count
    return FailureCounts(schedule, totals[:, :, 0].T, totals[:, :, 1].T, np.sqrt(peaks), int(overflow_count))


def count_failures_at_n(
    executor: ChunkExecutor,
    sampler: Sampler,
    criterion: FailureCriterion,
    n: int,
    replications: int,
    streams: Streams,
    stage: str,
    *,
    partial: bool = False,
) -> FailureCounts:
    """Return the failure counts of `replications` replications, with a last bin that contains only `n`."""
    ends = np.array([n - 1, n] if n > 1 else [n])
    return count_failures(
        executor,
        sampler,
        criterion,
        ReplicationSchedule.create_uniform_schedule(ends, replications),
        streams,
        stage,
        partial=partial,
    )
