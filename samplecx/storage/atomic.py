"""Atomic replacement of a file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_file_atomically(path: Path, content: bytes, temporary_directory: Path, sync: bool = False) -> Iterator[None]:
    """Write `content` to a temporary file, and rename it to `path` if the `with` block raises no exception.

    Without `sync`, a power failure can leave an empty file instead of the previous content.
    """
    temporary_directory.mkdir(parents=True, exist_ok=True)
    temporary_path = temporary_directory / f"{uuid.uuid4().hex}.draft"
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        yield
        temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
