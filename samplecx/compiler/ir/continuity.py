"""A conservative analysis of whether a graph's outputs are continuous."""

from collections.abc import Iterable

import numpy as np

from samplecx.compiler.ir.graph import Graph
from samplecx.compiler.ir.primitives import PRIMITIVES
from samplecx.compiler.ir.ranges import compute_ranges, contains_zero

_EVEN_FUNCTIONS = ("square", "absolute", "cos")


def may_be_discontinuous(graph: Graph, variables: Iterable[int], constants: np.ndarray) -> bool:
    """Return False if `graph` is provably continuous in `variables`. `constants` has one row per time step."""
    dependent = graph.find_descendants(variables)
    bounds = compute_ranges(graph, constants)

    def may_cross_zero(index: int) -> bool:
        return index in dependent and contains_zero(bounds[index])

    def is_discontinuous(index: int) -> bool:
        op, args, _, _ = graph.instructions[index]
        if op == "divide":  # v / abs(v) is a sign, and arctan(1 / x) is discontinuous too
            return may_cross_zero(args[1])
        if op == "power":
            return may_cross_zero(args[0]) and not bounds[args[1]][0] >= 0
        return (
            op in PRIMITIVES
            and PRIMITIVES[op].is_discontinuous
            and not _is_continuous_angle_wrap(graph, index, constants)
        )

    return any(map(is_discontinuous, dependent))


def _is_continuous_angle_wrap(graph: Graph, index: int, constants: np.ndarray) -> bool:
    """Return whether instruction `index` wraps an angle to [−c, c) and only even functions read the result."""
    steps, step = graph.instructions, graph.instructions[index]

    def find_users(operand: int) -> list[int]:
        return [i for i, other in enumerate(steps) if operand in other.args]

    def has_only_even_users(operand: int) -> bool:
        return operand not in graph.outputs and all(steps[i].op in _EVEN_FUNCTIONS for i in find_users(operand))

    def get_scalar_constant(operand: int) -> np.ndarray:
        is_constant = steps[operand].op == "constant" and steps[operand].size == 1
        return constants[:, steps[operand].detail] if is_constant else np.array([np.nan])

    if step.op == "arctan2":
        y, x = (steps[i] for i in step.args)
        return (y.op, x.op) == ("sin", "cos") and y.args == x.args and has_only_even_users(index)
    return (
        step.op == "remainder"
        and index not in graph.outputs
        and all(
            steps[i].op == "subtract"
            and bool((2 * get_scalar_constant(steps[i].args[1]) == get_scalar_constant(step.args[1])).all())
            and has_only_even_users(i)
            for i in find_users(index)
        )
    )
