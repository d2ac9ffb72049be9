"""Definitions shared by the readers: their return type, the optional-dependency check and error conversion."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import NamedTuple

from samplecx import validation
from samplecx.compiler.tracing.call import format_error_location
from samplecx.errors import InputError
from samplecx.problems.base import Problem


class ProblemBuilder(NamedTuple):
    """A function that builds a problem from keyword settings, with the names of those settings."""

    factory: Callable[..., Problem]
    setting_names: Sequence[str]
    description: str = "a problem"  # for error messages
    report: Mapping[str, object] = {}  # settings that record what was not read, such as `skip`

    def build_problem(self, settings: Mapping[str, object]) -> Problem:
        if invalid := [name for name in settings if name not in self.setting_names]:
            names = ", ".join(self.setting_names) or "none"
            raise InputError(f"{invalid[0]} does not apply to {self.description}; valid settings: {names}")
        return self.factory(**settings)


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Import `module`, or raise an InputError that names the package `extra` that provides it."""
    try:
        import_module(module)
    except ImportError:
        raise InputError(f"{purpose} requires {module}; install it with: pip install 'samplecx[{extra}]'") from None


def convert_user_error(event: str, error: BaseException) -> InputError:
    """Return an InputError that reports `event`, with the source location and text of `error` from the user's code."""
    location = format_error_location(error)
    return InputError(f"{event}{location}: {type(error).__name__}: {validation.format_error(error)}")
