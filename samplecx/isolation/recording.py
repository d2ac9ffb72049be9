"""A record of the files, processes and connections that the user's code opens, made with Python's audit events."""

import os
import sys
import threading
from dataclasses import dataclass, field
from functools import cache
from traceback import walk_stack
from typing import Any

type FileVersion = tuple[int, int] | None  # size and modification time in nanoseconds; None if there is no such file

_PATH_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect"}
_EXTERNAL_EVENTS = {"subprocess.Popen", "os.system", "os.posix_spawn", "socket.connect"}
_RECORDED_EVENTS = frozenset(_PATH_EVENTS | _EXTERNAL_EVENTS)
_active_logs: list[tuple[AccessLog, int]] = []  # with the thread that activated it


@dataclass(eq=False)
class AccessLog:
    """A context manager that logs file accesses. It includes reads by all threads, which user code may start."""

    read_paths: dict[str, FileVersion] = field(default_factory=dict)  # the version at the first read
    written_paths: set[str] = field(default_factory=set)
    external_source: str | None = None  # the audit event, if the code started a process or opened a connection

    def __enter__(self) -> None:
        _install_audit_hook()
        _active_logs.append((self, threading.get_ident()))

    def __exit__(self, *_: object) -> None:
        _active_logs.remove((self, threading.get_ident()))


def get_file_version(path: str) -> FileVersion:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    return status.st_size, status.st_mtime_ns


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_event)


def _is_importing() -> bool:
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in walk_stack(sys._getframe()))


def _record_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Add `event` to the active logs, except during an import, whose input is stored in the module's globals."""
    if not _active_logs or event not in _RECORDED_EVENTS or _is_importing():
        return
    for log, thread in list(_active_logs):
        is_own_thread = thread == threading.get_ident()
        if event in _EXTERNAL_EVENTS and is_own_thread:
            log.external_source = event
        elif event in _PATH_EVENTS and isinstance(arguments[0], str | bytes | os.PathLike | None):
            path = os.path.abspath(os.fsdecode(arguments[0] or "."))
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
            if is_write and is_own_thread:
                log.written_paths.add(path)
            elif not is_write and path not in log.written_paths and path not in log.read_paths:
                log.read_paths[path] = get_file_version(path)
