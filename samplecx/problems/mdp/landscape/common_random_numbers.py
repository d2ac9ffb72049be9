"""The mean of n draws at many thetas, with each replication's random words reused at every theta."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from samplecx.compiler.codegen.builder import KernelBuilder
from samplecx.compiler.codegen.rng import STATE_WORDS, Streams, emit_stream_seeding
from samplecx.compiler.codegen.values import FLOAT, INT
from samplecx.compiler.kernel import run_kernel
from samplecx.estimators.base import Estimator
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.problems.mdp.rollout import MDPRolloutTables, compute_action_thresholds
from samplecx.problems.mdp.samplers import build_policy_tables, build_sampler

_LANES = 16  # fixed on every machine, because a replication's draws are distributed over this many streams


class CoupledSampler:
    def __init__(self, problem: TabularProblem, estimator: Estimator) -> None:
        self.problem, self.estimator = problem, estimator
        self._template = self._build_tables(MarkovChain.from_problem(problem).pi)
        rollout = replace(MDPRolloutTables.build_policy_independent_tables(problem), lane_count=_LANES)
        self.sampler = build_sampler(estimator, problem, rollout, **self._template)

    def _build_tables(self, pi: np.ndarray) -> dict[str, np.ndarray]:
        return build_policy_tables(self.estimator, self.problem, pi) | {"thresholds": compute_action_thresholds(pi)}

    def bind_streams(self, streams: Streams, n: int, stop: np.ndarray) -> Callable[..., np.ndarray]:
        """Return a function, for use by one thread, that computes means of `n` draws from `streams`."""
        sizes, dimension = [table.size for table in self._template.values()], self.sampler.dimension
        active = np.empty(sum(sizes), np.int64)  # the sampler reads the current policy's tables from this buffer
        views = zip(self._template.items(), np.split(active, np.cumsum(sizes)[:-1]), strict=True)
        table_views = {name: view.view(table.dtype) for (name, table), view in views}
        source = self.sampler.with_arguments(**table_views).create_launcher()
        arguments: dict[str, ArrayLike] = {"key": streams.compute_key(), "n": n, "active": active, "size": len(active)}

        def compute_means(pi: np.ndarray, replications: np.ndarray) -> np.ndarray:
            """Return the means by [coordinate, i, j], for policy `pi[..., i]` and replication `replications[i, j]`."""
            out = np.zeros((*replications.shape, dimension))
            tables = np.vstack([x.reshape(-1, len(out)).view(np.int64) for x in self._build_tables(pi).values()]).T
            batch = {"source": source.get_addresses(), "tables": tables, "replications": replications}
            sizes = {"row_length": replications.shape[1], "dimension": dimension}
            run_kernel(_emit_means, None, arguments | batch | sizes, out, replications.size, lanes=_LANES, stop=stop)
            source.raise_error()
            return np.moveaxis(out, 2, 0) / n

        return compute_means


def _emit_means(code: KernelBuilder, _: None) -> None:
    dimension, size, n, row_length = (code.get_scalar(name, INT) for name in ("dimension", "size", "n", "row_length"))
    state = code.allocate_stack(STATE_WORDS, INT)
    tile, sums = code.allocate_buffer(1, dimension), code.allocate_buffer(1, dimension)
    lane = code.create_table(range(code.lanes)).view_as_type(INT, code.lanes)[0]
    for task in code.emit_loop(code.count):
        tables = code.get_array("tables", INT).slice_from_offset(task // row_length * size)
        code.copy_buffer(code.get_array("active", INT), tables, size)
        emit_stream_seeding(
            code, state, code.get_array("key", INT), code.get_array("replications", INT)[task] * code.lanes
        )
        code.fill_buffer(sums, dimension, 0.0)
        for first_draw in code.emit_loop(n, step=code.lanes):
            code.emit_sampler_call(state, tile, code.to_value(1, INT))
            for i in code.emit_loop(dimension):
                sums[i] += (lane < n - first_draw).select_value(tile[i], 0.0)
        for i in code.emit_loop(dimension):
            terms = sums.slice_from_offset(i).view_as_type(FLOAT)
            code.tile.view_as_type(FLOAT)[task * dimension + i] = sum(
                (terms[k] for k in range(1, code.lanes)), terms[0]
            )
