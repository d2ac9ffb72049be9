"""Parsing of formulas into SymPy, through an allow-list of Python syntax, and their evaluation without overflow."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, reduce
from typing import Any

import mpmath
import sympy

from samplecx import validation
from samplecx.errors import InputError
from samplecx.stats.distributions import ChiSquareError, compute_exact_sample_size

type Number = Any  # an `mp.mpf`, or a Python number that converts to one
type Relation = Callable[[Number, Number], bool]

MATH_CONSTANTS = ("e", "pi")  # unless a claim assigns its own values to these names
LAMBDA = "lambda_"  # replaces the variable `lambda`, which is a Python keyword
mp = mpmath.mp.clone()
mp.dps = 50

_MAX_LENGTH = 2000
_MAX_DEPTH = 100
_MAX_EXPONENT = 1_000_000  # decimal
_ROUNDING_TOLERANCE = mp.mpf(10) ** -40
_SPELLINGS = {"ε": "eps", "δ": "delta", "σ": "sigma", "β": "beta", "γ": "gamma", "λ": "lambda", "π": "pi"}
_SPELLINGS |= {"^": "**", "≤": "<=", "≥": ">=", "−": "-", "–": "-", "·": "*", "×": "*"}
_RELATIONS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_RELATIONS |= {ast.Eq: operator.eq, ast.NotEq: operator.ne}

_FUNCTIONS = {"log": sympy.log, "ln": sympy.log, "exp": sympy.exp, "abs": sympy.Abs, "sin": sympy.sin, "cos": sympy.cos}
_FUNCTIONS |= {"ceil": sympy.ceiling, "floor": sympy.floor, "min": sympy.Min, "max": sympy.Max}
_FUNCTIONS |= {name: sympy.Function(name) for name in ("z", "chi2_n")}
# The builders create unevaluated expressions, so nothing is simplified or expanded during parsing.
_BUILDERS: dict[Any, Callable[..., sympy.Expr]] = {
    key: partial(function, evaluate=False)
    for key, function in (_FUNCTIONS | {ast.Add: sympy.Add, ast.Mult: sympy.Mul, ast.Pow: sympy.Pow}).items()
}
_BUILDERS |= {
    ast.USub: partial(_BUILDERS[ast.Mult], -1),
    ast.UAdd: lambda x: x,
    ast.Sub: lambda a, b: _BUILDERS[ast.Add](a, _BUILDERS[ast.USub](b)),
    ast.Div: lambda a, b: _BUILDERS[ast.Mult](a, _BUILDERS[ast.Pow](b, -1)),
    "log2": lambda x: _BUILDERS[ast.Div](_BUILDERS["log"](x), _BUILDERS["log"](2)),
    "log10": lambda x: _BUILDERS[ast.Div](_BUILDERS["log"](x), _BUILDERS["log"](10)),
    "sqrt": lambda x: _BUILDERS[ast.Pow](x, sympy.S.Half),
}


class UndefinedValueError(InputError):
    """Raised when a formula has no real value at the given values of its variables."""


@dataclass(frozen=True)
class Formula:
    expression: sympy.Expr  # unevaluated
    text: str = ""

    @staticmethod
    def from_text(text: str) -> Formula:
        parser = FormulaParser(text)
        return Formula(parser.build_expression(parser.tree), parser.text)

    @cached_property
    def variables(self) -> set[str]:
        return {symbol.name for symbol in self.expression.free_symbols}

    def compute_value(self, values: Mapping[str, Number]) -> Number:
        """Evaluate the formula at `values` to 50 digits. Each float is converted through its decimal repr."""
        return _evaluate_expression(self.expression, values)

    def remove_logarithms(self, is_power: Callable[[Formula], bool] = lambda logarithm: False) -> Formula:
        """Return the formula without rounding, and with 1 for each logarithm or quantile where `is_power` is false."""
        return Formula(_remove_logarithms(self.expression, is_power))


@dataclass(frozen=True)
class Condition:
    """A conjunction of comparisons, such as `0 < delta <= 1/2 and T >= 3`."""

    text: str
    comparisons: tuple[tuple[Formula, Relation, Formula], ...]

    @staticmethod
    def from_text(text: str) -> Condition:
        parser = FormulaParser(text)
        tree, comparisons = parser.tree, []
        for part in tree.values if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And) else [tree]:
            if isinstance(part, ast.Name):  # a flag, such as `smooth`
                part = ast.Compare(part, [ast.Eq()], [ast.Constant(1)])
            if not isinstance(part, ast.Compare) or any(type(op) not in _RELATIONS for op in part.ops):
                raise parser.create_error("a hypothesis must be a comparison, such as delta <= 1/2")
            sides = [Formula(parser.build_expression(side)) for side in (part.left, *part.comparators)]
            comparisons += [(sides[i], _RELATIONS[type(op)], sides[i + 1]) for i, op in enumerate(part.ops)]
        return Condition(parser.text, tuple(comparisons))

    @property
    def variables(self) -> set[str]:
        return {name for left, _, right in self.comparisons for name in left.variables | right.variables}


class FormulaParser:
    """The Python `source` and the syntax `tree` of the formula `text`, and their conversion to SymPy."""

    def __init__(self, text: str) -> None:
        if len(text) > _MAX_LENGTH:
            raise InputError(f"a formula must have {_MAX_LENGTH} characters at most, got {len(text)}")
        self.text = " ".join(text.split())
        self.source = re.sub(r"\blambda\b", LAMBDA, self.text.translate(str.maketrans(_SPELLINGS)))
        if "#" in self.source:
            raise self.create_error("the comment character # is not allowed")
        try:
            self.tree = ast.parse(self.source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self.create_error(getattr(error, "msg", "the expression is nested too deeply")) from None

    def create_error(self, reason: object) -> InputError:
        excerpt = self.text if len(self.text) <= 80 else self.text[:77] + "..."
        return InputError(f"malformed formula {excerpt!r}: {reason}")

    def get_source(self, node: ast.expr) -> str:
        return ast.get_source_segment(self.source, node) or ""

    def build_expression(self, node: ast.expr, depth: int = 0) -> sympy.Expr:
        if depth > _MAX_DEPTH:
            raise self.create_error(f"the expression is nested more than {_MAX_DEPTH} levels deep")
        key: object
        match node:
            case ast.Constant(value=value) if type(value) is int:
                return sympy.Integer(value)
            case ast.Constant(value=float()):  # from the source, since Python has already rounded 1e400 to infinity
                digits = self.get_source(node).replace("_", "").lower()
                if abs(int(digits.partition("e")[2] or 0)) > _MAX_EXPONENT:
                    raise self.create_error(f"numbers are limited to 1e±{_MAX_EXPONENT}")
                return sympy.Float(mp.mpf(digits), mp.dps)
            case ast.Name(id=name):
                return sympy.Symbol("lambda" if name == LAMBDA else name)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _BUILDERS:
                key, args = type(op), [operand]
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _BUILDERS:
                key, args = type(op), [left, right]
            case ast.Call(func=ast.Name(id=key), args=args, keywords=[]):
                if key not in _BUILDERS:
                    names = [name for name in _BUILDERS if isinstance(name, str)]
                    raise self.create_error(validation.build_name_error("function", key, names))
                if (len(args) < 2) if key in ("min", "max") else (len(args) != (2 if key == "chi2_n" else 1)):
                    raise self.create_error(f"function {key} cannot take {len(args)} arguments")
            case _:
                hint = "use numbers, names, + - * / ^ and functions such as log"
                raise self.create_error(f"{self.get_source(node)[:40]!r} is not allowed; {hint}")
        expression = _BUILDERS[key](*(self.build_expression(arg, depth + 1) for arg in args))
        if isinstance(expression, sympy.Pow | sympy.exp) and not expression.free_symbols:
            try:
                _evaluate_expression(expression, {})
            except UndefinedValueError as error:
                raise self.create_error(error) from None
        return expression


def _remove_logarithms(expression: sympy.Expr, is_power: Callable[[Formula], bool]) -> sympy.Expr:
    if not expression.args or not expression.free_symbols or expression.func is sympy.exp:
        return expression
    if expression.func in (sympy.log, _FUNCTIONS["z"]):
        return expression if is_power(Formula(expression)) else sympy.S.One
    args = [_remove_logarithms(arg, is_power) for arg in expression.args]
    if expression.func is sympy.Pow:  # a logarithm in an exponent is a power
        args[1] = expression.args[1]
    return args[0] if expression.func in (sympy.ceiling, sympy.floor) else expression.func(*args, evaluate=False)


def is_equal_within_rounding(a: Number, b: Number) -> bool:
    return mp.isfinite(a + b) and mp.almosteq(a, b, _ROUNDING_TOLERANCE, 0)


def round_if_near_integer(x: Number) -> Number:
    """Return the nearest integer if `x` differs from it by rounding error only, so that ceil(1 / 0.1^2) is 100."""
    return mp.nint(x) if is_equal_within_rounding(x, mp.nint(x)) else x


def _compute_power(base: Number, exponent: Number) -> Number:
    if base == 0 and exponent < 0:
        raise UndefinedValueError(f"the formula divides by zero: base 0 has exponent {mp.nstr(exponent)}")
    if base and abs(exponent * mp.log10(abs(base))) > _MAX_EXPONENT:
        raise UndefinedValueError(f"the power {mp.nstr(base)}^{mp.nstr(exponent)} is outside 1e±{_MAX_EXPONENT}")
    return mp.power(base, round_if_near_integer(exponent))


def _validate_angle(angle: Number) -> Number:
    if not abs(angle) < 1e30:
        raise UndefinedValueError(f"sin and cos require an angle below 1e30 in magnitude, got {mp.nstr(angle)}")
    return angle


@lru_cache(maxsize=1024)
def _compute_normal_quantile(p: Number) -> Number:
    """Return the value that a standard normal variable exceeds with probability `p`."""
    if not 1e-30 < p < 1 - mp.mpf(1e-30):
        raise UndefinedValueError(f"z requires a probability between 1e-30 and 1 - 1e-30, got {mp.nstr(p)}")
    return mp.sqrt(2) * mp.erfinv(1 - 2 * p)


def _compute_chi_square_n(eps: Number, delta: Number) -> Number:
    """Return the smallest n with Pr[|χ²ₙ/n − 1| ≥ `eps`] ≤ `delta`."""
    is_in_domain = 1e-100 < eps < 1e100 and 0 < delta < 1
    if not is_in_domain or (n := compute_exact_sample_size(ChiSquareError(1.0), float(eps), float(delta))) is None:
        arguments = f"eps={mp.nstr(eps)}, delta={mp.nstr(delta)}"
        raise UndefinedValueError(f"chi2_n requires eps > 0 and 0 < delta < 1, got {arguments}")
    return mp.mpf(n)


EVALUATORS: dict[type, Callable[..., Number]] = {
    sympy.Add: lambda *terms: mp.fsum(terms),
    sympy.Mul: lambda *factors: reduce(operator.mul, factors),
    sympy.Pow: _compute_power,
    sympy.exp: lambda x: _compute_power(mp.e, x) if x > -_MAX_EXPONENT else mp.zero,
    sympy.log: mp.log,
    sympy.Abs: abs,
    sympy.ceiling: lambda x: mp.ceil(round_if_near_integer(x)),
    sympy.floor: lambda x: mp.floor(round_if_near_integer(x)),
    sympy.Min: lambda *x: min(x),
    sympy.Max: lambda *x: max(x),
    sympy.sin: lambda x: mp.sin(_validate_angle(x)),
    sympy.cos: lambda x: mp.cos(_validate_angle(x)),
    _FUNCTIONS["z"]: _compute_normal_quantile,
    _FUNCTIONS["chi2_n"]: _compute_chi_square_n,
}


def _evaluate_expression(expression: sympy.Expr, values: Mapping[str, Number]) -> Number:
    if expression.is_Symbol:
        if expression.name not in values and expression.name not in MATH_CONSTANTS:
            raise validation.build_name_error("variable", expression.name, values)
        value = values[expression.name] if expression.name in values else getattr(mp, expression.name)
        return mp.mpf(repr(float(value)) if isinstance(value, float) else value)
    if expression.is_Number:
        return mp.mpf(expression.p) / expression.q if expression.is_Rational else mp.mpf(expression._mpf_)
    args = [_evaluate_expression(arg, values) for arg in expression.args]
    if not isinstance(result := EVALUATORS[expression.func](*args), mp.mpf) or not mp.isfinite(result):
        call = f"{expression.func.__name__.lower()}({', '.join(map(mp.nstr, args))})"
        variables = ", ".join(sorted(Formula(expression).variables)) or "constants"
        raise UndefinedValueError(f"{call}, computed from {variables}, is not a real number")
    return result
