"""The reader of a Gymnasium environment's transition table `P`, and its validation against `step` and `reset`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy import gymnasium
lazy from scipy.special import bdtr, bdtrc

from samplecx import validation
from samplecx.errors import InputError
from samplecx.isolation.generators import monitor_global_usage
from samplecx.isolation.object_graph import create_isolated_copies
from samplecx.readers.episodes import Episodes

_TRANSPARENT_WRAPPERS = "TimeLimit OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics RenderCollection"
_STEPS_PER_STATE_ACTION = 50
_MIN_STEPS, _MAX_STEPS = 20_000, 300_000
_MAX_EPISODE_STEPS = 2000
_RESET_COUNT = 500
_ALPHA = 1e-9  # the significance level of each frequency's test

# (state, action), or None for reset -> outcome -> count or probability
type _Outcomes = dict[tuple[int, int] | None, Counter[Any]]


def iterate_wrappers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    while env is not env.unwrapped:
        yield env
        env = env.env


def read_table(env: gymnasium.Env) -> Episodes:
    """Return the transitions in `env.P`. `env` must be unwrapped."""
    states, actions = range(env.observation_space.n), range(env.action_space.n)
    try:
        rows = np.array([(s, a, *outcome) for s in states for a in actions for outcome in env.P[s][a]], float)
        state, action, probability, successor, reward, done = rows.T
    except Exception as error:
        raise InputError(
            "cannot read env.P as P[state][action] = [(probability, next state, reward, terminated), ...]: "
            f"{validation.format_error(error)}"
        ) from error
    if (invalid := successor[~np.isin(successor, states)]).size:
        raise InputError(f"env.P has the next state {invalid[0]:g}, but the states are 0 to {len(states) - 1}")
    start = getattr(env, "initial_state_distrib", getattr(env, "isd", None))
    state, action, successor = (column.astype(np.int64) for column in (state, action, successor))
    return Episodes(state, action, successor, probability, reward, done > 0, states, actions, start)


def find_rejection_reason(env: gymnasium.Env, is_requested: bool) -> str | None:
    """Return the reason why `env` cannot be read from its table, or None if it can.

    Built-in environments match their tables. Any other is compared with its table by simulation, which may
    miss a rare difference, so one that overrides a built-in table environment is accepted only if `is_requested`.
    """
    base_env = env.unwrapped
    spaces = base_env.observation_space, base_env.action_space
    if not (hasattr(base_env, "P") and all(isinstance(x, gymnasium.spaces.Discrete) and x.start == 0 for x in spaces)):
        return "env has no table P with Discrete spaces that start at 0"
    if getattr(base_env, "fickle_passenger", False):
        return "env.P does not model fickle_passenger=True"
    transparent_types = [getattr(gymnasium.wrappers, name) for name in _TRANSPARENT_WRAPPERS.split()]
    for wrapper in iterate_wrappers(env):
        if type(wrapper) not in transparent_types or vars(wrapper).keys() & {"step", "reset"}:
            return f"env.P does not model the wrapper {type(wrapper).__name__}"
    builtin_bases = (cls for cls in type(base_env).__mro__ if cls.__module__.startswith("gymnasium.envs.toy_text"))
    if builtin := next(builtin_bases, None):
        overridden = [x for x in ("step", "reset") if not _is_builtin_method(base_env, x, builtin)]
        if not overridden:
            return None
        if not is_requested:
            return f"env overrides {builtin.__name__}.{overridden[0]}, which env.P may not model"
    try:
        table = read_table(base_env)
    except InputError as error:
        return str(error)
    return _compare_with_table(env, table, is_requested)


def _is_builtin_method(env: gymnasium.Env, name: str, cls: type) -> bool:
    code = getattr(getattr(env, name), "__code__", None)
    return name not in vars(env) and code is not None and code.co_filename == sys.modules[cls.__module__].__file__


def _compare_with_table(env: gymnasium.Env, table: Episodes, is_requested: bool) -> str | None:
    """Simulate `env`, and return a description of its first significant difference from `table`, or None."""
    expected: _Outcomes = defaultdict(Counter)
    columns: Any = table.state, table.action, table.successor, table.reward, table.done, table.probability
    for state, action, successor, reward, done, probability in zip(*map(np.ndarray.tolist, columns), strict=True):
        expected[state, action][_create_outcome(successor, reward, done)] += probability
    step_count = int(np.clip(_STEPS_PER_STATE_ACTION * len(expected), _MIN_STEPS, _MAX_STEPS))
    try:
        with monitor_global_usage():
            observed = _count_outcomes(create_isolated_copies(env.unwrapped)[0], step_count)
    except Exception as error:
        if is_requested or type(env.unwrapped).step is gymnasium.Env.step:
            return None  # there is no simulator to use instead
        return f"simulating env to validate env.P raised {type(error).__name__}: {validation.format_error(error)}"
    reachable = {outcome[0] for key in observed for outcome, p in expected[key].items() if p and not outcome[2]}
    if table.start is None:
        del observed[None]
    else:
        expected[None] = Counter(dict(enumerate(np.ravel(table.start).tolist())))
    for key, counts in observed.items():
        if (outcome := _find_improbable_outcome(counts, expected[key])) is not None:
            step = key and f"action {key[1]} in state {key[0]} returned (next state, reward, terminated) ="
            event = f"{step or 'reset returned state'} {outcome} in {counts[outcome]} of {counts.total()} trials"
            return f"{event}, but its declared probability is {expected[key][outcome]:.3g}"
    if not is_requested and any((s, a) not in observed for s in reachable for a in range(len(table.action_names))):
        return f"{step_count:,} steps did not cover every row of env.P (black_box=False skips this check)"
    return None


def _create_outcome(successor: int, reward: float, terminated: object) -> tuple[int, float, bool]:
    return int(successor), float(np.float32(reward).item()), bool(terminated)


def _count_outcomes(env: gymnasium.Env, step_count: int) -> _Outcomes:
    """Count the outcomes of `env.reset` and of each state-action pair in `step_count` steps, cycling the actions."""
    counts: _Outcomes = defaultdict(Counter)
    visits: Counter[int] = Counter()
    counts[None].update(int(env.reset(seed=seed)[0]) for seed in range(_RESET_COUNT))
    while step_count > 0:
        state = int(env.reset()[0])
        for _ in range(_MAX_EPISODE_STEPS):
            visits[state] += 1
            step_count -= 1
            successor, reward, terminated, truncated, _ = env.step(action := visits[state] % int(env.action_space.n))
            counts[state, action][_create_outcome(successor, reward, terminated or truncated)] += 1
            if terminated or truncated:
                break
            state = int(successor)
    return counts


def _find_improbable_outcome(counts: Counter[Any], probabilities: Counter[Any]) -> Any:
    """Return an outcome whose entry in `counts` fails a two-sided binomial test against `probabilities`, or None."""
    total = counts.total()
    for outcome in [*counts, *probabilities]:
        probability = min(1.0, probabilities[outcome])
        if min(bdtr(counts[outcome], total, probability), bdtrc(counts[outcome] - 1, total, probability)) < _ALPHA:
            return outcome
    return None
