"""The LLVM lowering of each elementwise primitive of the IR."""

import operator
from collections.abc import Callable

from samplecx.compiler.codegen import elementary
from samplecx.compiler.codegen.builder import FunctionBuilder
from samplecx.compiler.codegen.values import SimdValue, broadcast_operands

type LoweringRule = Callable[..., SimdValue]  # (code, *operands) -> result


def _create_call_lowering(emit: LoweringRule) -> LoweringRule:
    def emit_call(code: FunctionBuilder, *operands: SimdValue) -> SimdValue:
        return code.emit_call(emit.__name__, emit, *map(operands[0].wrap_llvm_value, broadcast_operands(*operands)))

    return emit_call


def _lower_comparison(compare: Callable[[SimdValue, SimdValue], SimdValue]) -> LoweringRule:
    """Return a lowering rule for `compare` that yields 0.0 or 1.0, which LLVM folds to a mask where possible."""
    return lambda code, a, b: compare(a, b).select_value(1.0, 0.0)


LOWERING_RULES: dict[str, LoweringRule] = {
    "add": lambda code, a, b: a + b,
    "subtract": lambda code, a, b: a - b,
    "multiply": lambda code, a, b: a * b,
    "divide": lambda code, a, b: a / b,
    "negative": lambda code, a: -a,
    "spread": lambda code, a: a,
    "square": lambda code, a: a * a,
    "absolute": lambda code, a: abs(a),
    "where": lambda code, condition, a, b: condition.is_not_equal(0.0).select_value(a, b),
    **dict.fromkeys(("less", "pivot"), _lower_comparison(operator.lt)),
    "less_equal": _lower_comparison(operator.le),
    "equal": _lower_comparison(SimdValue.is_equal),
    "not_equal": _lower_comparison(SimdValue.is_not_equal),
    "relu": lambda code, a, zero: (a < zero).select_value(zero, a),
    "maximum": lambda code, a, b: ((a > b) | a.is_nan()).select_value(a, b),
    "minimum": lambda code, a, b: ((a < b) | a.is_nan()).select_value(a, b),
    "sign": lambda code, a: (a > 0.0).select_value(1.0, (a < 0.0).select_value(-1.0, a)),
    "floor": lambda code, a: a.call_intrinsic("floor"),
    "rint": lambda code, a: a.call_intrinsic("rint"),
    "sqrt": lambda code, a: a.call_intrinsic("sqrt"),
    "remainder": elementary.emit_remainder,
    "exp": _create_call_lowering(elementary.emit_exp),
    "expm1": _create_call_lowering(elementary.emit_expm1),
    "log": _create_call_lowering(elementary.emit_log),
    "log1p": _create_call_lowering(elementary.emit_log1p),
    "tanh": _create_call_lowering(elementary.emit_tanh),
    "sin": _create_call_lowering(elementary.emit_sin),
    "cos": _create_call_lowering(elementary.emit_cos),
    **dict.fromkeys(("arctan2", "half_arctan2"), _create_call_lowering(elementary.emit_arctan2)),
    "power": _create_call_lowering(elementary.emit_power),
}
