"""Validation and parsing of the user's input. Each error is a one-line InputError that names the argument and value."""

import contextlib
import math
import numbers
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
lazy from difflib import get_close_matches

import numpy as np

from samplecx.errors import InputError

_MAX_LISTED_VALUES = 8
_MAX_LISTED_OPTIONS = 12


def validate_float(
    name: str, value: Any, *, above: float = -math.inf, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    value = value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and abs(value if isinstance(value, int) else float(value)) <= sys.float_info.max):
        raise InputError(f"{name} must be a finite number, not {_format_value(value)}")
    if value <= above:
        raise InputError(f"{name} must be greater than {above:g}, not {value}")
    if value < minimum:
        raise InputError(f"{name} must be at least {minimum:g}, not {value}")
    if float(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:g}, not {value}")
    return float(value)


def validate_integer(name: str, value: Any, *, minimum: int = 1, maximum: float = math.inf) -> int:
    if not validate_float(name, value, minimum=minimum, maximum=maximum).is_integer():
        raise InputError(f"{name} must be an integer, not {value}")
    return int(value)


def validate_probability(name: str, value: object) -> float:
    if not 0 < (result := validate_float(name, value)) < 1:
        raise InputError(f"{name} must lie strictly between 0 and 1, not {value}")
    return result


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_ | int) or value not in (0, 1):
        raise InputError(f"{name} must be true or false, not {_format_value(value)}")
    return bool(value)


def validate_array(name: str, value: Any, ndim: int | None = None, *, finite: bool = True) -> np.ndarray:
    """Return a float64 copy of `value`. With `ndim`, missing leading axes are added and extra axes are rejected."""
    try:
        is_masked = "numpy.ma" in sys.modules and np.ma.is_masked(value)  # np.array would drop the mask
        result = np.array(value.astype(float).filled(np.nan) if is_masked else value, ndmin=ndim or 0)
        result = result.astype(float, casting="unsafe" if result.dtype == object else "same_kind")
    except TypeError, ValueError:
        raise InputError(f"{name} must be an array of real numbers, not {_format_value(value)}") from None
    if result.size == 0 or ndim not in (None, result.ndim):
        kind = {1: "vector", 2: "matrix"}.get(ndim or 0, "array")
        raise InputError(f"{name} must be a non-empty {kind}, but has shape {np.shape(value)}")
    if finite and not np.isfinite(result).all():
        raise InputError(f"{name} (shape {np.shape(value)}) must be finite, but contains NaN or infinity")
    return result


def validate_vector(name: str, value: object) -> np.ndarray:
    """Return `value` as a 1-D array. A single row or column is accepted, as np.matrix and MATLAB have no vectors."""
    values = validate_array(name, value)
    return values.ravel() if values.squeeze().ndim < 2 else validate_array(name, value, 1)


def validate_truth(truth: object, dimension: int) -> np.ndarray:
    """Return `truth` as a flat array, which must have `dimension` elements."""
    if (values := validate_array("truth", truth)).size != dimension:
        raise InputError(f"truth has shape {values.shape}, but each estimate has {dimension} coordinates")
    return values.ravel()


def validate_choice(kind: str, value: object, known: Iterable[str]) -> str:
    options = list(known)
    if not isinstance(value, str) or value.lower() not in options:
        raise build_name_error(kind, value, options)
    return value.lower()


def build_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `known`, with the closest match as a suggestion."""
    options = {option.lower(): option for option in known}
    if not options:
        return InputError(f"unknown {kind} {_format_value(name)}; no {kind} is available")
    [closest] = get_close_matches(str(name).lower(), options, n=1, cutoff=0)
    suffix = f" (known: {', '.join(options.values())})" if 1 < len(options) <= _MAX_LISTED_OPTIONS else ""
    return InputError(f"unknown {kind} {_format_value(name)}; did you mean {options[closest]!r}?{suffix}")


def parse_setting(text: str) -> Any:
    """Parse `text` as a number, a Boolean, or a vector or matrix in brackets. Any other text is returned stripped."""
    if text.strip().startswith("["):
        rows = re.split(r";|\]\s*,?\s*\[", text.strip("[] "))
        with contextlib.suppress(ValueError):
            matrix = [[float(part) for part in row.replace(",", " ").split()] for row in rows]
            return matrix if len(matrix) > 1 or text.count("[") > 1 else matrix[0]
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.strip().lower(), text.strip())


def parse_names(value: object) -> list[Any]:
    """Return the names in a scalar, a sequence or a comma-separated string. Integer-valued floats become ints."""
    if isinstance(value, str):
        return [part.strip(" '\"") for part in value.strip("[]").split(",")]
    try:
        names = np.ravel(np.array(value, object))
    except ValueError:
        raise InputError(f"expected a name or a flat list of names, got {value!r:.60}") from None
    return [int(x) if isinstance(x, float) and x.is_integer() else x for x in names]


def filter_serializable_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the serializable entries of `settings`: numbers, strings and nested lists of them."""
    values = {name: x.tolist() if isinstance(x, np.ndarray | np.generic) else x for name, x in settings.items()}
    return {name: x for name, x in values.items() if _is_serializable(x)}


def _is_serializable(x: object) -> bool:
    return all(map(_is_serializable, x)) if isinstance(x, list | tuple) else isinstance(x, int | float | str)


def format_list(values: Sequence[object]) -> str:
    text = ", ".join(str(value)[:40] for value in values[:_MAX_LISTED_VALUES])
    return text if len(values) <= _MAX_LISTED_VALUES else f"{text} and {len(values) - _MAX_LISTED_VALUES:,} more"


def format_error(error: BaseException) -> str:
    return " ".join(str(error).split())


def _format_value(value: object) -> str:
    text = " ".join((str(value) if isinstance(value, np.generic) else repr(value)).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
