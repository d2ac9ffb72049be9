"""Detection of the data that a simulator leaves unchanged, and that its copies can therefore share."""

import hashlib
import pickle
import sys
import zlib
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from samplecx.isolation.code_summary import is_library_class
from samplecx.isolation.generators import is_private_generator
from samplecx.isolation.nodes import Node, get_base_array, is_code_node, list_descendants
from samplecx.isolation.object_graph import ObjectGraph

_MIN_SHARED_LENGTH = 128  # a shorter container is fast to copy, and may be a queue that returns to its initial state


class SharedData:
    """Arrays, long containers and third-party objects that a trial run did not change.

    The arrays are made read-only, so that a later write raises an exception. `has_changed` detects other mutations.
    """

    def __init__(self, min_array_bytes: float) -> None:
        self.min_array_bytes = min_array_bytes  # if it is not 0, nothing but arrays is shared
        self.objects: dict[int, object] = {}
        self._checksummed: list[object] = []
        self._checksum = compute_checksum(self._checksummed)

    def find_candidates(self, graph: ObjectGraph) -> dict[Node, list[Node]]:
        """Return the nodes of `graph` that are expensive to copy, each with its reachable nodes."""
        candidates: dict[Node, list[Node]] = {}
        covered: set[Node] = set()
        for node in graph.nodes.values():
            if node.is_mutable and node not in covered and self._is_sharing_candidate(node.original):
                descendants = list_descendants(node)
                if not any(_prevents_sharing(x) for x in descendants):
                    candidates[node] = descendants
                    covered.update(descendants if type(node.original) in (list, dict, set) else ())
        return candidates

    def _is_sharing_candidate(self, value: Any) -> bool:
        cls = type(value)
        if issubclass(cls, np.ndarray):
            return value.nbytes >= self.min_array_bytes and not value.dtype.hasobject
        if self.min_array_bytes or not is_library_class(cls):
            return False
        if cls.__module__.partition(".")[0] not in sys.stdlib_module_names:
            return True
        return issubclass(cls, list | dict | set) and len(value) >= _MIN_SHARED_LENGTH

    def add_unchanged_groups(self, groups: Sequence[Sequence[object]], run: Callable[[], object]) -> list[int]:
        """Call `run`, share each of `groups` whose first object is unmodified afterwards, and return their indices.

        Each group is an object followed by the objects that are reachable from it.
        """
        checksums = [compute_checksum(group[0]) for group in groups]
        run()
        unchanged = [i for i, x in enumerate(checksums) if x is not None and x == compute_checksum(groups[i][0])]
        for index in unchanged:
            root = groups[index][0]
            if id(root) not in self.objects and not isinstance(root, np.ndarray):
                self._checksummed.append(root)
            for value in groups[index]:
                if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                    value.flags.writeable = False
                self.objects[id(value)] = value
        self._checksum = compute_checksum(self._checksummed)
        return unchanged

    def has_changed(self) -> bool:
        return bool(self._checksummed) and compute_checksum(self._checksummed) != self._checksum


def _prevents_sharing(node: Node) -> bool:
    """Return True if `node` is a private generator, or user code or a native member, which no checksum covers."""
    is_user_code = is_code_node(node) and node.create is not None
    return is_user_code or node.is_native_member or is_private_generator(node.original)


def compute_checksum(value: object) -> bytes | None:
    """Return a checksum of `value` that is valid within this process, or None if `value` cannot be pickled."""
    checksum = hashlib.sha256()
    try:
        _ChecksumPickler(SimpleNamespace(write=checksum.update), protocol=5).dump(value)
    except Exception:  # pickling hooks may raise anything
        return None
    return checksum.digest()


class _ChecksumPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is not int and isinstance(value, type | FunctionType | ModuleType):
            return int, (id(value),)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            base = get_base_array(value)
            return int, (zlib.crc32(base.ravel("K").view(np.uint8).data) if base.flags.writeable else 0, value.shape)
        if "_ezpickle_args" in getattr(value, "__dict__", ()):
            return int, (), vars(value)
        return NotImplemented
