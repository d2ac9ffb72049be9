"""Equivalence classes of trajectories that have the same return, and the same likelihood ratio at every theta.

If the classes are few, n rollouts are one multinomial draw, whose cost is independent of n.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.estimators.base import Estimand, Estimator
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.problems.mdp.rollout import MDPRolloutTables
from samplecx.problems.mdp.samplers import build_visit_count_sampler
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampling import draw_rows

type _ArrayPair = tuple[np.ndarray, np.ndarray]
_MAX_EXTENSIONS, _MAX_GROUPS = 200_000, 64
_BATCH_ELEMENTS = 1 << 22


def _group_state_action_pairs(problem: TabularProblem) -> _ArrayPair:
    """Group the state-action pairs of `problem` whose probability is the same function of theta.

    Return one representative per group, and each pair's group index, which is −1 if its probability is constant.
    """
    policy = problem.policy
    thetas = np.random.default_rng(0).normal(size=(policy.parameter_count, 3))
    thetas /= 1 if policy.features is None else np.abs(policy.features).max(axis=(0, 1))[:, None] + 1e-300
    signatures = policy.compute_probabilities(thetas).reshape(-1, 3).round(13)
    varying, groups = np.flatnonzero(np.ptp(signatures, axis=1)), np.full(len(signatures), -1)
    _, first, groups[varying] = np.unique(signatures[varying], axis=0, return_index=True, return_inverse=True)
    return varying[first], groups


@dataclass(frozen=True)
class TrajectoryClasses:
    """Trajectory classes with their probabilities, or their sample frequencies, at the problem's theta."""

    problem: TabularProblem
    pairs: np.ndarray  # one state-action pair of each group
    counts: np.ndarray  # visits by [class, group]
    returns: np.ndarray
    probabilities: np.ndarray

    @staticmethod
    def from_enumeration(problem: TabularProblem) -> TrajectoryClasses | None:
        """Enumerate all trajectory classes of `problem`, or return None if their count exceeds the limit."""
        rows, (pairs, groups) = problem.transitions, _group_state_action_pairs(problem)
        if len(pairs) > _MAX_GROUPS or len(rows.pair) > _MAX_EXTENSIONS:
            return None
        base, outgoing = problem.horizon + 1, defaultdict(list)  # visit counts are the digits of an integer in `base`
        probabilities = MarkovChain.from_problem(problem).pi.ravel()[rows.pair] * rows.probability
        columns = rows.pair, rows.successor, probabilities, rows.reward
        for pair, *transition in zip(*(column.tolist() for column in columns), strict=True):
            increment = base ** int(groups[pair]) if groups[pair] >= 0 else 0
            outgoing[pair // rows.action_count].append((*transition, increment))
        prefixes = {(int(state), 0, 0.0): problem.start[state] for state in np.flatnonzero(problem.start)}
        extension_count = 0
        for t in range(problem.horizon):
            extension_count += sum(len(outgoing[state]) for state, _, _ in prefixes)
            if extension_count > _MAX_EXTENSIONS:
                return None
            extended: dict[tuple[int, int, float], float] = defaultdict(float)
            for (state, counts, total), mass in prefixes.items():
                for successor, probability, reward, increment in outgoing[state]:
                    end_state = successor if t + 1 < problem.horizon else 0
                    extended[end_state, counts + increment, total + problem.gamma**t * reward] += mass * probability
            prefixes = extended
        digits = [[counts // base**group % base for group in range(len(pairs))] for _, counts, _ in prefixes]
        returns, masses = np.array([total for _, _, total in prefixes]), np.array(list(prefixes.values()))
        return TrajectoryClasses(problem, pairs, np.array(digits, float), returns, masses / masses.sum())

    @classmethod
    def from_simulation(cls, executor: ChunkExecutor, problem: TabularProblem, streams: Streams, n: int) -> Self:
        """Return the classes of `n` rollouts. Classes that differ only in their return are merged at its mean."""
        pairs, groups = _group_state_action_pairs(problem)
        membership = groups[:, None] == np.arange(len(pairs))
        rollout = MDPRolloutTables.build_fixed_policy_tables(problem, MarkovChain.from_problem(problem).pi[..., 0])
        sampler = build_visit_count_sampler(problem, rollout)
        counts, sums = np.zeros((0, len(pairs))), np.zeros((0, 2))
        batch_size = max(1, _BATCH_ELEMENTS // sampler.dimension)
        for start in range(0, n, batch_size):
            rows = draw_rows(executor, sampler, streams.derive_child(str(start)), min(batch_size, n - start), "drawing")
            counts, index = np.unique(np.vstack([counts, rows[:, :-1] @ membership]), axis=0, return_inverse=True)
            sums = np.vstack([sums, np.column_stack([rows[:, -1], np.ones(len(rows))])])
            sums = np.column_stack([np.bincount(index.ravel(), column) for column in sums.T])
        return cls(problem, pairs, counts, sums[:, 0] / sums[:, 1], sums[:, 1] / n)

    def draw_frequencies(self, rng: np.random.Generator, n: int, replications: int) -> np.ndarray:
        """Return the relative frequencies among `n` rollouts, indexed by [class, replication]."""
        return rng.multinomial(n, self.probabilities, replications).T / n

    def _compute_log_pi(self, thetas: np.ndarray) -> np.ndarray:
        return self.problem.policy.compute_log_probabilities(thetas).reshape(-1, thetas.shape[1])[self.pairs]

    def compute_weighted_means(self, frequencies: np.ndarray, thetas: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the importance-weighted means of G, G·M, G·K and G·MMᵀ at `thetas[:, i]` with `frequencies[:, i]`.

        The first is the empirical objective, the second is its gradient, and the last two sum to its Hessian.
        """
        policy, pi = self.problem.policy, self.problem.policy.compute_probabilities(thetas)
        log_ratios = self._compute_log_pi(thetas) - self._compute_log_pi(self.problem.theta[:, None])
        weights = frequencies * self.returns[:, None] * np.exp(self.counts @ log_ratios)
        scores = policy.compute_dense_scores(pi).reshape(-1, *thetas.shape)[self.pairs]
        score_sums, visits = np.tensordot(self.counts, scores, 1), np.zeros((len(pi), pi.shape[-1]))
        np.add.at(visits, self.pairs // pi.shape[1], self.counts.T @ weights)
        gradients = weights[:, None] * score_sums
        outer_products = np.einsum("cib,cjb->ijb", gradients, score_sums)
        return weights.sum(axis=0), gradients.sum(axis=0), policy.sum_curvatures(pi, visits), outer_products

    def compute_derivatives(self, frequencies: np.ndarray, thetas: np.ndarray, indices: np.ndarray) -> _ArrayPair:
        """Return the empirical gradient and Hessian at `thetas[:, i]` with `frequencies[:, indices[i]]`."""
        _, gradient, curvature, outer_product = self.compute_weighted_means(frequencies[:, indices], thetas)
        return gradient, curvature + outer_product

    def compute_estimator_means(self, estimator: Estimator, frequencies: np.ndarray) -> np.ndarray:
        """Return the means of `estimator` under `frequencies`, by [coordinate, replication]. PG must be REINFORCE."""
        thetas = np.repeat(self.problem.theta[:, None], frequencies.shape[1], axis=1)
        value, gradient, curvature, outer_product = self.compute_weighted_means(frequencies, thetas)
        hessian = curvature + outer_product if estimator.is_unbiased else curvature
        means = {Estimand.VALUE: value, Estimand.GRADIENT: gradient, Estimand.HESSIAN: hessian}
        return means[estimator.estimand].reshape(-1, frequencies.shape[1])
