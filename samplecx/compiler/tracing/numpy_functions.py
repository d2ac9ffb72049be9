"""NumPy's elementwise, rearranging and reducing functions, implemented for tracers."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from samplecx.compiler.ir import graph
from samplecx.compiler.tracing.context import ACTIVE_CONTEXT, abort_trace
from samplecx.compiler.tracing.dispatch import HANDLERS, VIEW_HANDLERS, Function, dispatch_call
from samplecx.compiler.tracing.tracer import (
    BOOL,
    FLOAT,
    Tracer,
    cast_tracer,
    convert_to_float_tracer,
    convert_to_tracer,
)

_MAX_EXPANDED_EXPONENT = 16


def apply_elementwise_op(op: str, *operands: object, dtype: np.dtype = FLOAT) -> Tracer:
    tracers = [convert_to_tracer(x) for x in operands]
    shapes = {x.shape for x in tracers}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    size = math.prod(shape)
    if size == 0:
        return Tracer(np.zeros(shape, np.int64), ACTIVE_CONTEXT.get(), dtype)
    broadcast = [x if x.size in (1, size) else x.with_refs(np.broadcast_to(x.refs, shape)) for x in tracers]
    return Tracer.from_node(graph.apply_primitive(op, *(x.to_node() for x in broadcast)), shape, dtype)


def apply_relu(x: Any) -> Any:
    """Return max(x, 0) for a tracer or an array `x`. The traced derivative at 0 is 0."""
    return apply_elementwise_op("relu", x, 0.0) if isinstance(x, Tracer) else np.maximum(x, 0.0)


def wrap_float_handler(handler: Function) -> Function:
    """Return a handler that converts its arguments to float tracers and passes them to `handler`."""
    return lambda *args, **kw: handler(
        *map(convert_to_float_tracer, args), **{k: convert_to_float_tracer(x) for k, x in kw.items()}
    )


def _apply_logical_op(op: str, a: Tracer, b: Tracer) -> Tracer:
    return apply_elementwise_op(op, cast_tracer(a, BOOL), cast_tracer(b, BOOL), dtype=BOOL)


def _trace_multiply(a: Tracer, b: Tracer) -> Tracer:
    is_square = a.shape == b.shape and (a.refs == b.refs).all()
    return apply_elementwise_op("square", a) if is_square else apply_elementwise_op("multiply", a, b)


def _trace_bitwise_and(a: Any, b: Any) -> Any:
    """Trace `a & b` for an operand that is 0 or 1, or for an integer and a constant, non-negative mask."""
    a, b = sorted((a, b), key=Tracer.is_constant)
    if a.is_binary() and b.is_binary():
        return _apply_logical_op("multiply", a, b)
    if a.is_binary() or b.is_binary():
        return (a % 2.0) * (b % 2.0)
    mask = b.to_constant("& | ^ on two integers that depend on the state cannot be traced").astype(int)
    if mask.min() < 0:
        abort_trace(f"& | ^ with the negative integer {mask.min()} cannot be traced")
    bits = [1 << position for position in range(int(mask.max()).bit_length() or 1)]
    return sum(np.floor(a / bit) % 2.0 * (mask & bit) for bit in bits)


def _trace_bitwise_union(logical_op: str, overlap_weight: int, a: Tracer, b: Tracer) -> Any:
    if a.is_binary() and b.is_binary():
        return _apply_logical_op(logical_op, a, b)
    return a + b - overlap_weight * convert_to_float_tracer(_trace_bitwise_and(a, b))


def _trace_power(base: Any, exponent: Any) -> Any:
    """Trace `base ** exponent`. A small integer exponent becomes a product, and so part of the graph's structure."""
    exponent = convert_to_float_tracer(exponent)
    value = float(exponent) if exponent.ndim == 0 and exponent.is_constant() else math.nan
    if value == 0.5:
        return np.sqrt(base)
    if not value.is_integer() or not 0 < abs(value) <= _MAX_EXPANDED_EXPONENT:
        return apply_elementwise_op("power", base, exponent)
    if value < 0:
        return 1.0 / _trace_power(base, -value)
    if value == 1:
        return base.copy()
    return base * _trace_power(base, value - 1) if value % 2 else np.square(_trace_power(base, value / 2))


def _trace_clip(a: object, a_min: object = None, a_max: object = None, *, min: Any = None, max: Any = None) -> Tracer:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    clipped = convert_to_float_tracer(a).copy() if low is None else apply_elementwise_op("maximum", a, low)
    return clipped if high is None else apply_elementwise_op("minimum", clipped, high)


