"""Evaluation of formulas on intervals, in high precision for constants and in float64 for columns of samples."""

import itertools
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import sympy

from samplecx.claims.formulas import parser
from samplecx.claims.formulas.parser import Condition, Formula, Number, is_equal_within_rounding, mp
from samplecx.claims.quantities.context import Column
from samplecx.errors import InputError

_REAL_LINE = (-mp.inf, mp.inf)
_UFUNCS = {sympy.Add: np.add, sympy.Mul: np.multiply, sympy.Pow: np.power, sympy.Min: np.minimum, sympy.Max: np.maximum}
_UFUNCS |= {sympy.exp: np.exp, sympy.log: np.log, sympy.Abs: np.abs, sympy.sin: np.sin, sympy.cos: np.cos}
_UFUNCS |= {sympy.ceiling: np.ceil, sympy.floor: np.floor}


class Enclosure(NamedTuple):
    value: Number  # the point estimate
    low: Number
    high: Number

    @staticmethod
    def from_exact(value: Number) -> Enclosure:
        return Enclosure(value, value, value)

    @property
    def is_exact(self) -> bool:
        return self.low == self.high


def compute_enclosure(formula: Formula, variables: Mapping[str, Enclosure]) -> Enclosure:
    value = formula.compute_value({name: enclosure.value for name, enclosure in variables.items()})
    if all(enclosure.is_exact for enclosure in variables.values()):
        return Enclosure.from_exact(value)
    return Enclosure(value, *_compute_range(formula.expression, variables))


def _compute_range(expression: sympy.Expr, variables: Mapping[str, Enclosure]) -> tuple[Number, Number]:
    """Bound `expression` by its values at the corners of `variables` and at 0, between which it is monotone."""
    if all(variables[name].is_exact for name in Formula(expression).variables & variables.keys()):
        value = Formula(expression).compute_value({name: enclosure.value for name, enclosure in variables.items()})
        return value, value
    if expression.is_Symbol:
        return mp.mpf(variables[expression.name].low), mp.mpf(variables[expression.name].high)
    ranges = [_compute_range(arg, variables) for arg in expression.args]
    if expression.func in (sympy.sin, sympy.cos):
        return mp.mpf(-1), mp.mpf(1)
    if expression.func is sympy.Pow:
        (base_low, base_high), (exponent_low, exponent_high) = ranges
        if base_low < 0 and (exponent_low != exponent_high or exponent_low < 0 <= base_high):
            return _REAL_LINE
    corners = itertools.product(*({low, high, mp.zero} if low < 0 < high else {low, high} for low, high in ranges))
    try:
        values = [_evaluate_corner(expression.func, corner) for corner in corners]
    except parser.UndefinedValueError, ValueError, OverflowError:  # mpmath raises the last two
        return _REAL_LINE
    return (min(values), max(values)) if all(isinstance(x, mp.mpf) and not mp.isnan(x) for x in values) else _REAL_LINE


def _evaluate_corner(function: type, corner: tuple[Number, ...]) -> Number:
    """Return `function` at the arguments `corner`, or its limit where an argument is 0 or infinite."""
    if function is sympy.Mul and 0 in corner:
        return mp.zero
    if function is sympy.exp:
        return _evaluate_corner(sympy.Pow, (+mp.e, *corner))
    if function is sympy.Pow and (not corner[0] or any(map(mp.isinf, corner))):
        base, exponent = corner
        if base == 1 or not exponent:
            return mp.one
        return mp.nan if base < 0 else mp.inf if (abs(base) > 1) == (exponent > 0) else mp.zero
    return parser.EVALUATORS[function](*corner)


def evaluate_condition(condition: Condition, get_enclosure: Callable[[Formula], Enclosure]) -> bool | None:
    """Return whether `condition` holds on the intervals from `get_enclosure`, or None if they do not determine it."""
    is_decided = True
    for left, relation, right in condition.comparisons:
        a, b = get_enclosure(left), get_enclosure(right)
        outcomes = {
            relation(x, x if is_equal_within_rounding(x, y) else y) for x in (a.low, a.high) for y in (b.low, b.high)
        }
        may_be_equal = not (a.is_exact and b.is_exact) and a.low <= b.high and b.low <= a.high
        if len(outcomes) > 1 or (may_be_equal and relation in (operator.eq, operator.ne)):
            is_decided = False
        elif outcomes == {False}:
            return False
    return True if is_decided else None


def evaluate_on_columns(expression: sympy.Expr, get_column: Callable[[str], Column]) -> Column:
    """Evaluate `expression` for each sample in float64, with interval arithmetic where a column is not exact."""
    if expression.is_Symbol:
        return get_column(expression.name)
    if not expression.free_symbols:
        return Column.from_exact(np.array(float(Formula(expression).compute_value({}))))
    if expression.func not in _UFUNCS:
        raise InputError(f"the function {expression.func} cannot be used in `of`")
    apply_ufunc = partial(_apply_interval_ufunc, _UFUNCS[expression.func])
    args = [evaluate_on_columns(arg, get_column) for arg in expression.args]
    return apply_ufunc(*args) if len(args) == 1 else reduce(apply_ufunc, args)


def _apply_interval_ufunc(function: np.ufunc, *args: Column) -> Column:
    """Return `function` of `args`, with bounds from its values at 0 and at the corners inside its domain."""
    value = function(*(arg.value for arg in args))
    if all(arg.low is arg.high for arg in args):
        return Column.from_exact(value)
    if function in (np.sin, np.cos):
        width = args[0].high - args[0].low
        return Column(value, np.fmax(value - width, -1), np.fmin(value + width, 1))
    endpoints = ([x.value] if x.low is x.high else [x.low, np.clip(0.0, x.low, x.high), x.high] for x in args)
    corners = [function(*corner) for corner in itertools.product(*endpoints)]
    low, high = reduce(np.fmin, corners), reduce(np.fmax, corners)
    if function is np.power:
        base, exponent = args
        low = np.where((base.low < 0) & (base.high >= 0) & (exponent.low < 0), -np.inf, low)
    return Column(value, low, high)
