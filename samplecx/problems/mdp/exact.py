"""The exact value, gradient and Hessian of an MDP's objective. A `horizon` of None selects the infinite sum.

With adv the advantage, ψ the score, dq the gradient of the action value, and w the discounted occupancy of each
state-action pair, the gradient is Σ w·adv·ψ and the Hessian is Σ w·(adv·ψψᵀ + ψ·dqᵀ + dq·ψᵀ).
"""

import numpy as np

from samplecx.errors import InputError
from samplecx.problems.mdp.dynamic_programming import TableName, run_recursions
from samplecx.problems.mdp.markov_chain import MarkovChain
from samplecx.problems.mdp.problem import TabularProblem

_MAX_HESSIAN_PARAMETERS, _MAX_SCORE_ELEMENTS = 1000, 100_000_000


def _tile_start_distribution(chain: MarkovChain) -> np.ndarray:
    return np.repeat(chain.problem.start[:, None], chain.pi.shape[-1], axis=1)


def _compute_advantages(chain: MarkovChain, next_values: np.ndarray) -> np.ndarray:
    problem = chain.problem
    action_values = problem.transitions.mean_reward[..., None] + problem.gamma * chain.average_successors(next_values)
    return action_values - chain.average_actions(action_values)[:, None]


def _compute_tables(chain: MarkovChain, horizon: int | None, *names: TableName) -> list[np.ndarray]:
    """Return the tables of `run_recursions` for `chain`. If `horizon` is None, they have one stationary time step."""
    if horizon:
        return run_recursions(chain, horizon, *names)
    values = chain.compute_discounted_sum(chain.average_actions(chain.problem.transitions.mean_reward[..., None]))
    tables = {"values": values[None]}
    if names != ("values",):
        occupancies = chain.compute_discounted_sum(_tile_start_distribution(chain), transpose=True)
        tables["occupancies"] = occupancies[None]
        tables["advantages"] = occupancies[:, None] * _compute_advantages(chain, values)
    return [tables[name] for name in names]


def compute_values_by_step(chain: MarkovChain) -> np.ndarray:
    """Return the expected reward-to-go of `chain`, discounted to time 0, indexed by [t, state, policy]."""
    horizon, gamma = chain.problem.horizon, chain.problem.gamma
    return run_recursions(chain, horizon, "values")[0][:0:-1] * gamma ** np.arange(horizon)[:, None, None]


def compute_value(chain: MarkovChain, horizon: int | None) -> np.ndarray:
    return chain.problem.start @ _compute_tables(chain, horizon, "values")[0][-1]


def compute_gradient(chain: MarkovChain, horizon: int | None) -> np.ndarray:
    return chain.problem.policy.sum_scores(chain.pi, chain.pi * _compute_tables(chain, horizon, "advantages")[0])


def validate_hessian_size(problem: TabularProblem) -> None:
    size, pair_count = problem.theta.size, problem.policy.available.size
    if size > _MAX_HESSIAN_PARAMETERS or pair_count * size > _MAX_SCORE_ELEMENTS:
        raise InputError(
            f"a Hessian of {size:,} × {size:,} ({8 * size**2 / 1e6:,.0f} MB for each draw) over {pair_count:,} state-"
            f"action pairs exceeds {_MAX_HESSIAN_PARAMETERS:,} parameters or {_MAX_SCORE_ELEMENTS:,} pairs × parameters"
        )


def compute_hessian(chain: MarkovChain, horizon: int | None) -> np.ndarray:
    validate_hessian_size(problem := chain.problem)
    scores = problem.policy.compute_dense_scores(chain.pi)
    value_gradients, weights = np.zeros_like(scores[:, 0]), np.zeros_like(scores)
    occupancy_table, value_table = _compute_tables(chain, horizon, "occupancies", "values")
    for occupancies, values in zip(occupancy_table[::-1], value_table, strict=False):
        immediate = _compute_advantages(chain, values)[:, :, None] * scores
        if horizon is None:
            value_gradients = chain.compute_discounted_sum(chain.average_actions(immediate))
        future = problem.gamma * chain.average_successors(value_gradients)
        weights += occupancies[:, None, None] * (future + immediate / 2)
        value_gradients = chain.average_actions(immediate + future)
    pi = chain.pi[:, :, None]
    half = problem.policy.sum_scores(pi, pi * weights)
    return half + half.swapaxes(0, 1)


def compute_liu_hessian(chain: MarkovChain) -> np.ndarray:
    """Return E[G·K] on `chain`: the sum over states of the curvature times E[G · the state's visit count]."""
    validate_hessian_size(problem := chain.problem)
    reward_matrix, distribution = problem.transitions.build_matrix(reward_power=1), _tile_start_distribution(chain)
    past_rewards, weights = np.zeros((2, *distribution.shape))
    for t, values in enumerate(compute_values_by_step(chain)):
        weights += past_rewards + distribution * values
        rewards = problem.gamma**t * chain.propagate_distribution(distribution, reward_matrix)
        past_rewards = chain.propagate_distribution(past_rewards) + rewards
        distribution = chain.propagate_distribution(distribution)
    return problem.policy.sum_curvatures(chain.pi, weights)
