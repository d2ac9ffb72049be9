"""The distance between the stationary points of an MDP's empirical objective and those of its true objective."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from samplecx import validation
from samplecx.api.results.base import SAVED_ONLY, BaseResult, JsonObject
from samplecx.compiler.codegen.rng import Streams
from samplecx.errors import InputError
from samplecx.formatting import format_details
from samplecx.problems.base import Problem
from samplecx.problems.mdp import exact
from samplecx.problems.mdp.landscape.ball import Ball
from samplecx.problems.mdp.landscape.stationary import Region, StationaryPoint, find_stationary_points, match_points
from samplecx.problems.mdp.landscape.supremum import create_generator
from samplecx.problems.mdp.landscape.trajectory_classes import TrajectoryClasses
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.problem import TabularProblem, validate_mdp
from samplecx.runtime.executor import create_interruptible_executor
from samplecx.stats.binomial import estimate_sample_quantile
lazy from samplecx.report.plots.landscapes import plot_landscape

type _Samples = Iterator[tuple[TrajectoryClasses, np.ndarray]]
type _Matches = list[tuple[StationaryPoint, StationaryPoint | None]]
_MAX_PARAMETERS, _MAX_SIMULATED_ROLLOUTS = 32, 5_000_000
_BATCH_ELEMENTS, _CURVE_POINT_COUNT = 4_000_000, 201


@dataclass(frozen=True)
class PointSummary:
    theta: np.ndarray
    value: float
    index: int  # the number of negative eigenvalues
    eigenvalues: np.ndarray
    median_distance: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StationaryPoints(BaseResult):
    """The true stationary points, and their distances from the matching empirical points (infinite if unmatched)."""

    type_tag = "stationary"
    problem: str
    settings: dict[str, Any]
    points: tuple[PointSummary, ...] = ()
    n: int
    distance: float = math.nan  # the 1 − delta quantile of the maximum over the points
    interval: tuple[float, float] = (math.nan, math.nan)
    missed: float = 0.0  # the fraction of replications with an unmatched point
    zeta: float = 0.0  # the minimum absolute eigenvalue at a true point
    radius: float
    delta: float
    seed: int
    coupling: str = "importance weighting"
    method: str = ""
    confidence: float | None = field(default=None, metadata=SAVED_ONLY)
    distances: np.ndarray | None = field(default=None, metadata=SAVED_ONLY)  # [replication, point]
    curves: dict[str, np.ndarray] | None = field(default=None, metadata=SAVED_ONLY)  # of the first replication
    marks: list[dict[str, Any]] | None = field(default=None, metadata=SAVED_ONLY)

    @classmethod
    def restore_fields(cls, saved: JsonObject) -> JsonObject:
        def restore_infinity(value: object) -> object:
            return [*map(restore_infinity, value)] if isinstance(value, list) else math.inf if value is None else value

        points = [point | {"median_distance": restore_infinity(point["median_distance"])} for point in saved["points"]]
        names = saved.keys() & {"distance", "interval", "distances"} if points else ()
        return saved | {"points": points} | {name: restore_infinity(saved[name]) for name in names}

    @property
    def values(self) -> list[float]:
        return [point.value for point in self.points]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(map(vars, self.points))

    def __repr__(self) -> str:
        if not self.points:
            hint = "a tabular softmax has none, because shifting a state's logits leaves it unchanged"
            return f"no non-degenerate stationary point was found within radius {self.radius:g}; {hint}"
        (low, high), points = self.interval, self.points
        count = "the" if self.distances is None else f"{len(self.distances):,}"
        rows = [("point", f"theta={p.theta.round(8).tolist()} value={p.value:.8g} index={p.index}") for p in points]
        rows += [("zeta", f"{self.zeta:.8g}"), ("coupling", f"{self.coupling}; {self.method}")]
        rows += [("missed", f"{self.missed:.1%} of {count} replications have an unmatched point")]
        headline = f"distance {self.distance:.4g}, in [{low:.4g}, {high:.4g}], at n={self.n:,} and delta={self.delta:g}"
        return format_details(headline, rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot both objectives and their matched points, along the line through 0 and the first true point."""
        if self.curves is None or self.marks is None:
            raise InputError(f"cannot plot {self.problem!r}: the result has {len(self.points)} points and no curves")
        title = f"{self.problem}, n = {self.n:,}, {self.coupling}"
        return plot_landscape(pd.DataFrame(self.curves), self.marks, title, ax)


def _compute_true_values(problem: TabularProblem, thetas: np.ndarray) -> np.ndarray:
    return exact.compute_value(MarkovChain.from_problem(problem, thetas), problem.target_horizon)


def _create_region(problem: TabularProblem, radius: float) -> Region:
    scale = problem.policy.max_feature_distance or 1.0
    tolerance = float(1e-11 * np.abs(problem.transitions.reward).max() * scale**2)
    return Region(Ball(problem.theta.size, radius), min(radius, 2 / scale), tolerance)


