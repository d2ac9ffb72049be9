"""Detection of duplicate rows in an array, which are not independent draws."""

import math

import numpy as np

from samplecx.stats.linalg import iterate_blocks

_SCREENED_COLUMN_COUNT = 64
_MIN_DISTINCT_COUNT = 10  # fewer distinct rows are taken to be the values of a discrete distribution
_MAX_TIE_RATIO = 10  # of the observed ties to those that the columns' resolution explains
_ATOM_RATIO = 4  # a row this many times more frequent than the median one is an atom of the distribution
_MIN_DUPLICATION_FACTOR = 1.02


def select_independent_rows(rows: np.ndarray) -> np.ndarray | None:
    """Return the indices of a subsample with the effective sample size of `rows`, or None if no row is removed.

    Every distinct row retains its frequency, up to rounding, so the subsample has the same distribution.
    """
    column_step = math.ceil(rows.shape[1] / _SCREENED_COLUMN_COUNT)
    screened = np.sort(_hash_rows(rows[:, ::column_step]))
    if (screened[1:] != screened[:-1]).all():
        return None
    hashes = _hash_rows(rows)
    order = np.argsort(hashes, kind="stable")
    _, starts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    factor = _estimate_duplication_factor(rows, np.sort(order[starts]), counts)
    if factor < _MIN_DUPLICATION_FACTOR:
        return None
    return np.sort(order[(np.arange(max(2, int(len(rows) / factor))) * factor).astype(int)])


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    multipliers = np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64) | 1
    hashes = np.empty(len(rows), np.uint64)
    for block in iterate_blocks(*rows.shape):
        bits = rows[block].astype(float).view(np.uint64)
        hashes[block] = (bits ^ (bits >> 32)) @ multipliers  # round numbers have no low bits of their own
    return hashes


def _estimate_duplication_factor(rows: np.ndarray, distinct_indices: np.ndarray, counts: np.ndarray) -> float:
    """Return the number of rows for each independent draw, given the multiplicity `counts` of the distinct rows."""
    if len(counts) == len(rows):
        return 1.0
    if len(counts) >= _MIN_DISTINCT_COUNT:
        tie_probability = float(counts @ (counts - 1)) / len(rows) / (len(rows) - 1)
        if tie_probability > _MAX_TIE_RATIO * _estimate_tie_probability(rows, distinct_indices):
            copies = counts[counts <= _ATOM_RATIO * np.median(counts)]
            return float(copies @ copies / copies.sum())  # Kish's design effect
    # Ties are expected here, but independent counts share a divisor with probability about divisor^(1 − len(counts)).
    divisor = int(np.gcd.reduce(counts))
    return float(divisor) if len(counts) > 2 and (len(counts) - 1) * math.log10(divisor) > 4 else 1.0


def _estimate_tie_probability(rows: np.ndarray, distinct_indices: np.ndarray) -> float:
    """Return the probability that two of `rows` are equal, if the columns are independent and rounded to a lattice."""
    column_indices = np.argsort(-np.ptp(rows[distinct_indices[:_MIN_DISTINCT_COUNT]].astype(float), axis=0))
    probability = 1.0
    for column_index in column_indices[:_SCREENED_COLUMN_COUNT]:
        column = rows[:, column_index].astype(float)
        if len(values := np.unique(column)) > 1:
            probability *= min(1.0, np.diff(values).min() / (2 * math.sqrt(math.pi) * column.std() or 1.0))
    return float(probability)
