"""Elementary functions on SIMD vectors, accurate to a few units in the last place.

Each reduces its argument to a short interval and evaluates a Taylor series that has been
economised there, in exact arithmetic, to the length that float64 precision requires.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

from samplecx.compiler.codegen.builder import FunctionBuilder
from samplecx.compiler.codegen.values import SimdValue

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068001")
_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_MAX_REDUCED_ANGLE = 1e9

_SERIES: dict[str, tuple[Callable[[int], Fraction], str, str, int]] = {  # coefficient, interval, term count
    "expm1": (lambda k: Fraction(1, math.factorial(k + 2)), "-0.35", "0.35", 11),
    "atanh": (lambda k: Fraction(2, 2 * k + 3), "0", "0.0295", 7),
    "sin": (lambda k: Fraction((-1) ** (k + 1), math.factorial(2 * k + 3)), "0", "2.47", 8),
    "atan": (lambda k: Fraction((-1) ** (k + 1), 2 * k + 3), "0", "0.1716", 11),
}


@cache
def _compute_coefficients(name: str) -> list[float]:
    """Return the economised series of `name`. Each leading term is removed by subtracting a Chebyshev polynomial."""
    coefficient, low, high, term_count = _SERIES[name]
    series = [coefficient(k) for k in range(2 * term_count + 2)]
    slope = 2 / (Fraction(high) - Fraction(low))
    shift = -1 - slope * Fraction(low)
    chebyshev, zero = [[Fraction(1)], [shift, slope]], Fraction(0)
    while len(chebyshev) < len(series):
        older, last = chebyshev[-2:]
        terms = zip([*last, zero], [zero, *last], [*older, zero, zero], strict=True)
        chebyshev.append([2 * (shift * same + slope * lower) - old for same, lower, old in terms])
    while len(series) > term_count:
        top = chebyshev[len(series) - 1]
        series = [c - t * series[-1] / top[-1] for c, t in zip(series[:-1], top, strict=False)]
    return [float(c) for c in series]


def _emit_series(name: str, x: SimdValue) -> SimdValue:
    *rest, top = _compute_coefficients(name)
    total = x.create_constant(top)
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total


def _subtract_multiple(x: SimdValue, multiple: SimdValue, period: Fraction, parts: int) -> SimdValue:
    """Emit `x - multiple * period`, with `period` represented as a sum of `parts` float64 terms."""
    for _ in range(parts):
        x = multiple.call_intrinsic("fma", -float(period), x)
        period -= Fraction(float(period))
    return x


def _emit_clamp(x: SimdValue, low: float, high: float) -> SimdValue:
    raised = (x < low).select_value(low, x)
    return (raised > high).select_value(high, raised)


def _split_exponential(x: SimdValue) -> tuple[SimdValue, SimdValue]:
    """Emit the range reduction of `x`, and return (k, p) such that exp(`x`) = 2^k (1 + p)."""
    k = x * (1 / math.log(2)) + _ROUNDING_OFFSET - _ROUNDING_OFFSET
    r = _subtract_multiple(x, k, _LN2, 2)
    return k, r + r * r * _emit_series("expm1", r)


def _emit_power_of_two(k: SimdValue) -> SimdValue:
    return ((k + (_ROUNDING_OFFSET + 1023)).to_bits() << 52).from_bits()


def _emit_bounded_expm1(x: SimdValue) -> SimdValue:
    k, p = _split_exponential(x)
    scale = _emit_power_of_two(k)
    return p * scale + (scale - 1.0)


def emit_exp(code: FunctionBuilder, x: SimdValue) -> SimdValue:
    k, p = _split_exponential(_emit_clamp(x, -750.0, 710.0))
    half = (k * 0.5).call_intrinsic("floor")  # two factors reach subnormal results and infinity
    return (p + 1.0) * _emit_power_of_two(half) * _emit_power_of_two(k - half)


def emit_expm1(code: FunctionBuilder, x: SimdValue) -> SimdValue:
    return (x > 40.0).select_value(emit_exp(code, x), _emit_bounded_expm1(_emit_clamp(x, -40.0, 40.0)))


def emit_tanh(code: FunctionBuilder, x: SimdValue) -> SimdValue:
    doubled = abs(x) * 2.0
    expm1 = _emit_bounded_expm1((doubled > 40.0).select_value(40.0, doubled))
    return (expm1 / (expm1 + 2.0)).call_intrinsic("copysign", x)


def emit_log(code: FunctionBuilder, x: SimdValue) -> SimdValue:
    subnormal = x < 2.0**-1022
    shifted = subnormal.select_value(x * 2.0**54, x).to_bits() + ((1023 << 52) - _ROOT_HALF_BITS)
    exponent = ((shifted >> 52) | (0x433 << 52)).from_bits() - (2.0**52 + 1023) - subnormal.select_value(54.0, 0.0)
    excess = ((shifted & (2**52 - 1)) + _ROOT_HALF_BITS).from_bits() - 1.0
    s = excess / (excess + 2.0)
    fraction = excess - s * (excess - s * s * _emit_series("atanh", s * s))
    result = (x < math.inf).select_value(exponent * float(_LN2) + fraction, x)
    return (x > 0.0).select_value(result, x.is_equal(0.0).select_value(-math.inf, math.nan))


def emit_log1p(code: FunctionBuilder, x: SimdValue) -> SimdValue:
    shifted = x + 1.0
    correction = ((shifted > 0.0) & (shifted < math.inf)).select_value((x - (shifted - 1.0)) / shifted, 0.0)
    return emit_log(code, shifted) + correction


def _emit_shifted_sine(code: FunctionBuilder, x: SimdValue, name: str, half_turns: float) -> SimdValue:
    rounded = x * (1 / math.pi) + half_turns + _ROUNDING_OFFSET
    r = _subtract_multiple(x, rounded - _ROUNDING_OFFSET - half_turns, _PI, 3)
    result = code.allocate_stack(uniform=not x.vector_width)
    result[0] = ((r + r * (r * r) * _emit_series("sin", r * r)).to_bits() ^ (rounded.to_bits() << 63)).from_bits()
    is_large = abs(x) > _MAX_REDUCED_ANGLE
    with code.emit_if_block(is_large.is_any_lane_set(), likely=False):
        result[0] = is_large.select_value(
            code.emit_call(f"large_{name}", lambda _, y: y.call_intrinsic(name), x, inline=False), result[0]
        )
    return result[0]


def emit_sin(code: FunctionBuilder, x: SimdValue) -> SimdValue:
    return _emit_shifted_sine(code, x, "sin", 0.0)


def emit_cos(code: FunctionBuilder, x: SimdValue) -> SimdValue:
    return _emit_shifted_sine(code, x, "cos", 0.5)


def emit_arctan2(code: FunctionBuilder, y: SimdValue, x: SimdValue) -> SimdValue:
    is_steep = abs(y) > abs(x)
    small, large = is_steep.select_value(abs(x), abs(y)), is_steep.select_value(abs(y), abs(x))
    ratio = small.is_equal(large).select_value(small.is_equal(0.0).select_value(0.0, 1.0), small / large)
    is_rotated = ratio > math.tan(math.pi / 8)
    r = is_rotated.select_value((ratio - 1.0) / (ratio + 1.0), ratio)
    angle = is_rotated.select_value(math.pi / 4, 0.0) + (r + r * (r * r) * _emit_series("atan", r * r))
    angle = is_steep.select_value(math.pi / 2 - angle, angle)
    return (x.to_bits() < 0).select_value(math.pi - angle, angle).call_intrinsic("copysign", y)


def emit_power(code: FunctionBuilder, base: SimdValue, exponent: SimdValue) -> SimdValue:
    """Emit `base ** exponent`, with a relative error of about 1e-16 times the result's logarithm."""
    magnitude = emit_exp(code, exponent * emit_log(code, abs(base)))
    is_integer = exponent.call_intrinsic("floor").is_equal(exponent)
    is_odd = (exponent * 0.5).call_intrinsic("floor").is_not_equal(exponent * 0.5)
    signed = (base < 0.0).select_value(
        is_integer.select_value(is_odd.select_value(-magnitude, magnitude), math.nan), magnitude
    )
    return (exponent.is_equal(0.0) | base.is_equal(1.0)).select_value(1.0, signed)


def emit_remainder(code: FunctionBuilder, x: SimdValue, y: SimdValue) -> SimdValue:
    """Emit `x % y` with Python's sign convention. It is exact if the quotient is below 2^53."""
    rest = (-(x / y).call_intrinsic("floor")).call_intrinsic("fma", y, x)
    return (rest * y.create_constant(1.0).call_intrinsic("copysign", y) < 0.0).select_value(rest + y, rest)
