"""Table and figure helpers that the studies share."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

import samplecx as sx

SYMBOLS = {"eps": "ε", "delta": "δ", "sigma": "σ", "beta": "β"}


def create_style_context():
    return rc_context({**sns.axes_style("whitegrid"), **sns.plotting_context("notebook", 0.85)})


def format_settings(settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def build_sweep_table(sweep, **columns) -> pd.DataFrame:
    """Return the table of a one-setting `sweep`, with columns that allow concatenation with other sweeps."""
    [name] = sweep.varied
    exponent = sweep.exponents.get(name)
    fitted = {f"exponent{end}": exponent and getattr(exponent, end[1:] or "value") for end in ("", "_low", "_high")}
    leading_columns = {"problem": sweep.problem, "estimator": sweep.estimator, "varied": name, **columns}
    table = sweep.to_frame().rename(columns={name: "x"})
    table = table.assign(**leading_columns, **fitted, settings=format_settings(sweep.fixed), seed=sweep.seed)
    return table[[*leading_columns, *(column for column in table if column not in leading_columns)]]


def create_panels(rows: int, columns: int, width: float = 3.3, height: float = 3.3, **options):
    figure = Figure(figsize=(width * columns + 0.4, height * rows + 0.9), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def _format_tick(value: float, _=None) -> str:
    if 100 <= value < 1e5:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def set_log_axes(ax, xlabel: str, ylabel: str = "", ticks=None, log_y: bool = True) -> None:
    ax.set(xscale="log", yscale="log" if log_y else "linear", xlabel=SYMBOLS.get(xlabel, xlabel), ylabel=ylabel)
    for axis in (ax.xaxis, ax.yaxis) if log_y else (ax.xaxis,):
        low, high = sorted(axis.get_view_interval())
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 60 * low else (1,), numticks=7))
        axis.set_major_formatter(FuncFormatter(_format_tick))
        axis.set_minor_locator(NullLocator())
    if ticks is not None:
        ax.set_xticks(sorted(set(ticks))[:: 1 + len(set(ticks)) // 7])


def plot_measurements(ax, rows: pd.DataFrame, estimator: str, label=None, marker: str = "o", line: str = "") -> None:
    """Plot `estimate`, `low` and `high` against `x`, with filled markers if counted and hollow ones if predicted."""
    colour = sx.colour(estimator)
    bounded = rows[np.isfinite(rows["high"]) & rows["estimate"].notna()]
    unbounded = rows.drop(bounded.index)
    predicted = bounded["label"] == "predicted"
    ax.plot(bounded["x"], bounded["estimate"], linestyle=line, linewidth=1, color=colour)
    ax.errorbar([], [], [], fmt=marker, color=colour, markersize=5, capsize=3, label=label or estimator)
    for subset, face_colour in ((bounded[~predicted], colour), (bounded[predicted], "white")):
        error_bars = [
            (subset["estimate"] - subset["low"]).clip(lower=0),
            (subset["high"] - subset["estimate"]).clip(lower=0),
        ]
        ax.errorbar(
            subset["x"],
            subset["estimate"],
            error_bars,
            fmt=marker,
            color=colour,
            mfc=face_colour,
            markersize=5,
            capsize=3,
        )
    if predicted.any():
        ax.plot([], [], "o", color="0.3", mfc="white", label="hollow: predicted")
    if len(unbounded):
        ax.plot(unbounded["x"], unbounded["low"], "^", color=colour, mfc="white")
        ax.plot([], [], "^", color="0.3", mfc="white", label="at least this")


def plot_interval_rows(ax, rows: pd.DataFrame, name: str, **style) -> None:
    """Plot one row per case, with its median estimate and interval as multiples of the true value."""
    error_bars = [rows["median"] - rows["median_low"], rows["median_high"] - rows["median"]]
    ax.errorbar(rows["median"], range(len(rows)), xerr=error_bars, fmt="o", color="black", capsize=3, **style)
    ax.axvline(1, color="0.45", linewidth=1, linestyle="--", label="the truth")
    ax.set(ylabel=name, yticks=range(len(rows)), yticklabels=rows[name], ylim=(len(rows) - 0.5, -0.5))


def add_legend_and_title(figure: Figure, title: str, columns: int = 5) -> Figure:
    """Add `title` above the panels of `figure`, and one shared legend below them."""
    entries = {
        label: handle for ax in figure.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)
    figure.suptitle(title)
    return figure
