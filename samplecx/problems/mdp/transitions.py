"""The validated transitions of an MDP, stored as one row for each transition."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy import sparse

from samplecx.errors import InputError
from samplecx.problems.mdp.normalisation import normalise_distributions
from samplecx.validation import format_list, validate_array

type Matrix = np.ndarray | sparse.csr_array
type _Indices = tuple[np.ndarray, np.ndarray, np.ndarray]  # state, action, successor
MAX_REWARD = 1e100
MAX_PAIRS, MAX_TRANSITIONS = 10_000_000, 20_000_000
_MIN_DENSE_FRACTION, _ALWAYS_DENSE_ELEMENTS = 0.2, 4096


@dataclass(frozen=True, eq=False)
class Transitions:
    """Transitions sorted by `pair`, which is state · action_count + action. Repeated rows keep separate rewards."""

    state_count: int
    action_count: int
    pair: np.ndarray
    successor: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    sum_deviation: float = 0.0  # the largest |sum of a pair's probabilities − 1| before normalisation

    @staticmethod
    def from_rows(
        state: np.ndarray,
        action: np.ndarray,
        successor: np.ndarray,
        probability: np.ndarray,
        reward: np.ndarray,
        *,
        shape: tuple[int, int],
        names: tuple[Sequence[object], Sequence[object]] | None = None,
        normalise_within: float = 0.0,
    ) -> Transitions:
        """Validate rows whose zero-based indices lie within `shape`, (states, actions). Error messages use `names`.

        A reward of −inf makes its state-action pair unavailable.
        """
        states, actions = shape
        if states * actions > MAX_PAIRS or len(state) > MAX_TRANSITIONS:
            raise InputError(
                f"{states:,} states by {actions:,} actions, with {len(state):,} transitions, is over the limit "
                f"of {MAX_PAIRS:,} state-action pairs and {MAX_TRANSITIONS:,} transitions"
            )
        pair = state.astype(np.int64) * actions + action
        state_names, action_names = names or (range(states), range(actions))

        def describe_pair(index: int) -> str:
            return f"state {state_names[index // actions]}, action {action_names[index % actions]}"

        is_used = probability != 0
        if (is_masked := is_used & (reward == -np.inf)).any():
            is_used &= ~np.isin(pair, pair[is_masked])
            if (masked_states := np.setdiff1d(state[is_masked], state[is_used])).size:
                raise InputError(f"every action of state {state_names[masked_states[0]]} has a reward of -inf")
        for name, values, is_valid in (
            ("probability", probability, probability > 0),
            ("reward", reward, np.abs(reward) <= MAX_REWARD),
        ):
            if (is_invalid := is_used & ~is_valid).any():
                row = is_invalid.argmax()
                raise InputError(f"{describe_pair(pair[row])} has a {name} of {values[row]:g}")
        if not (rows := np.flatnonzero(is_used)).size:
            raise InputError(f"none of the {len(state):,} transitions has a positive probability")
        rows = rows[np.argsort(pair[rows] * states + successor[rows], kind="stable")]
        pair, successor, reward = pair[rows], successor[rows].astype(np.int64), reward[rows].astype(float)
        probability, deviation = normalise_distributions(probability[rows], pair, normalise_within, describe_pair)
        return Transitions(states, actions, pair, successor, probability, reward, deviation)

    @staticmethod
    def from_arrays(P: Any, R: Any, normalise_within: float = 0.0) -> Transitions:
        """Validate `P` and `R` in any layout that `TabularProblem` documents."""
        indices, probability, shape = _find_nonzero_entries(P)
        reward = _gather_rewards(R, indices, shape)
        if _is_sparse_list(P) and shape[0] == shape[1] and isinstance(R, np.ndarray) and R.ndim == 3:
            raise InputError(
                f"P is a list with a matrix for each action, so R of shape {R.shape} may be R[a, s, s'] or "
                "R[s, a, s']; pass R as a list of sparse matrices too"
            )
        return Transitions.from_rows(*indices, probability, reward, shape=shape, normalise_within=normalise_within)

    @cached_property
    def row_offsets(self) -> np.ndarray:
        """Return the index of the first row of each state-action pair, followed by the row count."""
        return np.append(0, np.cumsum(np.bincount(self.pair, minlength=self.state_count * self.action_count)))

    @cached_property
    def action_mask(self) -> np.ndarray:
        return np.diff(self.row_offsets).reshape(self.state_count, self.action_count) > 0

    @cached_property
    def has_row_rewards(self) -> bool:
        """Return True if any state-action pair has transitions with different rewards."""
        return bool((self.reward != self.reward[self.row_offsets[self.pair]]).any())

    def with_terminal_states(self, is_terminal: np.ndarray) -> Transitions:
        """Return a copy whose `is_terminal` and actionless states have a single action, a self-loop with reward 0.

        A softmax over one action is constant, so the score and its derivatives are 0 once the episode has ended.
        """
        if not (terminal := np.flatnonzero(is_terminal | ~self.action_mask.any(axis=1))).size:
            return self
        is_kept = ~is_terminal[self.pair // self.action_count]
        loops = [("pair", terminal * self.action_count), ("successor", terminal), ("probability", 1.0), ("reward", 0.0)]
        indices = np.searchsorted(self.pair[is_kept], terminal * self.action_count)
        columns: dict[str, Any] = {
            name: np.insert(getattr(self, name)[is_kept], indices, np.asarray(values)) for name, values in loops
        }
        return replace(self, **columns)

    def build_matrix(self, reward_power: int) -> Matrix:
        """Return probability · reward^`reward_power` by [pair, successor], dense or sparse, whichever is faster."""
        shape = self.state_count * self.action_count, self.state_count
        values = self.probability * self.reward**reward_power
        if shape[0] * shape[1] <= max(_ALWAYS_DENSE_ELEMENTS, len(values) / _MIN_DENSE_FRACTION):
            flat_indices = self.pair * self.state_count + self.successor
            return np.bincount(flat_indices, values, shape[0] * shape[1]).reshape(shape)
        return sparse.csr_array((values, (self.pair, self.successor)), shape)

    @cached_property
    def sparse_matrix(self) -> Matrix:
        return self.build_matrix(reward_power=0)

    @cached_property
    def mean_reward(self) -> np.ndarray:
        return np.bincount(self.pair, self.probability * self.reward, self.action_mask.size).reshape(
            self.action_mask.shape
        )


def _is_sparse(matrix: object) -> bool:
    return "scipy.sparse" in sys.modules and sparse.issparse(matrix)  # the import is slow


def _is_sparse_list(value: Any) -> bool:
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    return (is_object_array or isinstance(value, list | tuple)) and any(map(_is_sparse, value))


def _stack_actions(name: str, matrices: Any) -> Any:
    """Stack `matrices`, one (states, states) matrix per action, into a sparse matrix with a row for each (s, a)."""
    shapes = [np.shape(matrix) for matrix in matrices]
    if set(shapes) != {shapes[0][:1] * 2}:
        raise InputError(f"{name} must list one (states, states) matrix per action, got {format_list(shapes)}")
    return sparse.hstack([sparse.coo_array(matrix) for matrix in matrices]).reshape(-1, shapes[0][0])


def _find_nonzero_entries(P: Any) -> tuple[_Indices, np.ndarray, tuple[int, int]]:
    """Return the (state, action, successor) indices of the nonzeros of `P`, their values, and (states, actions)."""
    P = _stack_actions("P", P) if _is_sparse_list(P) else P
    if _is_sparse(P):
        states = P.shape[-1]
        if P.shape[0] % states if P.ndim == 2 else P.ndim != 3 or P.shape[0] != states:
            raise InputError(f"a sparse P must have shape (states · actions, states), got {P.shape}")
        rows = P.reshape(-1, states).tocoo()
        actions = rows.shape[0] // states
        return (*np.divmod(rows.row, actions), rows.col), validate_array("P", rows.data), (states, actions)
    table = validate_array("P", P)
    if table.ndim != 3 or table.shape[0] != table.shape[2]:
        is_actions_first = table.ndim == 3 and table.shape[1] == table.shape[2]
        hint = "; for P[a, s, s'], pass P.transpose(1, 0, 2)" if is_actions_first else ""
        raise InputError(f"P must have shape (states, actions, states), got {table.shape}{hint}")
    state, action, successor = np.nonzero(table)
    return (state, action, successor), table[state, action, successor], (table.shape[0], table.shape[1])


def _gather_rewards(R: Any, indices: _Indices, shape: tuple[int, int]) -> np.ndarray:
    """Return the reward of each transition. Other entries of `R` may have any value, such as −inf or NaN."""
    states, actions = shape
    R = _stack_actions("R", R) if _is_sparse_list(R) else R
    if _is_sparse(R) and R.shape in ((states * actions, states), (states, actions, states)):
        return np.asarray(R.reshape(-1, states).tocsr()[indices[0] * actions + indices[1], indices[2]]).ravel()
    table = validate_array("R", R.toarray() if _is_sparse(R) and R.shape == shape else R, finite=False)
    if table.shape not in ((states,), shape, (states, actions, states)):
        raise InputError(f"R has shape {table.shape}; expected {shape}, {(states, actions, states)} or {(states,)}")
    return table[indices[: table.ndim]]
