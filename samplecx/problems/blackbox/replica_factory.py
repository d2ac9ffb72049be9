"""The construction of replicas, and the trial runs that validate them.

The trials determine what replicas can share, and reject a simulator that depends on state outside its replica.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from samplecx.errors import InputError
from samplecx.isolation import generators
from samplecx.isolation.generators import GlobalStreams, SeedSource, is_private_generator
from samplecx.isolation.nodes import Node
from samplecx.isolation.object_graph import ObjectGraph
from samplecx.isolation.sharing import SharedData
from samplecx.problems.base import Problem
from samplecx.problems.blackbox.replicas import EXPLORATORY_SEED, Replicas, ReplicaSpec
lazy from samplecx.isolation.fork import call_in_child_process

_MAX_COPIED_BYTES = 1 << 30  # in the replicas that exist at one time
_MIN_CHILD_TIMEOUT_SECONDS = 10.0
_CONNECTION_METHODS = ("fileno", "cursor", "communicate", "submit", "apply_async")


class SharedDataChanged(Exception):
    """Raised when a replica writes to data that all replicas share."""


@dataclass
class ReplicaSlot:
    """The generators, and optionally the objects, that successive replicas with the same index reuse."""

    generators: tuple[Any, ...]
    objects: tuple[Any, ...] | None = None  # only if the whole replica is reused


class Template:
    """The prototype objects from which replicas are copied. They are never executed."""

    def __init__(self, objects: Sequence[object], shared: SharedData) -> None:
        def is_leaf(value: object) -> bool:  # a problem makes its own replicas
            return id(value) in shared.objects or is_private_generator(value) or Problem in type(value).__mro__

        self.graph = ObjectGraph(*objects, is_leaf=is_leaf)
        self.generator_nodes = [node for node in self.graph.nodes.values() if is_private_generator(node.original)]
        self.generators = tuple(node.original for node in self.generator_nodes)
        self.copy_objects = self.graph.build_copier(self.generator_nodes)
        self._copy_generators = ObjectGraph(*self.generators).build_copier()

    def create_slot(self) -> ReplicaSlot:
        return ReplicaSlot(self._copy_generators())

    def count_copied_bytes(self) -> int:
        arrays = (node.original for node in self.graph.nodes.values() if node.is_mutable)
        return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))


@dataclass(eq=False)
class ReplicaFactory:
    """A factory of replicas, for one assumption about which data is shared and which global generators are used."""

    spec: ReplicaSpec
    shared: SharedData
    usage: set[str]
    template: Template = field(init=False)
    reuses_replicas: bool = False  # because their handles are expensive or impossible to create for every run
    max_concurrent: int = 1
    expected: list[np.ndarray] = field(default_factory=list)  # the trial run with seed 0
    idle_slots: list[list[ReplicaSlot]] = field(default_factory=list)

    def create_replicas(self, template: Template, slots: list[ReplicaSlot], seed: int, count: int) -> Replicas:
        while len(slots) < count:
            slots.append(
                self._create_slot_after_trials(template, [1]) if self.reuses_replicas else template.create_slot()
            )
        objects = [slot.objects or template.copy_objects(*slot.generators) for slot in slots[:count]]
        return self._seed_replicas(objects, slots, seed)

    def _seed_replicas(self, objects: list[tuple[Any, ...]], slots: list[ReplicaSlot], seed: int) -> Replicas:
        if not (self.usage or slots[0].generators):
            return Replicas(objects, None)
        source = SeedSource(seed)
        for slot in slots[: len(objects)]:
            for generator in slot.generators:
                generators.reseed_generator(generator, source)
        activate = GlobalStreams(self.usage, source, len(objects)).activate_stream if self.usage else None
        return Replicas(objects, activate)

    def _start_trial(self, slot: ReplicaSlot, seed: int) -> Iterator[np.ndarray]:
        assert slot.objects is not None
        return self.spec.run_trial(self._seed_replicas([slot.objects], [slot], seed), seed)

    def _create_slot_after_trials(
        self, template: Template, seeds: Sequence[int], slot: ReplicaSlot | None = None
    ) -> ReplicaSlot:
        """Return a slot with a replica that has run once for each of `seeds`."""
        slot = slot or template.create_slot()
        slot.objects = slot.objects or template.copy_objects(*slot.generators)
        for seed in seeds:
            list(self._start_trial(slot, seed))
            slot.generators = Template(slot.objects, self.shared).generators  # it may have created some
        return slot

    def _run_first_trial(self, template: Template, seed: int) -> tuple[ReplicaSlot, Template, list[np.ndarray]]:
        """Run a new replica of `template` with `seed`, and mark its unmodified data as shared.

        Return its slot, an unused copy of `template` that refers to that data, and the run's outputs.
        """
        candidates, slot = self.shared.find_candidates(template.graph), template.create_slot()
        outputs: list[np.ndarray] = []
        nodes = list(dict.fromkeys(node for group in candidates.values() for node in group if node.create))
        values = template.graph.build_copier(template.generator_nodes, nodes)(*slot.generators)
        root_count = len(template.graph.roots)
        slot.objects, copies = values[:root_count], dict(zip(nodes, values[root_count:], strict=True))
        groups = [[node for node in group if node in copies] for group in candidates.values()]

        def run_monitored_trial() -> None:
            with generators.monitor_global_usage() as usage:
                outputs.extend(self._start_trial(slot, seed))
            self.usage |= usage

        unchanged = self.shared.add_unchanged_groups(
            [[copies[node] for node in group] for group in groups], run_monitored_trial
        )
        shared: dict[Node, Any] = {node: copies[node] for index in unchanged for node in groups[index]}
        copy_objects = template.graph.build_copier([*template.generator_nodes, *shared])
        return slot, Template(copy_objects(*template.create_slot().generators, *shared.values()), self.shared), outputs

    def calibrate_template(self, original: Template) -> bool:
        """Build and validate the template of `original`. Return False if new global usage invalidates the trials."""
        known_usage, start_time = set(self.usage), time.monotonic()
        slot, unused, self.expected = self._run_first_trial(original, 1 if self.spec.is_reusable else 0)
        self.template = unused
        if self.spec.is_reusable and self.usage == known_usage:
            # Copying a used replica keeps what it loads, compiles or creates at its first run.
            assert slot.objects is not None
            used = Template(slot.objects, self.shared)
            self.reuses_replicas = any(not isinstance(handle, ModuleType) for handle in used.graph.handles)
            if self.reuses_replicas:
                slot.generators = used.generators
                self.expected = list(self._start_trial(slot, 0))
            else:
                slot, self.template, self.expected = self._run_first_trial(used, 0)
        if self.usage != known_usage:
            return False
        is_concurrent = self.spec.is_interleaved and self._check_interleaving()
        if not is_concurrent:
            self._check_reproducibility()
        self._compare_with_original(original, _MIN_CHILD_TIMEOUT_SECONDS + 3 * (time.monotonic() - start_time))
        if self.spec.is_reusable:
            self._check_independence(slot, unused)
        if self.shared.has_changed():
            raise SharedDataChanged
        if is_concurrent:
            self.max_concurrent = max(1, _MAX_COPIED_BYTES // (self.template.count_copied_bytes() + 1))
        return True

    def _start_new_trial(self, seed: int) -> Iterator[np.ndarray]:
        return self.spec.run_trial(self.create_replicas(self.template, [], seed, 1), seed)

    def _check_interleaving(self) -> bool:
        """Return True if a replica's outputs are unchanged when its steps are interleaved with another replica's."""
        slots = [self._create_slot_after_trials(self.template, [1] if self.reuses_replicas else []) for _ in range(2)]
        trial, other = self._start_trial(slots[0], 0), self._start_trial(slots[1], 2)

        def step_other_replica(output: np.ndarray) -> np.ndarray:
            with generators.lock_global_generators() if self.usage else nullcontext():
                next(other, None)
            return output

        return _are_outputs_equal(_collect_outputs(map(step_other_replica, trial)), self.expected)

    def _check_reproducibility(self) -> None:
        if not _are_outputs_equal(list(self._start_new_trial(0)), self.expected):
            handles = f" (it refers to {_format_type_names(x)})" if (x := self.template.graph.handles) else ""
            raise InputError(
                f"{self.spec.name} returns different results for the same seed: it uses an unseeded random generator, "
                f"a clock, or state that cannot be copied{handles}; draw random numbers from "
                f"{self.spec.seeded_source}, and store state in Python objects"
            )

    def _compare_with_original(self, original: Template, timeout_seconds: float) -> None:
        """Compare replicas with `original`, run in a child process, because the object graph omits native memory.

        A shared handle retains its settings and rarely references a copied object, so it passes if no child can run.
        """
        unverified = original.graph.unverified + self.template.graph.unverified
        handles = [x for x in original.graph.handles if not isinstance(x, ModuleType)]
        if not (unverified or handles):
            return

        def run_original_trial(seed: int) -> list[np.ndarray]:
            slot = ReplicaSlot(original.generators, self.spec.objects)
            self._create_slot_after_trials(original, [1] if self.spec.is_reusable else [], slot)
            return _collect_outputs(self._start_trial(slot, seed))

        objects = [node.original for node in original.graph.nodes.values()]
        has_connection = any(hasattr(type(x), name) for x in handles for name in _CONNECTION_METHODS)
        for seed in (0, EXPLORATORY_SEED):  # a child that used a connection would corrupt it for this process
            outputs = (
                None
                if has_connection
                else call_in_child_process(partial(run_original_trial, seed), objects, timeout_seconds)
            )
            if not (outputs or unverified):
                return
            if outputs is None or not _are_outputs_equal(outputs, _collect_outputs(self._start_new_trial(seed))):
                result = (
                    "cannot be compared with it in a forked process" if outputs is None else "returns other results"
                )
                raise InputError(
                    f"a copy of {self.spec.name} {result}: copying {_format_type_names(unverified + handles)} may drop "
                    "a native setting, or detach an array view from its native buffer; apply native settings in the "
                    "constructor or at each reset, and re-read such arrays from the native object on each access"
                )

    def _check_independence(self, slot: ReplicaSlot, unused: Template) -> None:
        """Raise InputError if the outputs in `slot` depend on earlier runs, except via lazily created generators."""

        def has_expected_outputs(slot: ReplicaSlot) -> bool:
            return _are_outputs_equal(list(self._start_trial(slot, 0)), self.expected)

        if not has_expected_outputs(slot) or not any(
            has_expected_outputs(self._create_slot_after_trials(unused, x)) for x in ([], [2])
        ):
            raise InputError(
                f"{self.spec.name} keeps state from one {'episode' if self.spec.is_interleaved else 'call'} to the "
                "next that changes its results, so its draws would not be independent; reinitialize that state, "
                f"or draw it from {self.spec.seeded_source}"
            )


def _collect_outputs(trial: Iterator[np.ndarray]) -> list[np.ndarray]:
    """Return the outputs of `trial` up to the first ValueError, which exploration or interleaving may cause."""
    outputs: list[np.ndarray] = []
    with suppress(ValueError):
        outputs.extend(trial)
    return outputs


def _format_type_names(objects: Sequence[object]) -> str:
    return ", ".join(sorted({(x if isinstance(x, ModuleType) else type(x)).__name__ for x in objects}))


def _are_outputs_equal(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    """Return True if `first` and `second` are equal up to rounding, which varies in multithreaded numerical code."""
    if [x.shape for x in first] != [x.shape for x in second]:
        return False
    with np.errstate(all="ignore"):
        return np.allclose(np.array(first, float), np.array(second, float), rtol=1e-6, atol=0, equal_nan=True)
