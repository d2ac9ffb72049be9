"""The supremum of an estimator's error over a ball of parameters, and the minimum n at which it is below eps."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from samplecx import validation
from samplecx.api.labels import Label
from samplecx.api.results.base import BaseResult
from samplecx.compiler.codegen.rng import Streams
from samplecx.errors import InputError
from samplecx.estimators.base import Estimand, Estimator
from samplecx.formatting import format_details, format_interval
from samplecx.montecarlo import planning
from samplecx.montecarlo.pilot import DEFAULT_OPERATIONS
from samplecx.problems.base import Problem
from samplecx.problems.mdp.landscape.ball import Ball
from samplecx.problems.mdp.landscape.supremum import SupremumSearch
from samplecx.problems.mdp.problem import validate_mdp
from samplecx.runtime.executor import ChunkExecutor, ProgressCallback
from samplecx.runtime.worker import RunCancelled
from samplecx.stats.binomial import estimate_sample_quantile
from samplecx.stats.models import GaussianModel
lazy from samplecx.report.plots.landscapes import plot_suprema

COUPLING = "common random numbers"
_SEARCH_NOTE = "a searched supremum is a lower bound, so it can refute a claim but not confirm it"
_PILOT_REPLICATIONS, _MAX_PILOTS, _PROBE_COUNT, _MIN_PROBE_REPLICATIONS = 60, 6, 3, 4


@dataclass(frozen=True, eq=False, repr=False)
class Uniform(BaseResult):
    """A result of `uniform`: at `n`, the supremum of the error over the ball exceeds `eps` with probability `delta`.

    `interval` is for the estimated one of `n` and `eps`. It is unbounded above: a search may underestimate a supremum.
    `n`, `eps` and `searched_interval` are for the largest error that the search finds.
    """

    type_tag = "uniform"
    problem: str
    estimator: str
    quantity: str
    n: int | None
    eps: float
    interval: tuple[float, float | None]
    label: Label
    delta: float
    bias: float  # the maximum found, from truncation and from Liu's Hessian estimator
    sampling_error: float | None  # the same quantile as `eps`, against the estimator's own mean
    draws: int
    seed: int
    settings: dict[str, Any]
    suprema: np.ndarray = field(default_factory=lambda: np.zeros(0))  # by replication, at n
    searched_interval: tuple[float, float | None] = (1, None)
    coupling: str = COUPLING
    notes: tuple[str, ...] = (_SEARCH_NOTE,)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"supremum": self.suprema})

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the distribution of the supremum at `n`."""
        if not len(self.suprema):
            raise InputError("cannot plot this result: suprema is empty; call uniform() with n instead of eps")
        return plot_suprema(self.to_frame(), self.to_dict(), ax)

    def __repr__(self) -> str:
        low, high = self.searched_interval
        if self.label is Label.UNREACHABLE:
            headline = f"unreachable: the bias reaches {self.bias:.4g} in the ball, so no large n suffices"
        elif "eps" in self.settings:
            interval = format_interval(int(low), None if high is None else int(high))
            headline = f"n at least {int(low):,}, {self.label}; the errors found need n near {self.n:,}, {interval}"
        else:
            interval = f"in [{low:.4g}, {high or math.inf:.4g}]"
            headline = f"supremum at least {low:.4g}, {self.label}; the search found {self.eps:.4g}, {interval}"
        sampling = "" if self.sampling_error is None else f", sampling error {self.sampling_error:.4g}"
        rows = [
            ("question", f"the {self.quantity}'s error by {self.estimator} on {self.problem}, delta={self.delta:g}"),
            ("settings", " ".join(f"{name}={value}" for name, value in {**self.settings, "seed": self.seed}.items())),
            ("coupling", self.coupling),
            ("parts", f"bias {self.bias:.4g}{sampling}"),
        ]
        return format_details(headline, [*rows, *(("note", note) for note in self.notes)])


