"""The result of `sweep`."""

import html
import math
from dataclasses import dataclass, field

lazy import pandas as pd
lazy from matplotlib.axes import Axes

from samplecx.api.results.base import UNSAVED, BaseResult, JsonObject
from samplecx.claims import rates
from samplecx.claims.quantities.registry import QUANTITIES
from samplecx.formatting import convert_to_json_value, escape_control_characters, format_settings, format_table
from samplecx.storage.output_directory import RunKey
lazy from samplecx.report.plots.sweeps import plot_sweep

_NULL_VALUES = {"estimate": math.nan, "low": math.nan, "high": math.inf}  # what null means in a saved row


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(BaseResult):
    """A quantity measured at each combination of the `varied` settings, with its fitted exponents."""

    type_tag = "sweep"
    companion_suffixes = ("csv", "png")

    problem: str
    estimator: str
    quantity: str
    varied: tuple[str, ...]
    fixed: JsonObject
    seed: int
    rows: tuple[JsonObject, ...]
    exponents: dict[str, rates.Exponent]  # of the settings with enough points
    claims: dict[str, JsonObject]  # by id: the side, the log10 of the bound at each row, and a rate claim's verdicts
    run_key: RunKey | None = field(default=None, metadata=UNSAVED)

    def to_frame(self) -> pd.DataFrame:
        bounds = {f"log10 {name}": pd.Series(claim["log10_bound"], dtype=float) for name, claim in self.claims.items()}
        return pd.DataFrame(self.rows).assign(**bounds)

    def to_dict(self) -> JsonObject:
        exponents = {name: {"value": x.value, "interval": [x.low, x.high]} for name, x in self.exponents.items()}
        return super().to_dict() | {"exponents": convert_to_json_value(exponents)}

    @classmethod
    def restore_fields(cls, saved: JsonObject) -> JsonObject:
        rows = [row | {key: null for key, null in _NULL_VALUES.items() if row[key] is None} for row in saved["rows"]]
        fits = saved["exponents"].items()
        exponents = {name: {"value": x["value"], "low": x["interval"][0], "high": x["interval"][1]} for name, x in fits}
        return saved | {"rows": rows, "exponents": exponents}

    def plot(self, ax: Axes | None = None) -> Axes:
        return plot_sweep(self.to_frame(), self.to_dict(), QUANTITIES[self.quantity].label, ax)

    def _repr_html_(self) -> str:
        fits = ", ".join(f"{exponent} in {name}" for name, exponent in self.exponents.items())
        caption = html.escape(f"{self.estimator} on {self.problem}; exponent {fits}")
        return f"<p>{caption}</p>{self.to_frame().to_html()}"

    def _format_value(self, value: float) -> str:
        if math.isnan(value):
            return "-"
        return f"{value:,.0f}" if self.quantity == "n" and value < 1e9 else f"{value:.4g}"

    def __repr__(self) -> str:
        table = [[*self.varied, QUANTITIES[self.quantity].label, "interval", "label"]]
        for row in self.rows:
            estimate, low, high = (self._format_value(row[key]) for key in ("estimate", "low", "high"))
            table.append([*(str(row[name]) for name in self.varied), estimate, f"[{low}, {high}]", row["label"]])
        lines = [f"{self.estimator} on {self.problem}, {format_settings(self.fixed | {'seed': self.seed})}"]
        lines += format_table(table)
        no_fit = f"not fitted; a fit requires two positive values with closed intervals and n* >= {rates.MIN_FITTED_N}"
        lines += [f"exponent in {name}: {self.exponents.get(name, no_fit)}" for name in self.varied]
        lines += [f"{name}: {rate}" for name, claim in self.claims.items() for rate in claim["rates"]]
        return "\n".join(map(escape_control_characters, lines))
