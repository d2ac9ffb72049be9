"""Proxies of the user's functions, in which `np` refers to a module that creates tracers.

NumPy's dispatch cannot intercept `np.array([...])` or `np.zeros(n)`, so a proxy's globals and closure hold a module
that can. The functions that a proxy calls are also proxied. The originals are not modified.
"""

import builtins
import contextlib
import copy
import operator
import random
import sys
import time
from collections.abc import Hashable
from functools import partial, reduce
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from samplecx.compiler.tracing.context import abort_trace, create_invalid_node
from samplecx.compiler.tracing.dispatch import HANDLERS, Function, dispatch_call
from samplecx.compiler.tracing.tracer import (
    Tracer,
    convert_to_python_scalar,
    convert_to_tracer,
    has_tracers,
    is_python_scalar,
)
from samplecx.isolation.code_summary import summarize_code

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy", "numba", "pandas", "jax", "torch"} - {"__main__"}
_CLOCK_NAMES = ("time", "monotonic", "perf_counter", "process_time")
_CLOCKS = [getattr(time, name + suffix) for name in _CLOCK_NAMES for suffix in ("", "_ns")]
_ARRAY_CONSTRUCTORS = {np.zeros, np.ones, np.empty, np.eye, np.identity}


class _ModuleProxy:
    def __init__(self, module: ModuleType, factory: ProxyFactory) -> None:
        self._module, self._factory = module, factory

    def __getattr__(self, name: str) -> Any:
        self.__dict__[name] = proxy = self._factory.get_proxy(getattr(self._module, name))
        return proxy


class _NumPyFunctionProxy:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return dispatch_call(self._function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


class _FloatProxyType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, float)

    def __call__(cls, value: Any = 0.0) -> Any:
        return value.astype(float).item() if isinstance(value, Tracer) and not value.is_constant() else float(value)


class _FloatProxy(metaclass=_FloatProxyType):
    """A replacement for `float` that accepts tracers, and still works as a dtype and in `isinstance`."""

    dtype = np.dtype(float)


class ForbiddenGenerator:
    """A replacement for a random generator that aborts the trace, so that no draw is compiled as a constant."""

    def __getattr__(self, name: str) -> ForbiddenGenerator:
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        abort_trace("the function draws random numbers; pass noise= or randomize= to the problem instead")


def _compute_extremum(builtin: Function, ufunc: np.ufunc, *args: Any, **kwargs: object) -> Any:
    items = list(args[0]) if len(args) == 1 else args
    if kwargs or not has_tracers(items):
        return builtin(items, **kwargs)
    result = reduce(ufunc, items)
    return convert_to_python_scalar(result) if all(map(is_python_scalar, items)) else result


def _read_clock() -> Tracer:
    cause = "the result depends on the system clock; take the time index t as a third argument"
    return Tracer.from_node(create_invalid_node(1, cause), ()).item()


def _is_instance(value: object, classes: Any) -> bool:
    """Implement `isinstance(value, classes)`, treating a tracer as the array or scalar that it represents."""
    if isinstance(value, Tracer):
        value = np.empty(value.shape, value.dtype)[()]
    classes = classes if isinstance(classes, tuple) else (classes,)
    return any(isinstance(value, getattr(cls, "_proxied_class", cls)) for cls in classes)


def _is_user_module(name: str | None) -> bool:
    return (name or "").partition(".")[0] not in _LIBRARIES and not (name or "").startswith(str(__package__))


def _is_random_source(value: object) -> bool:
    owner = value.__self__ if isinstance(value, MethodType | BuiltinFunctionType) else value
    is_generator = isinstance(owner, np.random.Generator | np.random.RandomState | random.Random)
    return is_generator or any(value is x for x in (random, np.random, np.random.default_rng))


