"""Copying of native state: the members of compiled objects, and the handles that pickling hooks rebuild."""

import contextlib
import copy
import mmap
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from samplecx.isolation.nodes import Node, get_base_array, has_pickling_hook, list_descendants

_MAX_MEMBER_DEPTH = 3  # as in MuJoCo's data.model.opt.gravity


def find_foreign_views(nodes: Mapping[int, Node]) -> Iterator[Node]:
    """Yield the arrays among `nodes` whose memory an object other than an array may write to."""
    for node in nodes.values():
        if issubclass(type(node.original), np.ndarray) and not (base := get_base_array(node.original)).flags.owndata:
            owner = base.base.obj if isinstance(base.base, memoryview) else base.base
            if not isinstance(owner, bytes | mmap.mmap) and (type(owner) is not bytearray or id(owner) in nodes):
                yield node


def find_native_members(nodes: Mapping[int, Node], views: Sequence[Node]) -> Iterator[tuple[Node, Node, Callable]]:
    """Yield (member, owner, getter) for each struct, and each array in `views`, in a native object's memory."""
    owners = [node for node in nodes.values() if _list_native_properties(cast(Any, type(node.original)))]
    bounds = {view: byte_bounds(view.original) for view in views}
    for owner in (node for node in owners if not node.is_native_member):
        for path, member in _iterate_native_members(owner.original):
            if views and isinstance(member, np.ndarray) and member.flags.forc:
                start, end = byte_bounds(member)
                for view in (view for view, (low, high) in bounds.items() if start <= low < high <= end):
                    offset = view.original.ctypes.data - start
                    yield view, owner, partial(_create_member_view, path, view.original, offset, view.original.strides)
            elif (node := nodes.get(id(member))) in owners and node is not owner:
                yield node, owner, operator.attrgetter(path)


@lru_cache(maxsize=1024)
def _list_native_properties(cls: type) -> list[str]:
    """Return the public properties that have compiled getters, as pybind11, nanobind and SWIG make them."""
    members = (x for base in cls.__mro__ for x in vars(base).items() if isinstance(x[1], property) and x[0][0] != "_")
    return [name for name, member in members if not isinstance(member.fget, FunctionType | operator.attrgetter | None)]


def _iterate_native_members(owner: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each native property of `owner`, recursively."""
    for name in _list_native_properties(cast(Any, type(owner))) if prefix.count(".") < _MAX_MEMBER_DEPTH else ():
        with contextlib.suppress(Exception):  # the property is unavailable
            yield prefix + name, (member := getattr(owner, name))
            yield from _iterate_native_members(member, f"{prefix}{name}.")


def _create_member_view(path: str, view: np.ndarray, offset: int, strides: Sequence[int], owner: Any) -> np.ndarray:
    return np.ndarray.__new__(type(view), view.shape, view.dtype, operator.attrgetter(path)(owner), offset, strides)


def find_handle_owners(nodes: Mapping[int, Node], handles: Sequence[object]) -> Iterator[tuple[Node, Callable]]:
    """Yield each node whose pickling hooks may rebuild `handles`, with a setter that moves new handles into a copy."""
    handle_nodes = {nodes.get(id(handle)) for handle in handles}

    def is_python_instance(node: Node) -> bool:
        return node.create is object.__new__ and hasattr(node.original, "__dict__")

    def find_handle_paths(owner: Node, ancestors: set[Node]) -> dict[str, Any]:
        paths = {}
        for name, value in vars(owner.original).items():
            if (node := nodes.get(id(value))) and not handle_nodes.isdisjoint(list_descendants(node, ancestors)):
                paths[name] = find_handle_paths(node, ancestors | {node}) if is_python_instance(node) else None
        return paths

    for node in filter(is_python_instance, nodes.values() if handles else ()):
        if has_pickling_hook(type(node.original)) and (paths := find_handle_paths(node, {node})):
            yield node, partial(_rebuild_handles, node.original, paths)


def _rebuild_handles(original: Any, paths: dict[str, Any], target: Any, *_: None) -> None:
    try:
        rebuilt = copy.deepcopy(original)
    except Exception:  # its hooks do not cover these handles, which then stay shared
        return
    _transfer_handles(original, paths, rebuilt, target)
    weakref.finalize(target, id, rebuilt)  # keeps `rebuilt` alive, since its finalizer may close the handles


def _transfer_handles(original: Any, paths: dict[str, Any], source: Any, target: Any) -> None:
    """Move the handles at `paths` from `source` to `target`, and set numeric properties to their `original` values."""
    for name, subpaths in paths.items():
        if name not in vars(source):
            continue
        old, new = vars(original)[name], vars(source)[name]
        if subpaths and type(old) is type(new):
            _transfer_handles(old, subpaths, new, vars(target)[name])
        else:
            vars(target)[name] = new
    for name in sorted({*dir(type(original))} - {"np_random"}):  # Gymnasium's getter would modify `original`
        if isinstance(member := getattr(type(original), name, None), property) and member.fset:
            with contextlib.suppress(Exception):  # the property is not numeric
                value = getattr(original, name)
                if not np.array_equal(np.array(value, float), np.array(getattr(target, name), float), equal_nan=True):
                    setattr(target, name, value)
