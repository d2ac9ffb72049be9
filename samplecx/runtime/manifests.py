"""Manifests of the files that a Python sampler read. A change to any of them invalidates its checkpoints."""

import glob
import hashlib
import json
import logging
import os
import uuid
from pathlib import Path

from samplecx.isolation.recording import AccessLog, FileVersion, get_file_version
from samplecx.storage import cache as disk
from samplecx.storage.fingerprint import Fingerprint, compute_digest

_MAX_HASHED_BYTES = 1 << 28  # a larger file is identified by its size and modification time
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
_log = logging.getLogger("samplecx")


class InputManifest:
    """A digest of each input file, and a random version string that is part of every checkpoint's name.

    The version is preserved across runs only while all the digests match. Files are added during the run, so the list
    includes a file that few draws read.
    """

    def __init__(self, path: Path, fingerprint: Fingerprint, log: AccessLog, is_remote: bool) -> None:
        """Initialise the manifest at `path`. If `is_remote`, reads are not logged, so sibling files are inputs too."""
        self.logs, self.version = {log}, uuid.uuid4().hex
        self._path, self._is_remote, self._connection = path, is_remote, fingerprint.connection
        self._named_paths = {name: get_file_version(name) for name in fingerprint.paths}
        self._digests: dict[str, str] = {}
        self._written: str | None = None
        if not self._find_external_source() and (payload := disk.read_checksummed_file(path)):
            version, digests = json.loads(payload)
            is_unchanged = all(self._compute_digest(name, get_file_version(name)) == x for name, x in digests.items())
            if is_unchanged and self._exclude_outputs(self._named_paths).keys() <= digests.keys():
                self.version, self._digests = version, digests

    def _find_external_source(self) -> str | None:
        return self._connection or next((log.external_source for log in self.logs if log.external_source), None)

    def _compute_digest(self, name: str, version_at_read: FileVersion) -> str:
        """Return a digest of the file `name`, or a random value if it has changed since `version_at_read`."""
        try:
            if os.path.isdir(name):
                return compute_digest(
                    sorted(set(os.listdir(name)) - {self._path.parent.name, self._path.parent.parent.name})
                )
            if (version := get_file_version(name)) != version_at_read:
                return uuid.uuid4().hex
            if version is None or version[0] > _MAX_HASHED_BYTES or not os.path.isfile(name):
                return compute_digest(version)
            with open(name, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            return compute_digest(error.errno)

    def _list_inputs(self) -> dict[str, FileVersion]:
        inputs = {name: version for log in self.logs for name, version in log.read_paths.copy().items()}
        inputs |= self._named_paths
        if self._is_remote:
            for directory, suffix in {(os.path.dirname(x), os.path.splitext(x)[1]) for x in inputs}:
                siblings = glob.glob(os.path.join(glob.escape(directory), f"*{glob.escape(suffix)}")) if suffix else []
                inputs = {name: get_file_version(name) for name in siblings} | inputs
        return self._exclude_outputs(inputs)

    def _exclude_outputs(self, inputs: dict[str, FileVersion]) -> dict[str, FileVersion]:
        ignored = (*_SYSTEM_DIRECTORIES, *map(os.path.abspath, (self._path.parent, disk.get_cache_directory())))
        outputs = set().union(*(log.written_paths.copy() - log.read_paths.keys() for log in self.logs))
        return {name: x for name, x in inputs.items() if not name.startswith(ignored) and name not in outputs}

    def write_digests(self) -> None:
        for name, version in self._list_inputs().items():
            if name not in self._digests:
                self._digests[name] = self._compute_digest(name, version)
        source = self._find_external_source()
        payload = "" if source else json.dumps([self.version, self._digests])
        if payload != self._written:
            disk.write_checksummed_file(self._path, payload.encode())
            self._written = payload
            if source:
                _log.warning(
                    "this run cannot be resumed: the sampler's data may change unobserved (through %s)", source
                )
