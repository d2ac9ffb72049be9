"""Liu's uniform errors against n, |S||A|, 1/(1 − gamma) and H; the biases; and the stationary points."""

from itertools import product

import numpy as np
import pandas as pd
from plotting import (
    add_legend_and_title,
    build_sweep_table,
    create_panels,
    format_settings,
    plot_measurements,
    set_log_axes,
)
from scipy import stats

import samplecx as sx

THEOREMS = {"value": (1, {}), "reinforce": (2, {}), "liu-hessian": (3, {"norm": "operator"})}
BASE = {"states": 2, "actions": 2, "gamma": 0.9, "horizon": 20, "n": 256}
AXES = {  # the settings at each x, and the paper's exponents for the value, the gradient and the Hessian
    "n": ({n: {"n": n} for n in (64, 256, 1024, 4096)}, (-0.5, -0.5, -0.5)),
    "|S||A|": ({2 * s: {"states": s, "n": 64} for s in (2, 4, 8, 16)}, (0.5, 0.5, 0.5)),
    "1/(1−γ)": ({L: {"gamma": 1 - 1 / L, "horizon": 80, "n": 64} for L in (2, 4, 8, 16)}, (1, 1, 1)),
    "H": ({H: {"horizon": H, "gamma": 0.5, "n": 64} for H in (10, 20, 40, 80, 160)}, (0, 0.5, 0.5)),
}


