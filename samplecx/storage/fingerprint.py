"""Digests that identify a computation across processes, so that only the same computation reuses a checkpoint."""

import functools
import gc
import hashlib
import io
import os
import pickle
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from samplecx.errors import InputError
from samplecx.isolation.code_summary import is_extension_module, is_library_class, is_library_namespace, summarize_code

_MAX_PATH_LENGTH = 1024
_MAX_PATH_COUNT = 10_000  # more strings than this are data, not file names
_MAX_DIRECTORY_COUNT = 8
_CONNECTION_METHODS = ("fileno", "cursor", "communicate")  # of sockets and pipes, databases, and processes
_MEMOIZED_FUNCTION = type(functools.cache(abs))


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 digest of `parts`, which are arrays or values that their repr fully identifies."""
    checksum = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            checksum.update(repr((part.shape, part.dtype.str)).encode())
            checksum.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            checksum.update(repr(part).encode() + b"\0")
    return checksum.hexdigest()


@dataclass(frozen=True)
class Fingerprint:
    digest: str  # of an object, the user's code that it runs, and the globals and closures which that code reads
    paths: list[str]  # the existing files that those objects name or hold open
    connection: str | None  # the type of an object through which they may read data that no digest covers


def compute_fingerprint(value: object) -> Fingerprint:
    checksum = hashlib.sha256()
    pickler = _FingerprintPickler(SimpleNamespace(write=checksum.update))
    try:
        pickler.dump(value)
    except RecursionError:
        raise InputError("cannot checkpoint the sampler: its objects are nested too deeply to be hashed") from None
    strings = list(pickler.strings)
    checksum.update(repr([(name, os.environ[name]) for name in sorted(os.environ.keys() & strings)]).encode())
    return Fingerprint(checksum.hexdigest(), _find_named_files(strings), pickler.connection)


def _find_named_files(strings: list[str]) -> list[str]:
    """Return the files named in `strings`, also relative to directories in `strings`. Native I/O has no audit event."""
    names = [x for x in strings if "." in x or os.sep in x][:_MAX_PATH_COUNT] + strings[:_MAX_PATH_COUNT]
    names = list(dict.fromkeys(names))
    directories = [x for x in names if os.path.isdir(x)]
    paths = [*names, *(os.path.join(x, name) for x in directories[:_MAX_DIRECTORY_COUNT] for name in names)]
    return sorted({os.path.abspath(path) for path in paths if os.path.isfile(path)})


def _reduce_to_state(*state: object) -> tuple[Any, ...]:
    return list, (), list(state)  # as state, which pickle writes after the object itself, so cycles end


class _FingerprintPickler(pickle._Pickler):
    """A pickler whose output is hashed, never loaded. Only the pure-Python base class allows sorting sets."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self.strings: dict[str, None] = {}
        self.connection: str | None = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, str | PurePath) and len(str(value)) <= _MAX_PATH_LENGTH:
            self.strings[str(value)] = None
        if isinstance(value, set | frozenset):
            return _reduce_to_state(*sorted(value, key=repr))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return _reduce_to_state(compute_digest(value), getattr(value, "_mask", None))
        if isinstance(value, CodeType):
            return _reduce_to_state(value.co_code, value.co_consts, value.co_names)
        if isinstance(value, ModuleType):
            is_user_extension = is_extension_module(value) and not is_library_namespace(vars(value))
            file = is_user_extension and value.__file__
            return _reduce_to_state(value.__name__, vars(value).get("__version__"), file)
        if isinstance(value, FunctionType):
            return self._reduce_function(value)
        if isinstance(value, _MEMOIZED_FUNCTION):  # its cache may hold a file's contents from before the run
            return _reduce_to_state(*gc.get_referents(value))
        if isinstance(value, type):
            if value.__module__ == "builtins" and getattr(sys.modules["builtins"], value.__name__, None) is value:
                return NotImplemented
            members = {} if is_library_class(value) else dict(vars(value))
            return _reduce_to_state(value.__module__, value.__qualname__, value.__bases__ if members else (), members)
        if isinstance(value, staticmethod | classmethod | property):
            return _reduce_to_state(value.fget if isinstance(value, property) else value.__func__)
        if type(value) in (str, bytes, bytearray, int, float, bool, tuple, list, dict, type(None)):
            return NotImplemented
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random) or value is os.environ:
            return _reduce_to_state(type(value))  # a run reseeds every generator
        return self._reduce_instance(value)

    def _reduce_instance(self, value: Any) -> tuple[Any, ...]:
        attributes = getattr(value, "__dict__", None)
        is_complete = is_library_class(type(value)) and "_ezpickle_args" not in (attributes or ())
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # a lock, a file or a handle on a simulator
            if isinstance(value, io.IOBase):
                is_input = not value.closed and value.readable()
                return _reduce_to_state(type(value), getattr(value, "name", None) if is_input else None)
            file = getattr(value, "filename", None) or getattr(value, "_name", None)
            if not file and any(hasattr(type(value), name) for name in _CONNECTION_METHODS):
                self.connection = type(value).__name__
            return _reduce_to_state(type(value), file, None if is_complete else attributes)
        if isinstance(reduced, str):
            return _reduce_to_state(reduced, getattr(value, "__wrapped__", None))
        parts = (list(part) if isinstance(part, Iterator) else part for part in reduced)
        return _reduce_to_state(*parts, None if is_complete else attributes)

    @staticmethod
    def _reduce_function(function: FunctionType) -> tuple[Any, ...]:
        cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
        bound = cells, function.__defaults__, function.__kwdefaults__, vars(function)
        if is_library_namespace(function.__globals__):
            return _reduce_to_state(function.__module__, function.__qualname__, *bound)
        summary = summarize_code(function.__code__)
        namespaces = [function.__globals__]
        imported = [sys.modules.get(name) for name in sorted(summary.imports)]
        variables = []
        for namespace in namespaces:  # the user's modules are appended, since the names may be their attributes
            variables.append(found := {name: namespace[name] for name in sorted(summary.names) if name in namespace})
            for value in [*found.values(), *cells, *imported]:
                is_user_module = isinstance(value, ModuleType) and not is_library_namespace(vars(value))
                if is_user_module and not any(vars(value) is seen for seen in namespaces):
                    namespaces.append(vars(value))
        return _reduce_to_state(function.__code__, variables, *bound)
