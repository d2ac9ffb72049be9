"""Normalisation of probability distributions whose sums differ from 1 because their entries were rounded."""

import math
from collections.abc import Callable

import numpy as np

from samplecx.errors import InputError

_MAX_ROUNDING_DEVIATION = 0.005  # a larger deviation is more often a missing entry, as in 0.3 + 0.3 + 0.3
_FLOAT64_DEVIATION = 1e-12
_FLOAT32_EPSILON = 2.0**-23


def normalise_distributions(
    probability: np.ndarray, group: np.ndarray, normalise_within: float, describe_group: Callable[[int], str]
) -> tuple[np.ndarray, float]:
    """Scale the positive entries of `probability` to sum to 1 for each value of `group`.

    Return them with the largest deviation of a sum from 1, which is 0 if float64 arithmetic explains it.
    Raise InputError for a deviation that exceeds `normalise_within` and that rounding does not explain.
    """
    sums = np.bincount(group, probability)
    deviations = np.where(sums > 0, np.abs(sums - 1), 0.0)
    if (is_invalid := deviations > normalise_within + _FLOAT64_DEVIATION).any():
        is_invalid &= ~_is_explained_by_rounding(probability, group, deviations)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        total, deviation = sums[index], min(deviations[index], 1.0)
        decimals = 1 - math.floor(math.log10(deviation))
        tolerance = math.ceil(round(deviation * 10**decimals, 3)) / 10**decimals
        raise InputError(
            f"the probabilities of {describe_group(index)} sum to {round(total, max(6, decimals)):.12g}, not 1"
            + (f"; correct them, or pass normalise_within={tolerance:g} to rescale them" if deviation < 0.5 else "")
        )
    max_deviation = float(deviations.max())
    return probability / sums[group], max_deviation if max_deviation > _FLOAT64_DEVIATION else 0.0


@np.errstate(all="ignore")
def _is_explained_by_rounding(probability: np.ndarray, group: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Return for each `group` whether float32 arithmetic and decimal rounding explain its entry in `deviations`.

    Rounding k entries to d decimals changes their sum by at most k · 10^-d / 2. Find the largest d that allows the
    deviation, and test whether every entry has at most d decimals. Repeat the test for significant digits.
    """
    excess = deviations - _FLOAT32_EPSILON * (1 + np.sqrt(np.bincount(group)))
    is_explained, is_small = excess <= 0, deviations < _MAX_ROUNDING_DEVIATION
    for counts_significant_digits in (False, True):
        if not (is_pending := is_small & ~is_explained).any():
            break
        is_selected = is_pending[group]
        entries, entry_group = probability[is_selected], group[is_selected]
        magnitudes = 10 ** np.ceil(np.log10(entries)) if counts_significant_digits else np.ones(len(entries))
        digit_count = np.floor(np.log10(np.bincount(entry_group, magnitudes, len(excess)) / (2 * excess)))
        scaled = entries / magnitudes * (10**digit_count)[entry_group]
        has_more_digits = np.abs(scaled - scaled.round()) > _FLOAT32_EPSILON * scaled
        is_explained |= is_pending & (np.bincount(entry_group, has_more_digits, len(excess)) == 0)
    return is_explained
