"""The sample complexity for many pairs of eps and delta, from one pass over the draws."""

from collections.abc import Iterable
from typing import Unpack

from samplecx.api.complexity import estimate_sample_sizes
from samplecx.api.options import AccuracySpec, RunKeywords, RunOptions
from samplecx.api.results.complexity import Result
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.problems.base import Problem
from samplecx.problems.experiments import create_experiment

_MAX_PAIRS = 1000


def sample_complexities(
    problem: Problem,
    estimator: str | Estimator | None,
    pairs: Iterable[tuple[float, float]],
    *,
    relative: bool = False,
    truth: object = None,
    **keywords: Unpack[RunKeywords],
) -> list[Result]:
    """Return one `sample_complexity` result for each (eps, delta) in `pairs`, at about the cost of the largest n*.

    Each interval has the stated confidence individually. `max_draws` and each result's `draws` apply to the whole
    pass. If `relative`, each eps is a fraction of the target's norm. An unset step or action noise is tuned for each
    eps, so each eps then has its own pass.
    """
    try:
        pairs = [(eps, delta) for eps, delta in pairs]
    except TypeError, ValueError:  # from unpacking the user's value
        raise InputError(f"pairs must be a list of (eps, delta), got {pairs!r:.60}") from None
    if not 0 < len(pairs) <= _MAX_PAIRS:
        raise InputError(f"pairs must contain from 1 to {_MAX_PAIRS:,} pairs, got {len(pairs):,}")
    specs = [AccuracySpec(**{"rel_eps" if relative else "eps": eps}, delta=delta) for eps, delta in pairs]
    options, experiment = RunOptions(**keywords), create_experiment(problem, estimator)
    groups: dict[float, list[AccuracySpec]] = {}
    for spec in sorted(set(specs), key=lambda spec: (-spec.compute_eps(1.0), -spec.delta)):  # by increasing cost
        groups.setdefault(spec.compute_eps(1.0) if experiment.unset_parameter else 0.0, []).append(spec)
    results: dict[AccuracySpec, Result] = {}
    with options.create_executor(experiment) as executor:
        executor.enable_memoization()
        for group in groups.values():
            results |= zip(group, estimate_sample_sizes(executor, experiment, group, options, truth=truth), strict=True)
    return [results[spec] for spec in specs]