def create_supremum_search(
    problem: Problem, estimator: str | Estimator | None, radius: float, against: str, points: int, steps: int, seed: int
) -> SupremumSearch:
    """Validate the arguments of `uniform` that define the search for the supremum, and return that search."""
    mdp = validate_mdp(problem, "a supremum over theta")
    experiment = mdp.create_experiment(estimator or ("reinforce" if mdp.estimator == "pg" else None))
    if experiment.estimator.perturbs_parameters or experiment.settings.get("baseline") == "exact":
        supported = "value, reinforce, gpomdp, hessian or liu-hessian"
        raise InputError(f"for a supremum over theta, estimator must be {supported}, got {experiment.name!r}")
    ball = Ball(mdp.theta.size, validation.validate_float("radius", radius, above=0))
    against_mean = validation.validate_choice("against", against, ("target", "mean")) == "mean"
    points = validation.validate_integer("points", points, maximum=100_000)
    steps = validation.validate_integer("steps", steps, minimum=0, maximum=100_000)
    seed = validation.validate_integer("seed", seed, minimum=0)
    return SupremumSearch(mdp, experiment.estimator, ball, points, steps, against_mean, seed)


def uniform(
    problem: Problem,
    estimator: str | Estimator | None = None,
    *,
    n: int | None = None,
    eps: float | None = None,
    radius: float = 1.0,
    delta: float = 0.05,
    against: str = "target",
    replications: int = 200,
    points: int = 48,
    steps: int = 100,
    precision: float = 0.25,
    confidence: float = 0.95,
    seed: int = 0,
    threads: int | None = None,
    max_draws: int | None = None,
    progress: ProgressCallback | None = None,
) -> Uniform:
    """Estimate the supremum of an MDP estimator's error over ‖theta‖ ≤ `radius`, on common random numbers.

    Given `n`, return the supremum's 1 − delta quantile over `replications`; given `eps`, the smallest n at which
    that is below eps, to `precision`. Each supremum is searched at `points` fixed thetas, then by `steps` random
    steps from the maximizer. With `against="mean"`, errors are relative to the estimator's mean, which excludes bias.
    """
    if (n is None) == (eps is None):
        raise InputError(f"pass exactly one of n and eps, got n={n!r} and eps={eps!r}")
    search = create_supremum_search(problem, estimator, radius, against, points, steps, seed)
    delta = validation.validate_probability("delta", delta)
    alpha = 1 - validation.validate_probability("confidence", confidence)
    draw_limit = DEFAULT_OPERATIONS / search.operations_per_draw
    if max_draws is not None:
        draw_limit = validation.validate_integer("max_draws", max_draws) / (search.point_count + search.step_count)
    settings = {**problem.settings, "radius": radius, "against": against, "points": points, "steps": steps}
    settings |= {"norm": search.estimator.error_norm.value} if search.estimator.estimand is Estimand.HESSIAN else {}
    names, bias = (problem.name, search.estimator.name, search.estimator.estimand.value), search.find_max_bias()
    template = Uniform(*names, None, eps or math.nan, (1, None), Label.PARTIAL, delta, bias, None, 0, seed, settings)
    try:
        with ChunkExecutor(threads, None, progress) as executor:
            run = _UniformRun(executor, search, template, alpha, draw_limit)
            if n is not None:
                n = validation.validate_integer("n", n, maximum=1e15)
                result = run.estimate_quantile(n, validation.validate_integer("replications", replications))
            else:
                eps = validation.validate_float("eps", eps, above=0)
                result = run.estimate_sample_size(eps, validation.validate_float("precision", precision, above=0))
            return replace(result, interval=(result.searched_interval[0], None), draws=executor.draw_count)
    except RunCancelled:
        raise KeyboardInterrupt from None


