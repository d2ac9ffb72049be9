"""Execution of pure chunk functions on threads or a cluster, with results in a deterministic order."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from samplecx.errors import InputError
from samplecx.formatting import format_count, format_duration
from samplecx.runtime.checkpoints import CheckpointStore, StageProgress
from samplecx.runtime.cluster import Cluster
from samplecx.runtime.deadline import CancellationToken, Deadline
from samplecx.runtime.worker import Job, RunCancelled, WorkerContext
from samplecx.validation import validate_float, validate_integer

type ProgressCallback = Callable[[str, int, int], None]  # (stage, completed draws, planned draws)
type Chunks[C] = Iterable[tuple[C, int]]  # each chunk with its draw count
CHUNK_OPERATIONS = 5e7  # a few milliseconds
_REMOTE_CHUNK_FACTOR = 16  # a cluster's chunks are longer, because each task costs it milliseconds
_MIN_LOGGED_SECONDS = 4.0
_POLL_SECONDS = 0.05
_log = logging.getLogger("samplecx")


class ChunkExecutor:
    """The executor of one API call's stages. It counts draws, enforces the deadline and writes checkpoints."""

    def __init__(
        self,
        threads: int | None = None,
        budget: float | None = None,
        progress: ProgressCallback | None = None,
        executor: object = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        user_pool = executor if isinstance(executor, ThreadPoolExecutor) else None
        core_count = user_pool._max_workers if user_pool else os.process_cpu_count() or 1
        self.thread_count = core_count if threads is None else validate_integer("threads", threads, maximum=1024)
        self.deadline = Deadline(None if budget is None else validate_float("budget", budget, above=0))
        self.cancellation = CancellationToken()
        self.context = WorkerContext(self.cancellation.flag)
        if not isinstance(checkpoint, str | os.PathLike | None):
            raise InputError(f"checkpoint must be the path of a directory, got {type(checkpoint).__name__}")
        self.checkpoints = None if checkpoint is None else CheckpointStore(Path(checkpoint))
        self.draw_count = 0
        self.seconds_per_draw: float | None = None  # in the latest count of failures
        self._report_progress = progress or (lambda stage, done, planned: None)
        self._own_pool = ThreadPoolExecutor(self.thread_count)
        self._submit: Callable[..., Future[Any]] = (user_pool or self._own_pool).submit
        self._cluster = None if executor is None or user_pool else Cluster(executor, self.thread_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        is_finished = error_type is None and not self.cancellation.is_cancelled
        self.cancellation.cancel_run()
        self._own_pool.shutdown(cancel_futures=True)
        if self.checkpoints:
            self.checkpoints.close_run(is_finished)

    def enable_memoization(self) -> None:
        """Cache completed stages in memory, so that a stage that is requested twice runs once."""
        self.checkpoints = self.checkpoints or CheckpointStore(None)

    @contextmanager
    def exclude_draws(self) -> Iterator[None]:
        """Exclude the draws of the enclosed stages from `draw_count`."""
        draw_count = self.draw_count
        try:
            yield
        finally:
            self.draw_count = draw_count

    def check_cancellation(self) -> bool:
        """Cancel the run if its deadline has expired, and return True if it is cancelled for any reason."""
        if self.deadline.has_expired:
            self.cancellation.cancel_run()
        return self.cancellation.is_cancelled

    def get_chunk_layout(self, allow_remote: bool = True) -> tuple[int, int]:
        """Return the number of concurrent chunks, and their length as a multiple of the local chunk length."""
        if self._cluster and allow_remote:
            return self._cluster.slot_count, _REMOTE_CHUNK_FACTOR
        return self.thread_count, 1

    def map_chunks[C, T](
        self, stage: str, work: Callable[[C], T], chunks: Chunks[C], planned_draws: int
    ) -> Iterator[T]:
        """Yield `work(chunk)` for each of `chunks`, computed on this process's threads."""
        monitor = _Monitor(self, stage, 0, planned_draws)
        for _, _, result in self._run_chunks_in_order(partial(self._submit, work), chunks, monitor, None):
            yield result

    def reduce_chunks(
        self,
        stage: str,
        job: Job,
        iterate_chunks: Callable[[int], Chunks[range]],
        planned_draws: int,
        initial_state: tuple[Any, ...],
        add_result: Callable[[tuple[Any, ...], range, Any], tuple[Any, ...]],
        *,
        checkpoint_key: str | None,
        allow_remote: bool = True,
        allow_partial: bool = False,
        allow_stage_timeout: bool = False,
    ) -> StageProgress:
        """Reduce the results of `job` over `iterate_chunks(first_index)`, resuming from `checkpoint_key`.

        Return the reduction of a prefix of the chunks if the run is cancelled and `allow_partial` is set, or if the
        stage times out and `allow_stage_timeout` is set. Any other cancellation raises `RunCancelled`.
        """
        cluster = self._cluster if allow_remote else None
        stored = self.checkpoints.load_stage(checkpoint_key) if checkpoint_key and self.checkpoints else None
        progress = stored or StageProgress(initial_state)
        self.draw_count += progress.draw_count
        if progress.draw_count >= planned_draws:
            return progress
        submit = cluster.create_submitter(job, self.deadline) if cluster else partial(self._submit, job, self.context)
        start_time = time.perf_counter() - progress.seconds
        try:
            monitor = _Monitor(self, stage, progress.draw_count, planned_draws)
            with closing(
                self._run_chunks_in_order(submit, iterate_chunks(progress.next_index), monitor, cluster)
            ) as results:
                for chunk, draw_count, result in results:
                    state = add_result(progress.state, chunk, result)
                    seconds = time.perf_counter() - start_time
                    progress = StageProgress(state, chunk.stop, progress.draw_count + draw_count, seconds)
                    if checkpoint_key and self.checkpoints:
                        self.checkpoints.store_stage(checkpoint_key, progress)
                        self.deadline.record_checkpoint()
                    is_unfinished = progress.draw_count < planned_draws
                    if allow_stage_timeout and is_unfinished and self.deadline.check_stage_timeout():
                        break
        except (KeyboardInterrupt, RunCancelled) as cause:
            self.cancellation.cancel_run(is_interrupt=isinstance(cause, KeyboardInterrupt))
            if not (allow_partial and progress.next_index):
                raise RunCancelled from None
        return progress

    def _run_chunks_in_order[C, T](
        self, submit: Callable[[C], Future[T]], chunks: Chunks[C], monitor: _Monitor, cluster: Cluster | None
    ) -> Generator[tuple[C, int, T]]:
        """Yield (chunk, draw count, result) in the order of `chunks`, so that no result depends on timing."""
        pending: deque[tuple[Future[T], C, int]] = deque()
        unsubmitted, completed_draws = iter(chunks), monitor.initial_draws
        try:
            while True:
                max_pending = 2 * (cluster.slot_count if cluster else self.thread_count)
                while len(pending) <= max_pending and not self.check_cancellation() and (x := next(unsubmitted, None)):
                    pending.append((submit(x[0]), *x))
                if not pending and next(unsubmitted, None) is None:
                    return
                self._report_progress(monitor.stage, completed_draws, monitor.planned_draws)
                while not self.check_cancellation() and not wait([pending[0][0]], timeout=_POLL_SECONDS).done:
                    if completed_draws == monitor.initial_draws:
                        monitor.log_remaining_time(completed_draws)
                    if cluster:
                        cluster.check_connection()
                if self.cancellation.is_cancelled:
                    running = [future for future, *_ in pending if not future.cancel()]
                    if not cluster:
                        for future in running:
                            future.result()  # raises the error of a sampler that cancelled the run
                    raise RunCancelled
                future, chunk, draw_count = pending.popleft()
                result = cluster.get_result(future) if cluster else future.result()
                self.draw_count += draw_count
                completed_draws += draw_count
                monitor.log_remaining_time(completed_draws + sum(count for other, _, count in pending if other.done()))
                yield chunk, draw_count, result
        except (KeyboardInterrupt, RunCancelled) as cause:
            self.cancellation.cancel_run(is_interrupt=isinstance(cause, KeyboardInterrupt))
            raise RunCancelled from None
        finally:
            for future, *_ in pending:
                future.cancel()


@dataclass
class _Monitor:
    """The name and size of a running stage. It logs the expected duration of a long stage after its first second."""

    executor: ChunkExecutor
    stage: str
    initial_draws: int
    planned_draws: int
    _start_time: float = field(default_factory=time.monotonic)
    _has_logged: bool = False

    def log_remaining_time(self, completed_draws: int) -> None:
        if self._has_logged or (elapsed := time.monotonic() - self._start_time) < 1:
            return
        new_draws = completed_draws - self.initial_draws
        seconds_per_draw = elapsed / new_draws if new_draws > 0 else self.executor.seconds_per_draw or 0.0
        if (seconds := seconds_per_draw * (self.planned_draws - completed_draws)) > _MIN_LOGGED_SECONDS:
            self._has_logged = True
            remaining = self.executor.deadline.remaining_seconds
            limit = f"; the budget expires in {format_duration(remaining)}" if remaining and remaining < seconds else ""
            draws_text = format_count(self.planned_draws)
            _log.info("%s: %s draws, about %s more%s", self.stage, draws_text, format_duration(seconds), limit)


@contextmanager
def create_interruptible_executor(threads: int | None, executor: object = None) -> Iterator[ChunkExecutor]:
    """Yield an executor for a call without partial results. Ctrl-C then raises `KeyboardInterrupt`."""
    try:
        with ChunkExecutor(threads, executor=executor) as chunk_executor:
            yield chunk_executor
    except RunCancelled:
        raise KeyboardInterrupt from None
