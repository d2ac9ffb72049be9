"""Thread-safe access to replicas, their recalibration after a write to shared data, and their transfer to workers."""

import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
lazy import cloudpickle

from samplecx.errors import InputError
from samplecx.isolation import generators
from samplecx.isolation.generators import is_private_generator
from samplecx.isolation.object_graph import ObjectGraph
from samplecx.isolation.recording import AccessLog
from samplecx.isolation.sharing import SharedData
from samplecx.problems.blackbox.replica_factory import ReplicaFactory, SharedDataChanged, Template
from samplecx.problems.blackbox.replicas import CreateReplicas, ReplicaSpec

_MIN_SHARED_ARRAY_BYTES = (0, 1 << 20, math.inf)  # each write to shared data selects the next threshold
_READ_ONLY_MESSAGE = re.compile("read.?only|write?able", re.IGNORECASE)
_MAX_STEPS_COMPARED_ON_WORKER = 10  # another CPU rounds differently, and chaotic dynamics amplify that

# One lock serialises all simulators: they need not be thread-safe, and the GIL would serialise them anyway.
_simulator = SimpleNamespace(lock=threading.RLock())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_simulator, "lock", threading.RLock()))


class Replicator:
    """A provider of replicas of `spec.objects` in their current state. The constructor runs the trials."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self.spec = spec
        self.access_log = AccessLog()
        self._lock = threading.RLock()
        with _simulator.lock if spec.is_interleaved else nullcontext(), self.access_log:
            self._factory = self._build_factory(_MIN_SHARED_ARRAY_BYTES, set())
        handles = self._factory.template.graph.handles
        self._is_thread_safe = not (handles or self._factory.reuses_replicas or self.access_log.written_paths)

    def _build_factory(self, thresholds: Sequence[float], usage: set[str]) -> ReplicaFactory:
        while True:
            factory = ReplicaFactory(self.spec, SharedData(thresholds[0]), usage)
            original = Template(self.spec.objects, factory.shared)
            usage |= generators.find_global_usage(original.graph)
            try:
                with generators.lock_global_generators() if usage else nullcontext():
                    if factory.calibrate_template(original):
                        return factory
            except Exception as error:
                if not _is_write_to_shared_data(error, factory):
                    raise
                thresholds = thresholds[1:]

    @property
    def trial_outputs(self) -> list[np.ndarray]:
        """Return the outputs of `spec.run_trial` for seed 0."""
        return self._factory.expected

    def run_on_replicas[T](self, function: Callable[[CreateReplicas, int], T]) -> T:
        """Return `function(create_replicas, max_concurrent)`, retrying if `function` writes to shared data.

        Each call of `create_replicas` invalidates the replicas from the previous call.
        """
        own_lock = nullcontext() if self._is_thread_safe else self._lock
        with _simulator.lock if self.spec.is_interleaved else own_lock, self.access_log:
            while True:
                factory = self._factory
                try:
                    return self._run_attempt(factory, function)
                except Exception as error:
                    if not _is_write_to_shared_data(error, factory):
                        raise
                with self._lock:
                    if factory is self._factory:
                        larger = [x for x in _MIN_SHARED_ARRAY_BYTES if x > factory.shared.min_array_bytes]
                        self._factory = self._build_factory(larger, factory.usage)

    def _run_attempt[T](self, factory: ReplicaFactory, function: Callable[[CreateReplicas, int], T]) -> T:
        try:
            slots = factory.idle_slots.pop()
        except IndexError:
            slots = []
        try:
            with generators.lock_global_generators() if factory.usage else nullcontext():
                return function(partial(factory.create_replicas, factory.template, slots), factory.max_concurrent)
        finally:
            factory.idle_slots.append(slots)
            # A sampler's calls cost less than this check, and do not depend on what earlier ones changed.
            if self.spec.is_interleaved and factory.shared.has_changed():
                raise SharedDataChanged

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the spec and the trial outputs, which a worker process compares with its own trial runs."""
        expected = self.trial_outputs[:_MAX_STEPS_COMPARED_ON_WORKER]
        graph = ObjectGraph(*self.spec.objects)
        members = [(x.original, x.create, x.arguments) for x in graph.nodes.values() if x.is_native_member]
        attributes = _list_unpickled_attributes(graph)
        return _restore_replicator, (self.spec, attributes, members, generators.GLOBAL_GENERATORS, expected)


def _is_write_to_shared_data(error: Exception, factory: ReplicaFactory) -> bool:
    if factory.shared.min_array_bytes == math.inf or not factory.shared.objects:
        return False
    return isinstance(error, SharedDataChanged) or bool(_READ_ONLY_MESSAGE.search(str(error)))


def _list_unpickled_attributes(graph: ObjectGraph) -> list[tuple[object, str, object]]:
    """Return (owner, name, value) for the picklable attributes in `graph` that Gymnasium's EzPickle omits."""
    attributes = []
    for node in graph.nodes.values():
        if node.create is object.__new__ and "_ezpickle_args" in getattr(node.original, "__dict__", ()):
            for name, value in vars(node.original).items():
                with suppress(Exception):  # the constructor recreates what cannot be pickled
                    cloudpickle.dumps(value)
                    attributes.append((node.original, name, value))
    return attributes


def _restore_replicator(
    spec: ReplicaSpec, attributes: list[tuple], members: list[tuple], global_copies: tuple, expected: list[np.ndarray]
) -> Replicator:
    for owner, name, value in attributes:
        vars(owner)[name] = value
    # Pickling has replaced each reference to a global generator by one to a copy, which would count as private.
    graph = ObjectGraph(*spec.objects, is_leaf=is_private_generator)
    for member, create, (owner,) in members:  # pickling has separated them
        if id(member) in graph.nodes:
            graph.link_native_member(graph.nodes[id(member)], graph.nodes[id(owner)], create)
    pairs = zip(map(id, global_copies), generators.GLOBAL_GENERATORS, strict=True)
    if (replaced := {graph.nodes[key]: generator for key, generator in pairs if key in graph.nodes}) or members:
        spec = replace(spec, objects=graph.build_copier(list(replaced))(*replaced.values()))
    replicator = Replicator(spec)
    actual, original = np.array(replicator.trial_outputs[: len(expected)], float), np.array(expected, float)
    scale = np.abs(original[np.isfinite(original)]).max(initial=0)
    if actual.shape != original.shape or not np.allclose(actual, original, 1e-4, 1e-6 * scale, equal_nan=True):
        raise InputError(
            f"{spec.name} returns different results on a worker than in this process: a module global, a file or an "
            "attribute that is not pickled differs on the worker; run without executor or --scheduler"
        )
    return replicator
