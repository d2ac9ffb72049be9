"""Rollouts of a system's untraced Python functions, against which its traced graphs are validated."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from samplecx.compiler.ir.autodiff import build_vjp_graph
from samplecx.compiler.ir.graph import Graph
from samplecx.compiler.ir.interpreter import evaluate_graph
from samplecx.compiler.tracing.comparison import CallRecorder, RecordedCall, iterate_batches, stack_columns
from samplecx.compiler.tracing.traced_function import TracedFunction
from samplecx.problems.control.problem import ControlProblem

_EXPLORATORY_STEPS = 40  # in all further rollouts together
_EXPLORATORY_ACTION_NOISE = 0.5  # of 1 + |action|
_MAX_STATE = 1e100
_KINK_SEARCH_STEPS = 200
_KINK_OFFSET = 2.0**-40  # of 1 + |theta|
_MAX_KINK_DISTANCE = 1e-8  # the relative distance beyond which perturbed rollouts have separated
# The operations that select a branch by comparing two operands, or one with 0. A network's ReLU keeps slope 0 at 0.
_BRANCHING = ("less", "less_equal", "equal", "not_equal", "maximum", "minimum", "absolute", "sign")
DEPENDENT_INPUTS = {"policy": (0, 1, 2), "step": (0, 1), "reward": (0, 1)}  # the positions that depend on theta


@np.errstate(all="ignore")
def _record_rollout(
    problem: ControlProblem, recorder: CallRecorder, seed: int, step_count: int, action_noise: float = 0.0
) -> None:
    """Record the first `step_count` steps of one rollout, or fewer if it diverges or leaves a function's domain."""
    rng, policy = np.random.default_rng(seed), problem.policy
    is_visited = not action_noise

    def add_noise(values: np.ndarray, name: str, t: int) -> np.ndarray:
        if (noise := problem.noises.get(name)) is None or not (scale := noise.get_scale(t)).any():
            return values
        return values + noise.transform_normals(rng.standard_normal(noise.normals_shape), scale)

    state, physical = add_noise(problem.s0, "start", 0), add_noise(problem.randomization_means, "physical", 0)
    memory = policy.initial_memory
    for t in range(step_count):
        inputs = [policy.theta[t] if policy.is_open_loop else policy.theta, add_noise(state, "observation", t), memory]
        is_bounded = np.abs(state).max() < _MAX_STATE
        if not (is_bounded and (outputs := recorder.record_call("policy", t, inputs, is_visited))):
            return
        action, memory = outputs[0].ravel(), outputs[1].reshape(memory.shape)
        if action_noise:
            action = action + action_noise * (1 + np.abs(action)) * rng.standard_normal(action.size)
        inputs = [state, action, physical]
        if not (np.abs(action).max() < _MAX_STATE and recorder.record_call("reward", t, inputs, is_visited)):
            return
        if t + 1 == problem.horizon or not (outputs := recorder.record_call("step", t, inputs, is_visited)):
            return
        state = add_noise(outputs[0].ravel(), "process", t)


def record_rollouts(problem: ControlProblem, recorder: CallRecorder) -> None:
    """Record in `recorder` one complete rollout of `problem`, and several with action noise to cover PG and FD."""
    _record_rollout(problem, recorder, 0, problem.horizon)
    step_count = min(problem.horizon, _EXPLORATORY_STEPS)
    for seed in range(1, 1 + _EXPLORATORY_STEPS // max(step_count, 10)):
        _record_rollout(problem, recorder, seed, step_count, _EXPLORATORY_ACTION_NOISE)


def compute_kink_offset(theta: np.ndarray) -> np.ndarray:
    """Return a perturbation of `theta` in a generic direction, which moves a rollout off theta-dependent kinks."""
    return _KINK_OFFSET * (1 + np.abs(theta)) * np.random.default_rng(0).uniform(0.5, 1, theta.shape)


def find_inconsistent_kinks(problem: ControlProblem, functions: Mapping[str, TracedFunction]) -> tuple[str, ...]:
    """Return the `functions` whose chain-rule derivative at a visited kink is not the mean one-sided derivative.

    For example, both factors of sign(a) * minimum(abs(a), 2) are 0 at a = 0, but the product has slope 1.
    """
    if not any(list_branches(graph, name) for name, traced in functions.items() for graph in traced.graphs):
        return ()
    calls = [call for call, _ in problem.build_calls().values()]
    offset, step_count = compute_kink_offset(problem.theta), min(problem.horizon, _KINK_SEARCH_STEPS)

    def record_perturbed_calls(sign: int) -> dict[str, list[RecordedCall]]:
        recorder = CallRecorder(calls)
        _record_rollout(problem.at(problem.theta + sign * offset), recorder, 0, step_count)
        return recorder.records

    centre = record_perturbed_calls(0)
    names = [name for name, traced in functions.items() if has_equal_operands(name, traced, centre[name])]
    if not names:
        return ()
    sides = centre, record_perturbed_calls(1), record_perturbed_calls(-1)
    return tuple(name for name in names if differs_from_mean_slope(name, functions[name], [x[name] for x in sides]))


def list_branches(graph: Graph, name: str) -> list[tuple[int, ...]]:
    """Return the operands of each branching instruction in `graph` that depends on theta."""
    descendants = (graph.instructions[i] for i in graph.find_descendants(DEPENDENT_INPUTS[name]))
    return [instruction.args for instruction in descendants if instruction.op in _BRANCHING]


def has_equal_operands(name: str, traced: TracedFunction, records: list[RecordedCall]) -> bool:
    for graph, constants, batch in iterate_batches(traced, records):
        if branches := list_branches(graph, name):
            indices = tuple({index for operands in branches for index in operands})
            results = evaluate_graph(replace(graph, outputs=indices), stack_columns(x.inputs for x in batch), constants)
            values = dict(zip(indices, results, strict=True))
            if any((values[args[0]] == (values[args[1]] if len(args) > 1 else 0)).any() for args in branches):
                return True
    return False


@np.errstate(all="ignore")
def differs_from_mean_slope(name: str, traced: TracedFunction, sides: list[list[RecordedCall]]) -> bool:
    """Return True if the slope at theta is not the mean of those at theta ± offset. `sides` holds all 3 rollouts."""
    if len({len(records) for records in sides}) > 1:  # one side is outside the function's domain
        return False
    for batches in zip(*(iterate_batches(traced, records) for records in sides), strict=True):
        graph, constants, _ = batches[0]
        cotangents = [np.random.default_rng(0).uniform(1, 2, graph.instructions[i].size) for i in graph.outputs]
        inputs = [stack_columns(record.inputs for record in records) for _, _, records in batches]
        vjp = build_vjp_graph(graph, DEPENDENT_INPUTS[name])
        centre, above, below = (np.hstack(evaluate_graph(vjp, [*x, *cotangents], constants)) for x in inputs)
        point, point_above, point_below = (np.hstack([x[i] for i in DEPENDENT_INPUTS[name]]) for x in inputs)
        # Only inputs that theta moves matter, and only while the rollouts are close.
        distance = np.abs(point_above - point_below) / (1 + np.abs(point))
        is_relevant = (distance > 0) & (distance.max(axis=1, keepdims=True) < _MAX_KINK_DISTANCE)
        if (is_relevant & (np.abs(centre - (above + below) / 2) > 1e-6 * (1e-3 + np.abs(centre)))).any():
            return True
    return False