def find_true_stationary_points(problem: TabularProblem, radius: float) -> list[StationaryPoint]:
    """Return the non-degenerate stationary points of the exact objective in ‖theta‖ ≤ `radius`."""
    region = _create_region(problem, validation.validate_float("radius", radius, above=0))
    if (size := problem.theta.size) > _MAX_PARAMETERS:
        if problem.policy.features is None:
            return []
        raise InputError(f"stationary_points() supports at most {_MAX_PARAMETERS} parameters, got {size}")

    def compute_derivatives(thetas: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chain, horizon = MarkovChain.from_problem(problem, thetas), problem.target_horizon
        return exact.compute_gradient(chain, horizon), exact.compute_hessian(chain, horizon)

    return find_stationary_points(compute_derivatives, 1, region, region.draw_initial_points())[0]


def stationary_points(
    problem: Problem,
    *,
    n: int,
    radius: float = 1.0,
    delta: float = 0.05,
    replications: int = 200,
    confidence: float = 0.95,
    seed: int = 0,
    threads: int | None = None,
) -> StationaryPoints:
    """Find an MDP's non-degenerate stationary points in ‖theta‖ ≤ `radius`, and match them with empirical ones.

    The empirical objective weights `n` rollouts, drawn at `problem.theta`, by their likelihood ratios.
    """
    n = validation.validate_integer("n", n, maximum=1e18)
    replications = validation.validate_integer("replications", replications, maximum=1e6)
    seed = validation.validate_integer("seed", seed, minimum=0)
    delta = validation.validate_probability("delta", delta)
    confidence = validation.validate_probability("confidence", confidence)
    problem = validate_mdp(problem, "stationary points")
    settings = dict(problem.settings)
    result = StationaryPoints(problem=problem.name, settings=settings, n=n, radius=radius, delta=delta, seed=seed)
    if not (true_points := find_true_stationary_points(problem, radius)):
        return replace(result, confidence=confidence, distances=np.zeros((replications, 0)))
    region, streams = _create_region(problem, radius), Streams(seed, "stationary")
    initial_points = np.column_stack([*(point.theta for point in true_points), region.draw_initial_points()])
    if enumerated := TrajectoryClasses.from_enumeration(problem):
        samples = _draw_multinomial_samples(enumerated, streams, n, replications, initial_points.size)
    elif n * replications <= _MAX_SIMULATED_ROLLOUTS:
        samples = _simulate_samples(problem, streams, n, replications, threads)
    else:
        limit = f"n times replications must be at most {_MAX_SIMULATED_ROLLOUTS:,}, got {n * replications:,}"
        raise InputError(f"problem {problem.name!r} has too many trajectories to enumerate, so {limit}")
    values = [float(_compute_true_values(problem, point.theta[:, None])[0]) for point in true_points]
    rows: list[list[float]] = []
    for classes, frequencies in samples:
        derivatives = partial(classes.compute_derivatives, frequencies)
        for empirical in find_stationary_points(derivatives, frequencies.shape[1], region, initial_points):
            matches = list(zip(true_points, match_points(true_points, empirical), strict=True))
            if not rows:
                result = _add_plot_data(result, classes, frequencies[:, :1], matches, values)
            rows.append([float(np.linalg.norm(a.theta - b.theta)) if b else math.inf for a, b in matches])
    distances = np.array(rows)
    low, distance, high = estimate_sample_quantile(distances.max(axis=1), delta, (1 - confidence) / 2)
    summaries = zip(true_points, values, np.sort(distances, axis=0)[len(distances) // 2].tolist(), strict=True)
    return replace(
        result,
        points=tuple(
            PointSummary(p.theta, value, p.morse_index, p.eigenvalues, median) for p, value, median in summaries
        ),
        distance=distance,
        interval=(low, high),
        missed=float(np.isinf(distances).any(axis=1).mean()),
        zeta=min(float(np.abs(point.eigenvalues).min()) for point in true_points),
        method="multinomial counts" if enumerated else "simulation",
        confidence=confidence,
        distances=distances,
    )


def _add_plot_data(
    result: StationaryPoints, classes: TrajectoryClasses, weights: np.ndarray, matches: _Matches, values: list[float]
) -> StationaryPoints:
    """Return `result` with the curves and the markers of the replication whose class frequencies are `weights`."""
    theta = matches[0][0].theta
    axis = np.eye(len(theta))[0] if len(theta) == 1 or not theta.any() else theta / np.linalg.norm(theta)
    x = np.linspace(-result.radius, result.radius, _CURVE_POINT_COUNT)
    curves = {"x": x, "true": _compute_true_values(classes.problem, np.outer(axis, x))}
    curves["empirical"] = classes.compute_weighted_means(weights, np.outer(axis, x))[0]
    marks = []
    for (point, match), value in zip(matches, values, strict=True):
        marks.append({"x": point.theta @ axis, "y": value, "index": point.morse_index})
        if match:
            [empirical_value] = classes.compute_weighted_means(weights, match.theta[:, None])[0]
            marks[-1] |= {"partner_x": match.theta @ axis, "partner_y": empirical_value}
    return replace(result, curves=curves, marks=marks)


def _draw_multinomial_samples(classes: TrajectoryClasses, streams: Streams, n: int, count: int, size: int) -> _Samples:
    """Yield `classes` with frequencies for `count` replications of `n` rollouts, batched for `size` initial points."""
    rng, width = create_generator(streams), len(classes.probabilities) + classes.problem.policy.available.size
    batch_size = max(1, _BATCH_ELEMENTS // (size * width))
    for start in range(0, count, batch_size):
        yield classes, classes.draw_frequencies(rng, n, min(batch_size, count - start))


def _simulate_samples(mdp: TabularProblem, streams: Streams, n: int, count: int, threads: int | None) -> _Samples:
    with create_interruptible_executor(threads) as executor:
        for replication in range(count):
            simulated = TrajectoryClasses.from_simulation(executor, mdp, streams.derive_child(str(replication)), n)
            yield simulated, simulated.probabilities[:, None]
