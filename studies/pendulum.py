"""Bastani's Figure 1: training the pendulum by MB, FD and PG at six noise levels."""

import itertools

import numpy as np
import pandas as pd
from plotting import add_legend_and_title, create_panels, format_settings, plot_measurements, set_log_axes

import samplecx as sx

SIGMAS = [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
CONVERGED_RETURN = -100
CLIP = 1.0
RUN_COUNT = 20
TUNING_RUN_COUNT = 6
FIRST_TUNING_SEED = 1000
CANDIDATES = {  # (estimator, rate)
    "mb": [(sx.MB(), rate) for rate in (0.01, 0.03, 0.1, 0.3, 1.0)],
    "fd": [
        (sx.FD(step, directions="sphere"), rate)
        for step in (0.001, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0)
        for rate in (0.001, 0.01, 0.1, 0.3, 1.0, 3.0)
    ],
    "pg": [(sx.PG(noise), rate) for noise in (0.2, 0.4, 0.8, 1.6, 3.2, 6.4) for rate in (0.01, 0.03, 0.1, 0.3)],
}


def pretrain_policy(network_seed):
    """Train by MB without noise, and return the first theta whose return reaches `CONVERGED_RETURN`."""
    run = sx.train(
        sx.load("pendulum", sigma=0, network_seed=network_seed),
        "mb",
        rate=0.05,
        steps=200,
        clip=CLIP,
        every=2,
        evaluations=1,
    )
    return run.thetas[0, np.argmax(run.returns[0] >= CONVERGED_RETURN)]


def compute_tables(is_quick):
    runs, steps = (3, 100) if is_quick else (RUN_COUNT, 1000)
    starts = [pretrain_policy(seed) for seed in range(runs)]
    tuning_starts = [pretrain_policy(FIRST_TUNING_SEED + k) for k in range(1 if is_quick else TUNING_RUN_COUNT)]
    tables = []
    for sigma, (name, candidates) in itertools.product(SIGMAS[:: 4 if is_quick else 1], CANDIDATES.items()):
        problem = sx.load("pendulum", sigma=sigma)
        options = {"steps": steps, "clip": CLIP, "every": steps // 10}
        trials = [
            sx.train(problem, candidate, rate=rate, starts=tuning_starts, seed=FIRST_TUNING_SEED, **options)
            for candidate, rate in candidates[: 2 if is_quick else None]
        ]
        estimator, rate = candidates[np.argmin([np.log(-trial.returns[:, 1:]).mean() for trial in trials])]
        tuned_settings = {key: x for key, x in vars(estimator).items() if key in ("step", "action_noise")} | {
            "rate": rate
        }
        table = sx.train(problem, estimator, rate=rate, starts=starts, seed=0, **options).to_frame()
        tables.append(table.assign(estimator=name, sigma=sigma, settings=format_settings(tuned_settings), seed=0))
    runs = pd.concat(tables)
    return {"pendulum-runs": runs, "pendulum": summarise_runs(runs)}


def summarise_runs(runs):
    """Return the median cost at each step, with a 96% interval from order statistics 6 and 15 of 20 runs."""
    rows = []
    for (estimator, sigma), group in runs.groupby(["estimator", "sigma"], sort=False):
        costs = -group.pivot(index="step", columns="run", values="return")
        converged = costs.loc[:, costs.iloc[-1] <= -CONVERGED_RETURN]
        rank = costs.shape[1] // 4
        for step, ordered in zip(costs.index, np.sort(costs), strict=True):
            row = {"estimator": estimator, "sigma": sigma, "step": step, "estimate": np.median(ordered)}
            row |= {"low": ordered[rank], "high": ordered[-1 - rank], "converged_mean": converged.loc[step].mean()}
            rows.append(
                row
                | {"discarded": costs.shape[1] - converged.shape[1], "settings": group["settings"].iloc[0], "seed": 0}
            )
    return pd.DataFrame(rows)


def plot_figures(read_table):
    rows = read_table("pendulum")
    curves, axes = create_panels(2, 3, 3.9, 3.2, sharex=True, sharey=True)
    for ax, (sigma, at_sigma) in zip(axes.flat, rows.groupby("sigma"), strict=False):
        for estimator, group in at_sigma.groupby("estimator", sort=False):
            colour = sx.colour(estimator)
            ax.plot(group["step"], group["estimate"], color=colour, label=f"{estimator.upper()}: median of all runs")
            ax.fill_between(group["step"], group["low"], group["high"], color=colour, alpha=0.2, linewidth=0)
            ax.plot(group["step"], group["converged_mean"], ":", color=colour)
        ax.plot([], [], ":", color="0.3", label="mean of converged runs, as in the paper")
        discarded = ", ".join(
            f"{name.upper()} {count}"
            for name, count in at_sigma.groupby("estimator", sort=False)["discarded"].first().items()
        )
        ax.set(title=f"σ = {sigma:g}\ndiscarded: {discarded}", yscale="log", xlabel="step", ylabel="cost, −J")
        ax.label_outer()
    final, [[ax]] = create_panels(1, 1, 6, 4)
    for (estimator, group), marker in zip(
        rows[rows["step"] == rows["step"].max()].groupby("estimator", sort=False), "oDs", strict=True
    ):
        plot_measurements(ax, group.assign(x=group["sigma"], label=""), estimator, estimator.upper(), marker, "-")
    set_log_axes(ax, "sigma", "median final cost, −J")
    title = "Training the pendulum; bands are intervals for the median"
    return {
        "pendulum": add_legend_and_title(curves, title, 4),
        "pendulum-final": add_legend_and_title(final, "The pendulum after training"),
    }
