"""The figure of a sweep, which overlays the claimed bounds on the measurements."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from samplecx.report.plots import style


def _plot_measurements(ax: Axes, rows: pd.DataFrame, label: str, colour: ColorType, marker: str) -> None:
    """Plot `rows` as base-10 logarithms. Predicted points are hollow, and lower bounds are triangles."""
    rows = rows.assign(**{name: np.log10(rows[name].where(rows[name] > 0)) for name in ("low", "estimate", "high")})
    is_closed = np.isfinite(rows["high"]) & np.isfinite(rows["estimate"])
    closed, unbounded = rows[is_closed], rows[~is_closed]
    is_predicted = closed["label"] == "predicted"
    ax.plot(closed["x"], closed["estimate"], linewidth=1, color=colour)
    options = {"color": colour, "markersize": 5, "capsize": 3}
    style.plot_intervals(ax, closed[~is_predicted], marker, label=label, **options)
    style.plot_intervals(ax, closed[is_predicted], marker, label="predicted", mfc="white", **options)
    style.plot_markers(ax, unbounded["x"], unbounded["low"], "^", color=colour, label="at least this")
    if "exact" in rows and (exact := np.log10(rows["exact"].astype(float))).notna().any():
        ax.plot(rows["x"], exact, "_", color="black", markersize=14, label="exact law")


def _plot_claims(ax: Axes, rows: pd.DataFrame, claims: dict[str, dict[str, Any]]) -> None:
    for (claim_id, claim), colour in zip(claims.items(), itertools.cycle(style.BOUND_COLOURS)):
        if (log_bounds := rows[f"log10 {claim_id}"]).isna().all():
            continue
        if claim["rate"]:
            shift = (np.log10(rows["estimate"].where(rows["estimate"] > 0)) - log_bounds).mean()
            ax.plot(rows["x"], log_bounds + shift, ":", color=colour, label=f"{claim_id} (rate, shifted)")
        else:
            ax.plot(rows["x"], log_bounds, "--", color=colour, label=f"{claim_id} ({claim['side']} bound)")


def plot_sweep(table: pd.DataFrame, sweep: dict[str, Any], quantity_label: str, ax: Axes | None) -> Axes:
    name, *second = sweep["varied"]
    is_numeric = pd.api.types.is_numeric_dtype(table[name]) and table[name].dtype != bool
    table = table.assign(x=table[name] if is_numeric else table[name].factorize()[0]).sort_values("x")
    groups = table.groupby(second[0], sort=False) if second else [(None, table)]
    with style.open_axes(ax) as ax:
        for (value, rows), marker in zip(groups, itertools.cycle("osDvPX")):
            label = f"{style.get_symbol(second[0])} = {value}" if second else sweep["estimator"]
            _plot_measurements(ax, rows, label, style.colour(sweep["estimator"]), marker)
            _plot_claims(ax, rows, sweep["claims"])
        style.set_log10_ticks(ax)
        if is_numeric:
            style.configure_setting_axis(ax, name, sorted(set(table["x"])))
        else:
            ax.set(xticks=table["x"].unique(), xticklabels=table[name].unique(), xlabel=name)
        slopes = ", ".join(f"{fit['value']:.2f} in {style.get_symbol(key)}" for key, fit in sweep["exponents"].items())
        ax.set(ylabel=quantity_label, title=sweep["problem"] + (f": exponent {slopes}" if slopes else ""))
    return ax
