"""The error of a mean of n draws: its tail probability, and its quantiles over a ball and at stationary points."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from samplecx.api.options import AccuracySpec
from samplecx.api.preparation import build_failure_criterion
from samplecx.api.stationary import stationary_points
from samplecx.api.uniform import COUPLING, create_supremum_search
from samplecx.claims.evidence import Evidence, EvidenceKind
from samplecx.claims.quantities.context import RELATIVE_ROUNDING, Measurement, MeasurementContext, UnmeasurableError
from samplecx.claims.quantities.registry import TARGETS, register_quantity
from samplecx.estimators.base import Estimand
from samplecx.estimators.registry import ESTIMATOR_SETTINGS
from samplecx.montecarlo.counting import count_failures_at_n
from samplecx.montecarlo.target import MarginInputs
from samplecx.problems.mdp import estimands
from samplecx.problems.mdp.landscape.supremum import create_generator
from samplecx.problems.mdp.landscape.trajectory_classes import TrajectoryClasses
from samplecx.stats import binomial

_FIRST_REPLICATIONS, _MIN_REPLICATIONS = 2000, 8
_MIN_PREFERRED_REPLICATIONS = 200  # below this, Chebyshev's bound or multinomial counts replace simulation
_MAX_COUNT_ELEMENTS = 20_000_000
_BALL_BUDGET = 4  # for the search of a ball, as a multiple of a round's operation limit
_BALL_POINTS, _BALL_STEPS = 48, 100
_register_ball_quantity = partial(register_quantity, required=("n", "delta", "radius"), is_error_quantile=True)


def _compute_bias_and_noise(context: MeasurementContext) -> tuple[float, float] | None:
    """Return an MDP's exact bias, and an upper bound on the root mean square of the sampling error at n."""
    moments, estimator = context.moments, context.experiment.estimator
    if not (moments and estimator and context.is_mdp) or moments.bias_error:
        return None
    if moments.variance_is_exact:
        standard_deviation = math.sqrt(moments.variance or 0.0)
    elif estimator.perturbs_parameters:
        return None
    else:  # bound it by the largest possible norm of a draw
        mdp = context.mdp
        max_return = np.abs(mdp.transitions.reward).max() * (mdp.gamma ** np.arange(mdp.horizon)).sum()
        max_score = mdp.horizon * mdp.policy.max_feature_distance
        max_hessian = max_score * mdp.policy.max_feature_distance / 2 + (max_score**2 if estimator.is_unbiased else 0)
        standard_deviation = max_return * (max_hessian if estimator.estimand is Estimand.HESSIAN else 2 * max_score)
    return 0.0 if context.against == "mean" else moments.bias_size, standard_deviation / math.sqrt(context.batch_size)


