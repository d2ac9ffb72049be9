"""Execution on other processes and machines through `concurrent.futures` or Dask, which schedule the tasks."""

import logging
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager
from typing import Any
lazy import asyncio

lazy import cloudpickle

from samplecx.compiler.kernel import SOURCE_DIGEST
from samplecx.errors import ClusterError, InputError
from samplecx.runtime.deadline import Deadline
from samplecx.runtime.worker import Job, run_serialized_job

_CONNECT_SECONDS = 3
_MIN_SHARED_BYTES = 1 << 18  # Dask schedules the tasks that share an input on the worker that holds it
_SECONDS_BETWEEN_SLOT_COUNTS = 2.0
_log = logging.getLogger("samplecx")


class Cluster:
    """An adapter for a `concurrent.futures.Executor` or a Dask client."""

    def __init__(self, executor: Any, thread_count: int) -> None:
        distributed = sys.modules.get("distributed")  # a caller that has a client has imported it
        self._client = executor if distributed and isinstance(executor, distributed.Client) else None
        self._executor = self._client.get_executor(pure=False) if self._client else executor
        if not isinstance(self._executor, Executor):
            raise InputError(
                f"executor must be a concurrent.futures.Executor or a Dask client, got {type(executor).__name__}"
            )
        self._slot_count = max(thread_count, getattr(executor, "_max_workers", 0))  # the size has no public name
        self._slot_count_time = -_SECONDS_BETWEEN_SLOT_COUNTS
        self._was_empty = False

    @property
    def slot_count(self) -> int:
        """The number of chunks that can run concurrently, which changes as a Dask cluster scales."""
        if self._client and time.monotonic() > self._slot_count_time + _SECONDS_BETWEEN_SLOT_COUNTS:
            with self._convert_connection_errors():
                thread_count = sum(self._client.nthreads().values())
            if not (thread_count or self._was_empty):
                _log.warning("the Dask scheduler has no workers; waiting for one to connect")
            self._slot_count, self._was_empty = max(thread_count, 1), not thread_count
            self._slot_count_time = time.monotonic()
        return self._slot_count

    def create_submitter(self, job: Job, deadline: Deadline) -> Callable[[range], Future[Any]]:
        """Serialize `job` once, and return a function that submits one chunk of it."""
        try:
            payload = zlib.compress(cloudpickle.dumps(job), 1)
        except Exception as error:  # pickling runs the user's code
            raise InputError(f"the problem cannot be sent to the executor, because pickling failed: {error}") from None
        if self._client and len(payload) > _MIN_SHARED_BYTES:  # as a task: scattered data is lost with its worker
            with self._convert_connection_errors():
                payload = self._client.submit(bytes, payload, pure=False)

        def submit_chunk(chunk: range) -> Future[Any]:
            timeout = deadline.remaining_seconds
            with self._convert_connection_errors():
                return self._executor.submit(run_serialized_job, SOURCE_DIGEST, payload, chunk, timeout)

        return submit_chunk

    @staticmethod
    def get_result[T](future: Future[T]) -> T:
        """Return the result of `future`, or raise `ClusterError` if its task was cancelled or its worker was lost."""
        if future.cancelled():
            raise _create_disconnect_error("the executor cancelled a task")
        error = future.exception()
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
            raise _create_disconnect_error(error)
        return future.result()

    def check_connection(self) -> None:
        if self._client and self._client.status != "running":
            raise _create_disconnect_error(f"the Dask client's status is {self._client.status!r}")

    @contextmanager
    def _convert_connection_errors(self) -> Iterator[None]:
        try:
            self.check_connection()
            yield
        except (OSError, RuntimeError) as error:
            raise _create_disconnect_error(error) from None


def _create_disconnect_error(cause: object) -> ClusterError:
    return ClusterError(f"lost the connection to the workers ({cause}); a run with checkpoint (--out) can be resumed")


@contextmanager
def connect_to_scheduler(address: str | None) -> Iterator[object]:
    """Yield a Dask client for the scheduler at `address`, or None if `address` is None."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise InputError(f"--scheduler {address} requires Dask: pip install 'samplecx[dask]'") from None

    async def check_identity() -> None:
        """Query the server first, because a client blocks on an open port that never replies, like the dashboard's."""
        connection_args = distributed.Security().get_connection_args("client")
        async with distributed.rpc(address, connection_args=connection_args) as server:
            if (server_type := (await server.identity())["type"]) != "Scheduler":
                raise OSError(f"expected a server of type 'Scheduler', found {server_type!r}")

    try:
        asyncio.run(asyncio.wait_for(check_identity(), _CONNECT_SECONDS))
        client = distributed.Client(address, timeout=10 * _CONNECT_SECONDS, set_as_default=False)
    except Exception as error:  # the bytes of another protocol can raise any exception
        cause = f"no response in {_CONNECT_SECONDS} s" if isinstance(error, TimeoutError) else error
        raise ClusterError(f"cannot reach a Dask scheduler at {address}: {cause}") from None
    with client:
        yield client