_PRIMITIVES = "add subtract divide negative square maximum minimum absolute sign floor rint remainder sqrt exp expm1"
for _name in (*_PRIMITIVES.split(), "log", "log1p", "tanh", "sin", "cos", "arctan2"):
    HANDLERS[getattr(np, _name)] = partial(apply_elementwise_op, _name)
for _name in ("less", "less_equal", "equal", "not_equal"):
    HANDLERS[getattr(np, _name)] = partial(apply_elementwise_op, _name, dtype=BOOL)

_FLOAT_HANDLERS: dict[object, Function] = {
    np.multiply: _trace_multiply,
    np.power: _trace_power,
    np.greater: lambda a, b: b < a,
    np.greater_equal: lambda a, b: b <= a,
    np.logical_and: partial(_apply_logical_op, "multiply"),
    np.logical_or: partial(_apply_logical_op, "maximum"),
    np.logical_xor: partial(_apply_logical_op, "not_equal"),
    np.logical_not: lambda x: x == 0.0,
    np.bitwise_and: _trace_bitwise_and,
    np.bitwise_or: partial(_trace_bitwise_union, "maximum", 1),
    np.bitwise_xor: partial(_trace_bitwise_union, "not_equal", 2),
    np.positive: lambda x: x.copy(),
    np.fabs: abs,
    np.reciprocal: lambda x: 1.0 / x,
    np.ceil: lambda x: -np.floor(-x),
    np.trunc: lambda x: np.sign(x) * np.floor(abs(x)),
    np.floor_divide: lambda a, b: np.rint((a - a % b) / b),
    np.fmod: lambda a, b: np.sign(a) * (abs(a) % abs(b)),
    np.heaviside: lambda x, at_zero: np.where(x == 0.0, at_zero, x > 0.0),
    np.hypot: lambda a, b: np.sqrt(a * a + b * b),
    np.tan: lambda x: np.sin(x) / np.cos(x),
    np.arctan: lambda x: apply_elementwise_op("half_arctan2", x, 1.0),
    np.arcsin: lambda x: apply_elementwise_op("half_arctan2", x, np.sqrt((1.0 - x) * (1.0 + x))),
    np.arccos: lambda x: apply_elementwise_op("half_arctan2", np.sqrt((1.0 - x) * (1.0 + x)), x),
    np.sinh: lambda x: (np.expm1(x) - np.expm1(-x)) * 0.5,
    np.cosh: lambda x: (np.exp(x) + np.exp(-x)) * 0.5,
    np.arctanh: lambda x: (np.log1p(x) - np.log1p(-x)) * 0.5,
    np.exp2: lambda x: np.exp(x * math.log(2)),
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.logaddexp: lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))),
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
}
HANDLERS |= {function: wrap_float_handler(handler) for function, handler in _FLOAT_HANDLERS.items()}


def _register_rearrangement(function: Function, array_count: int | None = 1, depth: float = 0) -> None:
    """Register `function`, which rearranges elements without reading them, and so can run on element references.

    Its first `array_count` arguments (all if None) are arrays, in lists that are nested up to `depth` deep.
    """

    def convert_to_references(value: object, depth: float, dtypes: set[np.dtype]) -> object:
        if depth and isinstance(value, list | tuple):
            return [convert_to_references(item, depth - 1, dtypes) for item in value]
        dtypes.add((tracer := convert_to_tracer(value)).dtype)
        return tracer.refs

    def trace_rearrangement(*args: object, dtype: Any = None, **kwargs: object) -> Tracer | list[Tracer]:
        dtypes: set[np.dtype] = set()
        arrays = [convert_to_references(x, depth, dtypes) for x in args[:array_count]]
        result = function(*arrays, *args[len(arrays) :], **kwargs)

        def wrap_references(refs: np.ndarray) -> Tracer:
            return cast_tracer(Tracer(refs, ACTIVE_CONTEXT.get(), np.result_type(*dtypes)), dtype)

        return [*map(wrap_references, result)] if isinstance(result, list | tuple) else wrap_references(result)

    HANDLERS[function] = trace_rearrangement
    VIEW_HANDLERS.add(trace_rearrangement)


_RESHAPES = "reshape ravel transpose squeeze expand_dims swapaxes moveaxis broadcast_to roll flip flipud fliplr copy"
_SELECTIONS = "tile repeat take delete split array_split hsplit vsplit diag diagonal triu tril"
for _name in (*_RESHAPES.split(), *_SELECTIONS.split()):
    _register_rearrangement(getattr(np, _name))
for _name in ("stack", "concatenate", "hstack", "vstack", "column_stack"):
    _register_rearrangement(getattr(np, _name), depth=1)
_register_rearrangement(np.block, depth=math.inf)
_register_rearrangement(np.append, array_count=2)
_register_rearrangement(np.atleast_1d, array_count=None)
_register_rearrangement(np.atleast_2d, array_count=None)