def measure_sampling_error(estimator, point, mdp_count, is_quick):
    """Return a row with the median searched supremum about the estimator's mean, and the theorem's leading term."""
    theorem, norm_setting = THEOREMS[estimator]
    settings = {name: x for name, x in point.items() if name != "n"}
    search_options = {"replications": 8, "steps": 5, "points": 4} if is_quick else {"replications": 300 // mdp_count}
    problems = [sx.load("garnet", mdp_seed=seed, **settings, **norm_setting) for seed in range(mdp_count)]
    runs = [
        sx.uniform(x, estimator, n=point["n"], against="mean", seed=k, **search_options) for k, x in enumerate(problems)
    ]
    suprema = np.concatenate([run.suprema for run in runs])
    low, high = stats.quantile_test(suprema).confidence_interval()
    factor = {1: 36, 2: 64 * point["horizon"] * np.sqrt(2), 3: 128 * point["horizon"]}[theorem]
    bound = np.sqrt(factor * point["states"] * point["actions"] * np.log(point["n"] / 0.5) / point["n"]) / (
        1 - point["gamma"]
    )
    row = {"estimate": np.median(suprema), "low": low, "high": high, "label": "searched", "bound": bound}
    return row | {"settings": format_settings(point), "seeds": f"0 to {mdp_count - 1}"}


def compute_uniform_table(is_quick):
    tables = []
    for (varied, (points, exponents)), (k, estimator) in product(AXES.items(), enumerate(THEOREMS)):
        mdp_count = 1 if is_quick or varied != "|S||A|" else 10  # variation between MDPs would hide the trend
        rows = [
            {"x": x} | measure_sampling_error(estimator, BASE | overrides, mdp_count, is_quick)
            for x, overrides in list(points.items())[: 2 if is_quick else None]
        ]
        table = pd.DataFrame(rows)
        fitted = np.polyfit(np.log(table["x"]), np.log(table["estimate"]), 1)[0]
        tables.append(table.assign(estimator=estimator, varied=varied, exponent=fitted, papers_exponent=exponents[k]))
    return pd.concat(tables)


def compute_floor_table(is_quick):
    """Tabulate the value's largest error against the infinite sum, which converges to the truncation bias."""
    rows = []
    for horizon in (10, 30, 50):
        for n in (16, 64) if is_quick else (16, 64, 256, 1024, 4096):
            result = sx.uniform(
                sx.load("two-states", horizon=horizon), "value", n=n, replications=80, steps=5 if is_quick else 100
            )
            rows.append(
                {
                    "horizon": horizon,
                    "x": n,
                    "estimate": result.eps,
                    "low": result.searched_interval[0],
                    "high": result.searched_interval[1],
                }
            )
            rows[-1] |= {
                "label": result.label,
                "bias": result.bias,
                "settings": "two-states delta=0.05",
                "seed": result.seed,
            }
    return pd.DataFrame(rows)


def compute_tables(is_quick):
    horizons = [1, 2, 5, 10, 20, 50, 100]
    sizes = [10**k for k in range(4, 6 if is_quick else 11)]
    biases = [
        build_sweep_table(sx.sweep("two-states", estimator, quantity="bias", horizon=horizons, claims=[claim]))
        for estimator, claim in (("liu-hessian", "liu.lem-7b"), ("hessian", "liu.lem-7b.repaired"))
    ]
    distances = [
        build_sweep_table(
            sx.sweep(problem, quantity="stationary_distance", n=sizes, radius=2.0, claims="liu.thm-4", **settings)
        )
        for problem, settings in (("ladder", {}), ("corridor", {"horizon": 5}))
    ]
    tables = {
        "liu-uniform": compute_uniform_table(is_quick),
        "liu-floor": compute_floor_table(is_quick),
        "liu-hessian-bias": pd.concat(biases),
    }
    return tables | {"liu-stationary": pd.concat(distances).dropna(axis=1, how="all")}


def plot_figures(read_table):
    uniform, axes = create_panels(3, 4, 3.1, 2.8)
    for (varied, estimator), rows in read_table("liu-uniform").groupby(["varied", "estimator"]):
        ax = axes[list(THEOREMS).index(estimator), list(AXES).index(varied)]
        first = rows.iloc[0]
        plot_measurements(ax, rows, estimator, line="-")
        ax.plot(rows["x"], rows["bound"], "--v", color="0.45", label="the theorem's leading term")
        set_log_axes(ax, varied, "median largest error" if varied == "n" else "", rows["x"])
        ax.set_title(f"exponent {first['exponent']:.2f}; the paper's {first['papers_exponent']:g}", fontsize="medium")
    biases, [[floor, hessian, points]] = create_panels(1, 3, 4.1, 3.7)
    for (horizon, rows), marker in zip(read_table("liu-floor").groupby("horizon"), "osD", strict=True):
        plot_measurements(floor, rows, "value", f"value, H = {horizon}", marker, "-")
        floor.axhline(rows["bias"].iloc[0], color="black", linewidth=1, linestyle=":", label="largest bias in the ball")
    for estimator, rows in read_table("liu-hessian-bias").groupby("estimator", sort=False):
        plot_measurements(hessian, rows, estimator, line="-")
        bound = 10 ** rows[f"log10 liu.lem-7b{'' if estimator == 'liu-hessian' else '.repaired'}"]
        hessian.plot(rows["x"], bound, "--", color=sx.colour(estimator), label=f"bound for {estimator}")
    for (problem, rows), marker in zip(read_table("liu-stationary").groupby("problem", sort=False), "os", strict=True):
        plot_measurements(points, rows, "reinforce", f"stationary points, {problem}", marker, "-")
        if "log10 liu.thm-4" in rows:
            points.plot(
                rows["x"],
                10 ** rows["log10 liu.thm-4"],
                "--",
                marker=marker,
                color="0.45",
                label=f"Theorem 4, {problem}",
            )
    for ax, title, x, y in (
        (floor, "The truncation floor", "n", "largest error, 95% quantile"),
        (hessian, "The Hessian's bias", "H", "bias"),
        (points, "Stationary points", "n", "distance, 95% quantile"),
    ):
        set_log_axes(ax, x, y)
        ax.set_title(title)
    title = "Sampling error over the unit ball, on a random MDP. A searched supremum is a lower bound."
    return {
        "liu-uniform": add_legend_and_title(uniform, title),
        "liu-biases": add_legend_and_title(biases, "What more draws do not cure", 4),
    }
