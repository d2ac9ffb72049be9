"""The function `compare`, which finds the estimator that requires the fewest rollouts."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Unpack

from numpy import iterable
from numpy.typing import ArrayLike

from samplecx import validation
from samplecx.api.complexity import estimate_sample_sizes
from samplecx.api.options import AccuracySpec, RunKeywords, RunOptions
from samplecx.api.results.comparison import Comparison, Entry
from samplecx.errors import InputError
from samplecx.estimators.base import Estimand, Estimator
from samplecx.montecarlo.experiment import Experiment
from samplecx.problems.base import Problem
from samplecx.problems.experiments import create_experiment
from samplecx.runtime.executor import ProgressCallback
from samplecx.storage.fingerprint import compute_digest

_MAX_DRAWS_DIVISOR = 3  # three estimators together get the default limit of one search
_MIN_BUDGET_SECONDS = 0.01


def compare(
    problem: Problem,
    estimators: Sequence[str | Estimator] | None = None,
    *,
    eps: float | None = None,
    rel_eps: float | None = None,
    cosine: float | None = None,
    delta: float = 0.05,
    thetas: Iterable[ArrayLike] | None = None,
    **keywords: Unpack[RunKeywords],
) -> Comparison:
    """Return n* for each of `estimators` against one gradient, which for a system is the deterministic policy's.

    Unset steps and action noises are tuned. `thetas` has one theta per checkpoint of a training run. `max_draws`
    applies to each estimator, and `budget` is divided among them. Other keywords are those of `sample_complexity`.
    """
    spec, options = AccuracySpec(eps=eps, rel_eps=rel_eps, cosine=cosine, delta=delta), RunOptions(**keywords)
    if not isinstance(problem, Problem):
        raise InputError(f"problem must be a problem object, such as one from load(), got {type(problem).__name__}")
    if problem.estimator is None:
        raise InputError(f"problem {problem.name!r} contains estimates and has no estimators; use n or accuracy")
    estimators = problem.gradient_estimators if estimators is None else estimators
    estimators = [estimators] if isinstance(estimators, str | Estimator) else list(estimators)
    if thetas is not None and not iterable(thetas):
        raise InputError(f"thetas must be a sequence with one theta per checkpoint, got {thetas!r:.60}")
    problems = [problem] if thetas is None else [problem.at(theta) for theta in thetas]
    if not estimators or not problems:
        raise InputError(f"{'thetas' if estimators else 'estimators'} must have at least one element, got none")
    checkpoint_thetas = [] if thetas is None else [each.theta for each in problems]
    plan_digest = compute_digest(estimators, dict(problem.estimator_settings), *checkpoint_thetas)
    entries: list[Entry] = []
    budgets = None
    for index, checkpoint_problem in enumerate(problems):
        target = None
        for name, experiment in _create_experiments(checkpoint_problem, estimators).items():
            budgets = budgets or _divide_budget(options.resolve_budget(experiment), len(problems) * len(estimators))
            max_draws = options.max_draws or options.resolve_max_draws(experiment) // _MAX_DRAWS_DIVISOR
            progress = options.progress and _add_stage_prefix(options.progress, name)
            entry_options = replace(options, max_draws=max_draws, budget=next(budgets), progress=progress)
            with entry_options.create_executor(experiment) as executor:
                [result] = estimate_sample_sizes(executor, experiment, [spec], entry_options, target=target)
            target = None if result.cut_short else result.target  # a timeout may have left it inaccurate
            entries.append(Entry(name, index, result, experiment.rollouts_per_draw, executor.seconds_per_draw))
            if result.interrupted:
                return Comparison(tuple(entries), plan_digest)
    return Comparison(tuple(entries), plan_digest)


def _create_experiments(problem: Problem, estimators: Sequence[str | Estimator]) -> dict[str, Experiment]:
    """Return a mapping from name to experiment for `estimators`. Duplicate names are numbered, as in "fd #2"."""
    experiments = [create_experiment(problem, estimator, deterministic_target=True) for estimator in estimators]
    for each in experiments:
        if each.estimator and each.estimator.estimand is not Estimand.GRADIENT:
            raise InputError(f"compare requires estimators of the gradient, got estimator {each.name!r}")
    names = [each.name for each in experiments]
    names = [f"{name} #{names[: i + 1].count(name)}" if names.count(name) > 1 else name for i, name in enumerate(names)]
    return dict(zip(names, experiments, strict=True))


def _add_stage_prefix(progress: ProgressCallback, prefix: str) -> ProgressCallback:
    return lambda stage, completed, planned: progress(f"{prefix}: {stage}", completed, planned)


def _divide_budget(budget: float | None, run_count: int) -> Iterator[float | None]:
    """Return an iterator of `run_count` time budgets, each an equal fraction of the time remaining in `budget`."""
    if budget is None:
        return repeat(None)
    deadline = time.monotonic() + validation.validate_float("budget", budget, above=0)
    return (max(deadline - time.monotonic(), _MIN_BUDGET_SECONDS) / count for count in range(run_count, 0, -1))
