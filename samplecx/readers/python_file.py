"""The reader of `model.py:name`: a problem, or an object that converts to one, in the user's Python file."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from samplecx import validation
from samplecx.errors import InputError
from samplecx.problems.base import Problem
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.samples.array import from_samples
from samplecx.readers import environments, statespace
from samplecx.readers.base import ProblemBuilder
from samplecx.readers.scripts import enter_script_context, run_file
lazy from samplecx.problems.samples.function import from_sampler

_READER_REPORTS = ("normalise_within", "skip", "skip_lines", "sheet", "header", "terminal", "axes", "continuous")


def read_python_model(path: Path, name: str) -> ProblemBuilder:
    """Run the file `path`, and return the builder for its global `name`, or for its only problem if `name` is empty."""
    if not path.is_file():
        raise InputError(f"cannot read {path}: no such file")
    namespace = run_file(path)
    if not name:
        names = [key for key, value in namespace.items() if isinstance(value, Problem)]
        name = names[0] if names else "problem"
        if len(names) != 1:
            raise InputError(f"{path} defines {len(names)} problems; specify the object to load, as in {path}:{name}")
    if name not in namespace:
        public_names = [key for key in namespace if not key.startswith("_")]
        raise validation.build_name_error(f"name in {path}:", name, public_names)
    if builder := _find_builder(value := namespace[name]):
        return builder
    if not callable(value):
        raise InputError(f"{path}:{name} must be a problem or a function that returns one, got {type(value).__name__}")
    parameters = inspect.signature(value, annotation_format=Format.FORWARDREF).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if list(defaults)[:2] in (["rng", "size"], ["rng", "n"]):
        return ProblemBuilder(partial(from_sampler, value), ["truth"])
    setting_names = list(dict.fromkeys([*defaults, *ControlProblem.setting_names, "start", "target"]))
    return ProblemBuilder(partial(_call_model_function, path, f"{path}:{name}", value, defaults), setting_names)


def _find_builder(value: object) -> ProblemBuilder | None:
    """Return the builder for `value` if it is a problem, array, state-space system or environment, otherwise None."""
    if isinstance(value, Problem):
        return ProblemBuilder(value.with_settings, value.setting_names)
    if isinstance(value, np.ndarray):
        return ProblemBuilder(partial(from_samples, value), ["truth"])
    if statespace.is_statespace(value):
        keywords = list(statespace.build_regulator.__kwdefaults__ or ())
        return ProblemBuilder(partial(statespace.from_statespace, value), keywords)
    if environments.is_environment(value):
        return ProblemBuilder(partial(environments.from_gymnasium, value), environments.SETTING_NAMES)
    return None


def _call_model_function(
    path: Path, label: str, function: Callable[..., object], defaults: dict[str, object], /, **settings: object
) -> Problem:
    """Call `function` with the `settings` that match its parameters, and apply the other settings to its result."""
    given = {name: settings.pop(name) for name in defaults if name in settings}
    arguments = defaults | given
    if missing := [name for name, value in arguments.items() if value is inspect.Parameter.empty]:
        raise InputError(f"{label} requires the argument {missing[0]}; pass --set {missing[0]}=VALUE")
    with enter_script_context(path):
        model = function(**arguments)
    if not (builder := _find_builder(model)):
        raise InputError(f"{label} must return a problem, got {type(model).__name__}")
    problem = builder._replace(description=f"the result of {label}").build_problem(settings)
    # Settings are printed and saved, and a default that contains text may be a credential.
    serializable = validation.filter_serializable_settings(arguments)
    recorded = {name: value for name, value in serializable.items() if name in given or _is_numeric(value)}
    withheld = repr([value for name, value in arguments.items() if name not in recorded])

    def is_withheld_value(value: object) -> bool:
        return any(isinstance(text, str) and repr(text) in withheld for text in np.asarray(value).ravel().tolist())

    reported = {name: x for name, x in problem.settings.items() if name in _READER_REPORTS and not is_withheld_value(x)}
    return problem.with_metadata(settings=reported | recorded | validation.filter_serializable_settings(settings))


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, int | float)
