"""The elementwise operations, each with its NumPy implementation and its reverse-mode rule."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samplecx.compiler.ir.graph import Node, apply_primitive


@dataclass(frozen=True)
class Primitive:
    evaluate: Callable[..., np.ndarray]
    vjp: Callable[..., tuple[Node | None, ...]] | None = None  # (cotangent, result, *operands) -> one per operand
    cost: float = 1
    degree: Callable[..., float] | None = None  # of the result as a polynomial, from the operands' degrees
    is_discontinuous: bool = False
    is_singular: bool = False  # the result or its slope can be non-finite at finite operands


def _define_comparison(compare: Callable[..., np.ndarray], is_discontinuous: bool = True) -> Primitive:
    return Primitive(lambda a, b: compare(a, b).astype(float), is_discontinuous=is_discontinuous)


def _apply_where_primitive(condition: Node, if_true: Node | float, if_false: Node | float) -> Node:
    return apply_primitive("where", condition, if_true, if_false)


def _compute_extremum_vjp(g: Node, larger: Node, smaller: Node) -> tuple[Node, Node]:
    """Return the cotangents of `larger` and `smaller`. A tie splits `g` equally, as a central difference does."""
    tied = _apply_where_primitive(apply_primitive("equal", larger, smaller), g * 0.5, 0.0)
    return _apply_where_primitive(apply_primitive("less", smaller, larger), g, tied), _apply_where_primitive(
        apply_primitive("less", larger, smaller), g, tied
    )


def _compute_arctan2_vjp(g: Node, result: Node, y: Node, x: Node) -> tuple[Node, Node]:
    radius = x * x + y * y
    scaled = _apply_where_primitive(radius, g / radius, 0.0)
    return scaled * x, -(scaled * y)


def _compute_power_vjp(g: Node, result: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    """Return the `base` and `exponent` cotangents. At `base` 0 and `exponent` < 1 the derivative is 0, like sqrt."""
    is_regular = _apply_where_primitive(base, exponent, apply_primitive("less_equal", 1.0, exponent))
    slope = _apply_where_primitive(is_regular, exponent * apply_primitive("power", base, exponent - 1.0), 0.0)
    return g * slope, _apply_where_primitive(base, g * result * apply_primitive("log", base), 0.0)


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(np.add, lambda g, y, a, b: (g, g), 0.5, max),
    "subtract": Primitive(np.subtract, lambda g, y, a, b: (g, -g), 0.5, max),
    "multiply": Primitive(np.multiply, lambda g, y, a, b: (g * b, g * a), 1, operator.add),
    "negative": Primitive(np.negative, lambda g, y, a: (-g,), 0, lambda a: a),
    "spread": Primitive(np.positive, lambda g, y, a: (g,), 0, lambda a: a),  # broadcasts a scalar
    "square": Primitive(np.square, lambda g, y, a: (g * 2.0 * a,), 1, lambda a: 2 * a),
    "divide": Primitive(
        np.divide, lambda g, y, a, b: (g / b, -(g / b * y)), 8, lambda a, b: np.inf if b else a, is_singular=True
    ),
    "where": Primitive(
        np.where,
        lambda g, y, condition, a, b: (
            None,
            _apply_where_primitive(condition, g, 0.0),
            _apply_where_primitive(condition, 0.0, g),
        ),
        degree=lambda condition, a, b: np.inf if condition else max(a, b),
    ),
    "less": _define_comparison(np.less),
    "less_equal": _define_comparison(np.less_equal),
    "equal": _define_comparison(np.equal),
    "not_equal": _define_comparison(np.not_equal),
    "pivot": _define_comparison(np.less, is_discontinuous=False),  # selects between two formulas for one result
    # Its zero is a run-time operand: against a literal, LLVM emits two instructions instead of one maximum.
    "relu": Primitive(
        np.maximum, lambda g, y, a, zero: (_apply_where_primitive(apply_primitive("less_equal", y, zero), 0.0, g), None)
    ),
    "maximum": Primitive(np.maximum, lambda g, y, a, b: _compute_extremum_vjp(g, a, b), 3),
    "minimum": Primitive(np.minimum, lambda g, y, a, b: _compute_extremum_vjp(g, b, a), 3),
    "absolute": Primitive(np.absolute, lambda g, y, a: (g * apply_primitive("sign", a),)),
    "sign": Primitive(np.sign, cost=3, is_discontinuous=True),
    "floor": Primitive(np.floor, is_discontinuous=True),
    "rint": Primitive(np.rint, is_discontinuous=True),
    "remainder": Primitive(np.remainder, lambda g, y, a, b: (g, g * ((y - a) / b)), 14, is_discontinuous=True),
    # The slope at 0 is taken as 0, which gives a norm its subgradient there.
    "sqrt": Primitive(np.sqrt, lambda g, y, a: (_apply_where_primitive(y, g * 0.5 / y, 0.0),), 16, is_singular=True),
    "exp": Primitive(np.exp, lambda g, y, a: (g * y,), 25, is_singular=True),
    "expm1": Primitive(np.expm1, lambda g, y, a: (g * apply_primitive("exp", a),), 50, is_singular=True),
    "log": Primitive(np.log, lambda g, y, a: (g / a,), 35, is_singular=True),
    "log1p": Primitive(np.log1p, lambda g, y, a: (g / (a + 1.0),), 50, is_singular=True),
    "tanh": Primitive(np.tanh, lambda g, y, a: (g - g * y * y,), 30),
    "sin": Primitive(np.sin, lambda g, y, a: (g * apply_primitive("cos", a),), 20),
    "cos": Primitive(np.cos, lambda g, y, a: (-(g * apply_primitive("sin", a)),), 20),
    "arctan2": Primitive(np.arctan2, _compute_arctan2_vjp, 45, is_discontinuous=True),
    "half_arctan2": Primitive(np.arctan2, _compute_arctan2_vjp, 45),  # its operands avoid the branch cut
    "power": Primitive(np.power, _compute_power_vjp, 70, is_singular=True),
}
