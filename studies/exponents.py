"""The exponent of n* in eps: PG's, left open by Bastani's Remark 4.8, and FD's on smooth and non-smooth objectives."""

import numpy as np
import pandas as pd
from plotting import add_legend_and_title, build_sweep_table, create_panels, plot_measurements, set_log_axes

import samplecx as sx

CASES = {  # problem, estimator, settings, maximum eps, expected exponent, and an optional exponent for comparison
    "MB": ("bastani-mb", "mb", {}, 0.2, -2, None),
    "PG": ("bastani-pg", "pg", {}, 0.4, -2, (-1, "the rate of Theorem 4.7's lower bound")),
    "FD, a jump in J''": ("bastani-fd", "fd", {"T": 3}, 0.1, -4, None),
    "FD, a smooth J": (
        "bastani-mb",
        "fd",
        {"s0": 1.0, "beta": 1.0, "T": 4, "sigma": 0.05},
        0.1,
        -3,
        (-4, "the rate of Theorem 4.10"),
    ),
}


def compute_tables(is_quick):
    tables = []
    for case, (problem, estimator, settings, max_eps, expected, _) in CASES.items():
        eps = max_eps * np.geomspace(1, (10 if is_quick else 400) ** (1 / expected), 2 if is_quick else 7)
        sweep = sx.sweep(
            problem, estimator, eps=[float(f"{x:.3g}") for x in eps], precision=0.2 if is_quick else 0.05, **settings
        )
        tables.append(build_sweep_table(sweep, case=case))
    return {"exponents": pd.concat(tables)}


def plot_figures(read_table):
    figure, [axes] = create_panels(1, len(CASES))
    for ax, (case, rows) in zip(axes, read_table("exponents").groupby("case", sort=False), strict=True):
        first = rows.iloc[0]
        expected, alternative = CASES[case][-2:]
        plot_measurements(ax, rows, first["estimator"], first["estimator"].upper())
        lines = [(expected, "the exponent expected", "-")]
        if alternative:
            lines.append((*alternative, ":" if case == "PG" else "--"))
        for exponent, label, line_style in lines:
            values = first["estimate"] * (rows["x"] / first["x"]) ** exponent
            ax.plot(rows["x"], values, line_style, color="black", linewidth=1, label=label)
        set_log_axes(ax, "eps", "n*")
        ax.set_title("{}\nexponent {exponent:.2f} in [{exponent_low:.2f}, {exponent_high:.2f}]".format(case, **first))
    return {"exponents": add_legend_and_title(figure, "n* against ε", 6)}
