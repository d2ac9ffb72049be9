"""Figures of the distribution of the largest error over a ball, and of matched stationary points."""

from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from samplecx.report.plots import style


def plot_suprema(suprema: pd.DataFrame, result: dict[str, Any], ax: Axes | None) -> Axes:
    with style.open_axes(ax) as ax:
        low, high = result["interval"]
        label = f"{result['estimator']}, n = {result['n']:,}"
        colour = style.colour(result["estimator"])
        sns.ecdfplot(suprema, x="supremum", complementary=True, color=colour, label=label, ax=ax)
        ax.axhline(result["delta"], color="0.3", linestyle="--", linewidth=1, label=f"δ = {result['delta']:g}")
        ax.axvspan(low, high or ax.get_xlim()[1], color="0.5", alpha=0.3, label="interval for the quantile")
        if result["bias"]:
            ax.axvline(result["bias"], color="black", linewidth=1, label="largest bias")
        ax.set(xlabel=f"largest error found in the {result['quantity']}", ylabel="fraction of replications above")
        ax.set_title(f"{result['problem']}, {result['coupling']}")
    return ax


def plot_landscape(curves: pd.DataFrame, marks: list[dict[str, Any]], title: str, ax: Axes | None) -> Axes:
    with style.open_axes(ax) as ax:
        colour = style.colour("value")
        ax.plot(curves["x"], curves["true"], color="black", label="true objective")
        ax.plot(curves["x"], curves["empirical"], color=colour, linestyle="--", label="empirical objective")
        ax.plot([m["x"] for m in marks], [m["y"] for m in marks], "o", color="black", label="stationary point")
        matched = [mark for mark in marks if "partner_x" in mark]
        hollow: dict[str, Any] = {"color": colour, "mfc": "none", "markersize": 10, "markeredgewidth": 1.5}
        x, y = ([mark[key] for mark in matched] for key in ("partner_x", "partner_y"))
        ax.plot(x, y, "s", label="its partner", **hollow)
        for mark in matched:
            ax.plot([mark["x"], mark["partner_x"]], [mark["y"], mark["partner_y"]], color="0.5", linewidth=1)
        for mark in marks:
            xy, offset = (mark["x"], mark["y"]), (0, 14 if mark["index"] else -20)
            ax.annotate(f"index {mark['index']}", xy, offset, textcoords="offset points", ha="center")
        ax.set(xlabel="θ", ylabel="objective", title=title)
        ax.margins(y=0.18)
    return ax
