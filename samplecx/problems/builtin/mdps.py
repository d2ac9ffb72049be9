"""The built-in MDPs. docs/liu.md describes the purpose of each."""

import itertools

import numpy as np

from samplecx.problems.base import Problem
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.problems.mdp.transitions import MAX_TRANSITIONS, Transitions
from samplecx.validation import validate_float, validate_integer

_LAKE = "SFFFFHFHFFFHHFFG"


class _LiuMDP(TabularProblem):
    estimator = "reinforce"  # the estimator of Liu's theorems


def _create_transitions(rows: list[tuple[int, int, int, float, float]], states: int, actions: int) -> Transitions:
    return Transitions.from_rows(*map(np.array, zip(*rows, strict=True)), shape=(states, actions))


def _create_features(states: int, active_states: int | slice, spread: float = 1.0) -> np.ndarray:
    """Return features with one parameter, which is the second action's logit in `active_states`."""
    features = np.zeros((states, 2, 1))
    features[active_states, 1] = spread
    return features


def build_flat_bandit(gamma: float = 0.9, horizon: int | None = 10, target: str = "infinite", D: float = 0) -> Problem:
    """One state has two actions with reward 1, so all derivatives are 0. D > 0 selects one feature of spread D."""
    features = _create_features(1, 0, validate_float("D", D, minimum=0)) if D else None
    return _LiuMDP(np.ones((1, 2, 1)), [[1, 1]], gamma=gamma, horizon=horizon, target=target, features=features)


def build_bandit(gamma: float = 0.9, horizon: int | None = 10, target: str = "infinite") -> Problem:
    """One state has two actions, with rewards 1 and 0."""
    return _LiuMDP(np.ones((1, 2, 1)), [[1, 0]], gamma=gamma, horizon=horizon, target=target)


def build_two_states(gamma: float = 0.9, horizon: int | None = 20, target: str = "infinite") -> Problem:
    """The MDP has two states and two actions, and theta = (0.5, -0.5, 0, 1)."""
    P = [[[0.9, 0.1], [0.2, 0.8]], [[0.7, 0.3], [0.1, 0.9]]]
    return _LiuMDP(P, [[0.1, 0], [0.5, 1]], gamma=gamma, horizon=horizon, target=target, theta=[0.5, -0.5, 0, 1])