def _trace_array(value: object, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Tracer:
    x = cast_tracer(value, dtype)
    return x.with_refs(np.array(x.refs, copy=copy or x.dtype != convert_to_tracer(value).dtype or None, ndmin=ndmin))


def _trace_asarray(value: object, dtype: Any = None) -> Any:
    if isinstance(value, Tracer) and (dtype is None or np.dtype(dtype) == value.dtype):
        return value.with_refs(value.refs)
    return dispatch_call(np.array, value, dtype)


def _trace_full(shape: Any, fill_value: object, dtype: Any = None) -> Tracer:
    x = cast_tracer(fill_value, dtype)
    return x.with_refs(np.full(shape, x.refs))


def _trace_full_like(x: object, fill_value: object, dtype: Any = None) -> Tracer:
    return _trace_full(convert_to_tracer(x).shape, fill_value, dtype or convert_to_tracer(x).dtype)


def _create_reduction(reduce_rows: Callable[[Tracer], object]) -> Function:
    """Return a handler for a reduction over any axes, given `reduce_rows`, which reduces each row of a matrix."""

    def trace_reduction(x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tracer:
        x = convert_to_float_tracer(cast_tracer(x, dtype))
        axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
        kept_axes = [i for i in range(x.ndim) if i not in axes]
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i in kept_axes]
        rows = x.transpose([*kept_axes, *axes]).reshape(math.prod(shape), math.prod(x.shape[i] for i in axes))
        return convert_to_tracer(reduce_rows(rows)).reshape(shape).copy()

    return trace_reduction


def _sum_rows(rows: Tracer) -> Any:
    return Tracer.from_node(graph.sum_elements(rows.to_node()), ()) if len(rows) == 1 else rows @ np.ones(rows.shape[1])


def _trace_cumsum(x: Any, axis: int | None = None) -> Any:
    x = convert_to_float_tracer(x).ravel() if axis is None else convert_to_float_tracer(x)
    ones = np.triu(np.ones((x.shape[axis or 0],) * 2))
    return np.moveaxis(np.moveaxis(x, axis or 0, -1) @ ones, -1, axis or 0)


VIEW_HANDLERS |= {_trace_asarray, _trace_full, _trace_full_like}
HANDLERS |= {
    np.where: lambda condition, a, b: apply_elementwise_op("where", cast_tracer(condition, BOOL), a, b),
    np.clip: _trace_clip,
    np.invert: lambda x: x == 0.0 if x.is_bool else -1.0 - x,
    np.round: lambda x, decimals=0: np.rint(convert_to_float_tracer(x) * 10.0**decimals) / 10.0**decimals,
    np.array: _trace_array,
    np.asarray: _trace_asarray,
    np.zeros_like: lambda x, dtype=None: _trace_full_like(x, 0.0, dtype),
    np.ones_like: lambda x, dtype=None: _trace_full_like(x, 1.0, dtype),
    np.full: _trace_full,
    np.full_like: _trace_full_like,
    np.shape: lambda x: convert_to_tracer(x).shape,
    np.isscalar: lambda x: isinstance(x, Tracer) and x.ndim == 0,
    np.ndim: lambda x: convert_to_tracer(x).ndim,
    np.size: lambda x, axis=None: np.size(convert_to_tracer(x).refs, axis),
    np.sum: _create_reduction(_sum_rows),
    np.mean: _create_reduction(lambda rows: _sum_rows(rows) / rows.shape[1]),
    np.prod: _create_reduction(lambda rows: reduce(np.multiply, rows.T)),
    np.max: _create_reduction(lambda rows: reduce(np.maximum, rows.T)),
    np.min: _create_reduction(lambda rows: reduce(np.minimum, rows.T)),
    np.any: _create_reduction(lambda rows: reduce(np.logical_or, cast_tracer(rows, BOOL).T)),
    np.all: _create_reduction(lambda rows: reduce(np.logical_and, cast_tracer(rows, BOOL).T)),
    np.cumsum: _trace_cumsum,
    np.diff: lambda x: convert_to_float_tracer(x)[..., 1:] - convert_to_float_tracer(x)[..., :-1],
    np.trace: lambda x: convert_to_tracer(x).diagonal().sum(),
    np.polyval: lambda p, x: reduce(lambda total, c: total * convert_to_float_tracer(x) + c, p),
}
_SYNONYMS = {"amax": "max", "amin": "min", "asanyarray": "asarray", "empty_like": "zeros_like", "float_power": "power"}
_SYNONYMS |= {"radians": "deg2rad", "degrees": "rad2deg"}
HANDLERS |= {getattr(np, synonym): HANDLERS[getattr(np, name)] for synonym, name in _SYNONYMS.items()}
