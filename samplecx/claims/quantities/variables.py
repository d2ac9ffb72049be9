"""The sample variables that `of` can reference, and the mean or the maximum of a formula in them."""

import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np

from samplecx.claims.evidence import Evidence, EvidenceKind
from samplecx.claims.quantities import sampling
from samplecx.claims.quantities.context import Column, Measurement, MeasurementContext, UnmeasurableError
from samplecx.claims.quantities.registry import register_quantity
from samplecx.claims.quantities.trajectories import Trajectories, get_system, sample_value_derivatives
from samplecx.errors import InputError
from samplecx.problems.mdp import estimands, markov_chain, rollout, samplers
from samplecx.stats.linalg import compute_norm
from samplecx.stats.mean_bounds import are_draws_constant
from samplecx.stats.moments import RunningMoments

type Columns = Mapping[str, Column]
_DRAW_NAMES = ("draw_norm", "draw_error")  # and the coordinates x1, x2, ...
_ROLLOUT_NAMES = ("mean_noise", "mean_action_noise", "return_error", "advantage", "score_per_noise")
_LINE_NAMES = ("value_slope", "value_curvature")
_SCORE_NAMES = ("score_1", "score_2", "score_3")
VARIABLE_NAMES = ("x1", *_DRAW_NAMES, "third_norm", *_ROLLOUT_NAMES, *_LINE_NAMES, *_SCORE_NAMES)
_MAX_ELEMENTS, _SAMPLES_PER_MAXIMUM = 20_000_000, 4096
_MIN_BATCH_COUNT, _MAX_CHECKED_DRAWS = 2, 100_000
_MAX_PAIR_COUNT = 2000


@dataclass(frozen=True)
class SampleFormula:
    """A function of the sample variables `names`. Two formulas with equal `key` are the same function."""

    key: Hashable
    names: set[str] = field(compare=False)
    evaluate: Callable[[Columns], Column] = field(compare=False)


def _is_coordinate_name(name: str) -> bool:
    return bool(re.fullmatch(r"x[1-9]\d{0,5}", name))


def _is_draw_variable(name: str) -> bool:
    return name in _DRAW_NAMES or _is_coordinate_name(name)


def is_sample_variable(name: str) -> bool:
    return name in VARIABLE_NAMES or _is_coordinate_name(name)


