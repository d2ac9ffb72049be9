"""The largest errors of the replications' means at a fixed sample size n."""

from dataclasses import dataclass

import numpy as np

from samplecx.compiler.codegen.builder import KernelBuilder
from samplecx.compiler.codegen.rng import Streams
from samplecx.compiler.codegen.values import INT
from samplecx.montecarlo.accumulators import (
    Accumulator,
    AccumulatorStructure,
    describe_accumulator,
    select_summed_sampler,
)
from samplecx.montecarlo.counting import ReplicationSchedule, iterate_chunks, select_largest_values
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import compute_checkpoint_key, run_driver
from samplecx.runtime.worker import WorkerContext


@dataclass(frozen=True)
class FinalErrors:
    replications: int
    largest: np.ndarray  # in decreasing order and the draws' own units; infinite for a replication that overflowed
    overflow_count: int


def _emit_final_errors(code: KernelBuilder, structure: AccumulatorStructure) -> None:
    accumulator = Accumulator.from_structure(code, structure)
    n = code.get_scalar("n", INT)
    for block in code.emit_loop(code.count):
        for _, draw in accumulator.iterate_draws(block, n):
            accumulator.add_draw(draw)
        error = accumulator.emit_squared_error(n.to_float())
        code.tile[block] = (error < 0.0).select_value(0.0, error)


@dataclass(frozen=True)
class _FinalErrorJob:
    sampler: Sampler
    criterion: FailureCriterion
    streams: Streams
    n: int
    keep: int

    @np.errstate(all="ignore")
    def __call__(self, context: WorkerContext, chunk: range) -> tuple[np.ndarray, int]:
        structure, arguments = describe_accumulator(self.sampler, self.criterion)
        arguments["n"] = self.n
        [squares] = run_driver(context, _emit_final_errors, structure, arguments, self.sampler, self.streams, chunk, 1)
        errors = np.sqrt(squares) / self.n * self.criterion.eps
        return select_largest_values(errors, self.keep), len(errors) - int(np.isfinite(errors).sum())


def sample_final_errors(
    executor: ChunkExecutor,
    sampler: Sampler,
    criterion: FailureCriterion,
    streams: Streams,
    n: int,
    replications: int,
    keep: int,
) -> FinalErrors:
    """Return the `keep` largest errors at `n` among the completed `replications`. `criterion.eps` is only a unit."""
    schedule = ReplicationSchedule.create_uniform_schedule(np.array([n]), replications)
    sampler = select_summed_sampler(sampler, criterion)
    progress = executor.reduce_chunks(
        "counting",
        _FinalErrorJob(sampler, criterion, streams, n, keep),
        lambda first: iterate_chunks(executor, sampler, schedule, first),
        schedule.draw_count,
        (np.zeros(0), 0),
        lambda state, _, result: (
            select_largest_values(np.concatenate([state[0], result[0]]), keep),
            state[1] + result[1],
        ),
        checkpoint_key=compute_checkpoint_key(
            executor, [sampler], "errors", streams, n, replications, keep, *criterion.checkpoint_key
        ),
        allow_partial=True,
    )
    finite, overflow_count = progress.state[0], int(progress.state[1])
    errors = np.concatenate([np.full(min(overflow_count, keep), np.inf), finite])
    return FinalErrors(progress.next_index, errors[:keep], overflow_count)
