"""Bisection on a monotone predicate, which is false below a threshold and true at and above it."""

import math
from collections.abc import Callable


def bisect_integer(predicate: Callable[[int], bool], low: int, high: int, significant_bits: int | None = None) -> int:
    """Return the smallest integer in (`low`, `high`] that satisfies `predicate`, which must be true at `high`.

    Neither end is evaluated. If `significant_bits` is given, stop once that many leading bits are determined.
    """
    while high - low > max(1, high >> significant_bits if significant_bits else 0):
        is_wide = high > 4 * (low + 1)
        midpoint = math.isqrt((low + 1) * high) if is_wide else (low + high) // 2
        low, high = (low, midpoint) if predicate(midpoint) else (midpoint, high)
    return high


def bisect_log_scale(
    predicate: Callable[[float], bool], low: float, high: float, relative_tolerance: float = 1e-7
) -> float:
    """Return the smallest float in (`low`, `high`] that satisfies `predicate`, or infinity if `high` does not."""
    if not predicate(high):
        return math.inf
    while high > low * (1 + relative_tolerance):
        midpoint = math.sqrt(low) * math.sqrt(high)
        low, high = (low, midpoint) if predicate(midpoint) else (midpoint, high)
    return high
