"""Streaming estimation of the mean and the variance of a sampler's draws."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import MAX_LANE_COUNT, compute_checkpoint_key, draw_columns, split_into_chunks
from samplecx.runtime.worker import WorkerContext
from samplecx.stats.moments import RunningMoments

_MIN_REMOTE_OPERATIONS = 2e9


def return_columns(*columns: np.ndarray) -> Sequence[np.ndarray]:
    return columns


@dataclass(frozen=True)
class _MomentsJob:
    samplers: Sequence[Sampler]
    streams: Streams
    combine: Callable[..., Sequence[np.ndarray]]

    @np.errstate(all="ignore")
    def __call__(self, context: WorkerContext, chunk: range) -> list[list[RunningMoments]]:
        moments = []
        for piece in split_into_chunks(self.samplers, chunk, 0):
            columns = self.combine(*(draw_columns(context, sampler, self.streams, piece) for sampler in self.samplers))
            moments.append([RunningMoments.from_columns(x) for x in columns])
        return moments


def _add_moments(state: tuple[np.ndarray, ...], _: range, pieces: list[list[RunningMoments]]) -> tuple[np.ndarray, ...]:
    totals = [RunningMoments.from_row(row) for row in state]
    for moments in pieces:
        totals = [a + b for a, b in zip(totals, moments, strict=True)] if totals else moments
    return tuple(total.to_row() for total in totals)


def estimate_means(
    executor: ChunkExecutor,
    samplers: Sequence[Sampler],
    streams: Streams,
    index_range: range,
    stage: str,
    combine: Callable[..., Sequence[np.ndarray]] = return_columns,
    *,
    allow_stage_timeout: bool = False,
) -> list[RunningMoments]:
    """Return the moments of each array in `combine(*draws)`, where all `samplers` draw from the same streams."""
    is_python = samplers[0].is_python_callback
    allow_remote = is_python or len(index_range) * sum(s.operations_per_draw for s in samplers) > _MIN_REMOTE_OPERATIONS

    def iterate_chunks(first_index: int) -> Iterator[tuple[range, int]]:
        length = executor.get_chunk_layout()[1] if allow_remote and not is_python else 1
        for pieces in itertools.batched(split_into_chunks(samplers, index_range, first_index), length, strict=False):
            chunk = range(pieces[0].start, pieces[-1].stop)
            yield chunk, len(chunk) * len(samplers)

    name = getattr(combine, "__qualname__", "<")  # a lambda or a closure has no name that identifies it
    key = None if "<" in name else compute_checkpoint_key(executor, samplers, "means", streams, index_range, name)
    job = _MomentsJob(samplers, streams, combine)
    draw_count = len(index_range) * len(samplers)
    progress = executor.reduce_chunks(
        stage,
        job,
        iterate_chunks,
        draw_count,
        (),
        _add_moments,
        checkpoint_key=key,
        allow_remote=allow_remote,
        allow_stage_timeout=allow_stage_timeout,
    )
    return [RunningMoments.from_row(row) for row in progress.state]


def estimate_mean(
    executor: ChunkExecutor, sampler: Sampler, streams: Streams, index_range: range, stage: str
) -> RunningMoments:
    return estimate_means(executor, [sampler], streams, index_range, stage)[0]


def iterate_geometric_ranges(first_size: int, max_size: int) -> Iterator[range]:
    """Yield `range(first_size)`, then consecutive ranges that each multiply the total by √2, up to `max_size`."""
    start, stop = 0, first_size
    while not start or stop <= max_size:
        yield range(start, stop)
        start, stop = stop, MAX_LANE_COUNT * math.ceil(stop * math.sqrt(2) / MAX_LANE_COUNT)
