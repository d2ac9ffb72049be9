"""Factories that create the problem of a claim or a sweep at given settings."""

import contextlib
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

from samplecx.errors import InputError
from samplecx.estimators.registry import ESTIMATOR_SETTINGS
from samplecx.problems.base import Problem
from samplecx.readers.loader import list_setting_names, load_problem_and_estimator, resolve_setting_name

type Settings = Mapping[str, Any]
_COMMON_SETTINGS = (*ESTIMATOR_SETTINGS, "theta")


@dataclass(frozen=True)
class ProblemFactory:
    """A problem factory whose `source` is a function of the settings. Subclasses accept a name or a `Problem`."""

    source: Any
    is_loadable = False  # `load(name)` gives the problem, so a shell command can refer to it

    @property
    def name(self) -> str:
        return getattr(self.source, "name", None) or getattr(self.source, "__name__", "custom")

    @property
    def parameter_names(self) -> Collection[str]:
        try:
            return inspect.signature(self.source).parameters if callable(self.source) else ()
        except ValueError:
            raise InputError(f"problem must be a function with a readable signature, got {self.source!r}") from None

    def list_settings(self) -> list[str]:
        if not callable(self.source):  # checked on use, since an inline bound or --problem supplies the problem later
            raise InputError(f"problem must be a name, a Problem or a function that returns one, got {self.source!r}")
        return [*self.parameter_names, *_COMMON_SETTINGS]

    def resolve_alias(self, name: str) -> str:
        """Return the canonical name of the setting `name`, or `name` itself if it is not a setting."""
        with contextlib.suppress(InputError):
            return resolve_setting_name(self.name, name)
        return name

    def create_problem(self, estimator: str | None, settings: Settings) -> tuple[Problem, str | None]:
        """Return the problem at `settings`, and `estimator` or else the problem's default estimator."""
        problem = self._create_base_problem(estimator, settings)
        has_theta = "theta" in settings and "theta" not in self.parameter_names
        problem = problem.at(settings["theta"]) if has_theta else problem
        return copy_with_estimator_settings(problem, settings), estimator or problem.estimator

    def _create_base_problem(self, estimator: str | None, settings: Settings) -> Problem:
        arguments = {name: value for name, value in settings.items() if name in self.parameter_names}
        try:
            problem = self.source(**arguments)
        except (TypeError, ValueError) as error:
            raise InputError(f"problem function {self.name} rejected the settings {arguments}: {error}") from error
        if not isinstance(problem, Problem):
            raise InputError(f"problem function {self.name} must return a Problem, not {type(problem).__name__}")
        return problem


class _NameFactory(ProblemFactory):
    is_loadable = True

    @property
    def name(self) -> str:
        return self.source

    def list_settings(self) -> list[str]:
        return list_setting_names(self.source)

    def create_problem(self, estimator: str | None, settings: Settings) -> tuple[Problem, str | None]:
        return load_problem_and_estimator(self.source, estimator, dict(settings))


class _InstanceFactory(ProblemFactory):
    def list_settings(self) -> list[str]:
        with contextlib.suppress(InputError):
            return list_setting_names(self.name)
        return list(_COMMON_SETTINGS)

    def _create_base_problem(self, estimator: str | None, settings: Settings) -> Problem:
        changes = {self.resolve_alias(name): x for name, x in settings.items() if name not in _COMMON_SETTINGS}
        if not changes:  # only a loaded problem has other settings
            return self.source
        retained = {name: x for name, x in self.source.settings.items() if name in self.list_settings()}
        problem, _ = load_problem_and_estimator(self.name, estimator, retained | changes)
        return copy_with_estimator_settings(problem, {**self.source.estimator_settings, **problem.estimator_settings})


@singledispatch
def create_factory(source: object) -> ProblemFactory:
    """Return the factory for `source`, which is a name for `load`, a problem, or a function of the settings."""
    return ProblemFactory(source)


create_factory.register(str, _NameFactory)
create_factory.register(Problem, _InstanceFactory)


def copy_with_estimator_settings(problem: Problem, settings: Settings) -> Problem:
    changes = {name: settings[name] for name in ESTIMATOR_SETTINGS if name in settings}
    return problem.with_metadata(estimator_settings={**problem.estimator_settings, **changes})
