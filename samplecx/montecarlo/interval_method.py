"""The `IntervalMethod` interface, which computes confidence intervals for n* from a pilot and further draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from samplecx.montecarlo.counting import FailureCounts
from samplecx.montecarlo.intervals import SampleSizeInterval
from samplecx.montecarlo.pilot_analysis import PilotAnalysis


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The base class of estimates, whose fields determine a result's label and advice."""

    is_converged: bool = False  # the interval has about the requested precision
    assumption: str | None = None  # of the method, beyond independent draws; it makes the label "conditional"
    required_draws: float | None = None  # set if max_draws was too small
    is_infeasible: bool = False  # within max_draws and within its default, so the prediction is the result
    expected_n: float | None = None  # by the pilot's model, unless the counts contradict it
    replications: int = 0
    overflow_count: int = 0


@dataclass(frozen=True, kw_only=True)
class SampleSizeEstimate(Estimate):
    """A confidence interval for n*, and the failure counts that the result plots."""

    interval: SampleSizeInterval = field(default_factory=SampleSizeInterval)
    counts: FailureCounts | None = None
    has_outliers_beyond_horizon: bool = False
    is_inconsistent: bool = False  # two rounds gave disjoint intervals

    def with_counts(self, counts: FailureCounts, interval: SampleSizeInterval) -> Self:
        totals = replace(self, replications=int(counts.schedule.replications[0]), overflow_count=counts.overflow_count)
        return replace(totals, counts=counts, interval=interval)


class IntervalMethod(Protocol):
    """The interface of a method that plans, samples and computes confidence intervals with guaranteed coverage."""

    def refine_intervals(
        self, analyses: Sequence[PilotAnalysis], deltas: Sequence[float], precision: float
    ) -> Iterator[Sequence[SampleSizeEstimate]]:
        """Yield successive estimates, one for each pair of `analyses` and `deltas`, until they reach `precision`.

        All `analyses` share one pilot, which provides the sampler, the streams, the draw limit and `alpha`. Every
        yielded estimate must be valid on its own, because a cancelled run returns the latest estimate.
        """
