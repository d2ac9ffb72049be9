"""The compiled forward and backward recursions over a finite horizon, with one policy in each lane."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from samplecx.compiler.backends.cpu import allocate_aligned
from samplecx.compiler.codegen.builder import Buffer, Index, KernelBuilder
from samplecx.compiler.codegen.values import FLOAT, INT, SimdValue
from samplecx.compiler.ir.graph import MAX_UNROLL
from samplecx.compiler.kernel import run_kernel
from samplecx.problems.mdp.markov_chain import MarkovChain

type TableName = Literal["values", "variances", "occupancies", "advantages"]
_LANES, _MIN_VECTORIZED_POLICIES = 16, 4
_MIN_DENSE_STATES = 9  # fewer states do not justify compiling a separate kernel


def run_recursions(chain: MarkovChain, horizon: int, *names: TableName) -> list[np.ndarray]:
    """Return the tables in `names`, each with the policy as its last axis.

    `values` and `variances` are indexed by [remaining steps, state], and the discounted `occupancies` by [t, state].
    `advantages[state, action]` is summed over t with the occupancies as weights.
    """
    problem, rows = chain.problem, chain.problem.transitions
    state_count, action_count, policy_count = chain.pi.shape
    lanes = 1 if policy_count < _MIN_VECTORIZED_POLICIES else _LANES
    batch_count = -(-policy_count // lanes)
    has_forward_pass, has_variances = "occupancies" in names or "advantages" in names, "variances" in names
    is_dense = action_count <= MAX_UNROLL and state_count >= _MIN_DENSE_STATES
    is_dense &= 2 * len(rows.pair) > rows.action_mask.size * state_count
    pi = np.zeros((state_count, action_count, batch_count, lanes))
    pi.reshape(state_count, action_count, -1)[..., :policy_count] = chain.pi
    tables = {"pi": np.moveaxis(pi, 2, 0)}
    arguments: dict[str, ArrayLike] = {"gamma": problem.gamma, "horizon": horizon, "start": problem.start}
    arguments |= {"states": state_count, "actions": action_count, "matrix": rows.sparse_matrix if is_dense else 0.0}
    arguments |= {"row_offsets": rows.row_offsets, "successor": rows.successor, "probability": rows.probability}
    arguments |= {"reward": rows.reward, "mean_reward": rows.mean_reward, "pi.stride": rows.action_mask.size}
    for name, shape in {
        "values": (horizon + 1, state_count),
        "occupancies": (horizon if has_forward_pass else 0, state_count),
        "variances": (horizon + 1 if has_variances else 0, state_count),
        "advantages": (state_count, action_count),
    }.items():  # the batches reuse one copy of a table that is not returned
        copy_count, arguments[f"{name}.stride"] = (batch_count, math.prod(shape)) if name in names else (1, 0)
        tables[name] = allocate_aligned(copy_count * math.prod(shape) * lanes).reshape(copy_count, *shape, lanes)
    structure = has_forward_pass, has_variances, action_count if is_dense else 0
    run_kernel(_emit_recursions, structure, arguments | tables, pi, batch_count, lanes=lanes)
    outputs = (tables[name].transpose(1, 2, 0, 3) for name in names)
    return [table.reshape(*table.shape[:2], -1)[..., :policy_count] for table in outputs]


class _SparseTransitions:
    """An emitter of products with one state's rows of a sparse transition matrix."""

    def __init__(self, code: KernelBuilder, action_count: Index) -> None:
        self.code, self.action_count = code, action_count

    def iterate_rows(self, pair: SimdValue) -> Iterator[tuple[SimdValue, SimdValue, SimdValue]]:
        offsets, successors = self.code.get_array("row_offsets", INT), self.code.get_array("successor", INT)
        for row in self.code.emit_loop(offsets[pair + 1], offsets[pair]):
            yield successors[row], self.code.get_array("probability")[row], self.code.get_array("reward")[row]

    def emit_propagation(self, state: SimdValue, masses: Buffer, out: Buffer) -> None:
        for action in self.code.emit_loop(self.action_count):
            mass = masses[action]
            for successor, probability, _ in self.iterate_rows(state * self.action_count + action):
                out[successor] += mass * probability

    def emit_expectation(self, state: SimdValue, next_values: Buffer, out: Buffer) -> None:
        total = self.code.allocate_stack()
        for action in self.code.emit_loop(self.action_count):
            total[0] = 0.0
            for successor, probability, _ in self.iterate_rows(state * self.action_count + action):
                total[0] += next_values[successor] * probability
            out[action] = total[0]


