"""Checksummed files that are written atomically, and the cache of compiled kernels that stores them."""

import contextlib
import hashlib
import os
from pathlib import Path

from platformdirs import user_cache_path

from samplecx.storage.atomic import write_file_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def read_checksummed_file(path: Path) -> bytes | None:
    """Return the payload of `path`, or None if it is missing or corrupt, or was written under another file name."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if stored[:_DIGEST_BYTES] == _compute_checksum(path, payload) else None


def write_checksummed_file(path: Path, payload: bytes) -> None:
    with write_file_atomically(path, _compute_checksum(path, payload) + payload, path.parent):
        pass


def get_cache_directory() -> Path:
    return Path(os.environ.get("SAMPLECX_CACHE_DIR") or user_cache_path("samplecx"))


def read_cache_entry(key: str) -> bytes | None:
    return read_checksummed_file(get_cache_directory() / f"{key}.kernel")


def write_cache_entry(key: str, payload: bytes) -> None:
    """Store `payload` under `key`. A write failure is ignored, since it only causes a later recompilation."""
    with contextlib.suppress(OSError):
        write_checksummed_file(get_cache_directory() / f"{key}.kernel", payload)
