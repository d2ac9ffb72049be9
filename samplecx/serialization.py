"""Deserialization of saved results, backward compatible with every release. tests/data has a file of each type."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import NoneType
from typing import Any, TypeAliasType, TypeVar, Union, get_args, get_origin

import numpy as np

import samplecx as sx
from samplecx.api.results.base import BaseResult, Interval, JsonObject
from samplecx.errors import InputError
from samplecx.montecarlo.target import Target, format_with_bounds
from samplecx.storage.output_directory import FORMAT


@dataclass(frozen=True, eq=False)
class Listing(BaseResult):
    """The JSON object that `samplecx bounds` or `samplecx problems` printed."""

    type_tag = "listing"

    content: JsonObject


@dataclass(frozen=True, eq=False, repr=False)
class _SavedTarget(Target):
    saved: JsonObject = field(default_factory=dict)

    @property
    def formatted_norm(self) -> str:
        bounds = self.saved.get("norm_interval")
        return format_with_bounds(self.norm, *bounds) if bounds else super().formatted_norm

    def to_dict(self) -> JsonObject:
        return self.saved


_PRIMARY_TYPES = (sx.Result, sx.Accuracy, sx.FailureProbability, sx.Comparison)
_OTHER_TYPES = (sx.Sweep, sx.Uniform, sx.StationaryPoints, sx.Verdicts, sx.Curve, sx.Training, Listing)
# Release 0.1.0 wrote no type tag, so its files are identified by a key that only one type has.
_TAG_BY_KEY = {"estimators": "comparison", "n_stable": "result", "probability": "failure", "rel_eps": "accuracy"}
_TAG_BY_KEY |= {"varied": "sweep", "suprema": "uniform", "zeta": "stationary", "confidence": "verdicts"}
_LISTING_KEYS = {"claims", "problems", "log10"}


def read_result(path: str | os.PathLike[str]) -> Any:
    """Load the result that `.save`, `--out` or `--json` wrote, from its file or from a directory with only one result.

    `.versions` has the versions of the libraries that computed it. `Result.curve` has at most 1,000 points.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a file or directory path, got {type(path).__name__}")
    path = _find_result_file(Path(path))
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as JSON: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(saved, dict):
        raise InputError(f"{path} contains no result: expected a JSON object, got {type(saved).__name__}")
    if saved.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} has format {saved['format']!r}, but this version of samplecx reads format {FORMAT}")
    tag = saved.get("type") or next((tag for key, tag in _TAG_BY_KEY.items() if key in saved), None)
    if tag is None and "format" not in saved and saved.keys() & _LISTING_KEYS:
        return Listing(saved)
    result_type = next((cls for cls in _PRIMARY_TYPES + _OTHER_TYPES if cls.type_tag == tag), None)
    if result_type is None:
        raise InputError(f"{path} contains no result: expected the type tag of a samplecx result, got {tag!r}")
    try:  # the file is the user's data, so any failure to interpret it is an input error
        result = _decode_dataclass(result_type, saved)
        repr(result)  # reads the fields that have no precise annotation
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError) as error:
        cause = f"key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a valid {result_type.__name__} file: {cause}") from error
    return result


def _find_result_file(path: Path) -> Path:
    """Return the JSON file for `path`, which may also be a report's page or a directory.

    In a directory, a file of `_PRIMARY_TYPES` takes precedence, because release 0.1.0 ignored all others.
    """
    if not path.is_dir():
        match = re.fullmatch(r"report(-\d+)?\.html", path.name)
        return path.with_name(f"verdicts{match[1] or ''}.json") if match else path
    for types in (_PRIMARY_TYPES, _OTHER_TYPES):
        patterns = [f"{cls.type_tag}{index}.json" for cls in types for index in ("", "-[0-9]*")]
        names = sorted(file.name for pattern in patterns for file in path.glob(pattern))
        if len(names) > 1:
            raise InputError(f"directory {path} contains {', '.join(names)}; pass the path of one of them")
        if names:
            return path / names[0]
    raise InputError(f"directory {path} contains no saved result")


def _decode_dataclass(cls: Any, saved: JsonObject) -> Any:
    """Return the instance of the dataclass `cls` whose fields have the JSON values in `saved`."""
    saved = cls.restore_fields(saved) if issubclass(cls, BaseResult) else saved
    values = {}
    for each in fields(cls):
        if each.type == Target | None and saved.get(each.name):
            values[each.name] = _decode_target(saved[each.name], saved.get("target_value") or [])
        elif each.name in saved or (each.default is MISSING and each.default_factory is MISSING):
            values[each.name] = _decode_value(each.name, each.type, saved[each.name])
    return cls(**values)


def _decode_target(saved: JsonObject, value: list[float | None]) -> Target:
    error, norm = (math.inf if saved[name] is None else saved[name] for name in ("error", "norm"))
    common = np.array(value, float), error, saved["of"], saved["method"]
    return _SavedTarget(*common, draws=saved["draws"], explicit_norm=norm, saved=saved)


def _decode_value(name: str, annotation: Any, value: Any) -> Any:
    """Convert the JSON `value` of the field `name` to the type `annotation`. A null float becomes NaN."""
    annotation = annotation.__value__ if isinstance(annotation, TypeAliasType) else annotation
    cls, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if cls is Any or isinstance(cls, TypeVar) or (value is None and NoneType in arguments and cls is Union):
        return value
    if cls is Union:  # the last member, unless the value is an array
        members = [member for member in arguments if member is not NoneType]
        return _decode_value(name, members[0] if isinstance(value, list) else members[-1], value)
    if isinstance(value, list):
        if cls is Interval:
            return Interval(*_decode_value(name, list[float | None], value))
        if cls is np.ndarray:
            return np.array(value, None if np.array(value).dtype.kind in "bi" else float)
        if cls in (list, tuple):
            item_types = arguments if cls is tuple and ... not in arguments else arguments[:1] * len(value)
            return cls(_decode_value(name, *item) for item in zip(item_types, value, strict=True))
    elif isinstance(value, dict):
        if is_dataclass(cls):
            return _decode_dataclass(cls, value)
        if cls in (dict, Mapping):
            return {key: _decode_value(key, arguments[1], item) for key, item in value.items()}
    elif issubclass(cls, Enum):
        return cls(value)
    elif cls is float and (value is None or type(value) is int):
        return math.nan if value is None else value
    elif type(value) is cls or cls is object:
        return value
    raise InputError(f"{name} must have type {cls.__name__}, got {value!r:.60}")
