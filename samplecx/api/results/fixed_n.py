"""The results of `accuracy` and `failure_probability`, which are computed at one given n."""

import math
from dataclasses import dataclass, field

lazy from matplotlib.axes import Axes

from samplecx.api.labels import Label
from samplecx.api.results.base import SAVED_ONLY, Interval
from samplecx.api.results.monte_carlo import MonteCarloResult, Row
from samplecx.formatting import format_count
lazy from samplecx.report.plots.curves import plot_error_tail


def _format_range(interval: Interval) -> str:
    low, high = (math.inf if endpoint is None else endpoint for endpoint in interval)
    if high == math.inf:
        return "infinite" if low == math.inf else f"at least {low:.4g}"
    return f"in [{low:.4g}, {high:.4g}]" if low else f"at most {high:.4g}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _FixedNResult(MonteCarloResult):
    n: int
    replications: int  # the number from which `counted` was computed
    rollouts: int  # for one estimate

    def _format_estimate(self, name: str, value: float | None, remark: str = "") -> str:
        relation = "is about" if self.label == Label.PREDICTED else "="
        estimate = name if value is None else f"{name} {relation} {value:.4g}{remark},"
        return f"{estimate} {_format_range(self.interval)}, {self._format_guarantee()}"

    def _format_count_details(self, name: str, request: str) -> tuple[str, list[Row], str]:
        rows = []
        if self.label == Label.PREDICTED:
            rows.append(("counted", f"{name} {_format_range(self.counted)}" if self.replications else "nothing"))
        elif self.predicted_interval:
            interval = _format_range(self.predicted_interval)
            rows.append(("predicted", f"{name} is about {self.predicted:.4g}, {interval}, with no guarantee"))
        cost = f"{self._format_rollouts(self.rollouts)}{self.replications:,} replications counted"
        return f"n={format_count(self.n)}, {request}", rows, cost


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Accuracy(_FixedNResult):
    """The error `eps` that the mean of `n` draws exceeds with probability `delta`."""

    type_tag = "accuracy"

    eps: float | None
    rel_eps: float | None  # as a fraction of the target's norm
    delta: float
    tail: list[list[float]] = field(default_factory=list, metadata=SAVED_ONLY)  # [error, fraction above that error]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the probability of exceeding each error on `ax`, and mark `eps` with its interval."""
        return plot_error_tail(self.to_dict(), self.eps, self.delta, ax, self.tail)

    def _format_headline(self) -> str:
        remark = f" ({100 * self.rel_eps:.3g}% of the target)" if self.rel_eps else ""
        return self._format_estimate("eps", self.eps, remark)

    def _format_specific_details(self) -> tuple[str, list[Row], str]:
        return self._format_count_details("eps", f"delta={self.delta:g}")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FailureProbability(_FixedNResult):
    """The probability that the mean of `n` draws has an error of at least `eps`."""

    type_tag = "failure"

    probability: float | None
    failures: int  # among `replications`
    eps: float | None

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot `probability` with its interval on `ax`, in the coordinates of `Accuracy.plot`."""
        return plot_error_tail(self.to_dict(), self.eps, self.probability, ax)

    def _format_headline(self) -> str:
        return self._format_estimate("failure probability", self.probability or None)

    def _format_specific_details(self) -> tuple[str, list[Row], str]:
        return self._format_count_details("probability", self._format_tolerance(self.eps))
