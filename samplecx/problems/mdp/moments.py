"""The mean and variance of one draw by dynamic programming, which includes rewards that are too rare to be sampled."""

from functools import singledispatch
from typing import NamedTuple

import numpy as np

from samplecx.estimators.base import Estimator
from samplecx.estimators.derivatives import Value
from samplecx.estimators.finite_difference import FD
from samplecx.estimators.policy_gradient import PG
from samplecx.problems.mdp.dynamic_programming import run_recursions
from samplecx.problems.mdp.estimands import compute_mean
from samplecx.problems.mdp.exact import compute_values_by_step
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.problem import TabularProblem

_PG_OPERATIONS, _FD_OPERATIONS, _MAX_RANDOM_DIRECTIONS = 2e7, 4e7, 256
_MIN_NONZERO_RATIO, _MIN_EXACT_RATIO = 1e-11, 1e-6  # of PG's variance to the terms that cancel in it


class DrawMoments(NamedTuple):
    mean: np.ndarray
    variance: float | None = None
    is_variance_exact: bool = False
    mean_error: float = 0.0  # a standard error


@singledispatch
def compute_exact_moments(estimator: Estimator, chain: MarkovChain, estimand: np.ndarray) -> DrawMoments:
    """Return the moments of one draw of `estimator`, given its `estimand` for the truncated sum."""
    return DrawMoments(estimand if estimator.is_unbiased else compute_mean(estimator, chain)[:, 0])


@compute_exact_moments.register
def _compute_value_moments(_: Value, chain: MarkovChain, estimand: np.ndarray) -> DrawMoments:
    return DrawMoments(estimand, float(_compute_return_moments(chain)[1][0]), is_variance_exact=True)


@compute_exact_moments.register
@np.errstate(all="ignore")
def _compute_fd_moments(fd: FD, chain: MarkovChain, gradient: np.ndarray) -> DrawMoments:
    """Compute the moments of `fd` from exact values at perturbed thetas, on a random subset of axes if many."""
    problem, size, rng = chain.problem, gradient.size, np.random.default_rng(0)
    count = max(4, _count_passes_within_limit(problem, _FD_OPERATIONS))
    if is_axial := fd.directions == "coordinate" or (fd.directions == "sphere" and size == 1):
        directions = (np.arange(size)[:, None] == rng.permutation(size)[:count]).astype(float)
    else:
        directions = rng.normal(size=(size, min(count, _MAX_RANDOM_DIRECTIONS)))
        directions /= np.linalg.norm(directions, axis=0) if fd.directions == "sphere" else 1
    count, step, offset = directions.shape[1], fd.step or 1.0, fd.stencil.subtracted_offset
    # The one-point scheme has the mean of the central one.
    offsets, width = np.hstack([directions, (0 if offset == 0 else -1) * directions]), step if offset == 0 else 2 * step
    perturbed = MarkovChain.from_problem(problem, problem.theta[:, None] + step * offsets)
    values, variances = (moment.reshape(2, -1) for moment in _compute_return_moments(perturbed))
    quotients, noise = (values[0] - values[1]) / width, variances.sum(axis=0) / width**2
    if offset is None:
        noise = (variances + values**2).mean(axis=0) / step**2 - quotients**2
    scaled = directions * (1 if fd.directions == "gaussian" else size)
    biases = scaled * (quotients - gradient @ directions)
    error = 0.0 if is_axial and count == size else float(np.sqrt(biases.var(axis=1, ddof=1).sum() / count))
    if fd.common_noise:
        return DrawMoments(gradient + biases.mean(axis=1), mean_error=error)
    second_moment = ((scaled**2).sum(axis=0) * (noise + quotients**2)).mean()
    variance = size * float(noise.mean()) if is_axial else max(0.0, float(second_moment - gradient @ gradient))
    return DrawMoments(gradient + biases.mean(axis=1), variance, not error, error)