class ProxyFactory:
    """A cache of proxies. If `is_deep`, float arrays and classes are also proxied, which is slower and less exact."""

    def __init__(self, is_deep: bool) -> None:
        self._is_deep = is_deep
        self._subclasses: dict[type, type] = {}
        self._namespaces: dict[int, dict[str, object]] = {}  # by the id of the globals that they replace
        self._proxies: dict[int, tuple[object, Any]] = {}  # holds the original too, so that its id is not reused
        self._builtins = vars(builtins) | {
            "max": partial(_compute_extremum, max, np.maximum),
            "min": partial(_compute_extremum, min, np.minimum),
            "float": _FloatProxy,
            "isinstance": _is_instance,
            "__import__": lambda *args, **kwargs: self.get_proxy(__import__(*args, **kwargs)),
        }

    def get_proxy(self, value: object) -> Any:
        """Return the proxy of `value`, or `value` itself if it requires no proxy."""
        if id(value) not in self._proxies:
            self._proxies[id(value)] = value, value  # a reference cycle resolves to the original
            self._proxies[id(value)] = value, self._create_proxy(value)
        return self._proxies[id(value)][1]

    def _create_proxy(self, value: Any) -> object:
        if _is_random_source(value):
            return ForbiddenGenerator()
        if isinstance(value, BuiltinFunctionType) and value in _CLOCKS:
            return _read_clock
        if isinstance(value, ModuleType):
            needs_proxy = value.__name__ in ("numpy", "numpy.linalg", "time") or _is_user_module(value.__name__)
            return _ModuleProxy(value, self) if needs_proxy else value
        if isinstance(value, np.ndarray):
            return (
                convert_to_tracer(value)
                if self._is_deep and type(value) is np.ndarray and value.dtype == float
                else value
            )
        if value is np.float64:
            return _FloatProxy
        if callable(value) and isinstance(value, Hashable) and (value in HANDLERS or value in _ARRAY_CONSTRUCTORS):
            return _NumPyFunctionProxy(value)
        if isinstance(value, FunctionType):
            return self._wrap_function(value) if _is_user_module(value.__globals__.get("__name__")) else value
        if isinstance(value, MethodType):
            return MethodType(self.get_proxy(value.__func__), self.get_proxy(value.__self__))
        if isinstance(value, partial):
            return partial(self.get_proxy(value.func), *self.get_proxy(value.args), **self.get_proxy(value.keywords))
        if type(value) in (list, tuple, dict):
            return self._wrap_container(value)
        if type(value).__module__.startswith("numba") and hasattr(value, "py_func"):
            return self.get_proxy(value.py_func)
        if isinstance(value, type):
            needs_proxy = self._is_deep and type(value) is type and _is_user_module(value.__module__)
            return self._wrap_class(value) if needs_proxy else value
        needs_proxy = _is_user_module(type(value).__module__) and hasattr(value, "__dict__")
        return self._wrap_instance(value) if needs_proxy else value

    def _wrap_container(self, items: list | tuple | dict) -> object:
        originals = list(items.values() if isinstance(items, dict) else items)
        proxies = [item if isinstance(item, float | int | str) else self.get_proxy(item) for item in originals]
        if all(map(operator.is_, proxies, originals, strict=True)):
            return items
        return dict(zip(items, proxies, strict=True)) if isinstance(items, dict) else type(items)(proxies)

    def _wrap_class(self, cls: type) -> type:
        """Return a subclass of `cls` with proxy methods. In its MRO, each base follows its proxy, for `super()`."""
        if cls not in self._subclasses:
            bases = [self._wrap_class(base) for base in cls.__bases__ if _is_user_module(base.__module__)]
            self._subclasses[cls] = proxy = type(cls.__name__, (cls, *bases), {"__slots__": (), "_proxied_class": cls})
            for name, member in vars(cls).items():
                if isinstance(member, staticmethod | classmethod) and not name.startswith("__"):
                    setattr(proxy, name, type(member)(self.get_proxy(member.__func__)))
                elif isinstance(member, FunctionType) and (name == "__call__" or not name.startswith("__")):
                    setattr(proxy, name, self.get_proxy(member))
        return self._subclasses[cls]

    def _wrap_function(self, function: FunctionType) -> FunctionType:
        entries, originals = function.__globals__, function.__closure__ or ()
        initial_namespace = {"__name__": entries.get("__name__"), "__builtins__": self._builtins}
        namespace = self._namespaces.setdefault(id(entries), initial_namespace)
        cells = tuple(self._proxies.setdefault(id(cell), (cell, CellType()))[1] for cell in originals)
        proxy = FunctionType(function.__code__, namespace, function.__name__, None, cells)
        self._proxies[id(function)] = function, proxy
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(proxy, name, self.get_proxy(getattr(function, name)))
        for name in sorted((summarize_code(function.__code__).names & entries.keys()) - namespace.keys()):
            namespace[name] = self.get_proxy(entries[name])
        for name, cell, original in zip(function.__code__.co_freevars, cells, originals, strict=True):
            with contextlib.suppress(ValueError):  # the cell is still empty
                value = original.cell_contents  # `super()` must start from the class that defines the method
                cell.cell_contents = value if name == "__class__" else self.get_proxy(value)
        return proxy

    def _wrap_instance(self, instance: object) -> object:
        """Return a shallow copy of `instance` whose methods and attributes are proxies."""
        try:
            if (proxy := copy.copy(instance)) is instance:
                return instance
            self._proxies[id(instance)] = instance, proxy
            object.__setattr__(proxy, "__class__", self._wrap_class(type(instance)))
        except TypeError:  # it cannot be copied or subclassed, so its methods keep the real NumPy
            return instance
        vars(proxy).update({name: self.get_proxy(value) for name, value in vars(proxy).items()})
        return proxy
