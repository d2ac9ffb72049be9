"""Wrappers for the standard streams that escape control characters and defer write errors."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from samplecx.errors import InputError
from samplecx.formatting import escape_control_characters


def print_lines(*lines: str) -> None:
    print(*map(escape_control_characters, lines), sep="\n", flush=True)


def print_object(value: object) -> None:
    """Print `str(value)`, which may have several lines."""
    print_lines(*str(value).split("\n"))


def print_error(*lines: str) -> None:
    print(*map(escape_control_characters, lines), sep="\n", file=sys.stderr, flush=True)


class GuardedStream:
    """A text stream that discards its output after the first failed write, and records the error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._error: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._catch_write_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._catch_write_error():
            self._stream.flush()

    def raise_write_error(self) -> None:
        """Raise `InputError` if a write failed, unless the cause was a broken pipe."""
        self.flush()
        if self._error and not isinstance(self._error, BrokenPipeError):
            raise InputError(f"cannot write to standard output: {self._error.strerror}")

    @contextmanager
    def _catch_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = error
            with open(os.devnull, "wb") as null_device:  # also serves the interpreter's final flush
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextmanager
def guard_streams() -> Iterator[GuardedStream]:
    """Wrap `sys.stdout` and `sys.stderr`, and yield the stdout wrapper. A stream closed at start-up is None."""
    with open(os.devnull, "w") as null_device:
        stdout, stderr = GuardedStream(sys.stdout or null_device), GuardedStream(sys.stderr or null_device)
        with redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                yield stdout
            finally:
                stdout.flush()
                stderr.flush()


class _ErrorStreamHandler(logging.Handler):
    """A handler that looks up `sys.stderr` for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print_error(f"samplecx: {record.getMessage()}")


def _print_warning(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
    print_error(*warnings.formatwarning(message, category, filename, lineno).rstrip("\n").split("\n"))


@contextmanager
def print_diagnostics() -> Iterator[None]:
    """Print warnings and the INFO records of the logger "samplecx" with `print_error`."""
    logger, handler = logging.getLogger("samplecx"), _ErrorStreamHandler()
    with ExitStack() as cleanup:
        cleanup.callback(setattr, warnings, "showwarning", warnings.showwarning)
        cleanup.callback(setattr, logger, "propagate", logger.propagate)
        cleanup.callback(logger.setLevel, logger.level)
        cleanup.callback(logger.removeHandler, handler)
        warnings.showwarning, logger.propagate = _print_warning, False  # type: ignore[assignment]
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        yield
