"""Figures of bounds against the simulated n*, with one slice through a base point for each setting that varies.

The base point is the counterexample or the largest n*. Values far above the measurements are in a second row of axes.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.typing import ColorType

from samplecx.report.plots import style

_LOWER_PANEL_HEADROOM = 3  # orders of magnitude above the largest measurement
_MAX_SLICE_COUNT = 5  # for each base point


class _SplitAxes(NamedTuple):
    """A log-scaled panel for values up to 10 ** `log_limit`, and a panel of log10 values for larger values (1e400)."""

    lower: Axes
    upper: Axes
    log_limit: float

    def plot_line(self, x: pd.Series, logs: pd.Series, **options: Any) -> None:
        lower_values = 10 ** logs.where(logs <= self.log_limit)
        for ax, values in ((self.lower, lower_values), (self.upper, logs.where(logs > self.log_limit))):
            if np.isfinite(values).any():
                sns.lineplot(x=x, y=values.where(np.isfinite(values)), ax=ax, estimator=None, legend=False, **options)


def create_bound_figures(points: pd.DataFrame) -> dict[str, Figure]:
    """Return a figure for each problem and estimator in `points`, with the claims that share a point with the first."""
    if points.empty:
        return {}
    figures = {}
    for (problem, estimator), rows in points.groupby(["problem", "estimator"], sort=False):
        first_settings = list(rows["settings"][rows["id"] == rows["id"].iloc[0]])
        rows = rows[rows["id"].isin(rows["id"][[settings in first_settings for settings in rows["settings"]]])]
        if len(rows) < 2:
            continue
        endpoints = {key: rows[key].where(rows["label"].notna() & (rows[key] < np.inf)) for key in ("low", "high")}
        rows = rows.assign(**endpoints).astype(dict.fromkeys(["n", "low", "high", "exact", "log10_bound"], float))
        with style.apply_style():
            figures[problem if problem.endswith(f"-{estimator}") else f"{problem}-{estimator}"] = _create_figure(rows)
    return figures


def _select_slices(rows: pd.DataFrame) -> list[tuple[dict[str, Any], str, pd.DataFrame]]:
    """Return (base point, setting, slice) tuples for `rows`. Each claim not yet in a slice adds a base point."""
    ordered = rows.sort_values(["witness", "n"], ascending=False, kind="stable")
    slices = []
    covered_ids: set[str] = set()
    for claim_id, base in zip(ordered["id"], ordered["settings"], strict=True):
        if claim_id in covered_ids:
            continue
        lines = {name: rows[[{**point, name: base[name]} == base for point in rows["settings"]]] for name in base}
        numeric = [name for name in base if isinstance(base[name], int | float)]
        varied = [name for name in numeric if len({point.get(name) for point in lines[name]["settings"]}) > 1]
        for name in varied[:_MAX_SLICE_COUNT] or numeric[:1]:
            line = lines[name].assign(x=[point.get(name) for point in lines[name]["settings"]]).dropna(subset="x")
            slices.append((base, name, line.sort_values("x")))
            covered_ids.update(line["id"])
    return slices[: 2 * _MAX_SLICE_COUNT]


def _create_figure(rows: pd.DataFrame) -> Figure:
    slices = _select_slices(rows)
    measured = rows["high"].fillna(rows["low"]).fillna(rows["exact"].where(rows["own_settings"] == ""))
    log_limit = np.log10(measured.max() if np.isfinite(measured.max()) else 1) + _LOWER_PANEL_HEADROOM
    has_upper_row = (rows["log10_bound"] > log_limit).any() or (np.log10(rows["exact"]) > log_limit).any()
    figure = Figure(figsize=(max(7.5, 3 * len(slices) + 0.6), 6.4 if has_upper_row else 4.8), layout="constrained")
    heights = [1, 2.2] if has_upper_row else [1]
    grid = figure.subplots(len(heights), len(slices), sharex="col", sharey="row", squeeze=False, height_ratios=heights)
    claim_ids = rows.sort_values("side", kind="stable")["id"].unique()
    colours = dict(zip(claim_ids, itertools.cycle(style.BOUND_COLOURS)))
    for column, (base, name, line) in enumerate(slices):
        axes = _SplitAxes(grid[-1, column], grid[0, column], log_limit)
        for computed_settings, group in line.groupby("own_settings"):
            _plot_measurements(axes, group.drop_duplicates("x"), computed_settings)
        for claim_id, group in line.groupby("id", sort=False):
            _plot_bound(axes, group, colours[claim_id])
        fixed = ", ".join(f"{style.get_symbol(key)}={value}" for key, value in base.items() if key != name)
        axes.upper.set_title(fixed, fontsize="small", wrap=True)
        axes.lower.set(yscale="log", ylabel="", ymargin=0.1)
        style.configure_setting_axis(axes.lower, name, sorted(set(line["x"])))
    style.set_log_ticks(grid[-1, 0].yaxis)
    grid[-1, 0].set_ylabel("n, draws per gradient")
    if has_upper_row:
        grid[0, 0].set_ylabel("n, far above")
        grid[0, 0].yaxis.set_major_locator(MaxNLocator(5, integer=True))
        grid[0, 0].yaxis.set_major_formatter(FuncFormatter(lambda power, _: f"1e{power:g}"))
    entries = style.collect_legend_entries(grid[::-1].flat)
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=min(3, len(slices) + 1), frameon=False)
    figure.suptitle(f"{rows['estimator'].iloc[0].upper()} on {rows['problem'].iloc[0]}: claimed bounds against n*")
    return figure


def _plot_measurements(axes: _SplitAxes, rows: pd.DataFrame, computed_settings: str) -> None:
    colour = style.colour(rows["estimator"].iloc[0])
    suffix = f" at the claim's own {computed_settings}" if computed_settings else ""
    linestyle, marker = (":", "s") if computed_settings else ("-", "o")
    options = {"color": "black", "markeredgecolor": "black", "linewidth": 1, "marker": "_", "markersize": 14}
    axes.plot_line(rows["x"], np.log10(rows["exact"]), linestyle=linestyle, label=f"exact law{suffix}", **options)
    closed = rows.assign(estimate=rows["n"]).dropna(subset="high")
    label = f"simulated n* with its interval{suffix}"
    style.plot_intervals(axes.lower, closed, marker, markersize=4, capsize=4, color=colour, label=label)
    unbounded = rows[rows["high"].isna()].dropna(subset="low")
    style.plot_markers(axes.lower, unbounded["x"], unbounded["low"], "^", color=colour, label="n* is at least this")


def _plot_bound(axes: _SplitAxes, rows: pd.DataFrame, colour: ColorType) -> None:
    first = rows.iloc[0]
    logs = rows["log10_bound"].where(~rows["vacuous"])
    marker = "v" if first["side"] == "upper" else "^"
    label = f"{first['side']} bound, {first['id']}"
    axes.plot_line(rows["x"], logs, color=colour, linestyle="--", marker=marker, markersize=7, label=label)
    circle = {"linestyle": "", "marker": "o", "markersize": 14, "markerfacecolor": "none", "markeredgewidth": 1.5}
    circle |= dict.fromkeys(["color", "markeredgecolor"], style.VIOLATION_COLOUR)
    axes.plot_line(rows["x"], logs.where(rows["verdict"] == "violated"), label="violated", **circle)
    x = rows["x"][rows["vacuous"]]
    style.plot_markers(axes.lower, x, np.ones(len(x)), "x", color=colour, label="vacuous: the bound is at most 1")
