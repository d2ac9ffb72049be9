"""Bounds on the values of a graph's instructions, for any inputs, by interval arithmetic."""

import math
from collections.abc import Callable

import numpy as np

from samplecx.compiler.ir.graph import Graph, Instruction

type Range = tuple[float, float]
_UNBOUNDED: Range = (-math.inf, math.inf)


def contains_zero(x: Range) -> bool:
    return not (x[0] > 0 or x[1] < 0)


def _compute_hull(*intervals: Range) -> Range:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _multiply_ranges(a: Range, b: Range) -> Range:
    products = [x * y if x and y else 0.0 for x in a for y in b]
    return min(products), max(products)


def _compute_magnitude_range(x: Range) -> Range:
    return 0.0 if contains_zero(x) else min(map(abs, x)), max(map(abs, x))


_RULES: dict[str, Callable[..., Range]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": _multiply_ranges,
    "divide": lambda a, b: _UNBOUNDED if contains_zero(b) else _multiply_ranges(a, (1 / b[1], 1 / b[0])),
    "negative": lambda x: (-x[1], -x[0]),
    "absolute": _compute_magnitude_range,
    "square": lambda x: _multiply_ranges(_compute_magnitude_range(x), _compute_magnitude_range(x)),
    "sqrt": lambda x: (math.sqrt(max(x[0], 0)), math.sqrt(max(x[1], 0))),
    "exp": lambda x: (1e-100, math.inf),  # all that matters is that it is positive
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "where": lambda condition, a, b: _compute_hull(a, b),
    **dict.fromkeys(("sin", "cos", "tanh"), lambda x: (-1.0, 1.0)),
}


def compute_ranges(graph: Graph, constants: np.ndarray) -> list[Range]:
    """Return bounds on the elements of each instruction of `graph`. `constants` has one row per time step."""
    ranges: list[Range] = []
    for step in graph.instructions:
        ranges.append(_compute_range(step, [ranges[i] for i in step.args], graph, constants))
    return ranges


def _compute_range(step: Instruction, args: list[Range], graph: Graph, constants: np.ndarray) -> Range:
    match step.op:
        case "literal":
            return step.detail, step.detail
        case "constant" if step.size:
            values = constants[:, step.detail : step.detail + step.size]
            return float(values.min()), float(values.max())
        case "sum":
            return _multiply_ranges(args[0], (graph.instructions[step.args[0]].size,) * 2)
        case "route" if args:
            indices = sorted(index for piece in step.detail for index in piece.destination)
            return _compute_hull(*args) if indices == list(range(step.size)) else _UNBOUNDED
    return _RULES[step.op](*args) if step.op in _RULES else _UNBOUNDED
