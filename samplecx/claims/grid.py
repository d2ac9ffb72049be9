"""The values and ranges under a claim's `over` key, and the grids of points that they span."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samplecx import validation
from samplecx.errors import InputError

type Values = dict[str, Any]  # a point's coordinates by name: numbers, strings, or a tuple for theta
type Axis = Range | list[Any]
MAX_POINTS = 1000
_MAX_ENUMERATED_INTEGERS = 12
_RATE_POINT_COUNT = 5
_GEOMETRIC_RATIO = 4  # a positive range whose endpoints have at least this ratio is divided geometrically


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_integer: bool

    def interpolate_value(self, fraction: float, geometric: bool = False) -> float:
        """Return the rounded value at `fraction` of the range, on a log scale for a wide range or if `geometric`."""
        low, high = self.low, self.high
        if fraction in (0, 1):
            return high if fraction else low
        is_geometric = low > 0 and (geometric or _GEOMETRIC_RATIO * low <= high)
        value = low ** (1 - fraction) * high**fraction if is_geometric else low + fraction * (high - low)
        decimals = 2 - math.floor(math.log10(min(abs(value), high - low) or 1))
        return min(max(round(value) if self.is_integer else round(value, decimals), low), high)


def _parse_value(value: Any) -> Any:
    if isinstance(value, str):
        value = validation.parse_setting(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    is_vector = isinstance(value, list | tuple)
    return tuple(validation.validate_array("theta", value).ravel().tolist()) if is_vector else value


def parse_axis(name: str, spec: Any) -> Axis:
    """Return the axis of `name` from `spec`, which is a value, a list of values, or a table with min and max."""
    if not isinstance(spec, dict):
        is_list = isinstance(spec, list | range | np.ndarray) or (isinstance(spec, tuple) and name != "theta")
        values = [_parse_value(value) for value in (spec if is_list else [spec])]
        allowed_types = (int, float, str, tuple) if name == "theta" else (int, float, str)
        if not (values and all(isinstance(value, allowed_types) for value in values)):
            raise InputError(f"{name} must be a value, a list or a range {{ min = ..., max = ... }}, got {spec!r:.60}")
        return list(dict.fromkeys(values))
    kind = f"key of the range of {name}:"
    ends = {validation.validate_choice(kind, key, ("min", "max")): _parse_value(value) for key, value in spec.items()}
    low = validation.validate_float(f"{name}.min", ends.get("min"))
    high = validation.validate_float(f"{name}.max", ends.get("max"), minimum=low)
    is_integer = all(isinstance(end, int) for end in ends.values())
    return Range(ends["min"], ends["max"], is_integer) if is_integer else Range(low, high, is_integer)


def list_values(axis: Axis, for_rate: bool = False) -> list[Any]:
    """Return the grid values of `axis`: for a range, its endpoints and midpoint, or all integers of a short range."""
    if not isinstance(axis, Range):
        return axis
    if axis.is_integer and axis.high - axis.low < _MAX_ENUMERATED_INTEGERS and not for_rate:
        return list(range(int(axis.low), int(axis.high) + 1))
    fractions = np.linspace(0, 1, _RATE_POINT_COUNT if for_rate else 3).tolist()
    return sorted({axis.interpolate_value(fraction, geometric=for_rate) for fraction in fractions})


def select_first_point(axes: Mapping[str, Axis]) -> Values:
    return {name: list_values(axis)[0] for name, axis in axes.items()}


def count_points(axes: Mapping[str, Axis]) -> int:
    return math.prod(len(list_values(axis)) for axis in axes.values())


def _validate_point_count(point_count: int) -> None:
    if point_count > MAX_POINTS:
        raise InputError(f"the grid has {point_count:,} points, which exceeds the limit of {MAX_POINTS:,}")


def build_grid(axes: Mapping[str, Axis]) -> list[Values]:
    _validate_point_count(count_points(axes))
    return [dict(zip(axes, row, strict=True)) for row in itertools.product(*map(list_values, axes.values()))]


@dataclass(frozen=True)
class Approach:
    """A setting's convergence to `limit`. The coordinate is the distance from a finite `limit`, or else the value."""

    limit: float
    side: int  # 1 if the values lie above the origin of that coordinate, and −1 if below

    @staticmethod
    def from_values(name: str, limit: float, values: Sequence[object]) -> Approach:
        for approach in (Approach(limit, side) for side in ((1,) if limit == math.inf else (1, -1))):
            if all(isinstance(value, int | float) and approach.to_coordinate(value) > 0 for value in values):
                return approach
        required = "positive numbers" if limit == math.inf else f"numbers on one side of its limit, {limit:g}"
        raise InputError(f"an exponent in {name} requires {required}, got {values}; use one [[claim.over]] for each")

    @property
    def direction_sign(self) -> int:
        """The sign of the change in the coordinate as the setting approaches `limit`."""
        return 1 if self.limit == math.inf else -1

    def to_coordinate(self, value: float) -> float:
        return value if self.limit == math.inf else self.side * (value - self.limit)


def _list_rate_values(name: str, axis: Axis, limit: float) -> list[Any]:
    """Return the sorted values of `axis` for a rate fit. A range is spaced geometrically in the coordinate."""
    if len(values := list_values(axis, for_rate=True)) == 1:
        return values
    approach = Approach.from_values(name, limit, values)
    if not isinstance(axis, Range) or limit in (0, math.inf):
        return sorted(values)
    nearest, farthest = sorted(approach.to_coordinate(end) for end in (axis.low, axis.high))
    distances = list_values(Range(nearest, farthest, is_integer=False), for_rate=True)
    inner_values = (float(f"{limit + approach.side * distance:.15g}") for distance in distances[1:-1])
    return sorted({axis.low, axis.high, *(round(value) if axis.is_integer else value for value in inner_values)})


def build_rate_slices(axes: Mapping[str, Axis], limits: Mapping[str, float]) -> dict[str, list[Values]]:
    """Return the points along each varying name in `axes`, with the other names fixed at their middle values."""
    rate_values = {name: _list_rate_values(name, axis, limits[name]) for name, axis in axes.items()}
    _validate_point_count(sum(map(len, rate_values.values())))
    middle = {name: values[len(values) // 2] for name, values in rate_values.items()}
    return {name: [middle | {name: x} for x in values] for name, values in rate_values.items() if len(values) > 1}
