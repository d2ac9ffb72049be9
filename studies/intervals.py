"""Coverage, width and cost of the default interval where n* is known, compared with doubling and bisection."""

import itertools
import math

import numpy as np
import pandas as pd
from plotting import add_legend_and_title, create_panels
from scipy import stats

import samplecx as sx

REPLICATIONS_PER_PROBE = 7000  # required for a ±5% interval in one dimension


def build_gaussian_case(d):
    return sx.load("noise", d=d), math.sqrt(stats.chi2.isf(0.05, d) / 99.5), 100, 100


DISTRIBUTIONS = {  # problem, eps, n*, n_stable
    "Gaussian, d = 1": build_gaussian_case(1),
    "Gaussian, d = 10": build_gaussian_case(10),
    "Gaussian, d = 100": build_gaussian_case(100),
    "fair coin": (sx.load("noise", law="rademacher", sigma=0.5), 0.1, 92, 106),
    "chi-square": (sx.load("bastani-pg", beta=1.2, T=6), 0.5, 132, 132),
    "Gaussian, bias ε/2": (sx.load("bastani-fd", step=0.025), 0.05, 347, 347),
}


def simulate_bisection(rates, rng):
    """Simulate doubling and bisection to ±5% on the failure probabilities `rates`, and return (low, high, draws)."""
    low, high, draws = 0, None, 0
    while high is None or high > max(low + 1, 1.1 * low):
        n = max(1, 2 * low) if high is None else (low + high) // 2
        draws += REPLICATIONS_PER_PROBE * n
        low, high = (
            (n, high)
            if rng.binomial(REPLICATIONS_PER_PROBE, rates[n - 1]) > 0.05 * REPLICATIONS_PER_PROBE
            else (low, n)
        )
    return low + 1, high, draws


def compute_tables(is_quick):
    rows = []
    for distribution, (problem, eps, n_star, n_stable) in DISTRIBUTIONS.items():
        seed_count = 2 if is_quick else 500
        rates = sx.failure_curve(problem, eps=eps, n_max=4 * n_stable, replications=2000 if is_quick else 200_000).rate
        results = (sx.sample_complexity(problem, eps=eps, seed=seed) for seed in range(seed_count))
        methods = {"samplecx": [(*result.interval, result.draws) for result in results]}
        methods["bisection"] = [simulate_bisection(rates, np.random.default_rng(seed)) for seed in range(seed_count)]
        for method, outcomes in methods.items():
            low, high, draws = np.array(outcomes).T
            covered = int(((low <= n_star) & (n_stable <= high)).sum())
            coverage_low, coverage_high = stats.binomtest(covered, seed_count).proportion_ci()
            rows.append(
                {
                    "law": distribution,
                    "method": method,
                    "n": n_star,
                    "n_stable": n_stable,
                    "eps": eps,
                    "seeds": f"0 to {seed_count - 1}",
                }
                | {"coverage": covered / seed_count, "coverage_low": coverage_low, "coverage_high": coverage_high}
                | {"median_low": np.median(low), "median_high": np.median(high)}
                | dict(
                    zip(
                        ("cost_low", "cost", "cost_high"), np.quantile(draws / n_star, [0, 0.5, 1]).round(), strict=True
                    )
                )
            )
    return {"intervals": pd.DataFrame(rows)}


def plot_figures(read_table):
    figure, [axes] = create_panels(1, 2, 4.8, 3.4, sharey=True)
    styles = {"samplecx": ("black", "o", -0.12), "bisection": ("0.55", "s", 0.12)}
    for (ax, name), (method, rows) in itertools.product(
        zip(axes, ("coverage", "cost"), strict=True), read_table("intervals").groupby("method", sort=False)
    ):
        colour, marker, shift = styles[method]
        error_bars = [rows[name] - rows[f"{name}_low"], rows[f"{name}_high"] - rows[name]]
        ax.errorbar(
            rows[name], np.arange(len(rows)) + shift, xerr=error_bars, fmt=marker, color=colour, capsize=3, label=method
        )
    axes[0].axvline(0.95, color="black", linewidth=1, linestyle="--", label="promised")
    axes[0].set(
        xlabel="share of intervals that hold n* and n_stable",
        ylabel="law",
        yticks=range(len(DISTRIBUTIONS)),
        yticklabels=DISTRIBUTIONS,
        ylim=(len(DISTRIBUTIONS) - 0.5, -0.5),
    )
    axes[1].set(xlabel="draws / n*: median, least and most", xscale="log")
    return {"intervals": add_legend_and_title(figure, "The default search beside doubling and bisection")}
