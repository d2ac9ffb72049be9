"""Early termination of a run, by a `CancellationToken` or by the `Deadline` of its time budget."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


class CancellationToken:
    """The cancellation state of a run. Compiled kernels poll `flag`, and a sampler that raises also sets it."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, np.int64)
        self.is_interrupted = False  # cancelled by Ctrl-C

    @property
    def is_cancelled(self) -> bool:
        return bool(self.flag[0])

    def cancel_run(self, *, is_interrupt: bool = False) -> None:
        self.flag[0] = 1
        self.is_interrupted |= is_interrupt


class Deadline:
    """A time budget in seconds (None for no limit), and the fraction of it that the current stage may use."""

    def __init__(self, budget: float | None) -> None:
        self.budget = budget
        self.stage_timed_out = False  # a stage ended early to leave time for the later ones
        self.stage_timeouts_disabled = False
        self._end_time = math.inf if budget is None else time.monotonic() + budget
        self._stage_end_time = math.inf
        self._checkpoint_count = self._checkpoint_count_at_stage_start = 0

    @property
    def has_expired(self) -> bool:
        return time.monotonic() > self._end_time

    @property
    def remaining_seconds(self) -> float | None:
        return None if self.budget is None else max(1e-6, self._end_time - time.monotonic())

    def record_checkpoint(self) -> None:
        self._checkpoint_count += 1

    @contextmanager
    def limit_stage_time(self, fraction: float) -> Iterator[None]:
        """Set the enclosed stage's timeout to `fraction` of the remaining time of the run or of an outer stage."""
        outer_stage = self._stage_end_time, self._checkpoint_count_at_stage_start
        if (remaining := self.remaining_seconds) is not None and not self.stage_timeouts_disabled:
            now = time.monotonic()
            self._stage_end_time = now + fraction * min(remaining, self._stage_end_time - now)
            self._checkpoint_count_at_stage_start = self._checkpoint_count
        try:
            yield
        finally:
            self._stage_end_time, self._checkpoint_count_at_stage_start = outer_stage

    def check_stage_timeout(self) -> bool:
        """Return True if the current stage has passed its deadline and has checkpointed at least one chunk.

        A True result sets `stage_timed_out`, which labels the run "partial", so the caller must then stop the stage.
        Without the checkpoint condition, every resumed run could time out at the same chunk.
        """
        has_progressed = self._checkpoint_count > self._checkpoint_count_at_stage_start
        timed_out = has_progressed and time.monotonic() > self._stage_end_time
        self.stage_timed_out |= timed_out
        return timed_out
