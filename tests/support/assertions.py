"""Checks that several test modules share."""

import math


def is_covered(interval, *values, allow_open=False):
    """Return True if `interval` contains all `values`. An interval with no upper end counts only with `allow_open`."""
    if interval.high is None and not allow_open:
        return False
    return all(interval.low <= value <= (math.inf if interval.high is None else interval.high) for value in values)
