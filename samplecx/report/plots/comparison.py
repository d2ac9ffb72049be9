"""The figure of a comparison, which shows the rollouts per gradient by estimator or by checkpoint."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from samplecx.report.plots import style

_MARKERS = {"simulated": "o", "predicted": "o", "at least": "^", "unreachable": "x"}
_FILL_COLOURS = {"predicted": "white", "at least": "white"}


def _classify_row(row: pd.Series) -> str:
    if row["label"] == "unreachable":
        return "unreachable"
    return "simulated" if pd.notna(row["high"]) else "predicted" if pd.notna(row["predicted"]) else "at least"


def plot_comparison(table: pd.DataFrame, ax: Axes | None) -> Axes:
    names = list(table["estimator"].unique())
    by_checkpoint = table["checkpoint"].nunique() > 1
    table = table.astype(dict.fromkeys(["n_stable", "low", "high", "predicted"], float))
    table["kind"] = table.apply(_classify_row, axis=1)
    table["x"] = table["checkpoint"] if by_checkpoint else table["estimator"].map(names.index)
    table["estimate"] = table["n_stable"].where(table["kind"] == "simulated", table["predicted"].fillna(table["low"]))
    for column in ("low", "estimate", "high"):
        table[column] *= table["rollouts_per_draw"]
    table.loc[table["kind"] == "unreachable", "estimate"] = 3 * table["estimate"].max()
    with style.open_axes(ax) as ax:
        for name, rows in table.groupby("estimator", sort=False):
            colour = style.colour(name)
            estimates = rows["estimate"].where(rows["kind"].isin(["simulated", "predicted"]))
            ax.plot(rows["x"], estimates, color=colour, label=name)
            style.plot_intervals(ax, rows[rows["kind"] == "simulated"], "", color=colour, capsize=6)
            for kind, group in rows.groupby("kind"):
                ax.plot(group["x"], group["estimate"], _MARKERS[kind], color=colour, mfc=_FILL_COLOURS.get(kind))
        for kind in table["kind"].unique():
            ax.plot([], [], _MARKERS[kind], color="0.3", mfc=_FILL_COLOURS.get(kind), label=kind)
        ax.set(yscale="log", ylabel="rollouts per gradient", xlabel="checkpoint" if by_checkpoint else "estimator")
        if by_checkpoint:
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        else:
            ax.set(xticks=range(len(names)), xticklabels=names, xlim=(-0.5, len(names) - 0.5))
        style.set_log_ticks(ax.yaxis)
    return ax