def build_frozen_lake(gamma: float = 0.9, horizon: int | None = 50, target: str = "infinite") -> Problem:
    """The MDP is the slippery 4 × 4 FrozenLake, with reward 1 on entering the goal.

    Its holes and goal are absorbing, not terminal: as in Liu's setting, the policy acts there until the horizon.
    """
    rows = []
    for state, action in itertools.product(range(16), range(4)):
        if _LAKE[state] in "HG":
            rows.append((state, action, state, 1.0, 0.0))
            continue
        for slip in (-1, 0, 1):
            down, right = [(0, -1), (1, 0), (0, 1), (-1, 0)][(action + slip) % 4]
            successor = 4 * min(max(state // 4 + down, 0), 3) + min(max(state % 4 + right, 0), 3)
            rows.append((state, action, successor, 1 / 3, float(_LAKE[successor] == "G")))
    return _LiuMDP(_create_transitions(rows, 16, 4), gamma=gamma, horizon=horizon, target=target)


def build_coin() -> Problem:
    """A draw is one toss of a fair coin, so the failure probability is not monotone in n."""
    return build_bandit(gamma=0, horizon=1).with_metadata(estimator="value")


def build_corridor(gamma: float = 0.9, horizon: int | None = 20, target: str = "infinite") -> Problem:
    """Sutton and Barto's short corridor has one parameter, and reward 1 for each step in the goal state."""
    P = np.eye(4)[[[0, 1], [2, 0], [1, 3], [3, 3]]]
    R = np.outer(np.arange(4) == 3, [1.0, 1.0])
    return _LiuMDP(P, R, gamma=gamma, horizon=horizon, target=target, features=_create_features(4, slice(3)))


def build_ladder(gamma: float = 0.9, horizon: int | None = 3, target: str = "infinite") -> Problem:
    """The reward depends on the number of heads in three tosses of one coin. J has one maximum and one minimum."""
    rows = [(6, action, 6, 1.0, 0.0) for action in (0, 1)]
    for t, heads, action in itertools.product(range(3), range(3), range(2)):
        if heads <= t:
            successor, reward = (6, (0.5, 1, 0, 0.5)[heads + action]) if t == 2 else ((1, 3)[t] + heads + action, 0.0)
            rows.append(((0, 1, 3)[t] + heads, action, successor, 1.0, reward))
    features = _create_features(7, slice(6))
    return _LiuMDP(_create_transitions(rows, 7, 2), gamma=gamma, horizon=horizon, target=target, features=features)


def build_fork(gamma: float = 0.9, horizon: int | None = 100, target: str = "infinite") -> Problem:
    """Two absorbing states are equally likely at the start. Their rewards per step are 1 and 0."""
    P = np.eye(2)[[[0, 0], [1, 1]]]
    return _LiuMDP(P, [[1, 1], [0, 0]], gamma=gamma, horizon=horizon, target=target, start=[0.5, 0.5])


def build_chain(states: int = 20, gamma: float = 1.0, horizon: int | None = 20, target: str | None = None) -> Problem:
    """The reward is 1 only if the second action is taken in every state. The first action ends the episode."""
    end = validate_integer("states", states, maximum=100_000)
    rows = [row for s in range(end) for row in ((s, 0, end, 1.0, 0.0), (s, 1, s + 1, 1.0, float(s == end - 1)))]
    return TabularProblem(_create_transitions(rows, end + 1, 2), gamma=gamma, horizon=horizon, target=target)


def build_riverswim(
    states: int = 6, gamma: float = 0.99, horizon: int | None = None, target: str | None = None
) -> Problem:
    """Strehl and Littman's RiverSwim has reward 5 in the first state, and 10,000 for action 1 in the last state."""
    last = validate_integer("states", states, minimum=2, maximum=100_000) - 1
    rows = [(s, 0, max(s - 1, 0), 1.0, 5.0 if s == 0 else 0.0) for s in range(last + 1)]
    rows += [(s, 1, s + move, p, 0.0) for s in range(1, last) for move, p in ((-1, 0.1), (0, 0.6), (1, 0.3))]
    rows += [(0, 1, 0, 0.7, 0.0), (0, 1, 1, 0.3, 0.0), (last, 1, last, 0.3, 1e4), (last, 1, last - 1, 0.7, 0.0)]
    return TabularProblem(_create_transitions(rows, last + 1, 2), gamma=gamma, horizon=horizon, target=target)


def build_garnet(
    states: int = 10,
    actions: int = 3,
    branching: int = 3,
    mdp_seed: int = 0,
    gamma: float = 0.9,
    horizon: int | None = None,
    target: str | None = None,
) -> Problem:
    """In this random MDP, each state-action pair has `branching` successors and a reward uniform on [0, 1]."""
    states, actions = validate_integer("states", states), validate_integer("actions", actions)
    branching = min(validate_integer("branching", branching), states)
    pair_count = states * actions
    validate_integer("states · actions · branching", pair_count * branching, maximum=MAX_TRANSITIONS)
    rng = np.random.default_rng(validate_integer("mdp_seed", mdp_seed, minimum=0))
    successors = np.empty((pair_count, branching), np.int64)
    for k in range(branching):  # Floyd's algorithm for a uniform subset
        candidates = rng.integers(upper := states - branching + k, size=pair_count, endpoint=True)
        successors[:, k] = np.where((successors[:, :k] == candidates[:, None]).any(axis=1), upper, candidates)
    probability, reward = rng.dirichlet(np.ones(branching), pair_count), np.repeat(rng.random(pair_count), branching)
    state, action = np.divmod(np.repeat(np.arange(pair_count), branching), actions)
    columns = state, action, successors.ravel(), probability.ravel(), reward
    rows = Transitions.from_rows(*columns, shape=(states, actions))
    return TabularProblem(rows, gamma=gamma, horizon=horizon, target=target)
