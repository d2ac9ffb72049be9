"""Selection of the reader for a data file, with a cache of parsed files."""

import time
from functools import lru_cache
from pathlib import Path

import numpy as np

from samplecx import validation
from samplecx.errors import InputError
from samplecx.problems.base import Problem
from samplecx.problems.samples.array import from_samples
from samplecx.readers import archives, episodes
from samplecx.readers.base import ProblemBuilder
from samplecx.readers.matrices import MDP_SETTINGS, REGULATOR_SETTINGS, read_archive
lazy from samplecx.readers.tables import gradients, parser, transitions  # pandas is slow to import

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".xlsx", ".xlsm")
_ARCHIVE_READERS = {".npz": archives.read_npz, ".mat": archives.read_mat}
_TABLE_OPTIONS = ["sheet", "decimal", "header", "skip", "skip_lines", "keep", "model", "normalise_within"]
_ARCHIVE_OPTIONS = ["key", "skip"]
_MIN_CACHED_AGE_NS = 2e9  # a file changed more recently could change again without a new timestamp


def list_file_settings(path: Path) -> list[str]:
    """Return the settings that a file with the suffix of `path` accepts, without reading the file."""
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        return [*episodes.SETTING_NAMES, "truth", *_TABLE_OPTIONS]
    if suffix in _ARCHIVE_READERS:
        return ["truth", *MDP_SETTINGS, *REGULATOR_SETTINGS, *_ARCHIVE_OPTIONS]
    if suffix == ".npy":
        return ["truth"]
    note = "; samplecx does not unpickle" if suffix in (".pkl", ".pickle", ".pt", ".pth") else ""
    raise InputError(f"cannot read {path}: the suffix must be .csv, .tsv, .xlsx, .npy, .npz or .mat{note}")


def read_problem(path: Path, **settings: object) -> Problem:
    """Return the problem in the data file `path`. An error in its contents is prefixed with `path`."""
    suffix = path.suffix.lower()
    option_names = _TABLE_OPTIONS if suffix in _TABLE_SUFFIXES else _ARCHIVE_OPTIONS
    options = {name: settings.pop(name) for name in option_names if name in settings}
    option_items = tuple((name, _freeze_option(name, value)) for name, value in options.items())
    try:
        status = path.stat()
    except (OSError, ValueError) as error:  # a ValueError means that `path` has an invalid character
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    try:
        read = _read_file if time.time_ns() - status.st_ctime_ns < _MIN_CACHED_AGE_NS else _read_file_cached
        builder = read(path.resolve(), suffix, option_items, (status.st_ino, status.st_ctime_ns, status.st_size))
        problem = builder.build_problem(settings)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {validation.format_error(error)}") from None
    report = {name: value for name, value in builder.report.items() if value}
    return problem.with_metadata(settings={**options, **problem.settings, **report})


def _freeze_option(name: str, value: object) -> object:
    """Return the reader option `value` in a hashable form, for use in the cache key."""
    items = value.tolist() if hasattr(value, "tolist") else value
    frozen = tuple(items) if isinstance(items, list) else items
    try:
        hash(frozen)
    except TypeError:
        text = " ".join(repr(value).split())
        raise InputError(f"{name} must be a single value or a flat list of values, got {text:.60}") from None
    return frozen


def _read_file(path: Path, suffix: str, option_items: tuple[tuple[str, object], ...], stamp: object) -> ProblemBuilder:
    """Parse `path` with the reader options in `option_items`. `stamp` identifies the file's version in the cache."""
    options = dict(option_items)
    skip, keep = options.get("skip", ()), options.get("keep", ())
    if suffix == ".npy":
        return ProblemBuilder(from_samples(archives.read_npy(path)).with_truth, ["truth"], "gradient estimates")
    if suffix in _ARCHIVE_READERS:
        return read_archive(_ARCHIVE_READERS[suffix](path), suffix == ".mat", options.get("key"), skip)
    lines = validation.parse_names(options.get("skip_lines", ()))
    line_numbers = {validation.validate_integer("skip_lines", validation.parse_setting(str(line))) for line in lines}
    table = parser.Table(path, options.get("sheet"), options.get("decimal"), line_numbers)
    if not keep and (header := transitions.find_header(table)):
        tolerance = options.get("normalise_within", 0)
        return transitions.read_transitions(table, header, options.get("model"), skip, tolerance)
    return gradients.read_gradients(table, options.get("header"), skip, keep)


_read_file_cached = lru_cache(maxsize=2)(_read_file)  # a sweep or a claim loads one file at many settings


def read_parameters(path: Path) -> np.ndarray:
    try:
        return archives.read_npy(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read theta from {path}: {getattr(error, 'strerror', error)}") from None
