"""Comparison of traced graphs with the untraced functions, on recorded calls."""

import contextlib
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from samplecx.compiler.ir.graph import Graph
from samplecx.compiler.ir.interpreter import evaluate_graph
from samplecx.compiler.tracing.call import CallSpec, TracingError, copy_calls
from samplecx.compiler.tracing.traced_function import TracedFunction
lazy from samplecx.isolation.generators import monitor_global_usage
lazy from samplecx.isolation.object_graph import ObjectGraph

_PROBE_SCALES = (0.1, 1.0, 1.0, 3.0, 10.0, 100.0)  # relative to 1 + |input|
_PROBE_COUNT = 3 * len(_PROBE_SCALES)
_RELATIVE_TOLERANCE = 1e-7
_ABSOLUTE_TOLERANCE = 1e-11  # relative to the largest input or output
_ROUNDING_SCALE = 1e-12  # a relative perturbation of the inputs that models accumulated rounding error
_ROUNDING_TRIAL_COUNT = 8
_BATCH_ELEMENTS = 1 << 20
_MISMATCH_HINT = (
    "the function must depend on its arguments only: no random numbers (pass noise= instead), no state stored "
    "between calls (include it in s, or accept t), and no writes to arrays created outside it"
)
_RANDOM_MESSAGE = "draws random numbers, but must depend on its arguments only; pass noise= or randomize= instead"


class RecordedCall(NamedTuple):
    t: int
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    is_visited: bool  # the system reaches these inputs, so even NaN and infinity must match


class CallRecorder:
    """A log of untraced calls on one isolated copy of the functions, whose state persists between the calls."""

    def __init__(self, calls: Iterable[CallSpec]) -> None:
        self.calls = copy_calls(calls)
        self.records: dict[str, list[RecordedCall]] = {name: [] for name in self.calls}
        self._user_calls = [call for call in self.calls.values() if not call.is_builtin]
        self._initial_states = {call.name: _capture_function_state(call.function) for call in self._user_calls}

    def record_call(
        self, name: str, t: int, inputs: Sequence[np.ndarray], is_visited: bool = False
    ) -> list[np.ndarray] | None:
        """Call the function `name` and return its outputs, or None if `inputs` are outside its domain."""
        try:
            outputs = self.calls[name].call_untraced_function(t, inputs)
        except Exception:  # the user's code may raise anything
            return None
        if [x.size for x in outputs] != list(sizes := self.calls[name].output_sizes):
            raise TracingError(name, f"returns shape {outputs[0].shape} at t = {t}, expected {sizes[0]} elements")
        self.records[name].append(RecordedCall(t, inputs, outputs, is_visited))
        return outputs

    @np.errstate(over="ignore")  # a recorded input may be near the largest float
    def record_probes(self, traced: Mapping[str, TracedFunction]) -> None:
        """Record calls at inputs far from the recorded ones, to cover branches that few rollouts execute."""
        rng = np.random.default_rng(0)
        for call in self._user_calls:
            with monitor_global_usage() as usage:
                self.record_call(call.name, 0, call.examples, is_visited=True)
            if usage:
                raise TracingError(call.name, _RANDOM_MESSAGE)
            phases = traced[call.name].phases
            centers = [record.inputs for record in self.records[call.name]] or [call.examples]
            first_times = np.unique(phases, return_index=True)[1].repeat(len(_PROBE_SCALES))
            times = [*rng.integers(len(phases), size=_PROBE_COUNT), *(first_times if phases.any() else ())]
            for index, t in enumerate(times):
                scale = _PROBE_SCALES[index % len(_PROBE_SCALES)]
                center = centers[rng.integers(len(centers))]
                self.record_call(call.name, int(t), [_perturb_values(x, scale * (1 + abs(x)), rng) for x in center])

    def has_changed_state(self) -> bool:
        """Return True if a call mutated an object reachable from the functions. Raise if it is a random generator."""
        has_changed = False
        for name, (initial_values, initial_generators) in self._initial_states.items():
            values, generators = _capture_function_state(self.calls[name].function)
            if generators != initial_generators:
                raise TracingError(name, _RANDOM_MESSAGE)
            has_changed |= values != initial_values
        return has_changed

    def validate_graphs(self, traced: Mapping[str, TracedFunction]) -> None:
        for call in self._user_calls:
            for graph, constants, records in iterate_batches(traced[call.name], self.records[call.name]):
                _compare_batch(call.name, graph, constants, records)


