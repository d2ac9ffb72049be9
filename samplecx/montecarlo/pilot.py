"""The pilot: the initial sample of a run, and the draw limit of the subsequent stages."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.montecarlo.bias import AnalyticMoments
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import draw_rows
from samplecx.stats.moments import RunningMoments
from samplecx.stats.tails import TailFit

DEFAULT_OPERATIONS = 2e12  # about a minute on two cores
PILOT_OPERATIONS = 4e9
MIN_PILOT_SIZE = 32
MAX_SAMPLE_ELEMENTS = 2e6
_MIN_PREDICTION_DRAWS = 2000
_PILOT_TIME_FRACTION = 0.4


def compute_default_max_draws(sampler: Sampler) -> int:
    return max(3, int(DEFAULT_OPERATIONS / (sampler.sparse_sampler or sampler).operations_per_draw))


def compute_pilot_size(sampler: Sampler, max_draws: float, max_size: int = 100_000) -> int:
    limit = min(max_size, PILOT_OPERATIONS / sampler.operations_per_draw, MAX_SAMPLE_ELEMENTS / sampler.dimension)
    return int(min(max_draws / 20, max(MIN_PILOT_SIZE, limit)))


@dataclass(eq=False, kw_only=True)
class Pilot:
    """A `sampler` with its draw limit and an append-only `sample`. Multiple failure criteria can share one pilot."""

    executor: ChunkExecutor
    sampler: Sampler
    bias_sampler: Sampler | None  # has the same mean as `sampler`; None if that mean is the target
    analytic_moments: AnalyticMoments | None
    streams: Streams
    max_draws: int
    alpha: float
    is_nominally_unbiased: bool  # the mean can differ from the target only if the user's `truth` is wrong
    estimate_outlier_size: Callable[[RunningMoments], float]  # of draws of `bias_sampler` too rare for a sample

    def __post_init__(self) -> None:
        self.sample = np.zeros((0, self.sampler.dimension))
        self._initial_draw_count = self.executor.draw_count
        self._is_enlarged = False

    @property
    def is_unbiased(self) -> bool:
        return self.bias_sampler is None and self.analytic_moments is None

    @property
    def remaining_draws(self) -> int:
        return self.max_draws - (self.executor.draw_count - self._initial_draw_count)

    def exceeds_draw_limits(self, draw_count: float) -> bool:
        """Return True if `draw_count` exceeds both the remaining draws and the default `max_draws`."""
        return draw_count > max(self.remaining_draws, compute_default_max_draws(self.sampler))

    def draw_initial_sample(self) -> None:
        """Draw `sample`, which remains empty if `max_draws` is too small for a pilot."""
        size = compute_pilot_size(self.sampler, self.max_draws)
        if self.sampler.is_python_callback:
            size = max(size, int(min(self.max_draws / 20, _MIN_PREDICTION_DRAWS / 4)))
        if size >= MIN_PILOT_SIZE:
            self._extend_sample(size, "moments")

    def enlarge_sample(self) -> None:
        """Extend `sample` for a run that returns a prediction. Repeated calls have no effect."""
        if not self._is_enlarged:
            self._is_enlarged = True
            base_size = min(self.max_draws, compute_default_max_draws(self.sampler)) / 300
            size = max(min(base_size, 1e6), min(self.remaining_draws / 4, _MIN_PREDICTION_DRAWS, base_size * 75))
            self._extend_sample(min(size, max(MAX_SAMPLE_ELEMENTS / self.sampler.dimension, 100)), "more moments")

    def _extend_sample(self, size: float, stream_name: str) -> None:
        if (row_count := int(size) - len(self.sample)) > 0:
            with self.executor.deadline.limit_stage_time(_PILOT_TIME_FRACTION):
                streams = self.streams.derive_child(stream_name)
                rows = draw_rows(self.executor, self.sampler, streams, row_count, "pilot", allow_timeout=True)
            self.sample = np.concatenate([self.sample, rows]) if len(self.sample) else rows
            self.moments, self.tail = RunningMoments.from_columns(self.sample.T), TailFit.from_sample(self.sample)