def _sample_score_norms(context: MeasurementContext, round_index: int) -> list[Column]:
    """Return the largest norms of log π's first three derivatives, for thetas of small to extreme magnitude."""
    policy = context.mdp.policy
    elements_per_theta = policy.available.size * max(policy.block_size, policy.available.shape[1]) * 4
    size = max(1, min(_SAMPLES_PER_MAXIMUM, _MAX_ELEMENTS // elements_per_theta))
    thetas = np.random.default_rng([context.seed, round_index]).normal(size=(policy.parameter_count, size))
    pi = policy.compute_probabilities(thetas * np.geomspace(0.1, 30, size) / (policy.max_feature_distance or 1))
    return [Column.from_exact(norms) for norms in policy.compute_derivative_norms(pi)]


def _sample_third_order_norms(context: MeasurementContext, round_index: int, size: int) -> np.ndarray:
    """Return ‖G · Σ_t ∇³ log π‖ for `size` rollouts. A state's ∇³ log π is −Σ_a π ψ⊗ψ⊗ψ, for the scores ψ."""
    mdp = context.mdp
    if (pair_count := mdp.policy.available.size) > _MAX_PAIR_COUNT:
        raise UnmeasurableError(f"third_norm allows at most {_MAX_PAIR_COUNT:,} state-action pairs, got {pair_count:,}")
    pi = markov_chain.MarkovChain.from_problem(mdp).pi
    sampler = samplers.build_visit_count_sampler(
        mdp, rollout.MDPRolloutTables.build_fixed_policy_tables(mdp, pi[..., 0])
    )
    rows = context.draw_rows(sampler, "variables", round_index, size)
    weights = (rows[:, :-1].reshape(size, *pi.shape[:2]).sum(axis=2, keepdims=True) * pi[..., 0]).reshape(size, -1)
    scores = mdp.policy.compute_dense_scores(pi).reshape(weights.shape[1], -1)
    return np.abs(rows[:, -1]) * np.sqrt(((weights @ (scores @ scores.T) ** 3) * weights).sum(axis=1).clip(0))


def _compute_draw_variable(context: MeasurementContext, name: str, block: np.ndarray) -> np.ndarray:
    if _is_coordinate_name(name):
        if int(name[1:]) > block.shape[1]:
            raise UnmeasurableError(f"`of` references {name}, but a draw has {block.shape[1]} coordinates")
        return block[:, int(name[1:]) - 1].copy()
    if name == "draw_error":
        block = block - (context.error_origin if context.rows is None else context.target.value)
    return estimands.compute_error_norms(context.experiment.estimator, block.T)


def _sample_columns(
    context: MeasurementContext, round_index: int, names: set[str], size: int
) -> tuple[Columns, RunningMoments | None]:
    """Return the columns `names` for `size` samples, and the moments of the draws if any column depends on them."""
    draw_names = set(filter(_is_draw_variable, names))
    if (n := context.batch_size) > 1 and (others := names - draw_names):
        raise InputError(f"n = {n} averages draws, but {min(others)} is not a function of their mean")
    for group, sample_group in ((_LINE_NAMES, sample_value_derivatives), (_SCORE_NAMES, _sample_score_norms)):
        if names.intersection(group):
            if others := names.difference(group):
                raise InputError(f"`of` cannot combine {min(others)} with {' or '.join(group)}: their samples differ")
            return dict(zip(group, sample_group(context, round_index), strict=True)), None
    columns: dict[str, Column] = {}
    if rollout_names := names.intersection(_ROLLOUT_NAMES):
        estimator = context.experiment.estimator
        if estimator and estimator.perturbs_parameters and names != rollout_names:
            raise UnmeasurableError(f"{min(rollout_names)} requires one rollout per draw, but an FD draw has several")
        trajectories = Trajectories.from_rollouts(context, round_index, size)
        for name in rollout_names:
            column = getattr(trajectories, name)
            columns[name] = column if isinstance(column, Column) else Column.from_exact(column)
    if "third_norm" in names:
        columns["third_norm"] = Column.from_exact(_sample_third_order_norms(context, round_index, size))
    if not draw_names:
        return columns, None
    if context.rows is not None:
        blocks = sampling.iterate_row_batches(context.rows, n)
    else:
        rows = context.draw_rows(context.sampler, "variables", round_index, size * n)
        blocks = iter([rows if n == 1 else rows.reshape(size, n, -1).mean(axis=1)])
    block_means = []
    block_values = {name: list[np.ndarray]() for name in sorted(draw_names)}
    for block in blocks:
        block_means.append(RunningMoments.from_columns(block.T))
        for name, values in block_values.items():
            values.append(_compute_draw_variable(context, name, block))
    for name, values in block_values.items():
        columns[name] = Column.from_norms(np.concatenate(values), context.target.error if name == "draw_error" else 0.0)
    return columns, reduce(add, block_means)


def _limit_sample_size(context: MeasurementContext, names: set[str], draw_count: int) -> int:
    """Return the number of samples of `names` that `draw_count` draws produce, capped by the memory limit."""
    if context.rows is not None:
        return len(context.rows) // context.batch_size
    element_count = context.experiment.build_untuned_sampler().dimension
    if names.intersection(_ROLLOUT_NAMES):
        problem = get_system(context).problem
        element_count += 4 * problem.horizon * (problem.s0.size + 1)
    return min(draw_count, max(64, _MAX_ELEMENTS // element_count)) // context.batch_size


def _get_target_assumption(context: MeasurementContext, formula: SampleFormula) -> str | None:
    return context.target.assumption if "draw_error" in formula.names and context.target.error else None


def _enclose_formula(context: MeasurementContext, formula: SampleFormula, max_norm: float) -> sampling.Bounds:
    """Return the range of `formula` over all draws whose norm is at most `max_norm`."""
    ranges = {}
    for name in formula.names:
        high = max_norm + (context.target.norm if name == "draw_error" else 0) if _is_draw_variable(name) else math.inf
        ranges[name] = Column(np.zeros(1), np.array([-high if _is_coordinate_name(name) else 0.0]), np.array([high]))
    column = formula.evaluate(ranges)
    return float(np.fmax(column.low, -math.inf)[0]), float(np.fmin(column.high, math.inf)[0])


@register_quantity("largest", "largest value", takes_formula=True, takes_batch_size=True, is_upper_only=True)
@np.errstate(all="ignore")
def measure_sample_maximum(context: MeasurementContext, round_index: int, formula: SampleFormula) -> Measurement:
    """Return the maximum of `formula` over the samples. The claim is tested only at these samples."""
    draw_count = min(_SAMPLES_PER_MAXIMUM * context.batch_size, context.max_draws or _MAX_ELEMENTS)
    if not (size := _limit_sample_size(context, formula.names, draw_count)):
        return Measurement.from_failure(f"n = {context.batch_size:,} is too large to sample")
    values, lows, highs = formula.evaluate(_sample_columns(context, round_index, formula.names, size)[0])
    if invalid_count := np.count_nonzero(~np.isfinite(values)):
        return Measurement.from_failure(f"`of` has no value at {invalid_count:,} of {len(values):,} samples")
    evidence = Evidence(EvidenceKind.SAMPLE_MAXIMUM, f"the largest of {len(values):,} samples")
    if lows is highs:
        return Measurement.from_exact(float(values.max()), evidence)
    low, estimate, high = (float(column.max()) for column in (lows, values, highs))
    assumption = _get_target_assumption(context, formula)
    return Measurement(evidence, low=low, estimate=estimate, high=high, is_final=True, assumption=assumption)


@register_quantity("mean", "mean", takes_formula=True, takes_batch_size=True)
@np.errstate(all="ignore")
def measure_mean(context: MeasurementContext, round_index: int, formula: SampleFormula) -> Measurement:
    n = context.batch_size
    operations_per_draw = context.experiment.build_untuned_sampler().operations_per_draw
    draw_count = sampling.choose_sample_size(context, round_index, operations_per_draw)
    if (size := _limit_sample_size(context, formula.names, draw_count)) < _MIN_BATCH_COUNT:
        return Measurement.from_failure(f"n = {n:,} is too large to sample", final=context.rows is not None)
    columns, mean = _sample_columns(context, round_index, formula.names, size)
    if mean is None:
        rows = context.draw_rows(context.sampler, "check", round_index, min(size, _MAX_CHECKED_DRAWS))
        mean = RunningMoments.from_columns(rows.T)
    column = formula.evaluate(columns)
    draw_moments = replace(mean, finite_count=mean.finite_count * n, scatter=mean.scatter * n * n)  # of n·size draws
    outlier_size = sampling.estimate_outlier_size(context, draw_moments) / n
    support = _enclose_formula(context, formula, math.inf)
    max_norm = compute_norm(mean.value) + outlier_size
    outlier_range = _enclose_formula(context, formula, max_norm) if outlier_size else None
    if are_draws_constant(RunningMoments.from_columns(column.value[None])):
        is_certain = are_draws_constant(mean, sampling.estimate_rounding_error(context)) and not outlier_size
        if is_certain and np.isfinite(column).all():
            support = float(column.low.min()), float(column.high.max())
        outlier_range = support
    measured = sampling.measure_expectation(context, column, len(column.value) * n, support, outlier_range)
    if column.low is column.high:
        return measured
    return replace(measured.with_assumptions(_get_target_assumption(context, formula)), is_low_unconditional=False)
