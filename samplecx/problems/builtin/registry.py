"""The registry of built-in problems.

A function `build_some_name` in any module of this package defines the problem "some-name". Its keywords are the
problem's settings, and `samplecx problems` prints the first paragraph of its docstring.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator

from samplecx.problems import builtin
from samplecx.problems.base import Problem

_LISTING_ORDER = ("bastani", "random_vectors", "linear", "mechanical", "mdps")  # any other module follows these


def _find_builders() -> Iterator[tuple[str, Callable[..., Problem]]]:
    module_names = dict.fromkeys([*_LISTING_ORDER, *(module.name for module in pkgutil.iter_modules(builtin.__path__))])
    for module in (importlib.import_module(f"{builtin.__name__}.{name}") for name in module_names):
        for name, value in vars(module).items():
            if name.startswith("build_") and getattr(value, "__module__", None) == module.__name__:
                yield name.removeprefix("build_").replace("_", "-"), value


BUILTIN_PROBLEMS = dict(_find_builders())


def get_default_settings(name: str) -> dict[str, object]:
    return {key: parameter.default for key, parameter in inspect.signature(BUILTIN_PROBLEMS[name]).parameters.items()}


def get_summary(name: str) -> str:
    return " ".join((inspect.getdoc(BUILTIN_PROBLEMS[name]) or "").partition("\n\n")[0].split())