def _capture_function_state(function: object) -> tuple[list[object], list[str]]:
    """Return the primitive values and the random generator states that are reachable from `function`."""
    values: list[object] = []
    generators = []
    for node in ObjectGraph(function).nodes.values():
        items = node.referenced_objects
        if isinstance(value := node.original, np.ndarray):
            items = [hash(value.tobytes())] if node.is_mutable else []
        elif type(value) in (list, dict):
            items = [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, np.number | np.bool_):
            items = [value.tobytes()]
        elif isinstance(value, np.random.BitGenerator):
            generators.append(repr(value.state))
        elif isinstance(value, np.random.RandomState | random.Random):
            with contextlib.suppress(NotImplementedError):  # SystemRandom has no state
                generators.append(repr(value.__reduce__()[2]))
        values.append([item if isinstance(item, int | float | str | bytes) else None for item in items])
    return values, generators


def _perturb_values(values: np.ndarray, scale: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(values + scale * rng.uniform(-1, 1, values.shape))


def iterate_batches(
    traced: TracedFunction, records: Sequence[RecordedCall]
) -> Iterable[tuple[Graph, np.ndarray, list[RecordedCall]]]:
    """Yield (graph, constants, batch) for batches of `records` that share one graph of `traced`."""
    rows = np.array([record.t for record in records], int).clip(max=len(traced.phases) - 1)
    for phase, graph in enumerate(traced.graphs):
        indices = np.flatnonzero(traced.phases[rows] == phase)
        batch_size = max(1, _BATCH_ELEMENTS // sum(step.size for step in graph.instructions))
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            constants = traced.constants[rows[batch]] if traced.is_time_varying else traced.constants
            yield graph, constants, [records[index] for index in batch]


def stack_columns(rows: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Return one array of shape (row count, size) for each position in `rows`."""
    return [np.reshape([x.ravel() for x in column], (len(column), -1)) for column in zip(*rows, strict=True)]


@np.errstate(all="ignore")
def _compare_batch(name: str, graph: Graph, constants: np.ndarray, records: list[RecordedCall]) -> None:
    inputs = stack_columns(record.inputs for record in records)
    expected = np.hstack(stack_columns(record.outputs for record in records))
    actual = np.hstack(evaluate_graph(graph, inputs, constants))
    is_finite = np.isfinite(expected) & np.isfinite(actual)
    scale = np.abs(np.hstack([np.where(is_finite, expected, 0.0), *inputs])).max(axis=1, keepdims=True)
    excess = np.abs(actual - expected) - _RELATIVE_TOLERANCE * np.abs(expected) - _ABSOLUTE_TOLERANCE * scale
    is_visited = np.array([[record.is_visited] for record in records])
    differs = np.where(is_finite, excess > 0, is_visited & (np.isfinite(expected) != np.isfinite(actual)))
    if not differs.any():
        return
    # Rounding explains a difference near a discontinuity or a singular matrix, where tiny changes have that effect.
    rng = np.random.default_rng(0)
    for _ in range(_ROUNDING_TRIAL_COUNT):
        perturbed = [_perturb_values(x, _ROUNDING_SCALE * abs(x), rng) for x in inputs]
        nearby = np.hstack(evaluate_graph(graph, perturbed, constants))
        differs &= ~(np.abs(nearby - actual) >= excess / 4) & (np.isfinite(nearby) == np.isfinite(actual))
    if differs.any():
        row, column = np.argwhere(differs)[0]
        values = f"{expected[row, column]:.9g} when called but {actual[row, column]:.9g} when traced"
        raise TracingError(name, f"returns {values}, at t = {records[row].t}; {_MISMATCH_HINT}")
