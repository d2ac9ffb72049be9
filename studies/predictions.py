"""Accuracy of predictions, and coverage of their intervals, on distributions with a known n*."""

import math

import numpy as np
import pandas as pd
from plotting import add_legend_and_title, create_panels, plot_interval_rows
from scipy import integrate, optimize, special, stats

import samplecx as sx


def draw_laplace(rng, size):
    return rng.standard_normal((size, 10)) * np.sqrt(rng.exponential(size=(size, 1)))


def compute_laplace_n(eps, delta):
    """Return n* for `draw_laplace`, whose sample mean is normal conditional on the draws' exponential variances."""

    def compute_failure_probability(n):
        return integrate.quad(lambda g: stats.gamma.pdf(g, n) * special.chdtrc(10, (eps * n) ** 2 / g), n / 4, 4 * n)[0]

    return math.ceil(optimize.brentq(lambda n: math.log(compute_failure_probability(n) / delta), 30, 200))


def build_student_t_case(df, n=None):
    """Return a case whose MB draws are Student-t with `df` degrees of freedom."""
    policy = sx.Policy(lambda theta, s: theta, [0.0])
    noise = sx.Noise(1.0, law="student-t", df=df)
    problem = sx.ControlProblem(
        lambda s, a: s, lambda s, a: s @ a, policy, s0=[0], horizon=1, noise=0, start_noise=noise
    )
    return problem, 1e-6, 0.05, n or stats.chi2.isf(0.05, 1) * 1e12


DISTRIBUTIONS = {  # problem, eps, delta, and n* if the problem has no closed form for it
    "bastani-mb, T = 30": (sx.load("bastani-mb", beta=1.5, T=30), 0.1, 0.05, None),
    "Gaussian, d = 100": (sx.load("noise", d=100), 1e-6, 0.05, stats.chi2.isf(0.05, 100) * 1e12),
    "bastani-pg, δ = 1e-9": (sx.load("bastani-pg"), 0.5, 1e-9, None),
    "bastani-pg, δ = 1e-12": (sx.load("bastani-pg"), 0.5, 1e-12, None),
    "Laplace, d = 10, δ = 1e-9": (sx.from_sampler(draw_laplace, np.zeros(10)), 1.0, 1e-9, compute_laplace_n(1.0, 1e-9)),
    "Student-t, 5 degrees": build_student_t_case(5),
    "Student-t, 3 degrees": build_student_t_case(3),
    "Student-t, 2 degrees": build_student_t_case(2, math.nan),
}


def compute_tables(is_quick):
    rows = []
    seed_count = 1 if is_quick else 40
    for distribution, (problem, eps, delta, n) in DISTRIBUTIONS.items():
        results = [sx.sample_complexity(problem, eps=eps, delta=delta, seed=seed) for seed in range(seed_count)]
        n = n or results[0].exact
        predictions = [(r.n, *r.interval) for r in results if r.label == "predicted"]
        rows.append({"law": distribution, "n": n, "seeds": f"0 to {seed_count - 1}", "predicted": len(predictions)})
        if predictions:
            value, low, high = np.array(predictions, float).T / n
            rows[-1] |= {"covered": np.sum((low <= 1) & (high >= 1)), "worst_error": abs(value - 1).max()}
            rows[-1] |= {"median": np.median(value), "median_low": np.median(low), "median_high": np.median(high)}
    return {"predictions": pd.DataFrame(rows)}


def plot_figures(read_table):
    rows = read_table("predictions")
    figure, [[ax]] = create_panels(1, 1, 8, 3.2)
    plot_interval_rows(ax, rows, "law", label="median prediction and interval", mfc="white")
    notes = [
        f"{c:.0f} of {p} cover" if p else "no prediction"
        for c, p in zip(rows["covered"], rows["predicted"], strict=True)
    ]
    ax.secondary_yaxis("right").set_yticks(range(len(rows)), notes)
    ax.set(xlabel="predicted n* / true n*")
    return {"predictions": add_legend_and_title(figure, "Predictions on laws with a known n*")}
