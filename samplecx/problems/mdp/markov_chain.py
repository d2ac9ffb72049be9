"""The Markov chains that policies induce on an MDP. The last axis of each array indexes the policies."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from samplecx.problems.mdp.problem import TabularProblem
from samplecx.problems.mdp.transitions import Matrix

_MAX_DENSE_STATES = 400
_ITERATION_OPERATIONS, _MAX_ITERATIONS = 2e9, 2000


@dataclass(frozen=True)
class MarkovChain:
    problem: TabularProblem
    pi: np.ndarray  # [state, action, policy]

    @staticmethod
    def from_problem(problem: TabularProblem, thetas: np.ndarray | None = None) -> MarkovChain:
        """Return the chains for `thetas[parameter, policy]`, or for `problem.theta` by default."""
        thetas = problem.theta[:, None] if thetas is None else thetas
        return MarkovChain(problem, problem.policy.compute_probabilities(thetas))

    def average_successors(self, by_state: np.ndarray, matrix: Matrix | None = None) -> np.ndarray:
        """Return E[`by_state[successor]`] for each [state, action], under `matrix` or the transition matrix."""
        matrix = self.problem.transitions.sparse_matrix if matrix is None else matrix
        return (matrix @ by_state.reshape(len(by_state), -1)).reshape(*self.pi.shape[:2], *by_state.shape[1:])

    def average_actions(self, by_pair: np.ndarray) -> np.ndarray:
        return np.einsum("sab,sa...b->s...b", self.pi, by_pair)

    def propagate_distribution(self, mass: np.ndarray, matrix: Matrix | None = None) -> np.ndarray:
        """Return `mass[state, policy]` after one step under `matrix` or the transition matrix."""
        matrix = self.problem.transitions.sparse_matrix if matrix is None else matrix
        return matrix.T @ (self.pi * mass[:, None]).reshape(-1, self.pi.shape[-1])

    def compute_discounted_sum(self, terms: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        """Return Σ_k (gamma·P)^k `terms[state, ..., policy]`, with Pᵀ in place of P if `transpose`."""
        gamma, matrix = self.problem.gamma, self.problem.transitions.sparse_matrix
        state_count, action_count, policy_count = self.pi.shape
        columns = np.moveaxis(terms, -1, 0).reshape(policy_count, state_count, -1)
        if isinstance(matrix, np.ndarray) or state_count * policy_count <= _MAX_DENSE_STATES:
            dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
            P = (self.pi.transpose(0, 2, 1) @ dense.reshape(state_count, action_count, -1)).transpose(1, 0, 2)
            sums = np.linalg.solve(np.eye(state_count) - gamma * (P.mT if transpose else P), columns)
        else:
            indices = np.arange(state_count * action_count), np.arange(state_count + 1) * action_count
            sums = np.empty(columns.shape)
            for i in range(policy_count):
                P = sparse.csr_array((self.pi[..., i].ravel(), *indices)) @ matrix
                sums[i] = _compute_sparse_sum(P.T if transpose else P, gamma, columns[i])
        return np.moveaxis(sums.reshape(policy_count, *terms.shape[:-1]), 0, -1)


def _compute_sparse_sum(P: sparse.csr_array, gamma: float, initial: np.ndarray) -> np.ndarray:
    """Return Σ_k (`gamma`·`P`)^k `initial` by iteration, or by sparse LU factorisation if it converges too slowly."""
    total, term, weight = initial.copy(), initial, 1.0
    for _ in range(int(min(_MAX_ITERATIONS, _ITERATION_OPERATIONS / (P.nnz * initial.shape[1])))):
        previous, term = term, P @ term
        weight *= gamma
        estimate = total + weight / (1 - gamma) * term
        if (weight / (1 - gamma) * np.abs(term - previous) <= 1e-14 * np.abs(estimate)).all():
            return estimate
        total += weight * term
    return splu((sparse.eye_array(len(initial)) - gamma * P).tocsc()).solve(initial)
