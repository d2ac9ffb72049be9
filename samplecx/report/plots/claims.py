"""Figures of one claim's bound against its measurements, and of the slack of several claims."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from samplecx.formatting import format_number
from samplecx.report.plots import style

_MAX_PANEL_COUNT = 5
_MAX_UNORDERED_POINTS = 6  # in a panel whose points lie on no slice
_MIN_SLACK = 1e-12
_VERDICT_MARKERS = {"holds": ("0.25", "o"), "violated": (style.VIOLATION_COLOUR, "X"), "undecided": ("0.6", "s")}
type Exponents = Mapping[tuple[int, str], float | None]  # the fitted exponents of a rate claim, by part and setting


class _Panel(NamedTuple):
    setting: str  # on the x axis; empty if the points are only numbered
    title: str
    rows: pd.DataFrame  # with a column "x"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _format_title(rows: pd.DataFrame, varied: str) -> str:
    settings = rows["settings"].iloc[0].items()
    fixed = (f"{style.get_symbol(key)}={format_number(x)}" for key, x in settings if key != varied and _is_number(x))
    return f"{rows['problem'].iloc[0]}\n{textwrap.fill(', '.join(fixed), 34, max_lines=2)}"


def _select_slice(rows: pd.DataFrame, names: list[str]) -> _Panel:
    """Return the longest slice of `rows` along one of the settings `names`, preferring one through a counterexample."""
    slices = defaultdict(list)
    for name in names:
        for index, settings in rows["settings"].items():
            if _is_number(settings.get(name)):
                slices[name, repr(settings | {name: None})].append(index)
    candidates = [(name, rows.loc[indices]) for (name, _), indices in slices.items() if len(indices) > 1]
    if not candidates:
        rows = rows.sort_values("witness", ascending=False, kind="stable").head(_MAX_UNORDERED_POINTS)
        title = _format_title(rows, "") if len(rows) == 1 else rows["problem"].iloc[0]
        return _Panel("", title, rows.assign(x=range(len(rows))))
    name, rows = max(candidates, key=lambda candidate: _rank_slice(candidate[1]))
    return _Panel(name, _format_title(rows, name), rows.assign(x=[x[name] for x in rows["settings"]]).sort_values("x"))


def _rank_slice(rows: pd.DataFrame) -> tuple[bool, int, int]:
    return rows["witness"].any(), len(rows), (rows["verdict"] == "violated").sum()


def _select_panels(points: pd.DataFrame, exponents: Exponents) -> list[_Panel]:
    panels = []
    for part, rows in points.groupby("part"):
        for (exponent_part, name), exponent in exponents.items():
            if exponent_part == part:
                panel = _select_slice(rows, [name])
                title = panel.title.partition("\n")[0] + ("" if exponent is None else f"\nexponent {exponent:.2f}")
                panels.append(_Panel(name, title, panel.rows))
        if not exponents:
            panels.append(_select_slice(rows, list(rows["settings"].iloc[0])))
    return panels[:_MAX_PANEL_COUNT]


def _plot_points(ax: Axes, rows: pd.DataFrame, is_rate: bool, is_log10: bool) -> None:
    """Plot the bound and the measurements of `rows`; with `is_log10`, as logarithms to avoid float overflow."""
    points = rows[["low", "measured", "high"]].astype(float).rename(columns={"measured": "estimate"})
    is_unbounded = ~np.isfinite(points["high"])
    if is_log10:
        points = np.log10(points.where((points > 0) & (points < np.inf)))
    points["x"] = x = rows["x"].astype(float)
    bound = rows["log10_bound" if is_log10 else "bound"].astype(float)
    if is_rate:
        bound = bound + np.nan_to_num((points["estimate"] - bound).mean())
    side = rows["side"].iloc[0]
    label = "claimed rate, shifted" if is_rate else f"{side} bound"
    ax.plot(x, bound, "--" if len(x) > 1 else "", color="black", marker="v" if side == "upper" else "^", label=label)
    colour = style.colour(rows["estimator"].iloc[0] or "")
    closed = points[~is_unbounded].dropna(subset="estimate")
    style.plot_intervals(ax, closed, markersize=5, capsize=4, color=colour, label="measured")
    lower_bounds = points["estimate"].fillna(points["low"])[is_unbounded]
    style.plot_markers(ax, x[is_unbounded], lower_bounds, "D", color=colour, label="measured, from below")
    if is_log10 and len(zeros := x[rows["measured"] == 0]):
        transform = ax.get_xaxis_transform()
        ax.plot(zeros, np.full(len(zeros), 0.03), "x", color=colour, transform=transform, label="measured as 0")
    is_violated = rows["verdict"] == "violated"
    circle = {"color": style.VIOLATION_COLOUR, "fill": "none", "markersize": 15, "markeredgewidth": 1.5}
    y = bound.fillna(points["estimate"])
    style.plot_markers(ax, x[is_violated], y[is_violated], "o", label="violated", **circle)


def _plot_panel(ax: Axes, panel: _Panel, is_rate: bool) -> None:
    rows = panel.rows
    is_log10 = rows["log10_bound"].notna().any() and not (rows["measured"] < 0).any()
    _plot_points(ax, rows, is_rate, is_log10)
    if is_log10:
        style.set_log10_ticks(ax)
    else:
        ax.yaxis.set_major_locator(MaxNLocator(5))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:.3g}"))
    if panel.setting:
        style.configure_setting_axis(ax, panel.setting, sorted(set(rows["x"])))
    else:
        ax.set(xticks=rows["x"], xticklabels=rows["x"] + 1, xlabel="point", xlim=(-0.6, len(rows) - 0.4))
    ax.set_title(panel.title, fontsize="small", y=1.0)


def plot_claim(points: pd.DataFrame, quantity_label: str, exponents: Exponents, ax: Axes | None) -> Axes:
    """Plot the panel of `points` that has a counterexample, or the first panel if none has one."""
    panel = max(_select_panels(points, exponents), key=lambda panel: panel.rows["witness"].any())
    with style.open_axes(ax) as ax:
        _plot_panel(ax, panel, is_rate=bool(exponents))
        ax.set_ylabel(quantity_label)
    return ax


def create_claim_figure(points: pd.DataFrame, title: str, quantity_label: str, exponents: Exponents) -> Figure:
    panels = _select_panels(points, exponents)
    width = max(5.6, 0.6 + 2.9 * len(panels))
    with style.apply_style():
        figure = Figure(figsize=(width, 4.0))
        # An automatic layout would take most of the rendering time.
        figure.subplots_adjust(1.1 / width, 0.26, 1 - 0.2 / width, 0.77, wspace=0.36)
        for ax, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            _plot_panel(ax, panel, is_rate=bool(exponents))
        figure.axes[0].set_ylabel(textwrap.fill(quantity_label, 28))
        entries = style.collect_legend_entries(figure.axes)
        figure.legend(entries.values(), entries, loc="lower center", ncols=3, frameon=False, fontsize="small")
        figure.suptitle(title, y=0.97, fontsize="medium")
    return figure


def plot_slack(verdicts: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the range of bound / measurement for each explicit claim in `verdicts`, a `Verdicts.to_frame()` table."""
    rows = verdicts[verdicts["verdict"].isin(_VERDICT_MARKERS) & (verdicts["greatest_slack"].astype(float) > 0)]
    ranges = np.log10(rows[["least_slack", "greatest_slack"]].astype(float).clip(_MIN_SLACK, 1e300)).to_numpy()
    with style.open_axes(ax, size=(8.5, 1.6 + 0.24 * len(rows))) as ax:
        for verdict, (colour, marker) in _VERDICT_MARKERS.items():
            if len(indices := np.flatnonzero(rows["verdict"] == verdict)):
                ax.hlines(indices, *ranges[indices].T, color=colour)
                ax.plot(ranges[indices].ravel(), indices.repeat(2), marker, color=colour, markersize=5, label=verdict)
        ax.axvline(0, color="black", linewidth=1, label="no slack")
        ax.set_yticks(range(len(rows)), rows["id"], fontsize="small")
        note = f" ({np.log10(_MIN_SLACK):.0f} stands for 0)" if (rows["least_slack"] <= _MIN_SLACK).any() else ""
        ax.set(xlabel=f"log10 of bound / measurement{note}", ylabel="claim", ylim=(len(rows), -1))
    return ax
