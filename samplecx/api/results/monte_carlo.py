"""The fields and text output common to the results of `sample_complexity`, `accuracy` and `failure_probability`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from samplecx.api.labels import Label
from samplecx.api.results.base import SAVED_ONLY, UNSAVED, BaseResult, Interval, JsonObject, format_html_table
from samplecx.formatting import format_count, format_details
from samplecx.montecarlo.target import Target
from samplecx.storage.fingerprint import compute_digest
from samplecx.storage.output_directory import RunKey

type Row = tuple[str, str]

_OPTION_NAMES = ("eps", "rel_eps", "cosine", "n", "delta", "precision", "confidence", "max_draws")


class TargetedResult(BaseResult):
    """A result with a `target` field. `to_dict()` includes the target's description; only `save` writes its vector."""

    def collect_fields(self, metadata: Mapping[str, str] | None = None) -> JsonObject:
        target: Target | None = vars(self)["target"]
        if metadata == SAVED_ONLY:
            return super().collect_fields(metadata) | {"target_value": target and target.value}
        return super().collect_fields() | {"target": target and target.to_dict()}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MonteCarloResult(TargetedResult):
    """An estimate with its interval. An unknown or unbounded value is None. docs/guarantees.md defines the labels."""

    problem: str
    estimator: str
    interval: Interval
    label: Label
    counted: Interval  # from counted failures, so always valid; equal to `interval` unless the label is "predicted"
    predicted: float | None = None  # extrapolated from a model of the pilot, with no guarantee
    predicted_interval: Interval | None = None  # covers the pilot's sampling error, but not the model's error
    draws: int  # the number used for this result
    draws_to_certify: float | None = None  # the approximate `max_draws` that would certify an uncertified result
    seed: int
    settings: Mapping[str, Any]
    target: Target | None
    gradient_norm: float | None
    variance: float | None
    bias: float | None
    bias_error: float | None  # the standard error of `bias`
    noise_scale: float | None
    overflowed: int  # the number of replications that produced NaN or infinity, which count as failures from there on
    notes: tuple[str, ...]
    interrupted: bool = False  # by Ctrl-C
    cut_short: bool = False  # by Ctrl-C or a timeout
    input_key: RunKey | None = field(default=None, metadata=UNSAVED)  # identifies the problem and the estimator

    @property
    def run_key(self) -> RunKey | None:
        key, options = self.input_key, [self.settings.get(name) for name in _OPTION_NAMES]
        return key and RunKey(compute_digest(key.input_digest, options, self.seed), key.sampler_digest, self.cut_short)

    def to_dict(self) -> JsonObject:
        """Return the JSON object, with the subclass's keys directly after "problem" and "estimator"."""
        trailing_keys = {each.name for each in fields(MonteCarloResult)} - {"problem", "estimator"}
        return dict(sorted(super().to_dict().items(), key=lambda item: item[0] in trailing_keys))

    @classmethod
    def restore_fields(cls, saved: JsonObject) -> JsonObject:
        return {"counted": saved.get("interval")} | saved  # the earliest files have no "counted"

    def __repr__(self) -> str:
        return format_details(self._format_headline(), self._format_details())

    def _repr_html_(self) -> str:
        return format_html_table(self._format_headline(), self._format_details())

    def _format_headline(self) -> str:
        raise NotImplementedError

    def _format_specific_details(self) -> tuple[str, list[Row], str]:
        """Return the text of the "question" row, the rows specific to the subclass, and the text of the "cost" row."""
        raise NotImplementedError

    def _format_guarantee(self) -> str:
        if self.label == Label.PREDICTED:
            return "predicted, with no guarantee"
        return f"{self.label} at {100 * self.settings['confidence']:.6g}% confidence"

    @staticmethod
    def _format_rollouts(rollouts: int | None) -> str:
        unit = "rollout" if rollouts == 1 else "rollouts"
        return "" if rollouts is None else f"{format_count(rollouts)} {unit} per estimate; "

    def _format_tolerance(self, eps: float | None) -> str:
        if "cosine" in self.settings:
            return f"cosine={self.settings['cosine']:.15g}"
        relative = f" (rel_eps={self.settings['rel_eps']:g})" if "rel_eps" in self.settings else ""
        return f"eps={eps:.6g}{relative}" if eps else "stopped before the target was computed"

    def _format_details(self) -> list[Row]:
        request, specific_rows, cost = self._format_specific_details()
        settings = (f"{key}={value}" for key, value in self.settings.items() if key not in _OPTION_NAMES)
        rows = [("question", f"{self.estimator} on {self.problem}, {request}")]
        rows += [("settings", " ".join([*settings, f"seed={self.seed}"])), *specific_rows]
        if self.target:
            rows.append(("target", f"{self.target.of}, norm {self.target.formatted_norm} ({self.target.method})"))
        if self.variance is not None and self.bias is not None:
            bias_name = "bias in direction" if "cosine" in self.settings and self.bias else "bias"
            bias = f"{self.bias:.3g}" + (f" ± {self.bias_error:.1g}" if self.bias_error else "")
            scale = "" if self.noise_scale is None else f", noise scale {self.noise_scale:.3g}"
            rows.append(("one draw", f"variance {self.variance:.3g}, {bias_name} {bias}{scale}"))
        return [*rows, ("cost", f"{cost} with {self.draws:,} draws"), *(("note", note) for note in self.notes)]
