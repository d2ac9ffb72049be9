"""Figures of the failure rate against n, and against the error at one n."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from samplecx.errors import InputError
from samplecx.report.plots import style

_MAX_POINT_COUNT = 4000


def plot_failure_rate(curve: pd.DataFrame, estimator: str, eps: float, ax: Axes | None, cosine: float | None) -> Axes:
    points = curve.iloc[np.unique(np.geomspace(1, len(curve), _MAX_POINT_COUNT).round().astype(int)) - 1]
    with style.open_axes(ax) as ax:
        label = f"{estimator}, simulated"
        sns.lineplot(points, x="n", y="rate", color=style.colour(estimator), label=label, estimator=None, ax=ax)
        event = f"cosine < {cosine:.15g}" if cosine else f"‖error‖ ≥ {eps:.4g}"
        ax.set(xscale="log", xlabel="n, draws averaged", ylabel=f"Pr[{event}]")
        if points["rate"].any():
            ax.set_yscale("log", nonpositive="mask")
            style.set_log_ticks(ax.yaxis)
        style.set_log_ticks(ax.xaxis)
    return ax


def plot_error_tail(
    result: dict[str, Any], eps: float | None, probability: float | None, ax: Axes | None, tail: list | None = None
) -> Axes:
    """Plot the point (`eps`, `probability`). Its interval is for `eps` if `tail` is given, else for `probability`."""
    if eps is None:
        raise InputError(f"cannot plot this {result['label']} result: eps is None")
    colour = style.colour(result["estimator"])
    low, high = result["interval"]
    with style.open_axes(ax) as ax:
        label = f"{result['estimator']}, n = {result['n']:,.6g}, {result['label']}"
        if tail:
            ax.plot(*np.transpose(tail), color=colour, label="simulated")
        fill_colour = "white" if result["label"] == "predicted" else colour
        ax.plot([eps], [probability or np.nan], "o", color=colour, markerfacecolor=fill_colour, label=label)
        ends = ([eps, eps], [low, high]) if tail is None else ([low, high or ax.get_xlim()[1]], [probability] * 2)
        ax.plot(*ends, marker="_" if tail is None else "|", color="black", linewidth=1, label="interval")
        ax.set(yscale="log", xlabel="ε", ylabel="Pr[‖error‖ ≥ ε]")
        style.set_log_ticks(ax.yaxis)
    return ax


def mark_sample_size(
    ax: Axes, delta: float, interval: tuple[int, int | None], exact: int | None, predicted: float | None = None
) -> Axes:
    low, high = interval
    with style.open_axes(ax):
        ax.axhline(delta, color="0.3", linestyle="--", linewidth=1, label=f"δ = {delta:g}")
        if predicted is not None:
            ax.plot([predicted], [delta], "o", color="black", markerfacecolor="white", label="predicted n*")
            ax.set_xlim(right=max(ax.get_xlim()[1], 2 * predicted))
        ax.axvspan(low, high or max(low, ax.get_xlim()[1]), color="0.5", alpha=0.3, label="interval for n*")
        if exact is not None and exact <= ax.get_xlim()[1]:
            ax.axvline(exact, color="black", linewidth=1, label="exact law")
    return ax
