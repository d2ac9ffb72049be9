"""A global lock for process-wide state, and fork handlers that keep that state consistent in a child process.

A child inherits only the forking thread, so a lock that another thread held is never released. `os.fork` therefore
waits until no other thread holds one of the locks that samplecx uses.
"""

import _imp
import concurrent.futures.thread  # noqa: F401  # these two register fork handlers, which must run after this module's
import logging  # noqa: F401
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from types import FrameType

# Guards the kernel compiler, Matplotlib's rcParams and the warnings filters. Never wait for a thread while holding it.
PROCESS_STATE_LOCK = threading.RLock()
_LIBRARY_LOCKS = {"numba.core.compiler_lock": "global_compiler_lock", "llvmlite.binding.ffi": "lib._lock"}
_IMPORT_TIMEOUT_SECONDS = 30.0  # the import may itself be waiting for the forking thread
_POLL_SECONDS = 0.01
_fork_state = threading.local()


@contextmanager
def suppress_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore warnings of `category` under the lock, because `catch_warnings` is not thread-safe."""
    with PROCESS_STATE_LOCK, warnings.catch_warnings(action="ignore", category=category):
        yield


def _is_importing_for_samplecx(frame: FrameType | None) -> bool:
    """Return True if the stack that ends in `frame` is importing a samplecx module, or a module for samplecx."""
    is_importing = False
    while frame:
        is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        is_loader = is_importing and frame.f_code.co_name == "_find_and_load"
        module_name = frame.f_locals.get("name", "") if is_loader else frame.f_globals.get("__name__", "")
        if is_importing and module_name.partition(".")[0] == __package__:
            return True
        frame = frame.f_back
    return False


def _acquire_locks() -> None:
    """Acquire the locks in their nesting order, after waiting until no other thread holds a module's import lock."""
    deadline, own_thread = time.monotonic() + _IMPORT_TIMEOUT_SECONDS, threading.get_ident()
    while True:
        with ExitStack() as locks:
            locks.enter_context(PROCESS_STATE_LOCK)
            for module_name, attribute in _LIBRARY_LOCKS.items():
                with suppress(KeyError, AttributeError):  # the module is not imported yet
                    locks.enter_context(attrgetter(attribute)(sys.modules[module_name]))
            _imp.acquire_lock()  # blocks new imports
            locks.callback(_imp.release_lock)
            frames = [frame for thread, frame in sys._current_frames().items() if thread != own_thread]
            if time.monotonic() > deadline or not any(map(_is_importing_for_samplecx, frames)):
                _fork_state.locks = locks.pop_all()
                return
        time.sleep(_POLL_SECONDS)


def _release_locks() -> None:
    if locks := vars(_fork_state).pop("locks", None):
        locks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
