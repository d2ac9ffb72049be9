"""A search for the minimum slack over a claim's ranges. Candidate points are then tested on independent draws."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from samplecx.api.options import AccuracySpec, RunOptions
from samplecx.api.preparation import build_failure_criterion, compute_target, tune_experiment
from samplecx.claims import decision, points
from samplecx.claims.formulas.parser import mp
from samplecx.claims.grid import Axis, Range, Values, list_values, select_first_point
from samplecx.claims.measurement_cache import MeasurementCache
from samplecx.claims.quantities.context import MeasurementContext
from samplecx.claims.schema import Claim, Part
from samplecx.errors import InputError
from samplecx.montecarlo.counting import ReplicationSchedule, compute_bin_ends, count_failures
from samplecx.montecarlo.intervals import compute_sample_size_interval
from samplecx.montecarlo.pilot import compute_pilot_size
from samplecx.runtime.means import estimate_mean
from samplecx.runtime.sampling import draw_rows
from samplecx.stats.linalg import compute_norm
from samplecx.stats.models import GaussianModel

_THETA_COORDINATES = 16  # a longer theta repeats them
_MIN_LOG_SLACK = -1e9
_INITIAL_STEP, _MIN_STEP = 0.25, 0.004  # of the pattern search, as fractions of a range
_EVALUATIONS_PER_RESTART = 200
_MIN_GAUSSIAN_N, _MAX_COUNT_OPERATIONS = 10, 2e9  # a smaller n* is counted, within this many operations


def compute_required_violation(max_log_violation: float) -> float:
    """Return the log violation required of a simplified counterexample: 70% of `max_log_violation`, at most log 3."""
    return min(0.7 * max_log_violation, math.log(3))


def approximate_sample_size(context: MeasurementContext) -> float:
    """Estimate n* for `context` from a Gaussian model of a pilot or, if that is unreliable, from failure counts."""
    executor, experiment = context.executor, context.experiment
    eps, delta = context.parameters["eps"], context.parameters["delta"]
    max_draws = max(4096, context.compute_max_count(1, experiment.build_untuned_sampler().operations_per_draw) // 6)
    spec = AccuracySpec(eps=eps, delta=delta)
    options = RunOptions(precision=0.2, confidence=0.5, seed=context.seed, max_draws=max_draws)
    criterion = build_failure_criterion(experiment, spec, compute_target(executor, experiment, spec, options))
    experiment = tune_experiment(executor, experiment, criterion, delta, options)
    samplers = experiment.build_samplers(executor, options.streams, max_draws)
    streams = options.streams.derive_child("screen")
    size = compute_pilot_size(samplers.main, math.inf, 8192)
    sample = draw_rows(executor, samplers.main, streams, size, "screening")
    mean = samplers.bias_sampler and estimate_mean(executor, samplers.bias_sampler, streams, range(size), "screening")
    is_biased = mean and compute_norm(mean.value - criterion.target) > 4 * mean.standard_error
    bias = mean.value - criterion.target if mean and is_biased else np.zeros_like(criterion.target)
    if samplers.compute_moments and (moments := samplers.compute_moments(criterion.target)):
        model = moments.build_gaussian_model(sample, criterion.target, eps)
    else:
        model = GaussianModel.from_sample(sample, eps, bias)
    approximate_n = model.solve_sample_size(delta)
    replications = math.ceil(20 / delta)
    max_n = 4 * approximate_n + 16
    is_unreliable = approximate_n < _MIN_GAUSSIAN_N or not model.is_reliable or criterion.metric.is_operator_norm
    if not (is_unreliable and max_n * replications * samplers.main.operations_per_draw < _MAX_COUNT_OPERATIONS):
        return max(approximate_n, 1.0)
    nominal = replace(criterion, tolerances=(criterion.tolerances[len(criterion.tolerances) // 2],))
    schedule = ReplicationSchedule.create_uniform_schedule(compute_bin_ends(int(max_n)), replications)
    counts = count_failures(executor, samplers.main, nominal, schedule, streams, "screening")
    return compute_sample_size_interval(counts, delta, 0.1).n_stable or max_n


class CounterexampleSearch:
    """A counterexample search over a unit cube, with one dimension per varying axis and several for a theta range."""

    def __init__(self, cache: MeasurementCache, claim: Claim, part: Part, axes: Mapping[str, Axis]) -> None:
        self._cache = cache.create_screening_cache()
        self._claim, self._part, self._axes = claim, part, axes
        self._rng = np.random.default_rng(cache.seed)
        self._log_slacks: dict[tuple[tuple[str, object], ...], float] = {}
        varying = [name for name, axis in axes.items() if len(list_values(axis)) > 1]
        widths = [_THETA_COORDINATES if x == "theta" and isinstance(axes[x], Range) else 1 for x in varying]
        self._coordinate_names = np.repeat(varying, widths)

    def _decode_position(self, position: np.ndarray) -> Values:
        values = select_first_point(self._axes)
        theta = None
        for name in dict.fromkeys(self._coordinate_names.tolist()):
            fractions = position[self._coordinate_names == name].tolist()
            if not isinstance(axis := self._axes[name], Range):
                values[name] = axis[min(int(fractions[0] * len(axis)), len(axis) - 1)]
            else:
                values[name] = axis.interpolate_value(fractions[0])
                theta = list(map(axis.interpolate_value, fractions)) if name == "theta" else theta
        if theta and (case := points.resolve_point(self._cache, self._claim, self._part, values).case):
            parameter_count = self._cache.get_context(case).problem.parameter_count
            values["theta"] = tuple(np.resize(theta, parameter_count).tolist()) if parameter_count > 1 else theta[0]
        return values

    def _get_log_slack(self, values: Values) -> float:
        """Return the cached log slack at `values`: negative for an apparent violation, infinite if uninformative."""
        if (key := tuple(values.items())) not in self._log_slacks:
            self._log_slacks[key] = math.inf
            with contextlib.suppress(InputError):  # a range may contain points that cannot be measured
                self._log_slacks[key] = self._estimate_log_slack(values)
        return self._log_slacks[key]

    def _estimate_log_slack(self, values: Values) -> float:
        cache, claim = self._cache, self._claim
        point = points.resolve_point(cache, claim, self._part, values)
        if point.case is None or point.bound is None:
            return math.inf
        if claim.quantity_definition.is_sample_size:
            estimate = approximate_sample_size(cache.get_context(point.case))
            bound = max(point.bound.value, 1)
        else:
            estimate = decision.measure_point(cache, claim, point, 0).estimate
            bound = point.bound.value
        if math.isnan(estimate) or (claim.quantity_definition.is_sample_size and claim.side == "lower" and bound == 1):
            return math.inf
        larger, smaller = (bound, estimate) if claim.side == "upper" else (estimate, bound)
        if larger > 0 and smaller > 0:
            return max(_MIN_LOG_SLACK, float(mp.log(larger) - mp.log(smaller)))
        return math.inf if larger >= smaller else _MIN_LOG_SLACK

    def _evaluate_position(self, position: np.ndarray) -> float:
        return self._get_log_slack(self._decode_position(position))

    def _iterate_initial_positions(self, count: int) -> Iterator[np.ndarray]:
        """Yield up to `count` corners of the cube, then a Latin hypercube of `count` positions."""
        dimension = len(self._coordinate_names)
        if 2**dimension <= count:
            yield from map(np.array, itertools.product((0.0, 1.0), repeat=dimension))
        else:
            yield from self._rng.integers(2, size=(count, dimension)).astype(float)
        strata = self._rng.permuted(np.tile(np.arange(count), (dimension, 1)), axis=1).T
        yield from (strata + self._rng.random(strata.shape)) / count

    def _run_pattern_search(self, position: np.ndarray, remaining_evaluations: int) -> None:
        directions = np.vstack([np.eye(len(position)), -np.eye(len(position))])
        best = self._evaluate_position(position)
        step = _INITIAL_STEP
        while step > _MIN_STEP:
            for direction in self._rng.permutation(directions):
                if (remaining_evaluations := remaining_evaluations - 1) < 0:
                    return
                candidate = np.clip(position + step * direction, 0, 1)
                if (log_slack := self._evaluate_position(candidate)) < best:
                    position, best = candidate, log_slack
                    break
            else:
                step /= 2

    def suggest_points(self, point_count: int, evaluation_count: int) -> list[Values]:
        """Return the points of minimum slack, preceded by a simplified point for an apparent violation."""
        positions = sorted(self._iterate_initial_positions(evaluation_count // 3), key=self._evaluate_position)
        starts = positions[: 1 + evaluation_count // _EVALUATIONS_PER_RESTART]
        for position in starts:
            self._run_pattern_search(position, evaluation_count // (2 * len(starts)))
        ranked = sorted((dict(key) for key, x in self._log_slacks.items() if x < math.inf), key=self._get_log_slack)
        return [self._simplify_point(ranked[0]), *ranked[: point_count - 1]] if ranked else []

    def _simplify_point(self, values: Values) -> Values:
        if (log_slack := self._get_log_slack(values)) >= 0:
            return values
        max_log_slack = -compute_required_violation(-log_slack)
        for name, axis in self._axes.items():
            if isinstance(axis, Range) and np.size(values[name]) <= _THETA_COORDINATES:
                for index, value in enumerate(np.ravel(values[name])):
                    simpler: list = _list_simpler_values(axis, value)
                    if isinstance(theta := values[name], tuple):
                        simpler = [(*theta[:index], x, *theta[index + 1 :]) for x in simpler]
                    candidates = [values | {name: x} for x in simpler]
                    values = next((x for x in candidates if self._get_log_slack(x) <= max_log_slack), values)
        return values


def _list_simpler_values(axis: Range, value: float) -> list[float]:
    """Return replacements for `value` in `axis`, simplest first: smaller integers, or numbers with few digits."""
    if axis.is_integer:
        spaced = {int(axis.low + (value - axis.low) * x) for x in (0, 1 / 16, 1 / 8, 0.25, 0.5, 0.75, 0.9)}
        return [x for x in sorted({*spaced, *range(int(axis.low), int(min(axis.low + 6, value)))}) if x < value]
    rounded = [float(f"{x:.{digits}g}") for digits in (1, 2) for x in (value, 0.95 * value, 1.05 * value)]
    return [x for x in dict.fromkeys([0.0, 1.0, *rounded]) if axis.low <= x <= axis.high]
