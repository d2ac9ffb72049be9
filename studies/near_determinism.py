"""Rollouts per gradient as the noise vanishes, and where FD needs fewer than PG."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.patches import Patch
from plotting import SYMBOLS, add_legend_and_title, create_panels, format_settings, plot_measurements, set_log_axes

import samplecx as sx

SIGMAS = [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
MAX_OPERATIONS = 6e10  # for each search, beyond which n* is predicted


def create_balanced_pendulum(sigma):
    """Return the pendulum under a stabilising linear policy, so that the gradient exists at every noise level."""
    plant = sx.load("pendulum")
    return sx.ControlProblem(
        plant.step, plant.reward, sx.LinearPolicy([[-8.0, -1.5]]), s0=plant.s0, horizon=50, noise=sigma
    )


SYSTEMS = {
    "double integrator": lambda sigma: sx.load("double-integrator", sigma=sigma),
    "Laplacian": lambda sigma: create_with_nonzero_start(sx.load("laplacian"), sigma),
    "pendulum": create_balanced_pendulum,
}


def create_with_nonzero_start(plant, sigma):
    """Return `plant` with s0 = (1, 1, 1), because at its default of 0 the gradient vanishes with the noise."""
    return sx.ControlProblem(plant.step, plant.reward, plant.policy, s0=np.ones(3), horizon=20, noise=sigma)


def measure_rollouts(problem, estimators, rel_eps, is_quick, **columns):
    rows = []
    for estimator in estimators:
        cost = 2 * problem.theta.size if estimator == "fd" else 2
        max_draws = int(
            MAX_OPERATIONS / (600 if is_quick else 1) / (cost * problem.horizon * (20 + 5 * problem.s0.size**2))
        )
        result = sx.compare(problem, [estimator], rel_eps=rel_eps, precision=0.15, max_draws=max_draws)[estimator]
        rollouts_per_draw = cost if estimator == "fd" else 1
        n, interval, label = result.n, result.interval, result.label
        if interval.high is None and result.predicted_interval:
            n, interval, label = np.ceil(result.predicted), result.predicted_interval, "predicted"
        estimate, low, high = (rollouts_per_draw * (end or np.inf) for end in (n, *interval))
        tuned = {name: result.settings[name] for name in ("step", "action_noise") if name in result.settings}
        rows.append(
            columns | {"estimator": estimator, "rel_eps": rel_eps, "estimate": estimate, "low": low, "high": high}
        )
        rows[-1] |= {"label": label, "settings": format_settings(tuned | {"max_draws": max_draws}), "seed": result.seed}
    return rows


def compute_tables(is_quick):
    sigmas = SIGMAS[:: 3 if is_quick else 1]
    lines = [
        row
        for (name, create_problem), sigma in itertools.product(SYSTEMS.items(), sigmas)
        for row in measure_rollouts(create_problem(sigma), ("mb", "pg", "fd"), 0.1, is_quick, system=name, x=sigma)
    ]
    maps = []
    for sigma in [0.001, 0.1] if is_quick else [1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0]:
        for rel_eps in [0.3] if is_quick else [0.003, 0.01, 0.03, 0.1, 0.3]:
            maps += measure_rollouts(
                SYSTEMS["double integrator"](sigma),
                ("pg", "fd"),
                rel_eps,
                is_quick,
                map="rel_eps",
                sigma=sigma,
                y=rel_eps,
            )
        for states in [2] if is_quick else [1, 2, 4, 8, 16]:
            problem = sx.load("lqr", states=states, actions=2, sigma=sigma, horizon=10)
            maps += measure_rollouts(problem, ("pg", "fd"), 0.1, is_quick, map="d", sigma=sigma, y=2 * states)
    return {"near-determinism": pd.DataFrame(lines), "fd-against-pg": pd.DataFrame(maps)}


def plot_figures(read_table):
    lines, [axes] = create_panels(1, len(SYSTEMS), 3.8, 3.6, sharey=True)
    for ax, (system, rows) in zip(axes, read_table("near-determinism").groupby("system", sort=False), strict=True):
        for (estimator, group), marker in zip(rows.groupby("estimator", sort=False), "osD", strict=True):
            plot_measurements(ax, group, estimator, estimator.upper(), marker, "-")
        ax.set_title(system)
    for ax in axes:
        set_log_axes(ax, "sigma", "rollouts per gradient" if ax is axes[0] else "")
    maps, [axes] = create_panels(1, 2, 6.2, 4.2)
    for ax, (name, rows) in zip(axes, read_table("fd-against-pg").groupby("map", sort=False), strict=True):
        plot_ratio_map(ax, rows.pivot(index=["y", "sigma"], columns="estimator"))
        ax.set(xlabel=SYMBOLS["sigma"], ylabel={"rel_eps": "relative ε", "d": "d, parameters"}[name])
        ax.set_title({"rel_eps": "double integrator", "d": "dense regulators, relative ε = 0.1"}[name])
    colours = {"FD needs fewer": sx.colour("fd"), "PG needs fewer": sx.colour("pg"), "the intervals overlap": "0.85"}
    handles = [Patch(color=colour, alpha=0.6, label=label) for label, colour in colours.items()]
    maps.legend(
        handles=[*handles, Patch(fill=False, hatch="//", color="0.6", label="rests on a prediction")],
        loc="outside lower center",
        ncols=4,
        frameon=False,
    )
    maps.suptitle("PG's rollouts over FD's, with the range that their intervals allow")
    return {
        "near-determinism": add_legend_and_title(lines, "Rollouts for a relative error of 0.1, at δ = 0.05"),
        "fd-against-pg": maps,
    }


def plot_ratio_map(ax, cells):
    ys, sigmas = (list(level) for level in cells.index.levels)
    for (y, sigma), cell in cells.iterrows():
        min_ratio, max_ratio = cell["low", "pg"] / cell["high", "fd"], cell["high", "pg"] / cell["low", "fd"]
        colour = sx.colour("fd") if min_ratio > 1 else sx.colour("pg") if max_ratio < 1 else "0.85"
        position = sigmas.index(sigma), ys.index(y)
        hatch = "//" if (cell["label"] == "predicted").any() else ""
        ax.bar(position[0], 1, 1, position[1] - 0.5, color=colour, alpha=0.6, hatch=hatch, edgecolor="white")
        ax.text(
            *position,
            f"{format_ratio(min_ratio)} to\n{format_ratio(max_ratio)}" if min_ratio or max_ratio < np.inf else "open",
            ha="center",
            va="center",
            fontsize="x-small",
        )
    ax.set_xticks(range(len(sigmas)), [f"{x:g}" for x in sigmas])
    ax.set_yticks(range(len(ys)), [f"{y:g}" for y in ys])
    ax.set(xmargin=0, ymargin=0)
    ax.grid(False)


def format_ratio(ratio):
    return f"{float(f'{ratio:.2g}'):g}".replace("e+0", "e").replace("e-0", "e-").replace("inf", "∞")
