"""Tracing of functions, once or at each time step, with validation of the graphs against untraced calls."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

import samplecx.compiler.tracing.numpy_linalg  # noqa: F401  (registers its functions)
from samplecx.compiler.ir.graph import Graph, Node, build_graph
from samplecx.compiler.tracing.call import CallSpec, TracingError, copy_calls, format_error_location
from samplecx.compiler.tracing.context import ACTIVE_CONTEXT, TraceContext
from samplecx.compiler.tracing.numpy_namespace import ProxyFactory
from samplecx.compiler.tracing.traced_function import TracedFunction
from samplecx.compiler.tracing.tracer import Tracer, convert_to_tracer
lazy from samplecx.compiler.tracing.comparison import CallRecorder

_MAX_GRAPH_COUNT = 64


def trace_function(call: CallSpec, call_count: int = 1) -> TracedFunction:
    """Trace `call`, whose function has no time index parameter. One rollout calls it `call_count` times."""
    return trace_functions([call], {call.name: call_count})[call.name]


def trace_functions(
    calls: Sequence[CallSpec],
    call_counts: Mapping[str, int],
    timed_names: Collection[str] = (),
    record_rollouts: Callable[[CallRecorder], None] | None = None,
) -> dict[str, TracedFunction]:
    """Trace `calls`, which may share objects. One rollout calls each `call_counts[name]` times, in the given order.

    Python may branch on t or index by it, so the functions in `timed_names` are traced at every step.
    `record_rollouts` records the untraced calls that the graphs are compared with. The user's objects are not modified.
    """
    trace_counts = {name: count if name in timed_names else 1 for name, count in call_counts.items()}
    first_errors: dict[str, TracingError] = {}
    while True:
        try:
            traced = _TracingSession(calls, first_errors).trace_steps(trace_counts)
            if all(call.is_builtin for call in calls):
                return traced
            recorder = CallRecorder(calls)
            if record_rollouts:
                record_rollouts(recorder)
            recorder.record_probes(traced)
            has_changed_state = recorder.has_changed_state()
            recorder.validate_graphs(traced)
            if has_changed_state:
                _TracingSession(calls, first_errors).validate_repeatability(traced, call_counts)
            return traced
        except TracingError as error:
            # The function may fill an array created outside it, or call a helper through its class: retry it once.
            name = error.function_name
            if (first := first_errors.setdefault(name, error)) is not error:
                error_hint = next(call.error_hint for call in calls if call.name == name)
                raise TracingError(name, first.reason + error_hint) from first.__cause__


class _TracingSession:
    """A sequence of traced calls on one isolated copy of the functions, whose state persists between the calls."""

    def __init__(self, calls: Sequence[CallSpec], deep_proxy_names: Collection[str]) -> None:
        self._calls = copy_calls(calls)
        self._context = TraceContext()
        shallow, deep = ProxyFactory(is_deep=False), ProxyFactory(is_deep=True)
        self._factories = {name: deep if name in deep_proxy_names else shallow for name in self._calls}

    def _list_calls(self, counts: Mapping[str, int]) -> list[tuple[int, str]]:
        return [(t, name) for t in range(max(counts.values())) for name in self._calls if t < counts[name]]

    def trace_steps(self, counts: Mapping[str, int]) -> dict[str, TracedFunction]:
        """Trace the first `counts[name]` time steps of each function, and merge equal graphs."""
        phase_indices: dict[str, dict[Graph, int]] = {name: {} for name in self._calls}
        steps: dict[str, list[tuple[int, np.ndarray]]] = {name: [] for name in self._calls}
        for t, name in self._list_calls(counts):
            graph, constants = self._trace_call(self._calls[name], t)
            steps[name].append((phase_indices[name].setdefault(graph, len(phase_indices[name])), constants))
            if len(phase_indices[name]) > _MAX_GRAPH_COUNT:
                hint = "use t to select constants (weights[t] @ s) instead of operations or indices (s[t])"
                raise TracingError(name, f"traces to over {_MAX_GRAPH_COUNT} distinct graphs by t = {t}; {hint}")
        return {name: _build_traced_function(tuple(phase_indices[name]), steps[name]) for name in self._calls}

    def validate_repeatability(self, traced: Mapping[str, TracedFunction], counts: Mapping[str, int]) -> None:
        """Raise if a call's graph differs between two rollouts, as with a call counter but not a write-only log."""
        for t, name in 2 * self._list_calls(counts):
            if self._calls[name].is_builtin:
                continue
            graph, constants = self._trace_call(self._calls[name], t)
            expected_graph, expected_constants = traced[name].get_graph(t)
            if graph != expected_graph or constants.tobytes() != expected_constants[: len(constants)].tobytes():
                hint = "it must depend on its arguments only: accept t as a third argument; store other state in s"
                raise TracingError(name, f"changes with the number of earlier calls, at t = {t}; {hint}")

    def _trace_call(self, call: CallSpec, t: int) -> tuple[Graph, np.ndarray]:
        inputs = [Node("input", (), x.size) for x in call.examples]
        try:
            with ACTIVE_CONTEXT.set(self._context):
                tracers = (Tracer.from_node(node, x.shape) for node, x in zip(inputs, call.examples, strict=True))
                results = call.invoke(self._factories[call.name].get_proxy(call.function), t, *tracers)
                graph, constants = build_graph(inputs, [convert_to_tracer(result).to_node() for result in results])
                self._context.end_call(graph, constants)
        except Exception as error:  # the user's code may raise anything
            cause = self._context.error or error
            location = format_error_location(cause) or format_error_location(error)
            raise TracingError(call.name, f"cannot be traced{location}: {cause}") from error
        if (sizes := [graph.instructions[index].size for index in graph.outputs]) != list(call.output_sizes):
            raise TracingError(call.name, f"returns {sizes[0]} elements at t = {t}, expected {call.output_sizes[0]}")
        return graph, constants


def _build_traced_function(graphs: tuple[Graph, ...], steps: list[tuple[int, np.ndarray]]) -> TracedFunction:
    table = np.zeros((len(steps), max(len(constants) for _, constants in steps)))
    for row, (_, constants) in zip(table, steps, strict=True):
        row[: len(constants)] = constants
    return TracedFunction(graphs, np.array([phase for phase, _ in steps]), table)
