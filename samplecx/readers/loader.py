"""Loading of a problem by name: a built-in, a data file, `gym:ID` or `model.py:name`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import samplecx.problems.experiments  # noqa: F401  (registers every estimator)
from samplecx import validation
from samplecx.errors import InputError
from samplecx.estimators.registry import ESTIMATOR_SETTINGS, NAMED_ESTIMATORS, resolve_estimator
from samplecx.problems.base import Problem
from samplecx.readers.base import ProblemBuilder
lazy from samplecx.problems.builtin.registry import BUILTIN_PROBLEMS, get_default_settings
lazy from samplecx.readers.environments import from_gymnasium, list_environment_settings
lazy from samplecx.readers.files import list_file_settings, read_parameters, read_problem
lazy from samplecx.readers.python_file import read_python_model

_ALIASES = {"T": "horizon", "horizon": "T", "H": "horizon", "noise": "sigma", "sigma": "noise", "discount": "gamma"}
_ALIASES |= {"x0": "s0", "idoutcome": "model", "outcome": "model"}


@dataclass(frozen=True)
class _ProblemSource:
    """A named `ProblemBuilder` that also accepts setting aliases, estimator settings and `theta`."""

    name: str
    builder: ProblemBuilder

    @property
    def setting_names(self) -> list[str]:
        aliases = [alias for alias, name in _ALIASES.items() if name in self.builder.setting_names]
        return list(dict.fromkeys([*self.builder.setting_names, *aliases, *ESTIMATOR_SETTINGS, "theta"]))

    def resolve_alias(self, key: str) -> str:
        if key not in self.setting_names:
            raise validation.build_name_error(f"setting of {self.name}:", key, self.setting_names)
        return key if key in self.builder.setting_names else _ALIASES.get(key, key)

    def build_problem(self, settings: Mapping[str, Any]) -> Problem:
        settings = dict(settings)
        is_vector_or_path = isinstance(settings.get("theta"), list | tuple | str)  # a builder's own theta is a scalar
        theta = settings.pop("theta", None) if is_vector_or_path or "theta" not in self.builder.setting_names else None
        problem_settings: dict[str, Any] = {}
        estimator_settings: dict[str, Any] = {}
        for key, value in settings.items():
            name = self.resolve_alias(key)
            if name != key and (name in settings or name in problem_settings):
                raise InputError(f"{key} is an alias of {name}, and both were passed; pass only one of them")
            (problem_settings if name in self.builder.setting_names else estimator_settings)[name] = value
        for estimator in NAMED_ESTIMATORS:
            resolve_estimator(estimator, estimator_settings)  # validates the values
        problem = self.builder.build_problem(problem_settings)
        unreported = {key: value for key, value in problem_settings.items() if key not in problem.settings}
        problem = problem.with_metadata(
            name=self.name,
            settings={**problem.settings, **validation.filter_serializable_settings(unreported)},
            estimator_settings={**problem.estimator_settings, **estimator_settings},
        )
        return problem if theta is None else _apply_theta(problem, theta)


def _apply_theta(problem: Problem, theta: Any) -> Problem:
    """Return `problem` at `theta`, which is an array or the path of a .npy file, and record it in the settings."""
    if isinstance(theta, str) and theta.lower().endswith(".npy"):
        problem = problem.at(read_parameters(Path(theta)))
        return problem.with_metadata(settings={**problem.settings, "theta": theta})
    return problem.with_metadata(settings={**problem.settings, "theta": None}).at(theta)  # `at` fills in the value


def _find_source(name_or_path: object) -> _ProblemSource:
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputError(f"name_or_path must be a string or a path, got {type(name_or_path).__name__}")
    name = os.fspath(name_or_path).strip()
    if name.lower().startswith("gym:"):
        env_id = name[len("gym:") :]
        return _ProblemSource(name, ProblemBuilder(partial(from_gymnasium, env_id), list_environment_settings(env_id)))
    if is_python_model(name):
        file, _, member = (name, "", "") if name.lower().endswith(".py") else name.rpartition(":")
        return _ProblemSource(name, read_python_model(Path(file).expanduser(), member))
    path = Path(name).expanduser()
    if not path.suffix and (name.lower() in BUILTIN_PROBLEMS or not os.path.isfile(path)):
        name = validation.validate_choice("problem", name, BUILTIN_PROBLEMS)
        return _ProblemSource(
            name, ProblemBuilder(partial(_build_builtin_problem, name), list(get_default_settings(name)))
        )
    return _ProblemSource(name, ProblemBuilder(partial(read_problem, path), list_file_settings(path)))


def _build_builtin_problem(name: str, /, **settings: object) -> Problem:
    settings = get_default_settings(name) | settings
    if "sigma" in settings:
        validation.validate_float("sigma", settings["sigma"], minimum=0)
    problem = BUILTIN_PROBLEMS[name](**settings)
    reported = {key: problem.settings.get(key) if value is None else value for key, value in settings.items()}
    return problem.with_metadata(settings=reported)


def load(name_or_path: str | os.PathLike[str], /, **settings: Any) -> Problem:
    """Load the problem `name_or_path`: a built-in, a data file, `gym:ID` or `model.py:name`; see docs/files.md.

    `theta` sets the parameters, and may be the path of a .npy file. Settings of an estimator, such as
    FD's `step`, become the problem's defaults for that estimator.
    """
    return _find_source(name_or_path).build_problem(settings)


def list_setting_names(problem: str) -> list[str]:
    """Return every keyword that `load` accepts for `problem`, without reading a data file."""
    return _find_source(problem).setting_names


def resolve_setting_name(problem: str, key: str) -> str:
    """Return the canonical name of the setting `key` of `problem`."""
    return _find_source(problem).resolve_alias(key)


def load_problem_and_estimator(
    name: str, estimator: str | None, settings: dict[str, Any]
) -> tuple[Problem, str | None]:
    """Return the problem `name` and its estimator's name (None for samples). Reject other estimators' `settings`."""
    source = _find_source(name)
    problem = source.build_problem(settings)
    estimator_keys = [key for key in settings if key in ESTIMATOR_SETTINGS and key not in source.builder.setting_names]
    if problem.estimator is None:
        if estimator or estimator_keys:
            raise InputError(f"{estimator or estimator_keys[0]} does not apply to {name}, which stores only estimates")
        return problem, None
    estimator = validation.validate_choice("estimator", estimator or problem.estimator, NAMED_ESTIMATORS)
    for key in estimator_keys:
        if key not in vars(NAMED_ESTIMATORS[estimator]):
            owner = next(other for other, default in NAMED_ESTIMATORS.items() if key in vars(default))
            raise InputError(f"{key} is a setting of the estimator {owner}, not of {estimator}")
    return problem, estimator


def is_python_model(name: str) -> bool:
    """Return True if loading `name` would run the user's code: `model.py:name`, or Gymnasium's `gym:module:Env`."""
    text = str(name).strip().lower()
    return ":" in text.removeprefix("gym:") if text.startswith("gym:") else text.endswith(".py") or ".py:" in text