class _DenseTransitions(_SparseTransitions):
    """An emitter for a dense transition matrix, which unrolls the actions so that each successor is read once."""

    action_count: int

    def _iterate_columns(self, state: SimdValue) -> Iterator[tuple[SimdValue, list[SimdValue]]]:
        state_count = self.code.get_scalar("states", INT)
        block = self.code.get_array("matrix").slice_from_offset(state * self.action_count * state_count)
        for successor in self.code.emit_loop(state_count):
            yield successor, [block[successor + state_count * action] for action in range(self.action_count)]

    def emit_propagation(self, state: SimdValue, masses: Buffer, out: Buffer) -> None:
        loaded_masses = [masses[action] for action in range(self.action_count)]
        for successor, column in self._iterate_columns(state):
            out[successor] = sum((mass * p for mass, p in zip(loaded_masses, column, strict=True)), out[successor])

    def emit_expectation(self, state: SimdValue, next_values: Buffer, out: Buffer) -> None:
        totals = self.code.allocate_stack(self.action_count)
        self.code.fill_buffer(totals, self.action_count, 0.0)
        for successor, column in self._iterate_columns(state):
            for action, probability in enumerate(column):
                totals[action] += next_values[successor] * probability
        self.code.copy_buffer(out, totals, self.action_count)


def _emit_recursions(code: KernelBuilder, structure: tuple[bool, bool, int]) -> None:
    has_forward_pass, has_variances, dense_actions = structure
    horizon, states, actions = (code.get_scalar(name, INT) for name in ("horizon", "states", "actions"))
    transitions = _DenseTransitions(code, dense_actions) if dense_actions else _SparseTransitions(code, actions)
    gamma, mean_reward = code.get_scalar("gamma"), code.get_array("mean_reward")
    variance, value, by_action = code.allocate_stack(), code.allocate_stack(), code.allocate_buffer(1, actions)
    for batch in code.emit_loop(code.count):
        pi, values, occupancies, variances, advantages = (
            code.get_array(name)
            .view_as_type(FLOAT, code.lanes)
            .slice_from_offset(batch * code.get_scalar(f"{name}.stride", INT))
            for name in ("pi", "values", "occupancies", "variances", "advantages")
        )
        code.fill_buffer(values, states, 0.0)
        if has_variances:
            code.fill_buffer(variances, states, 0.0)
        if has_forward_pass:
            code.fill_buffer(advantages, states * actions, 0.0)
            code.fill_buffer(occupancies, horizon * states, 0.0)
            code.copy_buffer(occupancies, code.get_array("start"), states)
            for t in code.emit_loop(horizon - 1):
                for state in code.emit_loop(states):
                    for action in code.emit_loop(actions):
                        by_action[action] = gamma * occupancies[t * states + state] * pi[state * actions + action]
                    transitions.emit_propagation(state, by_action, occupancies.slice_from_offset((t + 1) * states))
        for remaining in code.emit_loop(horizon):
            next_values = values.slice_from_offset(remaining * states)
            for state in code.emit_loop(states):
                transitions.emit_expectation(state, next_values, by_action)
                value[0] = 0.0
                for action in code.emit_loop(actions):
                    by_action[action] = by_action[action] * gamma + mean_reward[state * actions + action]
                    value[0] += pi[state * actions + action] * by_action[action]
                next_values[states + state] = value[0]
                if has_variances:  # the law of total variance, centered on the value to prevent cancellation
                    next_variances, variance[0] = variances.slice_from_offset(remaining * states), 0.0
                    for pair in code.emit_loop((state + 1) * actions, state * actions):
                        for successor, p, reward in transitions.iterate_rows(pair):
                            error = next_values[successor] * gamma + reward - value[0]
                            variance[0] += (error * error + next_variances[successor] * (gamma * gamma)) * pi[pair] * p
                    next_variances[states + state] = variance[0]
                if has_forward_pass:
                    for action in code.emit_loop(actions):
                        occupancy = occupancies[(horizon - 1 - remaining) * states + state]
                        advantages[state * actions + action] += occupancy * (by_action[action] - value[0])
