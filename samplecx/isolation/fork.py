"""Function calls in a forked child process, which isolates this process from mutations of the user's objects."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from samplecx.concurrency import suppress_warnings


def call_in_child_process[T](function: Callable[[], T], objects: Iterable[Any], timeout_seconds: float) -> T | None:
    """Call `function` in a child process. Return None if it raises, crashes or times out, or if there is no `fork`.

    The files in `objects` are flushed first, so that their buffered data is not written by both processes.
    """
    for stream in (sys.stdout, sys.stderr, *objects):
        if issubclass(type(stream), io.IOBase):
            with suppress(OSError, ValueError):
                stream.flush()
    receiver, sender = Pipe(duplex=False)
    with receiver, sender, suppress(AttributeError, OSError, EOFError):
        with suppress_warnings(DeprecationWarning):  # warns of a deadlock with other threads, which the timeout covers
            child = os.fork()
        if not child:
            try:
                sender.send(function())
            finally:
                os._exit(0)
        try:
            sender.close()
            return receiver.recv() if receiver.poll(timeout_seconds) else None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return None
