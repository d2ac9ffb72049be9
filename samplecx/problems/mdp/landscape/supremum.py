"""A search for each replication's maximum error over a ball. The result is a lower bound on the supremum."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from samplecx.compiler.codegen.rng import Streams
from samplecx.estimators.base import Estimand, Estimator
from samplecx.problems.mdp import estimands
from samplecx.problems.mdp.landscape.ball import Ball
from samplecx.problems.mdp.landscape.common_random_numbers import CoupledSampler
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.runtime.executor import ChunkExecutor

_BATCH_ELEMENTS = 8_000_000
_CHUNK_OPERATIONS = 3e10  # amortises the Python overhead of each search step


def create_generator(streams: Streams) -> np.random.Generator:
    return np.random.default_rng(streams.compute_key().view(np.uint64))


@dataclass(frozen=True)
class SupremumSearch:
    problem: TabularProblem
    estimator: Estimator
    ball: Ball
    point_count: int
    step_count: int
    against_mean: bool  # maximise the sampling error instead of the error against the target
    seed: int

    @cached_property
    def _coupled_sampler(self) -> CoupledSampler:
        return CoupledSampler(self.problem, self.estimator)

    @property
    def operations_per_draw(self) -> float:
        """Return the operation count of one draw, summed over all thetas that a search evaluates."""
        return (self.point_count + self.step_count) * self._coupled_sampler.sampler.operations_per_draw

    @cached_property
    def _batch_size(self) -> int:
        policy, state_count = self.problem.policy, self.problem.transitions.state_count
        score_size = policy.parameter_count if self.estimator.estimand is Estimand.HESSIAN else policy.block_size
        element_count = state_count * (self.problem.horizon + state_count) + policy.available.size * score_size * 4
        return max(1, _BATCH_ELEMENTS // (element_count + self._coupled_sampler.sampler.dimension))

    def _compute_mean_and_target(self, chain: MarkovChain) -> np.ndarray:
        mean, horizon = estimands.compute_mean(self.estimator, chain), self.problem.target_horizon
        is_target = horizon and self.estimator.is_unbiased
        return np.stack([mean, mean if is_target else estimands.compute_estimand(self.estimator, chain, horizon)])

    @cached_property
    def _initial_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the fixed thetas, and the stacked mean and target at each."""
        thetas = self.ball.draw_points(self.point_count, create_generator(Streams(self.seed, "net")))
        batches = np.array_split(thetas, -(-self.point_count // self._batch_size), axis=1)
        chains = (MarkovChain.from_problem(self.problem, batch) for batch in batches)
        return thetas, np.dstack([self._compute_mean_and_target(chain) for chain in chains])

    def find_max_bias(self) -> float:
        """Return the maximum distance between the estimator's mean and its target that the search finds."""
        thetas, (means, targets) = self._initial_points
        if not (biases := estimands.compute_error_norms(self.estimator, means - targets)).any():
            return 0.0

        def compute_bias(proposals: np.ndarray) -> np.ndarray:
            mean, target = self._compute_mean_and_target(MarkovChain.from_problem(self.problem, proposals))
            return estimands.compute_error_norms(self.estimator, mean - target)

        best, rng = [biases.argmax()], create_generator(Streams(self.seed, "bias"))
        return float(self.ball.find_maxima(compute_bias, thetas[:, best], biases[best], self.step_count, rng)[0])

    def find_max_errors(self, executor: ChunkExecutor, streams: Streams, n: int, replications: int) -> np.ndarray:
        """Return the maximum sampling error (row 0) and total error (row 1) at `n` for each of `replications`."""
        chunk_size = _CHUNK_OPERATIONS / (n * self.operations_per_draw)
        draws_each = n * (self.point_count + self.step_count)
        chunk_count = max(2 * math.ceil(replications / chunk_size / 2), math.ceil(replications / self._batch_size))
        chunks = ((x, len(x) * draws_each) for x in np.array_split(range(replications), min(chunk_count, replications)))
        work = partial(self._search_chunk, *self._initial_points, streams, n, executor.cancellation.flag)
        return np.hstack(list(executor.map_chunks(f"the ball at n = {n:,}", work, chunks, replications * draws_each)))

    def _search_chunk(
        self, thetas: np.ndarray, exact: np.ndarray, streams: Streams, n: int, stop: np.ndarray, chunk: np.ndarray
    ) -> np.ndarray:
        compute_means, maxima = self._coupled_sampler.bind_streams(streams, n, stop), np.zeros((2, len(chunk)))

        def compute_errors(pi: np.ndarray, centers: np.ndarray, replications: np.ndarray) -> np.ndarray:
            """Return the errors by [point, replication], running policy i on `replications[i]`. Update `maxima`."""
            means = compute_means(pi, replications)
            errors = ((means - center[..., None]).reshape(len(means), -1) for center in centers)
            norms = np.reshape([estimands.compute_error_norms(self.estimator, x) for x in errors], (2, -1, len(chunk)))
            np.maximum(maxima, norms.max(axis=1), out=maxima)
            return norms[0 if self.against_mean else 1]

        def evaluate_proposals(proposals: np.ndarray) -> np.ndarray:
            chain = MarkovChain.from_problem(self.problem, proposals)
            return compute_errors(chain.pi, self._compute_mean_and_target(chain), chunk[:, None])[0]

        batch_count = min(self.point_count, math.ceil(self.point_count * len(chunk) / self._batch_size))
        batches = np.array_split(range(self.point_count), batch_count)
        policies = ((MarkovChain.from_problem(self.problem, thetas[:, i]).pi, i) for i in batches)
        errors = np.vstack([compute_errors(pi, exact[..., i], np.tile(chunk, (len(i), 1))) for pi, i in policies])
        rng = create_generator(streams.derive_child(f"moves {chunk[0]}"))
        best_thetas = thetas[:, errors.argmax(axis=0)]
        self.ball.find_maxima(evaluate_proposals, best_thetas, errors.max(axis=0), self.step_count, rng)
        return maxima