@compute_exact_moments.register
def _compute_pg_moments(pg: PG, chain: MarkovChain, gradient: np.ndarray) -> DrawMoments:
    """Compute the variance of `pg` by a backward recursion, on a few random projections if the MDP is large.

    From each state, U is the reward-to-go, M the sum of scores and X the remainder of the draw; `ux` is E[U·X], etc.
    A step with reward c and score ψ yields X = X' + ψ·(c + U' − baseline), plus c·M' if `whole_return`.
    """
    problem, rows, average = chain.problem, chain.problem.transitions, chain.average_actions
    baseline = compute_values_by_step(chain)[:, :, None] if pg.baseline == "exact" else np.zeros(problem.horizon)
    projection_count = max(1, _count_passes_within_limit(problem, _PG_OPERATIONS))
    scores = _project_scores(chain, projection_count)
    squared_scores, past_weight = (scores**2).sum(axis=2), 1.0 if pg.whole_return else 0.0
    reward_matrix, square_matrix = rows.build_matrix(reward_power=1), rows.build_matrix(reward_power=2)
    c, cc = rows.mean_reward[..., None], chain.average_successors(np.ones((rows.state_count, 1)), square_matrix)
    u, uu, xx, xm, mm = np.zeros((5, rows.state_count, 1))
    x, ux = np.zeros((2, *scores[:, 0].shape))
    for t in reversed(range(problem.horizon)):
        discount, b = problem.gamma**t, baseline[t]
        table = np.concatenate([np.stack([u, uu, xx, xm, mm], axis=1), x, ux], axis=1)  # one pass over the transitions
        plain = chain.average_successors(table)
        weighted = chain.average_successors(table, reward_matrix) if rows.has_row_rewards else plain * c[..., None]
        weighted *= discount
        (u1, uu1, xx1, xm1, mm1), (cu, _, _, cxm, cmm) = (np.moveaxis(a[:, :, :5], 2, 0) for a in (plain, weighted))
        (x1, ux1), (cx, _) = (np.split(a[:, :, 5:], 2, axis=2) for a in (plain, weighted))
        q, qq = discount * c + u1, discount**2 * cc + 2 * cu + uu1
        score_x, qx = (scores * x1).sum(axis=2), (1 + past_weight) * cx + ux1
        increment = squared_scores * (qq - 2 * b * q + b * b) + 2 * ((scores * qx).sum(axis=2) - b * score_x)
        if pg.whole_return:
            ccmm = chain.average_successors(mm, square_matrix) if rows.has_row_rewards else cc * mm1
            increment += discount**2 * ccmm + 2 * cxm
        xx, xm = average(xx1 + increment), average(xm1 + 2 * score_x + squared_scores * (q - b) + past_weight * cmm)
        x, ux = average(x1 + scores * (q - b)[:, :, None]), average(qx + scores * (qq - b * q)[:, :, None])
        u, uu, mm = average(q), average(qq), average(squared_scores + mm1)
    mean = problem.start @ x[..., 0]
    second_moment, return_square, score_square = problem.start @ np.hstack([xx, uu, mm])
    variance = max(0.0, float(second_moment - mean @ mean))
    ratio = float(variance / (return_square * score_square or 1))  # a baseline causes cancellation with large rewards
    is_exact = projection_count >= problem.theta.size and ratio > _MIN_EXACT_RATIO
    return DrawMoments(gradient, variance if ratio > _MIN_NONZERO_RATIO else 0.0, is_exact)


def _count_passes_within_limit(problem: TabularProblem, operations: float) -> int:
    return int(operations / (problem.horizon * (problem.policy.available.size + len(problem.transitions.pair) / 8)))


def _compute_return_moments(chain: MarkovChain) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of the discounted return under each policy of `chain`."""
    values, variances = run_recursions(chain, chain.problem.horizon, "values", "variances")
    mean = chain.problem.start @ values[-1]
    return mean, chain.problem.start @ (variances[-1] + (values[-1] - mean) ** 2)


def _project_scores(chain: MarkovChain, max_dimension: int) -> np.ndarray:
    policy = chain.problem.policy
    if max_dimension >= policy.parameter_count:
        return policy.compute_dense_scores(chain.pi)
    directions = np.random.default_rng(0).normal(size=(policy.parameter_count, max_dimension)) / np.sqrt(max_dimension)
    logits = policy.compute_logits(directions)[..., None]
    return logits - chain.average_actions(logits)[:, None]
