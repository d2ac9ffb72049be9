"""The verdicts on a claim, and the kinds of evidence that support them."""

from dataclasses import dataclass
from enum import StrEnum


class VerdictKind(StrEnum):
    """The outcome of a claim, a point or an exponent. The values appear in JSON."""

    VIOLATED = "violated"
    HOLDS = "holds"
    UNDECIDED = "undecided"
    NOT_APPLICABLE = "not applicable"
    CONSISTENT = "consistent"  # for a rate
    INCONSISTENT = "inconsistent"  # for a rate
    FITTED = "fitted"  # for a point that was measured only to fit an exponent


class EvidenceKind(StrEnum):
    """The method that produced a measurement or a verdict. Each value is the method's default message."""

    EXACT_DISTRIBUTION = "exact law"
    EXACT_RECURSION = "exact recursion"
    EXACT_BIAS = "the exact bias and Chebyshev's inequality"
    MULTINOMIAL_COUNTS = "multinomial counts"
    CALCULATION = "calculation"
    SAMPLING = "sampling"  # a confidence interval from draws or replications
    SAMPLE_MAXIMUM = "sample maximum"  # applies only to the samples that were drawn
    INTERVAL = "interval"  # the confidence interval of a search for n*
    SEQUENTIAL_TEST = "sequential test"
    BIAS = "bias"  # the bias exceeds eps, so no large n suffices
    NONE = "none"  # the message gives the reason why there is no verdict

    @property
    def article(self) -> str:
        """The grammatical article that precedes a message of this kind inside a sentence."""
        return "the " if self in (self.EXACT_DISTRIBUTION, self.EXACT_RECURSION) else ""

    def format_caveat(self, point_count: int) -> str | None:
        """Return the summary's caveat on `point_count` points decided by this method, or None if none applies."""
        if self in (self.EXACT_DISTRIBUTION, self.EXACT_BIAS, self.MULTINOMIAL_COUNTS):
            return f"{point_count} by {self.article}{self}"
        return "on the samples drawn" if self is self.SAMPLE_MAXIMUM else None


@dataclass(frozen=True)
class Evidence:
    """The evidence for a measurement or a verdict. Code branches on `kind`; `message` is for display only."""

    kind: EvidenceKind
    detail: str | None = None

    @classmethod
    def from_reason(cls, reason: object) -> Evidence:
        return cls(EvidenceKind.NONE, str(reason))

    @property
    def message(self) -> str:
        return self.kind.value if self.detail is None else self.detail
