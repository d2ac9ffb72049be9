"""The problem whose draws are the rows of the user's array of estimates."""

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from samplecx.errors import InputError
from samplecx.problems.base import Problem
from samplecx.problems.samples.columns import classify_columns
from samplecx.stats.linalg import iterate_blocks
from samplecx.validation import format_error, format_list, validate_truth
lazy from samplecx.problems.samples.array_experiment import SampleArrayExperiment

MAX_COLUMNS = 20_000_000
_MAX_COPIED_BYTES = 64 << 20
_MAX_MAGNITUDE = 1e100  # fourth powers are computed


class SampleArrayProblem(Problem):
    """An array of estimates, with its mean and an optional true gradient."""

    name = "samples"
    estimator = None

    def __init__(self, array: ArrayLike) -> None:
        self.rows = _validate_rows(array)
        self.mean, self.max_offset = _compute_mean_and_max_offset(self.rows)
        self.truth: np.ndarray | None = None
        self.cache: dict[str, Any] = {}  # expensive statistics of `rows`, shared by copies of the problem

    def with_truth(self, truth: ArrayLike | None = None) -> Self:
        problem = copy.copy(self)
        problem.truth = None if truth is None else validate_truth(truth, self.mean.size)
        return problem

    def create_experiment(self, estimator: object, deterministic_target: bool = False) -> SampleArrayExperiment:
        return SampleArrayExperiment(self, None)


def from_samples(array: ArrayLike, truth: ArrayLike | None = None) -> SampleArrayProblem:
    """Return a problem from `array`, which has one independent estimate in each row. Further axes are flattened.

    Results apply to the population that the rows were drawn from, and their intervals account for the row count.
    The target is the population's mean, or `truth`. An `array` over 64 MB is not copied and must not be modified.
    """
    return SampleArrayProblem(array).with_truth(truth)


def _validate_rows(array: Any) -> np.ndarray:
    """Return `array`, which may be masked or a data frame, as a real matrix with at least two rows."""
    try:
        rows = np.ma.filled(array.astype(float), np.nan) if np.ma.isMaskedArray(array) else np.asarray(array)
        rows = rows.astype(float) if rows.dtype == object and rows.ndim else rows
        if rows.dtype.kind not in "biuf" and np.can_cast(rows.dtype, np.float32):  # bfloat16 and the 8-bit floats
            rows = rows.astype(np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        reason = format_error(error)
        raise InputError(f"samples must be an array of numbers with one estimate in each row: {reason}") from None
    if rows.dtype.kind not in "biuf":
        raise InputError(f"samples must be real numbers, got {type(array).__name__} with dtype {rows.dtype}")
    if not rows.ndim or len(rows) < 2 or not rows.size:
        raise InputError(f"samples must have at least 2 rows and 1 column, got shape {rows.shape}")
    if (column_count := rows.size // len(rows)) > MAX_COLUMNS:
        raise InputError(f"samples have {column_count:,} columns, over the limit of {MAX_COLUMNS:,}")
    labels = list(getattr(array, "columns", ()))
    if labels and (is_suspect := np.logical_or(*classify_columns(rows.astype(float, copy=False), labels, False))).any():
        raise InputError(
            f"the data frame's column {labels[is_suspect.argmax()]!r} may be an index, a label or a logged metric; "
            "drop it, or pass .to_numpy() if it is a coordinate"
        )
    return (rows.copy() if rows.nbytes < _MAX_COPIED_BYTES else rows).reshape(len(rows), -1)


@np.errstate(all="ignore")
def _compute_mean_and_max_offset(rows: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mean of `rows`, and the largest absolute difference between an element and the first row's."""
    first_row = rows[0].astype(float)
    total = np.zeros(rows.shape[1])
    max_offset = 0.0
    for block in iterate_blocks(*rows.shape):
        offsets = rows[block] - first_row
        total += offsets.sum(axis=0)
        max_offset = max(max_offset, float(offsets.max()), -float(offsets.min()))
    if not np.isfinite(total).all():
        is_finite = np.concatenate([np.isfinite(rows[block]).all(axis=1) for block in iterate_blocks(*rows.shape)])
        if indices := np.flatnonzero(~is_finite).tolist():
            raise InputError(f"NaN or infinity in row {format_list(indices)} of the samples (zero-based index)")
    if not (magnitude := max_offset + np.abs(first_row).max()) < _MAX_MAGNITUDE:
        raise InputError(f"samples must lie within ±{_MAX_MAGNITUDE:g}, got magnitude {magnitude:.1g}; rescale them")
    return first_row + total / len(rows), max_offset
