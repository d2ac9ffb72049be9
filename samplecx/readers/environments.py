"""Conversion of a Gymnasium environment into an MDP, if it has a transition table, or into a black-box problem."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import gymnasium

from samplecx import validation
from samplecx.concurrency import suppress_warnings
from samplecx.errors import InputError
from samplecx.problems.base import Problem
from samplecx.problems.blackbox.problem import BlackBoxProblem
from samplecx.problems.policies import AffinePolicy, Policy
from samplecx.readers.base import require_extra
from samplecx.readers.environment_simulator import GymnasiumSimulator
from samplecx.readers.environment_table import find_rejection_reason, iterate_wrappers, read_table

SETTING_NAMES = ["gamma", "horizon", "start", "target", "features", "policy", "black_box"]
MAX_OBSERVATION_SIZE = 10_000
_NEGLIGIBLE_DISCOUNT = 1e-6  # the weight at which `TabularProblem` truncates an infinite sum


def from_gymnasium(
    env: Any,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    theta: ArrayLike | None = None,
    start: ArrayLike | None = None,
    target: str | None = None,
    features: ArrayLike | None = None,
    policy: Policy | None = None,
    black_box: bool | None = None,
    **keywords: Any,
) -> Problem:
    """Return the problem for `env`, a Gymnasium environment or its ID. `keywords` are passed to `gymnasium.make`.

    An environment with a transition table, such as FrozenLake, becomes a `TabularProblem` and requires `gamma`. Any
    other runs as a black box under PG and FD. An episode runs until termination or for `horizon` steps, by default its
    time limit. In a black box, `policy` maps the flattened observation to the action or, for discrete actions, to a
    softmax's logits. By default it is affine, with all parameters 0.
    """
    instance = _make_environment(env, keywords)
    is_table_requested = black_box is not None and not validation.validate_bool("black_box", black_box)
    is_black_box_requested = bool(black_box) or policy is not None
    defect = (
        find_rejection_reason(instance, is_table_requested) if is_table_requested or not is_black_box_requested else ""
    )
    if is_table_requested and defect:
        raise InputError(f"black_box=False requires a valid transition table, but {defect}")
    limits = (x._max_episode_steps for x in iterate_wrappers(instance) if hasattr(x, "_max_episode_steps"))
    time_limit = min(limits, default=None)
    horizon = None if horizon is None else validation.validate_integer("horizon", horizon)
    if horizon and time_limit and horizon > time_limit:
        if not isinstance(env, str) or "max_episode_steps" in keywords:
            raise InputError(f"horizon must be at most the environment's time limit, {time_limit:,}, got {horizon:,}")
        instance = _make_environment(env, keywords | {"max_episode_steps": horizon})
    problem: Problem
    if defect or is_black_box_requested:
        status = f"runs as a black box because {defect or 'black_box=True or policy was passed'}"
        for setting, value in {"start": start, "target": target, "features": features}.items():
            if value is not None:
                raise InputError(f"{setting} requires a transition table, but the environment {status}")
        if not (horizon := horizon or time_limit):
            raise InputError(f"the environment has no time limit and {status}; pass horizon, as in --set horizon=200")
        problem = _create_black_box(instance, isinstance(env, str), 1 if gamma is None else gamma, horizon, policy)
        if is_black_box_requested and hasattr(instance.unwrapped, "P"):
            keywords = keywords | {"black_box": True}
    else:
        episodes = read_table(instance.unwrapped)
        if start is None and episodes.start is None:
            raise InputError("start is required, because the environment has no attribute initial_state_distrib")
        if horizon is None and time_limit and _is_time_limit_relevant(time_limit, gamma, target):
            horizon = time_limit
        problem = episodes.build_problem(start, gamma=gamma, horizon=horizon, target=target, features=features)
    name = env if isinstance(env, str) else instance.spec.id if instance.spec else type(instance.unwrapped).__name__
    settings = {**problem.settings, **validation.filter_serializable_settings(keywords)}
    problem = problem.with_metadata(name=f"gym:{name}", settings=settings)
    return problem if theta is None else problem.at(theta)


def is_environment(value: object) -> bool:
    return "gymnasium" in sys.modules and isinstance(value, gymnasium.Env)


def list_environment_settings(env_id: str) -> list[str]:
    """Return the settings of `from_gymnasium`, and the constructor parameters of the environment `env_id`."""
    cls = type(_make_environment(env_id, {}).unwrapped)
    parameters = inspect.signature(cls, annotation_format=Format.FORWARDREF).parameters.values()
    return [*SETTING_NAMES, *(p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name != "render_mode")]


@contextmanager
def _convert_errors(action: str) -> Iterator[None]:
    """Convert an exception from Gymnasium during `action` into an InputError, and suppress its warnings."""
    try:
        with suppress_warnings():  # about deprecated versions, and from the environment checker
            yield
    except Exception as error:
        raise InputError(f"cannot {action}: {validation.format_error(error)}") from error


def _make_environment(env: object, keywords: dict[str, Any]) -> gymnasium.Env:
    require_extra("gymnasium", "gymnasium", "a Gymnasium environment")
    if isinstance(env, str):
        with _convert_errors(f"make the Gymnasium environment {env}"):
            return gymnasium.make(env.removeprefix("gym:"), **{"disable_env_checker": True, **keywords})
    if not is_environment(env):
        raise InputError(f"env must be a single gymnasium.Env or its ID, got {type(env).__name__}")
    if keywords:
        raise validation.build_name_error("setting", next(iter(keywords)), [*SETTING_NAMES, "theta"])
    return env


def _is_time_limit_relevant(time_limit: int, gamma: object, target: object) -> bool:
    """Return False if `target` is the infinite sum, or if the steps beyond `time_limit` have negligible weight."""
    if gamma is None or str(target).lower() == "infinite":
        return False
    return validation.validate_float("gamma", gamma, minimum=0, maximum=1) ** time_limit > _NEGLIGIBLE_DISCOUNT


def _create_black_box(env: gymnasium.Env, is_by_id: bool, gamma: float, horizon: int, policy: Policy | None) -> Problem:
    spaces = gymnasium.spaces
    if not isinstance(env.action_space, spaces.Box | spaces.Discrete):
        raise InputError(f"env.action_space must be a Box or Discrete, got {env.action_space}")
    with _convert_errors("flatten env.observation_space"):
        size = spaces.flatdim(env.observation_space)
    if size > MAX_OBSERVATION_SIZE:
        raise InputError(f"env.observation_space has {size:,} elements, over the limit of {MAX_OBSERVATION_SIZE:,}")
    for wrapper in iterate_wrappers(env):
        if getattr(wrapper, "update_running_mean", False):
            raise InputError(
                f"the wrapper {type(wrapper).__name__} updates its statistics in each rollout, so rollouts would not "
                "be independent; set its update_running_mean to False"
            )
    # Another package's vector implementation need not behave as its single environment does.
    is_builtin = is_by_id and str(env.spec.vector_entry_point).startswith("gymnasium.")
    is_vectorised = is_builtin and not env.spec.additional_wrappers and isinstance(env.observation_space, spaces.Box)
    output_size = spaces.flatdim(env.action_space)
    policy = AffinePolicy(np.zeros((output_size, size)), np.zeros(output_size)) if policy is None else policy
    is_discrete = isinstance(env.action_space, spaces.Discrete)
    simulator = GymnasiumSimulator(env, is_vectorised)
    s0 = np.zeros(size)
    return BlackBoxProblem(simulator, policy, s0, output_size, is_discrete=is_discrete, horizon=horizon, gamma=gamma)
