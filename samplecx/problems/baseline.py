"""PG's baseline, a quadratic value function. It is fitted on separate rollouts, so PG remains unbiased."""

from typing import NamedTuple

import numpy as np

lazy from samplecx.runtime.sampler import Sampler

_MIN_ROLLOUTS, _MAX_ROLLOUTS = 32, 4096
_MAX_ELEMENTS = 1 << 23
_ROLLOUTS_PER_FEATURE = 20
_MAX_MAGNITUDE = 1e100  # a rollout with a larger value has diverged
_MIN_RELATIVE_STD = 1e-12  # a smaller variation of a state is rounding error
_RIDGE_PENALTY = 1e-6


class QuadraticValue(NamedTuple):
    """A value function constant[t] + linear[t]·x + x·square[t]·x, with x = s − centre[t], discounted to time 0."""

    centre: np.ndarray
    constant: np.ndarray
    linear: np.ndarray
    square: np.ndarray

    @staticmethod
    def create_zero_function(horizon: int, state_count: int) -> QuadraticValue:
        shape = horizon, state_count
        return QuadraticValue(np.zeros(shape), np.zeros(horizon), np.zeros(shape), np.zeros((*shape, state_count)))

    def compute_values(self, t: int, states: np.ndarray) -> np.ndarray:
        """Return the value at step `t` of each row of `states`."""
        x = states - self.centre[t]
        return self.constant[t] + np.einsum("ij,ij->i", x, self.linear[t] + x @ self.square[t].T)


def compute_reward_to_go(rewards: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the sum of `rewards` from each time step to the last, where `axis` is the time axis."""
    return np.flip(np.cumsum(np.flip(rewards, axis), axis), axis)


def choose_rollout_count(tape_sampler: Sampler) -> int:
    """Return the number of rollouts of `tape_sampler` on which to fit a baseline."""
    return max(_MIN_ROLLOUTS, min(_MAX_ROLLOUTS, _MAX_ELEMENTS // tape_sampler.dimension))


@np.errstate(all="ignore")
def fit_value_function(tapes: np.ndarray, horizon: int, n: int, lengths: np.ndarray | None = None) -> QuadraticValue:
    """Fit the reward-to-go at each step by ridge regression: quadratic, linear or constant, by the rollout count.

    Each step of a row of `tapes` starts with the `n` state coordinates and ends with the reward.
    If episodes have `lengths`, each step is fitted to the episodes that reach it.
    """
    is_usable = (np.abs(tapes) < _MAX_MAGNITUDE).all(axis=1)
    tapes = tapes[is_usable].reshape(-1, horizon, tapes.shape[1] // horizon)
    value = QuadraticValue.create_zero_function(horizon, n)
    rewards_to_go = compute_reward_to_go(tapes[..., -1], axis=1)
    quadratic_terms = [np.triu_indices(n), np.diag_indices(n), np.diag_indices(0)]  # all, diagonal or none
    for t in range(horizon):
        rows = slice(None) if lengths is None else lengths[is_usable] > t
        x, returns = np.array(tapes[rows, t, :n].T, order="C"), rewards_to_go[rows, t]
        if not (count := len(returns)):
            break
        value.centre[t], value.constant[t] = x.mean(axis=1), returns.mean()
        if (max_features := count // _ROLLOUTS_PER_FEATURE) < n:
            continue
        i, j = next(terms for terms in quadratic_terms if n + len(terms[0]) <= max_features)
        x -= value.centre[t, :, None]
        std = x.std(axis=1)
        scale = np.where(std > _MIN_RELATIVE_STD * np.abs(value.centre[t]), 1 / std, 0.0)
        x *= scale[:, None]
        features = np.vstack([x, x[i] * x[j]])
        means = features.mean(axis=1)
        features -= means[:, None]
        gram = features @ features.T + _RIDGE_PENALTY * count * np.eye(len(features))
        weights = np.linalg.solve(gram, features @ (returns - value.constant[t]))
        value.constant[t] -= weights @ means
        value.linear[t], value.square[t, i, j] = weights[:n] * scale, weights[n:] * scale[i] * scale[j]
    return value
