"""n* on Bastani's three lower-bound systems against each setting, with the exact n* and the paper's bounds."""

import pandas as pd
from matplotlib.ticker import FuncFormatter, MaxNLocator
from plotting import add_legend_and_title, build_sweep_table, create_panels, plot_measurements, set_log_axes

import samplecx as sx

DELTAS = [0.001, 0.003, 0.01, 0.03, 0.1]
UPPER_BOUND_LABELS = {
    "mb": "upper bound",
    "pg": "upper rate, with a constant of 1",
    "fd": "upper bound, at its own step",
}
SYSTEMS = {  # the theorem, the base point, and the values of each varied setting
    "mb": (
        "4.6",
        {"eps": 0.1, "delta": 0.05, "sigma": 0.1, "T": 6, "beta": 1.2},
        {"eps": [0.0001, 0.001, 0.01, 0.03, 0.1, 0.3], "delta": DELTAS, "sigma": [0.03, 0.1, 0.3, 1.0]}
        | {"T": [4, 6, 10, 16, 30, 50], "beta": [1.0, 1.2, 1.5, 2.0, 3.0]},
    ),
    "pg": (
        "4.7",
        {"eps": 0.5, "delta": 0.005, "sigma": 1.0, "T": 6, "beta": 1.2},
        {"eps": [0.001, 0.01, 0.1, 0.3, 1.0], "delta": DELTAS, "sigma": [0.001, 0.01, 0.1, 1.0]}
        | {"T": [4, 6, 10, 16, 30, 50], "beta": [1.0, 1.2, 1.5, 2.0, 3.0]},
    ),
    "fd": (
        "4.10",
        {"eps": 0.1, "delta": 0.05, "sigma": 0.01, "T": 6, "beta": 1.0, "d": 1},
        {"eps": [0.003, 0.01, 0.03, 0.05, 0.1], "delta": DELTAS, "sigma": [0.01, 0.02, 0.05, 0.1]}
        | {"T": [4, 6, 10, 16, 30, 50], "beta": [1.0, 1.2, 1.4, 1.7, 2.0], "d": [1, 2, 4, 8]},
    ),
}


def compute_tables(is_quick):
    tables = []
    for estimator, (theorem, base, varied) in SYSTEMS.items():
        for name, values in list(varied.items())[2:4] if is_quick else varied.items():
            options = {"precision": 0.1, "max_draws": 10**6 if is_quick else 10**8, "claims": f"bastani.thm-{theorem}"}
            sweep = sx.sweep(f"bastani-{estimator}", **base | {name: values[: 2 if is_quick else None]}, **options)
            table = build_sweep_table(sweep).rename(columns={f"log10 bastani.thm-{theorem}.lower": "log10_lower"})
            upper = table.get("log10 bastani.thm-4.7.upper.rate")  # the paper gives PG no constant
            if estimator != "pg":
                upper = [compute_log10_upper_bound(theorem, base | {name: x}) for x in table["x"]]
            tables.append(table.filter(regex="^(?!log10 )").assign(log10_upper=upper))
    return {"lower-bounds": pd.concat(tables)}


def compute_log10_upper_bound(theorem, point):
    settings = {name: x for name, x in point.items() if name != "eps"}
    return sx.solve_bound(f"bastani.thm-{theorem}.upper", eps=point["eps"], settings=settings).log10


def plot_figures(read_table):
    figures = {}
    for estimator, rows in read_table("lower-bounds").groupby("estimator", sort=False):
        groups = rows.groupby("varied", sort=False)
        figure, axes = create_panels(2, len(groups), 2.7, 2.3, sharex="col", height_ratios=[1, 2.4])
        for (name, group), upper_ax, lower_ax in zip(groups, axes[0], axes[-1], strict=True):
            plot_measurements(lower_ax, group, estimator, "n* with its interval")
            lower_ax.plot(group["x"], group["exact"], "-_", color="black", linewidth=1, label="exact law")
            lower_ax.plot(
                group["x"], 10 ** group["log10_lower"].where(lambda x: x > 0), "--^", color="0.45", label="lower bound"
            )
            set_log_axes(
                lower_ax,
                name,
                "n, draws per gradient" if lower_ax is axes[-1, 0] else "",
                None if name == "eps" else group["x"],
            )
            upper_ax.plot(group["x"], group["log10_upper"], "--v", color="0.45", label=UPPER_BOUND_LABELS[estimator])
            upper_ax.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=2))
            upper_ax.yaxis.set_major_formatter(FuncFormatter(lambda power, _: f"1e{power:g}"))
            upper_ax.set(
                ylabel="n, far above" if upper_ax is axes[0, 0] else "",
                ylim=(min(group["log10_upper"]) - 1, max(group["log10_upper"]) + 1),
            )
        base = ", ".join(f"{name}={x}" for name, x in SYSTEMS[estimator][1].items())
        figures[f"lower-bounds-{estimator}"] = add_legend_and_title(
            figure, f"{estimator.upper()} on its lower-bound system, about {base}", 6
        )
    return figures
