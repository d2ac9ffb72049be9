"""The nodes of an object graph, each of which describes how to copy one container, array, class or instance."""

import ast
import contextlib
import copy
import copyreg
import datetime
import enum
import io
import itertools
import mmap
import numbers
import operator
import re
import sys
import types
import weakref
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Generic, cast

import numpy as np

from samplecx.isolation.code_summary import is_library_class, is_library_namespace

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_DESCRIPTOR_TYPES = (types.MemberDescriptorType, types.GetSetDescriptorType)
_IMMUTABLE_TYPES = (
    *(numbers.Number, str, bytes, range, slice, enum.Enum, PurePath, re.Pattern, datetime.date, datetime.timedelta),
    *(np.bool_, np.datetime64, np.dtype, CodeType, types.GenericAlias, types.EllipsisType, *_DESCRIPTOR_TYPES),
)
# Instances from these packages are shared. The first group holds no simulation state; the second group may.
_SERVICE_PACKAGES = {"_thread", "threading", "logging", "typing", "tqdm", "matplotlib"}
_HANDLE_PACKAGES = {"asyncio", "concurrent", "multiprocessing", "socket", "subprocess", "tempfile", "weakref"}
_PICKLING_HOOKS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__setstate__")

type Link = tuple[Callable[[Any, Any, Any], Any], Any, Any]  # (setter, key, value)


@dataclass(slots=True, eq=False)
class Node:
    """A graph node whose copy is built by `create(*arguments)`, then `setter(copy, key, value)` for each link."""

    original: Any
    create: Callable[..., Any] | None = None  # None if the object is always shared
    arguments: Sequence[Any] = ()
    links: list[Link] = field(default_factory=list)
    is_mutable: bool = False
    is_prefilled: bool = False  # `create` makes a shallow copy, so links to shared values are skipped
    is_native_member: bool = False  # its memory is part of its only child, a native object
    children: list[Node] = field(default_factory=list)

    @property
    def referenced_objects(self) -> list[Any]:
        return [*self.arguments, *(value for _, _, value in self.links)]


@dataclass(slots=True, eq=False)
class Namespace:
    """A module's globals. The copy is a new module with the same entries, in which each `Variable` is replaced."""

    entries: dict[str, Any]
    variables: dict[str, Variable] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Variable:
    namespace: Namespace
    name: str


def is_code_node(node: Node) -> bool:
    return issubclass(type(node.original), FunctionType | type | ModuleType | Namespace | Variable)


def list_descendants(node: Node, excluded: Collection[Node] = ()) -> list[Node]:
    """Return `node` and the data nodes reachable from it. Code and its globals are listed but not traversed."""
    descendants = [] if node in excluded else [node]
    visited = {node, *excluded}
    for parent in descendants:
        for child in () if is_code_node(parent) else parent.children:
            if child not in visited:
                visited.add(child)
                descendants.append(child)
    return descendants


def is_library_member(value: Any) -> bool:
    """Return True if `value` is a named library function or a singleton, such as `os.environ` or a global RNG."""
    module = sys.modules.get((value if type(value) is FunctionType else type(value)).__module__)
    return bool(module and is_library_namespace(vars(module)) and id(value) in map(id, list(vars(module).values())))


def _link_items(setter: Callable[..., Any], items: Iterable[tuple[Any, Any]]) -> list[Link]:
    return [(setter, key, value) for key, value in items if type(value) not in SCALAR_TYPES]


def describe_builtin(value: Any) -> Node | None:
    cls = type(value)
    if cls is list or (cls is dict and SCALAR_TYPES.issuperset(map(type, value))):
        links = _link_items(operator.setitem, enumerate(value) if cls is list else value.items())
        return Node(value, value.copy, (), links, is_mutable=True, is_prefilled=True)
    if cls is dict or cls is set:
        items = list(value.items() if cls is dict else value)
        return Node(value, cls, (), [(lambda target, _, items: target.update(items), None, items)], is_mutable=True)
    if cls is tuple or cls is frozenset:
        return Node(value, lambda *items: cls(items), tuple(value))
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and not getattr(value, "__dict__", None):
        return Node(value, lambda new_class, *items: tuple.__new__(new_class, items), (cls, *value))
    if cls is CellType:
        with contextlib.suppress(ValueError):  # the cell is empty
            return Node(value, CellType, (), [(setattr, "cell_contents", value.cell_contents)])
        return Node(value, CellType)
    if cls is MethodType:
        return Node(value, cls, (value.__func__, value.__self__))
    if cls in (staticmethod, classmethod, property):
        return Node(value, cls, (value.fget, value.fset, value.fdel) if cls is property else (value.__func__,))
    if cls is types.BuiltinMethodType or cls is types.MethodWrapperType:
        is_function = value.__self__ is None or isinstance(value.__self__, type)
        return Node(value) if is_function else Node(value, getattr, (value.__self__, value.__name__))
    if cls is types.MappingProxyType:
        return Node(value, cls, (dict(value),))
    if cls is weakref.ReferenceType:
        return Node(value) if value() is None else Node(value, cls, (value(),))
    if cls in weakref.ProxyTypes:
        return Node(value, weakref.proxy, (value.__repr__.__self__,))
    if cls is itertools.count:  # only its repr exposes its state
        with contextlib.suppress(ValueError):
            return Node(value, cls, ast.literal_eval(f"[{repr(value).removeprefix('count(')[:-1]}]"), is_mutable=True)
    if issubclass(cls, type):
        return _describe_class(value)
    return _describe_array(value) if issubclass(cls, np.ndarray) else None


