"""Checkpoints, which record the progress of each stage of a run.

A run is a fixed sequence of stages, so it is resumed by rerunning it and loading the completed stages. A stage's
key is a digest of all its inputs, so a checkpoint of another problem, seed or version is never loaded.
"""

import io
import logging
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samplecx.runtime.manifests import InputManifest
from samplecx.storage import cache as disk

CHECKPOINT_DIRECTORY = ".samplecx-checkpoints"
_SECONDS_BETWEEN_WRITES = 0.5
_RUN_TO_WRITE_TIME_RATIO = 30
_log = logging.getLogger("samplecx")


class StageProgress(NamedTuple):
    """The reduced state of a stage after a prefix of its replications or draws."""

    state: tuple[np.ndarray, ...]
    next_index: int = 0
    draw_count: int = 0
    seconds: float = 0.0


class CheckpointStore:
    """The progress of each stage by key. If `output_directory` is None, it is kept in memory only."""

    def __init__(self, output_directory: Path | None) -> None:
        self.directory = output_directory and output_directory / CHECKPOINT_DIRECTORY
        self.manifests: dict[str, InputManifest] = {}  # by the digest of the Python sampler that each belongs to
        self.sampler_digests: dict[int, tuple[object, str]] = {}  # (sampler, digest) by id(sampler)
        self.probe_digest = ""  # of some draws of the run's first Python sampler
        self._stages: dict[str, StageProgress] = {}
        self._unwritten_keys: set[str] = set()
        self._next_write_time = time.monotonic() + _SECONDS_BETWEEN_WRITES
        self._has_written = self._has_warned = False

    def load_stage(self, key: str) -> StageProgress | None:
        if key not in self._stages and self.directory and (payload := disk.read_checksummed_file(self.directory / key)):
            with np.load(io.BytesIO(zlib.decompress(payload)), allow_pickle=False) as arrays:
                next_index, draw_count, seconds, *state = (arrays[f"arr_{i}"] for i in range(len(arrays)))
            self._stages[key] = StageProgress(tuple(state), int(next_index), int(draw_count), float(seconds))
        return self._stages.get(key)

    def store_stage(self, key: str, stage: StageProgress) -> None:
        self._stages[key] = stage
        self._unwritten_keys.add(key)
        if time.monotonic() > self._next_write_time:
            self._write_stages()

    def close_run(self, is_finished: bool) -> None:
        """Write the unsaved stages, unless `is_finished` is True and the first write interval has not elapsed."""
        if self._has_written or not is_finished:
            self._write_stages()

    def _write_stages(self) -> None:
        if self.directory is None:
            return
        self._has_written = True
        start_time = time.monotonic()
        try:
            for manifest in self.manifests.values():  # first, so that no stage on disk has an unlisted input
                manifest.write_digests()
            for key in list(self._unwritten_keys):
                stage = self._stages[key]
                np.savez(stream := io.BytesIO(), stage.next_index, stage.draw_count, stage.seconds, *stage.state)
                disk.write_checksummed_file(self.directory / key, zlib.compress(stream.getvalue(), 1))
                self._unwritten_keys.remove(key)
        except OSError as error:  # the run continues, and a later write may succeed
            if not self._has_warned:
                _log.warning(
                    "cannot write a checkpoint to %s (%s); continuing without it", self.directory, error.strerror
                )
            self._has_warned = True
        now = time.monotonic()
        self._next_write_time = now + max(_SECONDS_BETWEEN_WRITES, _RUN_TO_WRITE_TIME_RATIO * (now - start_time))
