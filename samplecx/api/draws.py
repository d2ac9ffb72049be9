"""The functions `draw`, `failure_curve` and `true_gradient`, which run no search for n*."""

import math
import operator
from dataclasses import replace

import numpy as np

from samplecx import validation
from samplecx.api.options import AccuracySpec, RunOptions
from samplecx.api.preparation import compute_target, prepare_experiment
from samplecx.api.results.complexity import Curve
from samplecx.compiler.codegen.rng import Streams
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.estimators.policy_gradient import PG
from samplecx.montecarlo.counting import ReplicationSchedule, count_failures
from samplecx.montecarlo.pilot import DEFAULT_OPERATIONS
from samplecx.montecarlo.reference import ReferenceTolerance
from samplecx.montecarlo.target import Target
from samplecx.problems.base import Problem
from samplecx.problems.experiments import create_experiment
from samplecx.runtime.executor import create_interruptible_executor
from samplecx.runtime.sampling import draw_rows

MAX_CURVE_LENGTH = 10_000_000
MAX_DRAWN_ELEMENTS = 2_000_000_000


def draw(
    problem: Problem,
    estimator: str | Estimator | int | None = None,
    size: int | None = None,
    seed: int = 0,
    *,
    threads: int | None = None,
) -> np.ndarray:
    """Return `size` estimates as rows. MB, and coordinate FD with common noise, use the same noise in each row."""
    if isinstance(estimator, int | np.integer):  # draw(samples, size)
        return draw(problem, None, operator.index(estimator), seed if size is None else size, threads=threads)
    size = validation.validate_integer("size", size)
    streams = Streams(validation.validate_integer("seed", seed, minimum=0))
    experiment = create_experiment(problem, estimator)
    if name := experiment.unset_parameter:
        raise InputError(f"draw() cannot tune {name} for estimator {experiment.name!r}; pass {name} explicitly")
    if size * experiment.build_untuned_sampler().dimension > MAX_DRAWN_ELEMENTS:
        raise InputError(f"size = {size:,} exceeds the limit of {MAX_DRAWN_ELEMENTS:,} elements; use several seeds")
    with create_interruptible_executor(threads) as chunk_executor:
        samplers = experiment.build_samplers(chunk_executor, streams, math.inf)
        sampler = samplers.raw_sampler or samplers.main
        return draw_rows(chunk_executor, sampler, streams.derive_child("draw"), size, "drawing")


def failure_curve(
    problem: Problem,
    estimator: str | Estimator | None = None,
    *,
    eps: float,
    n_max: int,
    replications: int = 1000,
    seed: int = 0,
    threads: int | None = None,
    truth: object = None,
    executor: object = None,
) -> Curve:
    """Return a curve whose `.failures[n - 1]` counts the replications with ‖mean of n estimates − target‖₂ ≥ eps.

    An unset step or action noise is tuned for delta = 0.05.
    """
    spec, options = AccuracySpec(eps=eps), RunOptions(seed=seed)
    ends = np.arange(1, validation.validate_integer("n_max", n_max, maximum=MAX_CURVE_LENGTH) + 1)
    replications = validation.validate_integer("replications", replications)
    experiment = create_experiment(problem, estimator)
    with create_interruptible_executor(threads, executor) as chunk_executor:
        target = compute_target(chunk_executor, experiment, spec, options, truth)
        prepared = prepare_experiment(chunk_executor, experiment, [spec], options, target)
        criterion = replace(prepared.criteria[0], tolerances=(prepared.criteria[0].nominal_tolerance,))
        schedule = ReplicationSchedule.create_uniform_schedule(ends, replications)
        streams = options.streams.derive_child("curve")
        counts = count_failures(chunk_executor, prepared.samplers.main, criterion, schedule, streams, "counting")
    settings = {**problem.settings, **prepared.experiment.settings}
    failures = counts.any_failure_count[0]
    return Curve(ends, failures, replications, criterion.eps, experiment.name, counts.overflow_count, settings, target)


def true_gradient(
    problem: Problem, *, action_noise: float | None = None, rel_error: float = 0.002, threads: int | None = None
) -> Target:
    """Return the target, whose `.value` is the gradient of J, for the noisy policy if `action_noise` is given.

    `.error` is 0 if the value is exact. Otherwise it bounds a reference run's error at 99.5% confidence;
    the run stops at a relative error of `rel_error`, or after work equivalent to about ten seconds on two cores.
    """
    rel_error = validation.validate_float("rel_error", rel_error, above=0)
    tolerance = ReferenceTolerance(lambda target_norm: target_norm, rel_error, 0.005, DEFAULT_OPERATIONS / 6)
    default_estimator = next(iter(getattr(problem, "gradient_estimators", ())), None)
    estimator = default_estimator if action_noise is None else PG(action_noise, "none")
    experiment = create_experiment(problem, estimator, deterministic_target=action_noise is None)
    with create_interruptible_executor(threads) as chunk_executor:
        target = experiment.compute_target(chunk_executor, tolerance)
        instability = experiment.describe_instability(chunk_executor)
    return replace(target, notes=(instability,)) if instability else target
