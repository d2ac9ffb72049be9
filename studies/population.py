"""Coverage of the population's n* by the interval that is computed from an array of m rows.

The population's n* comes from the chi-square distribution where that applies, otherwise from a search on fresh draws.
"""

import math

import numpy as np
import pandas as pd
from plotting import add_legend_and_title, create_panels, format_settings, plot_interval_rows
from scipy import stats

import samplecx as sx


def build_gaussian_case(dimension: int, noise_scale: float, rel_eps: float):
    shift = 1 / math.sqrt(noise_scale)
    n = np.ceil(stats.chi2.isf(0.05, dimension) * noise_scale / dimension / rel_eps**2)
    return lambda rng, rows: rng.normal(shift, 1, (rows, dimension)), shift, {"rel_eps": rel_eps}, n


def build_anisotropic_case(mean, standard_deviations, **accuracy):
    return (
        lambda rng, rows: rng.normal(mean, standard_deviations, (rows, len(standard_deviations))),
        np.array(mean),
        accuracy,
        None,
    )


CASES = {  # the row count, then the sampler, its mean, the accuracy options, and n* if it is known
    "Gaussian, d = 1": (100, build_gaussian_case(1, 1, 0.3)),
    "Gaussian, d = 10": (1000, build_gaussian_case(10, 10, 0.3)),
    "Gaussian, d = 2,000": (50, build_gaussian_case(2000, 10, 0.3)),
    "one large direction in 300": (100, build_anisotropic_case([0.3] * 300, [10] + [1] * 299, rel_eps=0.5)),
    "log-normal": (300, (lambda rng, rows: rng.lognormal(size=rows), math.exp(0.5), {"rel_eps": 0.2}, None)),
    "1 in 2% of the rows, else 0": (2000, (lambda rng, rows: rng.random(rows) < 0.02, 0.02, {"rel_eps": 1}, None)),
    "cosine, noise along the mean": (2000, build_anisotropic_case([0.2, 0, 0], [1, 0.02, 0.02], cosine=0.9)),
    "cosine, noise aslant": (2000, build_anisotropic_case([0.3, 0.1, 0], [1, 0.02, 0.02], cosine=0.99)),
    "noise scale 10,000, d = 10": (1000, build_gaussian_case(10, 1e4, 0.1)),
    "noise scale 10,000, d = 1,000": (1000, build_gaussian_case(1000, 1e4, 0.1)),
    "pure noise, d = 2,000": (50, build_gaussian_case(2000, math.inf, 0.1)),
}
OUTCOMES = {"covered": "cover", "missed": "miss", "more_rows_asked": "ask for more rows"}


def estimate_from_arrays(draw_rows, row_count, accuracy, array_count):
    """Yield (low, n, high) for each random array, skipping those that are rejected for having too few rows."""
    for seed in range(array_count):
        samples = sx.from_samples(draw_rows(np.random.default_rng(seed), row_count))
        try:
            result = sx.sample_complexity(samples, **accuracy, seed=seed, max_draws=5 * 10**6)
        except ValueError as error:
            if "more rows" not in str(error):
                raise
        else:
            yield result.interval.low, result.n or math.inf, result.interval.high or math.inf


def compute_tables(is_quick):
    rows = []
    array_count = 1 if is_quick else 100
    for name, (row_count, (draw_rows, mean, accuracy, n)) in list(CASES.items())[:: 4 if is_quick else 1]:
        n = n or sx.sample_complexity(sx.from_sampler(draw_rows, mean), **accuracy, precision=0.03).n_stable
        low, value, high = (
            np.reshape(list(estimate_from_arrays(draw_rows, row_count, accuracy, array_count)), (-1, 3)).T / n
        )
        covered = int(np.sum((low <= 1) & (high >= 1)))
        row = {"population": name, "rows": row_count, "n": n, "covered": covered, "missed": len(low) - covered}
        row |= {
            "more_rows_asked": array_count - len(low),
            "settings": format_settings(accuracy),
            "seeds": f"0 to {array_count - 1}",
        }
        if len(low):
            row |= {"median": np.median(value), "median_low": np.median(low), "median_high": np.median(high)}
        rows.append(row)
    return {"population": pd.DataFrame(rows)}


def plot_figures(read_table):
    rows = read_table("population")
    figure, [[ax]] = create_panels(1, 1, 9.5, 3.8)
    labels = rows["population"] + rows["rows"].map("; {:,} rows".format)
    plot_interval_rows(ax, rows.assign(population=labels), "population", label="median answer and interval")
    notes = [
        ", ".join(f"{row[name]} {text}" for name, text in OUTCOMES.items() if row[name]) for _, row in rows.iterrows()
    ]
    ax.secondary_yaxis("right").set_yticks(range(len(rows)), notes)
    ax.set(xlabel="answer / the population's n*", xscale="log")
    return {"population": add_legend_and_title(figure, "Answers from arrays of gradients")}
