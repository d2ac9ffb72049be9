"""The result of `compare`."""

import math
from dataclasses import dataclass, field

lazy import pandas as pd
lazy from matplotlib.axes import Axes

from samplecx.api.labels import Label
from samplecx.api.results.base import UNSAVED, BaseResult, JsonObject, format_html_table
from samplecx.api.results.complexity import Result
from samplecx.estimators.registry import NAMED_ESTIMATORS
from samplecx.formatting import convert_to_json_value, escape_control_characters, format_count, format_table
from samplecx.storage.fingerprint import compute_digest
from samplecx.storage.output_directory import RunKey
lazy from samplecx.report.plots.comparison import plot_comparison


def _list_tuned_parameters() -> list[str]:
    return sorted({each.tuned_parameter for each in NAMED_ESTIMATORS.values() if each.tuned_parameter}, reverse=True)


@dataclass(frozen=True)
class Entry:
    """The result of one estimator at one checkpoint."""

    name: str
    checkpoint: int
    result: Result
    rollouts_per_draw: int
    seconds_per_draw: float | None  # measured on this machine, on all threads

    @property
    def rollout_range(self) -> tuple[float, float]:
        low, high = self.result.counted
        if self.result.label == Label.UNREACHABLE:
            return math.inf, math.inf
        return low * self.rollouts_per_draw, (high or math.inf) * self.rollouts_per_draw

    @property
    def sample_size(self) -> float | None:
        return self.result.n_stable or (None if self.result.label == Label.UNREACHABLE else self.result.predicted)

    def to_row(self) -> JsonObject:
        result = self.result
        return {
            "checkpoint": self.checkpoint,
            "estimator": self.name,
            **{name: getattr(result, name) for name in ("n", "n_stable")},
            **result.counted._asdict(),
            **{name: getattr(result, name) for name in ("label", "predicted", "rollouts")},
            "rollouts_per_draw": self.rollouts_per_draw,
            "seconds": self.sample_size and self.seconds_per_draw and self.sample_size * self.seconds_per_draw,
            **{name: getattr(result, name) for name in ("bias", "variance", "noise_scale", "gradient_norm")},
            **{name: result.settings.get(name) for name in _list_tuned_parameters()},
        }

    def format_cells(self) -> list[str]:
        row, n = self.to_row(), self.sample_size
        prefix = "" if row["n_stable"] and row["label"] != Label.PREDICTED else "~"
        draws, rollouts = (f"{prefix}{format_count(n * x)}" if n else "-" for x in (1, self.rollouts_per_draw))
        numbers = ["-" if row[name] is None else f"{row[name]:.3g}" for name in ("seconds", "bias", "variance")]
        setting = next((f"{name}={row[name]:g}" for name in _list_tuned_parameters() if row[name]), "")
        interval = f"[{row['low']:,}, {'∞' if row['high'] is None else format(row['high'], ',')}]"
        return [self.name, draws, interval, row["label"], rollouts, *numbers, setting]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(BaseResult):
    """The sample complexities of several estimators against one target, at one or more checkpoints."""

    type_tag = "comparison"

    entries: tuple[Entry, ...]
    plan_digest: str = field(default="", metadata=UNSAVED)  # of all estimators and thetas, even if Ctrl-C skipped some

    def __getitem__(self, name: str) -> Result:
        """Return the result of the estimator `name` at the last checkpoint."""
        return {entry.name: entry.result for entry in self.entries}[name]

    @property
    def checkpoints(self) -> range:
        return range(self.entries[-1].checkpoint + 1)

    @property
    def interrupted(self) -> bool:
        return self.entries[-1].result.interrupted

    @property
    def cut_short(self) -> bool:
        return any(entry.result.cut_short for entry in self.entries)

    @property
    def run_key(self) -> RunKey | None:
        key = self.entries[0].result.run_key
        return key and RunKey(compute_digest(key.input_digest, self.plan_digest), key.sampler_digest, self.cut_short)

    def _select_entries(self, checkpoint: int) -> list[Entry]:
        return [entry for entry in self.entries if entry.checkpoint == self.checkpoints[checkpoint]]

    def contenders(self, checkpoint: int = -1) -> list[str]:
        """Return the estimators that may require the fewest rollouts at `checkpoint`, or [] if none reaches eps."""
        ranges = {entry.name: entry.rollout_range for entry in self._select_entries(checkpoint)}
        min_high = min(high for _, high in ranges.values())
        return [name for name, (low, _) in ranges.items() if low <= min_high < math.inf]

    def find_cheapest(self, checkpoint: int = -1) -> str | None:
        """Return the estimator with the fewest rollouts at `checkpoint`, "tie", or None for an unbounded interval."""
        names = self.contenders(checkpoint)
        contenders = [entry for entry in self._select_entries(checkpoint) if entry.name in names]
        if not names or any(entry.result.counted.high is None for entry in contenders):
            return None
        return names[0] if len(names) == 1 else "tie"

    cheapest = property(find_cheapest)

    def _build_row(self, entry: Entry) -> JsonObject:
        return entry.to_row() | {"contender": entry.name in self.contenders(entry.checkpoint)}

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(map(self._build_row, self.entries))

    def to_dict(self) -> JsonObject:
        rows = [entry.result.to_dict() | self._build_row(entry) for entry in self.entries]
        values = {"estimators": rows, "cheapest": self.cheapest, "contenders": self.contenders()}
        return convert_to_json_value({"type": self.type_tag} | values)

    def to_saved_dict(self) -> JsonObject:
        rows = [
            entry.result.to_saved_dict() | self._build_row(entry) | {"seconds_per_draw": entry.seconds_per_draw}
            for entry in self.entries
        ]
        return self.to_dict() | {"estimators": convert_to_json_value(rows)}

    @classmethod
    def restore_fields(cls, saved: JsonObject) -> JsonObject:
        entries = []
        for row in saved["estimators"]:
            n = row["n_stable"] or row["predicted"]
            timing = {"seconds_per_draw": row["seconds"] / n if n and row["seconds"] else None}  # for `--json` output
            result = row | {"estimator": row["estimator"].partition(" #")[0], "versions": saved.get("versions")}
            entries.append(timing | row | {"name": row["estimator"], "result": result})
        return saved | {"entries": entries}

    def plot(self, ax: Axes | None = None) -> Axes:
        return plot_comparison(self.to_frame(), ax)

    def __repr__(self) -> str:
        tables = map(self._build_table, self.checkpoints)
        lines = (line for heading, rows, footer in tables for line in (heading, *format_table(rows), *footer))
        return "\n".join(map(escape_control_characters, lines))

    def _repr_html_(self) -> str:
        tables = map(self._build_table, self.checkpoints)
        return "".join(format_html_table("; ".join([heading, *footer]), rows) for heading, rows, footer in tables)

    def _build_table(self, checkpoint: int) -> tuple[str, list[list[str]], list[str]]:
        """Return the heading, the rows and the footer lines of the table for `checkpoint`."""
        entries, names = self._select_entries(checkpoint), self.contenders(checkpoint)
        first = entries[0].result
        heading = f"checkpoint {checkpoint}" if len(self.checkpoints) > 1 else first.problem
        if first.target and first.eps:
            cosine = first.settings.get("cosine")
            heading += f": eps={first.eps:.4g}" if cosine is None else f": cosine={cosine:.15g}"
            heading += f", delta={first.delta:g}, against {first.target.of}"
            heading += f", norm {first.target.norm:.4g} ({first.target.method})"
        conclusion = "no estimator was shown to reach eps"
        if len(names) == 1:
            conclusion = f"cheapest in rollouts: {names[0]}"
        elif names:
            outcome = "a tie in rollouts" if self.find_cheapest(checkpoint) else "undecided between"
            conclusion = f"{outcome}: {', '.join(names)}"
        notes = [f"note: {note}" for note in first.notes if all(note in entry.result.notes for entry in entries)]
        columns = ["estimator", "n*", "interval", "label", "rollouts", "seconds", "bias", "variance", "setting"]
        return heading, [columns, *map(Entry.format_cells, entries)], [conclusion, *notes]