def _draw_multinomial_errors(context: MeasurementContext, round_index: int) -> np.ndarray | None:
    """Return errors at `context.problem.theta` from multinomial counts of trajectory classes, if those suffice."""
    estimator = context.experiment.estimator
    if not estimator or estimator.perturbs_parameters or not context.experiment.settings.get("whole_return", True):
        return None
    if not (context.is_mdp and (classes := TrajectoryClasses.from_enumeration(context.mdp))):
        return None
    elements_per_replication = (len(classes.probabilities) + context.mdp.theta.size) * len(context.error_origin)
    size = min(_FIRST_REPLICATIONS * 4**round_index, _MAX_COUNT_ELEMENTS // elements_per_replication)
    rng = create_generator(context.create_streams("counts", round_index))
    frequencies = classes.draw_frequencies(rng, context.batch_size, max(size, 1))
    means = classes.compute_estimator_means(estimator, frequencies)
    return estimands.compute_error_norms(estimator, means - context.error_origin[:, None])


def _estimate_probability(min_count: int, max_count: int, size: int, alpha: float, evidence: Evidence) -> Measurement:
    """Return the probability of an event that occurred in `min_count` to `max_count` of `size` replications."""
    low, high = binomial.compute_clopper_pearson_interval(min_count, max_count, size, alpha)
    return Measurement(evidence, low=low, estimate=(min_count + max_count) / (2 * size), high=high)


@register_quantity("tail", "Pr[‖error‖ ≥ ε]", required=("n", "eps"), is_probability=True)
def measure_tail_probability(context: MeasurementContext, round_index: int) -> Measurement:
    """Return Pr[‖error‖ ≥ eps] at n. An exact distribution is used only if the counts of round 0 are inconclusive."""
    n, eps = context.batch_size, context.parameters["eps"]
    distribution = context.exact_distribution if round_index and context.against == "target" else None
    if distribution and (exact := distribution.compute_failure_probability(n, eps)) > distribution.min_probability:
        return Measurement.from_exact(float(exact), Evidence(EvidenceKind.EXACT_DISTRIBUTION))
    max_size = context.compute_max_count(round_index, n * context.sampler.operations_per_draw, n)
    size = min(_FIRST_REPLICATIONS * 12**round_index, max_size)
    if bias_and_noise := _compute_bias_and_noise(context):
        bias, noise = bias_and_noise
        chebyshev = (noise / (bias - eps)) ** 2 if abs(bias - eps) > noise + RELATIVE_ROUNDING * eps else 1.0
        evidence = Evidence(EvidenceKind.EXACT_BIAS)
        if chebyshev < 0.01 and bias > eps:
            return Measurement(evidence, low=1 - chebyshev, estimate=1 - chebyshev, high=1.0, is_final=True)
        if chebyshev < 0.1 and size < _MIN_PREFERRED_REPLICATIONS and not round_index:
            return Measurement(evidence, low=0.0, estimate=chebyshev, high=chebyshev)
    if size < _MIN_PREFERRED_REPLICATIONS and (errors := _draw_multinomial_errors(context, round_index)) is not None:
        min_count, max_count = (int((errors >= eps * (1 + sign * RELATIVE_ROUNDING)).sum()) for sign in (1, -1))
        evidence = Evidence(EvidenceKind.MULTINOMIAL_COUNTS)
        return _estimate_probability(min_count, max_count, len(errors), context.tail_alpha, evidence)
    if size < _MIN_REPLICATIONS:
        return Measurement.from_failure(f"n = {n:,} is too large to simulate", low=0.0, high=1.0, final=False)
    criterion = build_failure_criterion(context.experiment, AccuracySpec(eps=eps), context.target, MarginInputs(n=n))
    criterion = replace(criterion, target=context.error_origin)
    streams = context.create_streams("tail", round_index)
    counts = count_failures_at_n(context.executor, context.sampler, criterion, n, size, streams, "counting")
    min_count, max_count = int(counts.all_failure_count[-1, -1]), int(counts.any_failure_count[0, -1])
    evidence = Evidence(EvidenceKind.SAMPLING, f"{size:,} replications")
    measured = _estimate_probability(min_count, max_count, size, context.tail_alpha, evidence)
    high = max(measured.high, context.target.compute_min_probability(n))
    return replace(measured, high=high, assumption=context.target.assumption)


def _measure_error_at_origin(context: MeasurementContext, delta: float) -> Measurement:
    """Return a lower bound on the supremum's 1 − `delta` quantile from the error at theta = 0, at O(1) cost in n."""
    origin = replace(context, problem=context.mdp.at(np.zeros_like(context.mdp.theta)))
    if bias_and_noise := _compute_bias_and_noise(origin):
        bias, noise = bias_and_noise
        if (low := bias - noise / math.sqrt(0.99 * (1 - delta))) > 0:
            evidence = Evidence(EvidenceKind.EXACT_BIAS, f"{EvidenceKind.EXACT_BIAS}, at theta = 0")
            return Measurement(evidence, low=low * (1 - RELATIVE_ROUNDING), estimate=bias, high=math.inf)
    if (errors := _draw_multinomial_errors(origin, 0)) is None:
        return Measurement.from_failure("no lower bound is available at theta = 0", low=0.0, final=False)
    low, estimate, _ = binomial.estimate_sample_quantile(errors, delta, context.tail_alpha)
    evidence = Evidence(EvidenceKind.MULTINOMIAL_COUNTS, f"{EvidenceKind.MULTINOMIAL_COUNTS}, at theta = 0")
    return Measurement(evidence, low=low, estimate=estimate, high=math.inf)


@_register_ball_quantity(
    "uniform_error", "largest error in the ball", optional=("points",), unused_settings=("theta",), is_supremum=True
)
def measure_uniform_error(context: MeasurementContext, round_index: int) -> Measurement:
    """Return the 1 − delta quantile of the error's supremum over the ball, or its maximum over `points` thetas."""
    n, delta, radius = context.batch_size, context.parameters["delta"], context.parameters["radius"]
    if (against := context.against) == "deterministic":
        raise UnmeasurableError("uniform_error requires against = 'target' or 'mean', got 'deterministic'")
    fixed_count = int(context.parameters.get("points", 0))
    point_count, step_count = (fixed_count, 0) if fixed_count else (_BALL_POINTS, _BALL_STEPS)
    mdp = context.mdp
    search = create_supremum_search(mdp, context.estimator, radius, against, point_count, step_count, context.seed)
    if not round_index:
        return _measure_error_at_origin(context, delta)
    size_to_confirm = 1.5 * binomial.compute_min_replications(delta, context.tail_alpha) if fixed_count else 0
    max_size = round_index * int(max(20 / min(delta, 1 - delta), size_to_confirm))
    operations = n * (search.operations_per_draw / (point_count + step_count))
    evaluations = _BALL_BUDGET * context.compute_max_count(round_index, operations, _BALL_BUDGET * n)
    if not fixed_count and (budget := evaluations // _MIN_REPLICATIONS) < point_count + step_count:
        point_count = max(1, budget // 3)
        search = replace(search, point_count=point_count, step_count=budget - point_count)
    if (size := min(max_size, evaluations // (search.point_count + max(search.step_count, 0)))) < _MIN_REPLICATIONS:
        return Measurement.from_failure(f"n = {n:,} is too large to simulate", low=0.0, final=False)
    streams = context.create_streams("ball", round_index)
    from_mean, from_target = search.find_max_errors(context.executor, streams, n, size)
    suprema = from_mean if against == "mean" else from_target
    low, estimate, high = binomial.estimate_sample_quantile(suprema, delta, context.tail_alpha)
    detail = f"{size:,} replications at {search.point_count + search.step_count} thetas, on {COUPLING}"
    evidence = Evidence(EvidenceKind.SAMPLING, detail)
    return Measurement(evidence, low=low, estimate=estimate, high=high, searched=not fixed_count)


@_register_ball_quantity(
    "stationary_distance", "distance of stationary points", against_values=TARGETS, unused_settings=ESTIMATOR_SETTINGS
)
def measure_stationary_distance(context: MeasurementContext, round_index: int) -> Measurement:
    """Return the 1 − delta quantile of the largest distance from a true stationary point to its empirical match."""
    delta, radius = context.parameters["delta"], context.parameters["radius"]
    min_replications = binomial.compute_min_replications(min(delta, 1 - delta), context.tail_alpha)
    options: dict[str, Any] = {"confidence": 1 - 2 * context.tail_alpha, "seed": context.seed + round_index}
    replications = int(1.5 * min_replications + 200) * 4**round_index
    options.update(replications=replications, threads=context.executor.thread_count)
    result = stationary_points(context.mdp, n=context.batch_size, radius=radius, delta=delta, **options)
    if not result.points:
        raise UnmeasurableError(repr(result))
    low, high = result.interval
    kind = EvidenceKind.MULTINOMIAL_COUNTS if TrajectoryClasses.from_enumeration(context.mdp) else EvidenceKind.SAMPLING
    evidence = Evidence(kind, f"{result.method}, by {result.coupling}")
    return Measurement(evidence, low=low, estimate=result.distance, high=high, detail=result)
