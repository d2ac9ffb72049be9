"""Execution of samplers under driver kernels, collection of raw draws, and computation of checkpoint keys."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samplecx.compiler.backends.cpu import allocate_aligned
from samplecx.compiler.codegen.builder import KernelBuilder
from samplecx.compiler.codegen.rng import STATE_WORDS, Streams, emit_stream_seeding
from samplecx.compiler.codegen.values import INT
from samplecx.compiler.kernel import SOURCE_DIGEST, Emitter, run_kernel
from samplecx.isolation.recording import AccessLog
from samplecx.runtime.executor import CHUNK_OPERATIONS, ChunkExecutor
from samplecx.runtime.manifests import InputManifest
from samplecx.runtime.sampler import KernelSampler, Sampler
from samplecx.runtime.worker import WorkerContext
from samplecx.storage.fingerprint import compute_digest, compute_fingerprint

_MAX_CHUNK_ELEMENTS = 1 << 17
_MIN_CHECKPOINTED_OPERATIONS = 1000  # per element; cheaper draws are faster to recompute than to store
MAX_LANE_COUNT = 32  # chunk sizes are multiples of it, so they are the same on every machine


def run_driver(
    context: WorkerContext,
    emit: Emitter,
    structure: Hashable,
    arguments: Mapping[str, ArrayLike],
    sampler: Sampler,
    streams: Streams,
    replications: range,
    row_count: int,
) -> np.ndarray:
    """Run a kernel that calls `sampler` for blocks of `replications` and writes `row_count` tile rows per block.

    Return the rows with shape (row_count, len(replications)).
    """
    launcher = context.get_launcher(sampler)
    block_count = math.ceil(len(replications) / sampler.lane_count)
    tile = allocate_aligned(block_count * row_count * sampler.lane_count)
    arguments = {
        **arguments,
        "source": launcher.get_addresses(),
        "key": streams.compute_key(),
        "first": replications.start,
    }
    run_kernel(emit, structure, arguments, tile, block_count, lanes=sampler.lane_count, stop=context.cancellation_flag)
    launcher.raise_error()
    rows = tile.reshape(block_count, row_count, sampler.lane_count).transpose(1, 0, 2)
    return rows.reshape(row_count, -1)[:, : len(replications)]


def _emit_draws(code: KernelBuilder, _: None) -> None:
    stream = code.allocate_stack(STATE_WORDS, INT)
    batch = code.get_scalar("batch", INT)
    for block in code.emit_loop(code.count):
        emit_stream_seeding(
            code, stream, code.get_array("key", INT), code.get_scalar("first", INT) + block * code.lanes
        )
        code.emit_sampler_call(
            stream, code.tile.slice_from_offset(block * batch * code.get_scalar("dimension", INT)), batch
        )


def draw_columns(context: WorkerContext, sampler: Sampler, streams: Streams, indices: range) -> np.ndarray:
    """Return the draws of `indices` as columns. Draw i is the first of replication i, unless `min_batch_size` > 1."""
    lanes, dimension = sampler.lane_count, sampler.dimension
    batch = min(sampler.min_batch_size, math.ceil(len(indices) / lanes))
    replications = range(indices.start, indices.start + lanes * math.ceil(len(indices) / (lanes * batch)))
    arguments = {"batch": batch, "dimension": dimension}
    rows = run_driver(context, _emit_draws, None, arguments, sampler, streams, replications, batch * dimension)
    return rows.reshape(batch, dimension, -1, lanes).transpose(1, 2, 0, 3).reshape(dimension, -1)[:, : len(indices)]


def compute_sampler_digest(sampler: KernelSampler) -> str:
    return compute_digest(sampler.kernel.digest, *(sampler.arguments[name] for name in sampler.kernel.names))


def _identify_python_sampler(executor: ChunkExecutor, sampler: Sampler) -> str:
    """Return a digest of the code and objects of `sampler`, a subset of its draws, and its input files' version."""
    checkpoints = executor.checkpoints
    assert checkpoints and checkpoints.directory
    if not checkpoints.probe_digest:  # a run's samplers all use the same simulator
        draw = partial(draw_columns, executor.context, sampler, Streams(0))
        checkpoints.probe_digest = compute_digest(
            *executor.map_chunks("checkpoints", draw, [(range(MAX_LANE_COUNT), 0)], 1)
        )
    fingerprint = compute_fingerprint(sampler)
    key = compute_digest(fingerprint.digest, checkpoints.probe_digest)
    log = getattr(sampler, "access_log", None) or AccessLog()
    if key not in checkpoints.manifests:
        is_remote = executor.get_chunk_layout() != executor.get_chunk_layout(allow_remote=False)
        checkpoints.manifests[key] = InputManifest(checkpoints.directory / key, fingerprint, log, is_remote)
    checkpoints.manifests[key].logs.add(log)
    return compute_digest(key, checkpoints.manifests[key].version)


