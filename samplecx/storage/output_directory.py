"""An output directory in which a result replaces only an identical result, or an incomplete run with the same inputs.

The files of one run share an index: `result.json` and `result.png`, then `result-1.json` and `result-1.png`. Each file
has a checksum marker, a file named by the hash of its name and content, to verify that it is unmodified.
"""

import contextlib
import hashlib
import itertools
import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
lazy import fcntl
lazy from importlib.metadata import version

from samplecx.errors import InputError
from samplecx.storage.atomic import write_file_atomically

FORMAT = 1
_RECEIPT_DIRECTORY = ".samplecx-written"


class OutputError(InputError):
    """An output directory, or a file in it, cannot be written."""


class RunKey(NamedTuple):
    """A key that is equal for runs with the same inputs, regardless of their budget, threads and cluster."""

    input_digest: str
    sampler_digest: str  # of a Python sampler's code and data; empty for a kernel, or if the run stopped before a draw
    cut_short: bool


@dataclass(frozen=True)
class OutputDirectory:
    path: Path

    def check_writable(self) -> None:
        """Raise OutputError if the directory cannot be written or created. Do not modify the file system."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if "\0" in str(self.path) or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise OutputError(f"cannot write to {self.path}: {nearest} is not a writable directory")

    def write_run(
        self,
        json_name: str,
        values: dict[str, Any],
        companion_names: Sequence[str],
        companions: Iterable[tuple[str, bytes]] = (),
        run_key: RunKey | None = None,
    ) -> dict[str, Path]:
        """Write `values` as JSON, then each (name, content) of `companions`, and return the paths by name.

        `companion_names` lists every file that a run of this kind may have, whether or not this run has it.
        `companions` is consumed after the JSON is on disk, so an error or Ctrl-C while rendering loses no result.
        """
        saved = {"format": FORMAT, **values, "versions": values.get("versions") or _get_versions()}
        content = f"{json.dumps(saved, indent=1, allow_nan=False)}\n".encode()
        result_digest = _compute_result_digest(content)
        marker_lines = [result_digest]
        if run_key and run_key.cut_short:
            marker_lines += [run_key.input_digest, run_key.sampler_digest]
        path = self.path / json_name
        try:
            with _lock_directory(self.path):
                identical, superseded = self._find_replaceable_runs(json_name, companion_names, result_digest, run_key)
                candidates = (_Run(self.path, index, json_name, companion_names) for index in itertools.count())
                for run in itertools.chain(identical, superseded, filter(_Run.is_unused, candidates)):
                    paths = {json_name: (path := run.get_path(json_name))}
                    if _write_file(path, content, marker_lines, may_replace=bool(identical or superseded)):
                        break
                for earlier in superseded:
                    for name in [*companion_names, *([] if earlier is run else [json_name])]:
                        _remove_file(earlier.get_path(name))
                for name, companion in companions:
                    paths[name] = path = run.get_path(name)
                    _write_file(path, companion)
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from None
        return paths

    def _find_replaceable_runs(
        self, json_name: str, companion_names: Sequence[str], result_digest: str, run_key: RunKey | None
    ) -> tuple[list[_Run], list[_Run]]:
        """Return the unmodified runs that match `result_digest`, and the incomplete ones that match `run_key`."""
        pattern = re.compile(rf"{re.escape(Path(json_name).stem)}(?:-([1-9][0-9]*))?\.json")
        indices = sorted(int(match[1] or 0) for name in os.listdir(self.path) if (match := pattern.fullmatch(name)))
        identical: list[_Run] = []
        superseded: list[_Run] = []
        for run in (_Run(self.path, index, json_name, companion_names) for index in indices):
            if not (marker := _find_marker(path := run.get_path(json_name))):
                continue
            earlier_digest, *earlier_key = marker.read_text().split("\n")
            if (earlier_digest or _compute_result_digest(path.read_bytes())) == result_digest:
                identical.append(run)
            elif run_key and earlier_key in ([run_key.input_digest, x] for x in (run_key.sampler_digest, "")):
                superseded.append(run)
        return list(filter(_Run.is_unmodified, identical)), list(filter(_Run.is_unmodified, superseded))


@dataclass(frozen=True)
class _Run:
    """The output files in `directory` that share one run index."""

    directory: Path
    index: int
    json_name: str
    companion_names: Sequence[str]

    def get_path(self, name: str) -> Path:
        """Return the path of `name`, with the index on its first component: `result-1.png`, `figures-1/a.png`."""
        first, *rest = map(Path, name.split("/"))
        return self.directory.joinpath(first.with_stem(f"{first.stem}-{self.index}") if self.index else first, *rest)

    def is_unmodified(self) -> bool:
        """Return True if each companion file is absent or unmodified since samplecx wrote it."""
        return all(not os.path.lexists(x) or _find_marker(x) for x in map(self.get_path, self.companion_names))

    def is_unused(self) -> bool:
        """Return True if none of the run's paths exists, and no subdirectory contains files of an earlier run."""
        if any(os.path.lexists(self.get_path(name)) for name in (self.json_name, *self.companion_names)):
            return False
        subdirectories = {self.get_path(name).parent for name in self.companion_names} - {self.directory}
        return all(
            not os.path.lexists(path) or (path.is_dir() and not any(map(_find_marker, path.iterdir())))
            for path in subdirectories
        )


def _get_versions() -> dict[str, str]:
    libraries = ("samplecx", "numpy", "scipy", "numba", "llvmlite")
    return {name: version(name) for name in libraries} | {"python": platform.python_version()}


def _compute_result_digest(content: bytes) -> str:
    """Hash the JSON `content` without the versions, type tags and timings, which vary between equal results."""
    values = json.loads(content) | {"versions": None, "type": None}
    for row in values.get("estimators", ()):
        row.update(seconds=None, seconds_per_draw=None, type=None)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _get_marker_path(path: Path, content: bytes) -> Path:
    return path.parent / _RECEIPT_DIRECTORY / hashlib.sha256(path.name.encode() + content).hexdigest()


def _find_marker(path: Path) -> Path | None:
    """Return the marker of `path` if it is a regular file that samplecx wrote and that is unchanged."""
    with contextlib.suppress(OSError, UnicodeError):
        if path.is_file(follow_symlinks=False) and (marker := _get_marker_path(path, path.read_bytes())).exists():
            return marker
    return None


def _write_file(path: Path, content: bytes, marker_lines: Sequence[str] = (), may_replace: bool = True) -> bool:
    """Write `path` atomically, with its marker. Return False if it exists and `may_replace` is False."""
    earlier_marker, marker = _find_marker(path), _get_marker_path(path, content)
    try:
        with write_file_atomically(path, content, temporary_directory=marker.parent, sync=True):
            if marker != earlier_marker:
                marker.write_text("\n".join(marker_lines))
            if not may_replace:
                path.touch(exist_ok=False)  # without a directory lock, another writer may have taken this index
    except FileExistsError:
        if may_replace or not os.path.lexists(path):  # raised by mkdir, so the next index would fail too
            raise
        return False
    if earlier_marker and earlier_marker != marker:
        earlier_marker.unlink(missing_ok=True)
    return True


def _remove_file(path: Path) -> None:
    """Remove `path` and its marker, if it has one."""
    if marker := _find_marker(path):
        path.unlink()
        marker.unlink()


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and lock it against other threads and processes if the file system supports locks."""
    (directory / _RECEIPT_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with (directory / _RECEIPT_DIRECTORY / "lock").open("ab") as file, contextlib.ExitStack() as cleanup:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
                cleanup.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough if a forked child has a copy
        yield
