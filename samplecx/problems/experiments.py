"""The entry point that pairs a problem with an estimator. Importing it registers every estimator."""

import samplecx.problems.blackbox.samplers
import samplecx.problems.control.samplers
import samplecx.problems.mdp.samplers  # noqa: F401
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.montecarlo.experiment import Experiment
from samplecx.problems.base import Problem


def create_experiment(
    problem: Problem, estimator: str | Estimator | None, *, deterministic_target: bool = False
) -> Experiment:
    """Validate `problem` and `estimator`, and return their `Experiment`.

    With `deterministic_target`, PG's target is the deterministic policy's gradient even if `action_noise` is set.
    """
    if not isinstance(problem, Problem):
        raise InputError(f"problem must be a problem object, such as one from load(), got {type(problem).__name__}")
    if problem.estimator is None and estimator is not None:
        raise InputError(f"estimator must be None for the sample problem {problem.name!r}, got {estimator!r}")
    return problem.create_experiment(estimator, deterministic_target)