def compute_checkpoint_key(executor: ChunkExecutor, samplers: Sequence[Sampler], *parts: Any) -> str | None:
    """Return the checkpoint key of `samplers` and `parts`, or None if `executor` stores no checkpoints."""
    if executor.checkpoints is None:
        return None
    for sampler in samplers:
        if id(sampler) in executor.checkpoints.sampler_digests:
            continue
        if isinstance(sampler, KernelSampler):
            sampler_digest = compute_sampler_digest(sampler)
        elif executor.checkpoints.directory is None:
            sampler_digest = str(id(sampler))
        else:
            sampler_digest = _identify_python_sampler(executor, sampler)
        executor.checkpoints.sampler_digests[id(sampler)] = (
            sampler,
            sampler_digest,
        )  # the reference keeps its id from being reused
    return compute_digest(
        SOURCE_DIGEST, np.__version__, *(executor.checkpoints.sampler_digests[id(x)][1] for x in samplers), *parts
    )


def split_into_chunks(samplers: Sequence[Sampler], indices: range, first: int) -> Iterator[range]:
    """Yield the chunks of `indices` from `first`. Their bounds affect rounding, so they are machine-independent."""
    max_size = min(
        CHUNK_OPERATIONS / sum(s.operations_per_draw for s in samplers), _MAX_CHUNK_ELEMENTS / samplers[0].dimension
    )
    first = max(first, indices.start)
    while first < indices.stop:
        size = max_size
        if samplers[0].is_python_callback:  # it may be very slow, or need wide calls to be fast
            size = min(max(max_size, samplers[0].min_batch_size * MAX_LANE_COUNT), 1 + first / 4)
        yield (chunk := range(first, min(indices.stop, first + MAX_LANE_COUNT * math.ceil(size / MAX_LANE_COUNT))))
        first = chunk.stop


@dataclass(frozen=True)
class _DrawJob:
    sampler: Sampler
    streams: Streams

    def __call__(self, context: WorkerContext, chunk: range) -> np.ndarray:
        return np.ascontiguousarray(draw_columns(context, self.sampler, self.streams, chunk).T)


def draw_rows(
    executor: ChunkExecutor, sampler: Sampler, streams: Streams, size: int, stage: str, *, allow_timeout: bool = False
) -> np.ndarray:
    """Return `size` draws of `sampler` as rows, computed locally, or fewer on a stage timeout if `allow_timeout`."""

    def store_rows(state: tuple[Any, ...], chunk: range, rows: np.ndarray) -> tuple[Any, ...]:
        state[0][chunk.start : chunk.stop] = rows
        return state

    is_expensive = (
        sampler.is_python_callback or sampler.operations_per_draw > _MIN_CHECKPOINTED_OPERATIONS * sampler.dimension
    )
    progress = executor.reduce_chunks(
        stage,
        _DrawJob(sampler, streams),
        lambda first: ((chunk, len(chunk)) for chunk in split_into_chunks([sampler], range(size), first)),
        size,
        (np.zeros((size, sampler.dimension)),),
        store_rows,
        checkpoint_key=compute_checkpoint_key(executor, [sampler], "draws", streams, size) if is_expensive else None,
        allow_remote=False,
        allow_stage_timeout=allow_timeout,
    )
    return progress.state[0][: progress.next_index]
