"""The style and axis helpers that all figures share. The palette is seaborn's for colour-blind readers."""

import io
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import pyplot, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator
from matplotlib.typing import ColorType

from samplecx.concurrency import PROCESS_STATE_LOCK
from samplecx.formatting import escape_control_characters, format_number

_PALETTE = sns.color_palette("colorblind")
_PALETTE_INDICES = {"mb": 0, "pg": 1, "fd": 2, "gpomdp": 5, "reinforce": 9, "value": 4}
_HESSIAN_COLOURS = {"hessian": "#332288", "liu-hessian": "#882255"}  # the remaining palette colours are too pale
BOUND_COLOURS = [_PALETTE[4], _PALETTE[7], _PALETTE[5], _PALETTE[9], _PALETTE[6]]
VIOLATION_COLOUR = _PALETTE[3]
_FIGURE_SIZE = (7.5, 4.5)
_CHARACTERS_PER_INCH = 9.8  # in tick labels


def get_symbol(name: str) -> str:
    return {"eps": "ε", "delta": "δ", "beta": "β", "sigma": "σ", "gamma": "γ", "theta": "θ"}.get(name, name)


def colour(estimator: str) -> ColorType:
    """Return the colour that `estimator` has in every figure."""
    name = estimator.partition(" ")[0]
    return _HESSIAN_COLOURS.get(name) or _PALETTE[_PALETTE_INDICES.get(name, 7)]


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply the style to Matplotlib's rcParams, in one thread at a time. Text is never parsed as mathematics.

    Only the style's keys are restored. `rc_context` would also revert concurrent changes by other threads, and the
    interactive mode that a notebook's backend enables with its first figure.
    """
    overrides = {**sns.axes_style("whitegrid"), **sns.plotting_context("notebook", 0.9), "text.parse_math": False}
    with PROCESS_STATE_LOCK:
        original = {key: rcParams[key] for key in overrides}
        try:
            rcParams.update(overrides)
            yield
        finally:
            rcParams.update(original)


def render_figure(figure: Figure, file_format: str, dpi: int) -> bytes:
    """Return `figure` as the content of a "png" or "pdf" file."""
    with apply_style():
        for text in figure.findobj(Text):
            text.set_text(escape_control_characters(text.get_text(), keep="\n"))
        metadata = {"CreationDate": None} if file_format == "pdf" else None
        figure.savefig(stream := io.BytesIO(), format=file_format, dpi=dpi, metadata=metadata)
    return stream.getvalue()


@contextmanager
def open_axes(ax: Axes | None, size: tuple[float, float] = _FIGURE_SIZE) -> Iterator[Axes]:
    """Yield `ax`, or new pyplot axes of `size` inches, with the style applied. Then add a legend beside the axes."""
    with apply_style():
        yield (ax := ax or pyplot.subplots(figsize=size, layout="constrained")[1])
        entries = collect_legend_entries([ax])
        ax.legend(entries.values(), entries, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)


def create_axes() -> Axes:
    """Return empty axes on a new figure that is not registered with pyplot."""
    with apply_style():
        return Figure(figsize=_FIGURE_SIZE, layout="constrained").subplots()


def plot_intervals(ax: Axes, rows: pd.DataFrame, marker: str = "o", **options: Any) -> None:
    """Plot the column "estimate" of `rows` against "x", with error bars from "low" to "high"."""
    if len(rows):
        errors = rows["estimate"] - rows["low"], rows["high"] - rows["estimate"]
        errors_by_side = [error.fillna(0).clip(lower=0) for error in errors]
        ax.errorbar(rows["x"], rows["estimate"], errors_by_side, linestyle="", marker=marker, **options)


def plot_markers(ax: Axes, x: pd.Series, y: pd.Series, marker: str, fill: str = "white", **options: Any) -> None:
    """Plot unconnected points with the face colour `fill`. An empty `x` adds no legend entry."""
    if len(x):
        ax.plot(x, y, marker, markerfacecolor=fill, **options)


def collect_legend_entries(axes: Iterable[Axes]) -> dict[str, Artist]:
    return {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}


def set_log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=12))
    axis.set_major_formatter(FuncFormatter(lambda x, _: format_number(x)))
    axis.set_minor_formatter(NullFormatter())


def set_log10_ticks(ax: Axes) -> None:
    """Label the y axis of `ax`, whose data are base-10 logarithms to represent values such as 1e400."""
    low, high = ax.dataLim.intervaly if math.isfinite(ax.dataLim.height) else (0, 0)
    margin = max(0.12 * (high - low), 0.2)
    low, high = low - margin, high + margin
    if high - low > 3:
        ticks = [power for power in MaxNLocator(6, integer=True).tick_values(low, high) if low <= power <= high]
    else:
        steps = (1, 2, 5) if high - low > 0.9 else (1, 1.5, 2, 3, 5, 7)
        ticks = [power + math.log10(step) for power in range(math.floor(low), math.ceil(high)) for step in steps]
    ax.set_yticks(ticks, [format_number(10.0**power) if abs(power) < 300 else f"1e{power:.0f}" for power in ticks])
    ax.set_ylim(low, high)


def configure_setting_axis(ax: Axes, name: str, ticks: list[float]) -> None:
    if ticks[0] > 0 and (name in ("eps", "delta", "sigma") or ticks[-1] >= 4 * ticks[0]):
        ax.set_xscale("log")
    inches = ax.get_position().width * ax.get_figure(root=True).get_figwidth()  # type: ignore[union-attr]
    character_count = len(ticks) * max(len(format_number(tick)) + 1 for tick in ticks)
    ticks = ticks[:: math.ceil(character_count / (_CHARACTERS_PER_INCH * inches))]
    ax.set_xticks(ticks, [format_number(tick) for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set(xlabel=get_symbol(name), xmargin=0.1)
