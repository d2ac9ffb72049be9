"""Error rate and power of `verify`, for bounds on n* and for bounds on heavy-tailed moments."""

import math
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pandas as pd
from plotting import add_legend_and_title, create_panels
from scipy import stats

import samplecx as sx

EXACT_N = "ceil((z(delta / 2) * (T - 2) * beta^(T - 3) * sigma / eps)^2)"
RANGE = {"eps": 0.1, "sigma": 0.1, "T": 5, "beta": {"min": 0.88, "max": 1.28}}  # n* is 21 to 93
WIDE_RANGE = RANGE | {"sigma": {"min": 0.1, "max": 0.15}}


def format_indicator(name, threshold):
    return f"min(1, max(0, 1e9 * ({name} - {threshold})))"


CASES = {
    "true upper bound": {"upper": EXACT_N, "over": RANGE},
    "true lower bound": {"lower": EXACT_N, "over": RANGE},
    "0.8 times, at n* = 20": {"upper": f"0.8 * {EXACT_N}", "over": RANGE | {"beta": 0.868}},
    "0.8 times, in a corner": {
        "upper": f"(1 - 0.2 * {format_indicator('beta', 1.24)} * {format_indicator('sigma', 0.145)}) * {EXACT_N}",
        "over": WIDE_RANGE,
    },
    "0.8 times, in an inner tenth": {
        "upper": f"(1 - 0.2 * ({format_indicator('beta', 0.95)} - {format_indicator('beta', 0.99)})) * {EXACT_N}",
        "over": RANGE,
    },
}


def make_log_normal(sigma):
    return lambda rng, size: rng.lognormal(-(sigma**2) / 2, sigma, size), 1.0, math.expm1(sigma**2)


def make_pareto(shape):
    mean = shape / (shape - 1) if shape > 1 else math.inf
    variance = shape / (shape - 1) ** 2 / (shape - 2) if shape > 2 else math.inf
    return lambda rng, size: (1 - rng.random(size)) ** (-1 / shape), mean, variance


def make_student_t(df):
    return lambda rng, size: 1 + rng.standard_t(df, size), 1.0, df / (df - 2) if df > 2 else math.inf


def make_importance_weight(horizon):
    """Return the case of a likelihood ratio between policies that take an action with probabilities 0.9 and 0.5."""
    weights = 1.8 ** np.arange(horizon + 1) * 0.2 ** np.arange(horizon, -1, -1)
    cdf = stats.binom.cdf(np.arange(horizon), horizon, 0.5)
    return lambda rng, size: weights[np.searchsorted(cdf, rng.random(size))], 1.0, 1.64**horizon - 1


def make_outliers(probability, noise):
    def draw_samples(rng, size):
        return (rng.random(size) < probability) / probability + noise * rng.standard_normal(size)

    return draw_samples, 1.0, 1 / probability - 1 + noise**2


DISTRIBUTIONS = {  # a sampler, its mean and its variance
    "normal": (lambda rng, size: rng.normal(1, 1, size), 1.0, 1.0),
    **{f"log-normal, σ = {sigma}": make_log_normal(sigma) for sigma in (1, 2, 4)},
    **{f"Pareto, shape {shape}": make_pareto(shape) for shape in (3, 1.5, 1)},
    **{f"Student-t, df = {df}": make_student_t(df) for df in (3, 2)},
    **{f"importance weights, H = {horizon}": make_importance_weight(horizon) for horizon in (20, 60)},
    **{f"normal, outliers at 1 in {count:,}": make_outliers(1 / count, 1.0) for count in (10**3, 10**5)},
    "zero, outliers at 1 in 10,000,000": make_outliers(1e-7, 0.0),
}
# The factor on the true value, and the verdict that is counted. Slack claims measure power, and the others errors.
MOMENT_CLAIMS = {
    "true upper": ("upper", 1.0, "violated"),
    "true lower": ("lower", 1.0, "violated"),
    "false upper": ("upper", 0.999, "holds"),
    "false lower": ("lower", 1.001, "holds"),
    "slack upper": ("upper", 2.0, "holds"),
    "slack lower": ("lower", 0.5, "holds"),
}
MAX_DRAWS = 500_000  # the default for the first of the three rounds


