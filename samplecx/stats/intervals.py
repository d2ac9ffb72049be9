"""The common type of a point estimate with a lower and an upper bound."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class IntervalEstimate[T]:
    """A point estimate of a quantity whose true value lies in [`low`, `high`]."""

    low: T
    estimate: T
    high: T