def get_base_array(array: np.ndarray) -> np.ndarray:
    return get_base_array(array.base) if isinstance(array.base, np.ndarray) else array


def _describe_array(array: np.ndarray) -> Node:
    """Return the node of `array`. A view's copy views its base's copy; read-only data and memory maps are shared."""
    base = get_base_array(array)
    if isinstance(base.base, mmap.mmap) or not (array.flags.writeable or base.flags.writeable or array.dtype.hasobject):
        return Node(array)
    if type(array) is not np.ndarray and getattr(array, "__dict__", None):
        return Node(array, partial(copy.deepcopy, array), is_mutable=True)
    if array.dtype.hasobject:
        links = _link_items(operator.setitem, np.ndenumerate(array)) if array.dtype == object else []
        return Node(array, array.copy, (), links, is_mutable=True, is_prefilled=True)
    if base is array or not (base.flags.forc and base.flags.writeable and array.size):
        return Node(array, partial(array.copy, "K"), is_mutable=True)
    offset = array.ctypes.data - base.ctypes.data
    create_view = partial(np.ndarray.__new__, type(array), array.shape, array.dtype)
    return Node(array, create_view, (base, offset, array.strides))


def _describe_class(cls: type) -> Node:
    """Return a node that recreates `cls`, or shares it if that would run a metaclass or `__init_subclass__`."""
    is_shared = is_library_class(cls) or type(cls) not in (type, ABCMeta) or issubclass(cls, BaseException)
    if is_shared or any("__init_subclass__" in vars(x) for x in cls.__mro__[1:] if x not in (object, Generic)):
        return Node(cls)
    members = {"__qualname__": cls.__qualname__}
    links: list[Link] = []
    for name, member in vars(cls).items():
        if isinstance(member, _DESCRIPTOR_TYPES) or name in ("_abc_impl", "__del__"):
            continue  # a copy does not own the resources that `__del__` releases
        is_metadata = name.startswith("__") and not isinstance(member, FunctionType | MethodType)
        if is_metadata or name in ("__repr__", "__annotate_func__", "_field_defaults"):
            members[name] = member
        else:
            links.append((type.__setattr__, name, member))
    is_mutable = "__del__" in vars(cls)
    return Node(cls, lambda *bases: type(cls)(cls.__name__, bases, dict(members)), cls.__bases__, links, is_mutable)


def _list_slots(cls: type) -> list[str]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def _has_python_layout(cls: type) -> bool:
    """Return True if an instance of `cls` stores all its state in `__dict__` and slots."""
    pointer_count = len(_list_slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ == object.__basicsize__ + pointer_count * tuple.__itemsize__ and not cls.__itemsize__


def has_pickling_hook(cls: type) -> bool:
    return any(getattr(cls, name, None) is not getattr(object, name, None) for name in _PICKLING_HOOKS)


def describe_instance(value: Any) -> Node | None:
    """Return the node of the instance `value`, or None if it is a handle that cannot be copied."""
    cls = type(value)
    package = str(cls.__module__).partition(".")[0]
    is_library = is_library_class(cls)
    if issubclass(cls, _IMMUTABLE_TYPES) or cls is object or is_library_member(value):
        return Node(value)
    if is_library and (package in _SERVICE_PACKAGES or (issubclass(cls, io.IOBase) and not hasattr(cls, "getvalue"))):
        return Node(value)
    if (is_library and package in _HANDLE_PACKAGES) or any(x.__module__ in ("ctypes", "_ctypes") for x in cls.__mro__):
        return None
    if _has_python_layout(cls):
        attributes = getattr(value, "__dict__", None)
        # A library's pickling hooks are trusted, except EzPickle's, which keep only the constructor's arguments.
        if not is_library or "_ezpickle_args" in (attributes or ()) or not has_pickling_hook(cls):
            if is_library and hasattr(cls, "__del__") and not has_pickling_hook(cls):
                return None
            links: list[Link] = [] if attributes is None else [(object.__setattr__, "__dict__", attributes)]
            for name in _list_slots(cls):
                with contextlib.suppress(AttributeError):
                    links.append((object.__setattr__, name, object.__getattribute__(value, name)))
            return Node(value, object.__new__, (cls,), links, is_mutable=True)
    elif is_library and callable(value) and hasattr(value, "__name__") and not issubclass(cls, partial):
        return Node(value)  # a compiled or memoized function
    elif hasattr(cls, "__deepcopy__"):
        return Node(value, partial(copy.deepcopy, value), is_mutable=True)
    return _describe_reduced_object(value)


def _describe_reduced_object(value: Any) -> Node | None:
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # native types raise various errors
        return None
    if isinstance(reduced, str):
        return Node(value)
    create, arguments, state, items, dict_items, set_state = cast(Any, (*reduced, None, None, None, None)[:6])
    links: list[Link] = [] if state is None else [(_set_state, set_state, state)]
    if items is not None:
        links.append((lambda target, _, items: target.extend(items), None, list(items)))
    if dict_items is not None:
        links.append((_set_items, None, list(dict_items)))
    if state is None and getattr(value, "__dict__", None):  # such as a subclass of defaultdict
        links.append((object.__setattr__, "__dict__", value.__dict__))
    return Node(value, operator.call, (create, *arguments), links, is_mutable=True)


def _set_state(target: Any, set_state: Callable[[Any, Any], None] | None, state: Any) -> None:
    if set_state := set_state or getattr(type(target), "__setstate__", None):
        set_state(target, state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(target).update(attributes)
    for name, value in slots.items():
        setattr(target, name, value)


def _set_items(target: Any, _: None, items: Iterable[tuple[Any, Any]]) -> None:
    for key, value in items:
        target[key] = value