@dataclass
class _UniformRun:
    executor: ChunkExecutor
    search: SupremumSearch
    template: Uniform
    alpha: float
    draw_limit: float  # the remaining replications times n

    def _run_stage(self, stage: str, n: int, replications: int, alpha: float) -> Uniform:
        self.draw_limit -= n * replications
        streams = Streams(self.search.seed, f"uniform/{stage}")
        sampling, total = self.search.find_max_errors(self.executor, streams, n, replications)
        suprema = sampling if self.search.against_mean else total
        low, eps, high = estimate_sample_quantile(suprema, self.template.delta, alpha)
        interval = low, high if high < math.inf else None
        error = estimate_sample_quantile(sampling, self.template.delta, alpha)[1]
        return replace(self.template, n=n, eps=eps, searched_interval=interval, sampling_error=error, suprema=suprema)

    def estimate_quantile(self, n: int, replications: int) -> Uniform:
        if self.draw_limit < n:
            required = n * replications * (self.search.point_count + self.search.step_count)
            raise InputError(f"{n=:,} requires {required:.1e} draws; raise max_draws (--max-draws) or lower n or steps")
        count = min(replications, int(self.draw_limit / n))
        result = replace(self._run_stage("at n", n, count, self.alpha / 2), settings=self.template.settings | {"n": n})
        if count == replications and result.searched_interval[1] is not None:
            return replace(result, label=Label.CERTIFIED)
        return replace(result, notes=(*result.notes, f"only {count} replications ran; raise replications or max_draws"))

    def _run_pilots(self, eps: float, bias: float, precision: float, count: int, alpha: float) -> tuple[float, Uniform]:
        """Estimate n for `eps` from the 1/√n decay; also return the last pilot, of at most `count` replications."""
        estimate, last, pilot_draws = 64.0, self.template, self.draw_limit / 10
        for index in range(_MAX_PILOTS):
            size = count if index and estimate < 2 * (last.n or 0) else _PILOT_REPLICATIONS
            if (n := int(min(max(estimate, 1), pilot_draws / size, self.draw_limit / size))) < 1 or n == last.n:
                break
            last = self._run_stage(f"pilot {index}", n, size, alpha)
            estimate = n * (max(last.eps - bias, (last.sampling_error or 0) / 4) / (eps - bias)) ** 2
            if size == count and abs(math.log((estimate + 1) / (n + 1))) < 2 * precision:
                break
        return estimate, last

    def estimate_sample_size(self, eps: float, precision: float) -> Uniform:
        """Estimate n for `eps` from pilots, to `precision`, then test one n below and one above it on new draws."""
        result = replace(self.template, settings=self.template.settings | {"eps": eps})
        if (bias := 0.0 if self.search.against_mean else result.bias) >= eps:
            return replace(result, label=Label.UNREACHABLE)
        alpha = self.alpha / (2 * _PROBE_COUNT)
        model = GaussianModel(1e6, 0.0)  # the flattest p(n) of an unbiased error
        replications = int(planning.compute_required_replications(model, result.delta, alpha, precision))
        estimate, pilot = self._run_pilots(eps, bias, precision, replications, alpha)
        low, high = 1, None
        for probe in range(_PROBE_COUNT):
            factor = (1 + precision) ** 2**probe
            below, above = int(estimate / factor), max(1, math.ceil(estimate * factor))
            for n in [n for n, is_needed in ((below, low == 1), (above, high is None)) if is_needed and n >= 1]:
                if (size := int(min(replications, self.draw_limit / 2 / n))) >= _MIN_PROBE_REPLICATIONS:
                    min_error, max_error = self._run_stage(f"probe {probe} at {n}", n, size, alpha).searched_interval
                    low = max(low, n + 1) if min_error >= eps else low
                    high = min(n, high or n) if max_error is not None and max_error < eps else high
        n = min(max(math.ceil(estimate), low), high or 10**300)
        label, note = Label.CONDITIONAL, "conditional on this: the failure probability decreases as n grows"
        if high is None:
            label, note = Label.PARTIAL, "max_draws (--max-draws) is too low to show any n passing; n is extrapolated"
        error = pilot.sampling_error and pilot.sampling_error * math.sqrt((pilot.n or n) / n)
        notes = (*result.notes, note)
        return replace(result, n=n, searched_interval=(low, high), label=label, sampling_error=error, notes=notes)