def build_moment_claims(distribution):
    """Yield each claim with its quantity and its kind. An infinite moment is tested against 1,000."""
    draw_samples, mean, variance = DISTRIBUTIONS[distribution]
    center = mean if mean < math.inf else 10.0
    below, above = (sx.from_sampler(draw_samples, truth=center + offset) for offset in (-0.5, 0.5))
    bias = 0.5 if mean < math.inf else math.inf
    quantities = {
        "variance": (variance, {"problem": below, "quantity": "variance"}),
        "second moment": (variance + mean**2, {"problem": below, "quantity": "second_moment"}),
        "mean": (mean, {"problem": below, "quantity": "mean", "of": "x1"}),
        "bias, target below": (bias, {"problem": below, "quantity": "bias"}),
        "bias, target above": (bias, {"problem": above, "quantity": "bias"}),
    }
    for quantity, (value, keys) in quantities.items():
        for kind, (side, factor, _) in MOMENT_CLAIMS.items():
            if value < math.inf or kind in ("true lower", "false upper"):
                bound = factor * value if value < math.inf else 1000
                yield quantity, kind, sx.claim(f"{quantity}: {kind}", **keys, **{side: repr(bound)})


def count_moment_verdicts(distribution, seed):
    """Return verdict counts by quantity. Its claims share a run, in which each has an error probability of 0.05."""
    rows = []
    cases = list(build_moment_claims(distribution))
    for quantity in dict.fromkeys(quantity for quantity, _, _ in cases):
        claims = {kind: claim for name, kind, claim in cases if name == quantity}
        options = {"confidence": 1 - 0.05 * len(claims), "max_draws": MAX_DRAWS, "seed": seed, "threads": 1}
        verdicts = sx.verify(claims.values(), **options)
        counts = {kind: int(verdicts[claim.id].verdict == MOMENT_CLAIMS[kind][2]) for kind, claim in claims.items()}
        rows.append({"distribution": distribution, "quantity": quantity, "seeds": 1} | counts)
    return rows


def map_seeds(function, seed_count):
    with ProcessPoolExecutor(mp_context=get_context("spawn")) if seed_count > 1 else ThreadPoolExecutor() as pool:
        return list(pool.map(function, range(seed_count)))


def measure_heavy_tails(seed_count):
    names = list(DISTRIBUTIONS)[:: 1 if seed_count > 1 else 5]
    runs = (run for name in names for run in map_seeds(partial(count_moment_verdicts, name), seed_count))
    table = pd.DataFrame([row for run in runs for row in run])
    return table.groupby(["distribution", "quantity"], sort=False).sum(min_count=1).reset_index()


def create_problem_without_exact_n(beta, T, sigma):
    """Return bastani-mb without its closed-form n*, so that verdicts depend on simulation alone."""
    problem = sx.load("bastani-mb", beta=beta, T=T, sigma=sigma)
    problem.exact_distributions = None
    return problem


def is_violated(case, seed):
    claim = sx.claim(case, problem=create_problem_without_exact_n, **CASES[case])
    return bool(sx.verify(claim, seed=seed, threads=1).failures)


def compute_tables(is_quick):
    rows = []
    seed_count = 1 if is_quick else 100
    for case, keys in CASES.items():
        violated = sum(map_seeds(partial(is_violated, case), seed_count))
        low, high = stats.binomtest(violated, seed_count).proportion_ci()
        rows.append({"case": case, "violated": violated, "seeds": seed_count, "low": low, "high": high})
        rows[-1] |= {"formula": keys.get("upper") or keys["lower"], "settings": str(keys["over"])}
    return {"soundness": pd.DataFrame(rows), "heavy-tails": measure_heavy_tails(seed_count)}


def plot_figures(read_table):
    rows = read_table("soundness")
    figure, [[ax]] = create_panels(1, 1, 7, 2.6)
    fraction = rows["violated"] / rows["seeds"]
    ax.errorbar(
        fraction,
        rows["case"],
        xerr=[fraction - rows["low"], rows["high"] - fraction],
        fmt="o",
        capsize=4,
        color=sx.colour("mb"),
        label="measured",
    )
    ax.axvline(0.05, color="black", linewidth=1, linestyle="--", label="the error that is allowed")
    ax.set(xlabel="share of seeds with the verdict violated", ylabel="claim", ylim=(len(rows) - 0.5, -0.5))
    return {"soundness": add_legend_and_title(figure, "Soundness and power of the verdicts")}
