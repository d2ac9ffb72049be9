"""Dispatch of NumPy calls on tracers. Graphs compute in float64, and each result is cast to NumPy's result dtype."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from samplecx.compiler.tracing.context import ACTIVE_CONTEXT, abort_trace
from samplecx.compiler.tracing.tracer import FLOAT, Tracer, cast_tracer, convert_to_tracer, has_tracers, iterate_tracers

type Function = Callable[..., Any]

HANDLERS: dict[object, Function] = {}  # the implementation for tracers of each NumPy function
VIEW_HANDLERS: set[Function] = set()  # those that may return views, and so also handle constant tracers


def dispatch_call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call the NumPy function `function` on arguments that may contain tracers."""
    tracers = list(iterate_tracers((args, tuple(kwargs.values()))))
    handler = HANDLERS.get(function)
    if all(tracer.is_constant() for tracer in tracers) and not (tracers and handler in VIEW_HANDLERS):
        return _call_with_constant_args(function, args, kwargs)
    if handler is None:
        name = getattr(function, "__name__", function)
        abort_trace(f"{name} cannot be traced; use the NumPy functions listed in docs/systems.md")
    out = kwargs.pop("out", None)
    if isinstance(function, np.ufunc) and len(args) > function.nin:
        args, out = args[: function.nin], args[function.nin :]
    try:
        result = handler(*args, **kwargs)
    except TypeError:
        if not kwargs:
            raise
        abort_trace(f"{function.__name__} cannot be traced with {' and '.join(f'{key}=' for key in kwargs)}")
    is_float_ufunc = isinstance(function, np.ufunc) and any(isinstance(x, Tracer) and x.dtype == FLOAT for x in args)
    if isinstance(result, Tracer) and handler not in VIEW_HANDLERS and not is_float_ufunc:
        with contextlib.suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):  # a matrix of ones is singular
            dtype = np.asarray(_call_numpy(function, args, kwargs, _create_placeholder)).dtype
            result = cast_tracer(result, FLOAT if dtype.kind == "f" else dtype)
    return result if out is None else _write_result(out[0] if isinstance(out, tuple) else out, result)


def _call_numpy(function: Function, args: tuple, kwargs: dict[str, Any], convert: Callable[[Tracer], Any]) -> Any:
    def replace_tracers(value: Any) -> Any:
        if isinstance(value, Tracer):
            return convert(value)
        if not has_tracers(value):
            return value
        if isinstance(value, np.ndarray):
            return replace_tracers(value.tolist())
        return (list if isinstance(value, list) else tuple)(map(replace_tracers, value))

    return function(*replace_tracers(args), **{name: replace_tracers(value) for name, value in kwargs.items()})


def _call_with_constant_args(function: Function, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call `function` on the values of the constant tracers in `args`, and copy its in-place writes back to them."""
    converted: list[tuple[Tracer, np.ndarray, bytes]] = []

    def convert_tracer(tracer: Tracer) -> np.ndarray:
        converted.append((tracer, values := tracer.to_constant(), values.tobytes()))
        return values

    result = _call_numpy(function, args, kwargs, convert_tracer)
    for tracer, values, original in converted:
        if values.tobytes() != original:
            tracer[...] = values
        if result is values:
            result = tracer
    # An array created here may be filled with traced values later.
    kinds = "bif" if function in (np.zeros, np.ones, np.empty) else "f"
    is_fillable = type(result) is np.ndarray and result.ndim and result.dtype.kind in kinds
    return convert_to_tracer(result) if is_fillable and ACTIVE_CONTEXT.get(None) is not None else result


def _create_placeholder(tracer: Tracer) -> object:
    if tracer.is_constant():
        return tracer.to_constant()
    ones = np.ones(tracer.shape, tracer.dtype)
    return ones.item() if tracer.is_python else ones[()]


def _write_result(target: Tracer | np.ndarray, result: Any) -> Tracer | np.ndarray:
    """Write `result` to `target` for `out=target` and `target += traced`. The latter rebinds to the return value."""
    if isinstance(target, Tracer) or target.dtype == object:
        target[...] = result
        return target
    if target.dtype.kind != "f":
        abort_trace(f"a state-dependent value is written to a plain {target.dtype} array; create it with np.zeros")
    result = cast_tracer(np.broadcast_to(result, target.shape).copy(), target.dtype)
    target[...] = np.nan  # a plain array cannot hold traced values; NaN exposes any later read through an alias
    ACTIVE_CONTEXT.get().has_invalidated_array = True
    return result
