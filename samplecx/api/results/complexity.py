"""The results of `sample_complexity` and `failure_curve`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from samplecx.api.labels import Label
from samplecx.api.results.base import UNSAVED, Interval, JsonObject
from samplecx.api.results.monte_carlo import MonteCarloResult, Row, TargetedResult
from samplecx.errors import InputError
from samplecx.formatting import convert_to_json_value, format_count, format_interval
from samplecx.montecarlo.target import Target
lazy from samplecx.report.plots import curves

_SAVED_POINT_COUNT = 1000
_CURVE_COLUMNS = ("n", "failures", "replications")


@dataclass(frozen=True, eq=False, repr=False)
class Curve(TargetedResult):
    """The number of replications that failed at each sample size in `n`."""

    type_tag = "curve"

    n: np.ndarray
    failures: np.ndarray
    replications: np.ndarray | int
    eps: float
    estimator: str
    overflowed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    target: Target | None = None

    @property
    def rate(self) -> np.ndarray:
        return self.failures / self.replications

    def __repr__(self) -> str:
        endpoints = (f"{self.rate[i]:.3g} at n = {self.n[i]:,}" for i in (0, -1))
        return f"failure rate of {self.estimator} at eps={self.eps:.6g}: {' and '.join(endpoints)}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: getattr(self, name) for name in (*_CURVE_COLUMNS, "rate")})

    def plot(self, ax: Axes | None = None) -> Axes:
        return curves.plot_failure_rate(self.to_frame(), self.estimator, self.eps, ax, self.settings.get("cosine"))

    def downsample_columns(self) -> dict[str, np.ndarray]:
        """Return `n`, `failures` and `replications` at up to 1,000 indices that are evenly spaced on a log scale."""
        indices = np.arange(len(self.n))
        if len(self.n) > _SAVED_POINT_COUNT:
            indices = np.unique(np.geomspace(1, len(self.n), _SAVED_POINT_COUNT).round().astype(int)) - 1
        return {name: np.broadcast_to(getattr(self, name), self.n.shape)[indices] for name in _CURVE_COLUMNS}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(MonteCarloResult):
    """A sample complexity. `interval` contains `n` (n*) and `n_stable` at the requested confidence, up to `horizon`.

    If `label` is "predicted", all three are extrapolated, and only `counted` has a guarantee.
    """

    type_tag = "result"

    n: int | None
    n_stable: int | None
    fails_again: Interval | None = None  # the approximate range of n that fail although a smaller n passes
    horizon: int  # the largest n that was simulated
    rollouts: int | None  # for one estimate at n*
    eps: float | None
    delta: float
    exact: int | None  # from a closed-form error distribution, if one is known
    curve: Curve | None = field(default=None, metadata=UNSAVED)  # `to_saved_dict` adds a downsampled copy
    bounds: list[JsonObject] | None = field(default=None, metadata=UNSAVED)  # from --upper, --lower and --bounds

    def to_dict(self) -> JsonObject:
        return super().to_dict() | ({} if self.bounds is None else {"bounds": self.bounds})

    def to_saved_dict(self) -> JsonObject:
        return super().to_saved_dict() | {
            "curve": self.curve and convert_to_json_value(self.curve.downsample_columns())
        }

    @classmethod
    def restore_fields(cls, saved: JsonObject) -> JsonObject:
        return super().restore_fields(saved) | {"curve": saved.get("curve") and saved | saved["curve"]}

    def _format_details(self) -> list[Row]:
        texts = [bound["text"] for bound in self.bounds or []]
        if self.bounds == []:
            texts = ["the papers state no explicit bound for this estimator and problem"]
        return super()._format_details() + [("bound", text) for text in texts]

    def _format_headline(self) -> str:
        if self.label == Label.UNREACHABLE and "cosine" in self.settings:
            return "unreachable: the draws' own mean has too small a cosine with the target, so no large n suffices"
        if self.label == Label.UNREACHABLE:
            return f"unreachable: the bias, {self.bias:.3g}, is at least eps, so no large n suffices"
        if self.label == Label.PREDICTED:
            return f"n* is about {self._format_prediction()}, {self._format_guarantee()}"
        interval = f"{format_interval(*self.interval)}, {self._format_guarantee()}"
        if self.n_stable is None:
            return f"n* {interval}"
        if self.n_stable != self.n:
            return f"n_stable = {self.n_stable:,} (first passes at n* = {self.n:,}), {interval}"
        return f"n* = {self.n:,}, {interval}"

    def _format_prediction(self) -> str:
        assert self.predicted and self.predicted_interval
        low, high = self.predicted_interval
        interval = f"in [{format_count(low)}, {format_count(high)}]" if high else f"at least {format_count(low)}"
        return f"{format_count(np.ceil(self.predicted))}, {interval}"

    def _format_specific_details(self) -> tuple[str, list[Row], str]:
        rows = []
        if self.fails_again:
            low, high = self.fails_again
            end = f"to {high:,}" if high else "on, as far as was simulated"
            rows.append(("relapse", f"a smaller n passes, but it fails again from about n = {low:,} {end}"))
        if self.exact is not None:
            rows.append(("exact law", f"n* = {format_count(self.exact)}"))
        if self.label == Label.PREDICTED:
            rows.append(("counted", f"n* {format_interval(*self.counted)}"))
        elif self.predicted_interval:
            rows.append(("predicted", f"n* is about {self._format_prediction()}, with no guarantee"))
        request = f"{self._format_tolerance(self.eps)}, delta={self.delta:g}"
        return request, rows, f"{self._format_rollouts(self.rollouts)}searched to n = {self.horizon:,}"

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the failure rate against n on `ax`, and mark `delta` and the interval."""
        if self.curve is None:
            raise InputError(f"cannot plot this {self.label} result: curve is None, so it has no failure counts")
        predicted = self.predicted if self.predicted_interval else None
        return curves.mark_sample_size(self.curve.plot(ax), self.delta, self.counted, self.exact, predicted)
