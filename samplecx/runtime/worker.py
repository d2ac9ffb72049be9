"""The context in which a chunk runs: a thread of this process, or a remote worker that received the job."""

import pickle
import threading
import zlib
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from samplecx.compiler.backends.cpu import HostLauncher
from samplecx.compiler.kernel import SOURCE_DIGEST
from samplecx.errors import ClusterError
from samplecx.runtime.sampler import Sampler


class RunCancelled(Exception):
    """The run was cancelled, because its time budget expired or the user pressed Ctrl-C."""


@dataclass(frozen=True)
class WorkerContext:
    """The cancellation flag that kernels poll, and a per-thread cache of launchers."""

    cancellation_flag: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    thread_state: threading.local = field(default_factory=threading.local)

    def get_launcher(self, sampler: Sampler) -> HostLauncher:
        """Return this thread's launcher of `sampler`. Each thread caches its last three."""
        cache = vars(self.thread_state).setdefault("launchers", deque(maxlen=3))
        for cached_sampler, launcher in cache:
            if cached_sampler is sampler:
                return launcher
        cache.append((sampler, launcher := sampler.create_launcher()))
        return launcher


class Job(Protocol):
    """A picklable, pure function of a range of replications."""

    def __call__(self, context: WorkerContext, chunk: range, /) -> Any: ...


@lru_cache(maxsize=2)
def _deserialize_job(payload: bytes) -> tuple[Job, threading.local]:
    try:
        return pickle.loads(zlib.decompress(payload)), threading.local()
    except (ImportError, AttributeError) as error:
        raise ClusterError(f"a worker cannot import a problem dependency ({error}); install it on each node") from None


def run_serialized_job(source_digest: str, payload: bytes, chunk: range, timeout: float | None) -> object:
    """Run `chunk` of the pickled job `payload` on a remote worker, which has no stop flag, for `timeout` s at most."""
    if source_digest != SOURCE_DIGEST:
        raise ClusterError(
            f"a worker runs another version of samplecx (source digest {SOURCE_DIGEST:.8}, expected "
            f"{source_digest:.8}); install the same version on every machine"
        )
    job, thread_state = _deserialize_job(payload)
    context = WorkerContext(thread_state=thread_state)
    timer = threading.Timer(min(timeout or np.inf, threading.TIMEOUT_MAX), context.cancellation_flag.fill, [1])
    timer.daemon = True
    timer.start()
    try:
        result = job(context, chunk)
    except BaseException:
        _deserialize_job.cache_clear()  # the cached launchers hold the error
        raise
    finally:
        timer.cancel()
    if context.cancellation_flag[0]:
        raise RunCancelled
    return result
