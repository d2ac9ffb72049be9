"""The user's dynamical system, and the validation of its functions."""

import copy
import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samplecx import validation
from samplecx.compiler.tracing.call import CallSpec, copy_calls, format_error_location
from samplecx.compiler.tracing.numpy_namespace import ForbiddenGenerator
from samplecx.compiler.tracing.tracer import Tracer
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.problems.base import PolicyProblem
from samplecx.problems.noise import NoiseLike, NoiseSource, validate_noise
from samplecx.problems.policies import Policy
lazy from samplecx.isolation.generators import monitor_global_usage
lazy from samplecx.montecarlo.experiment import Experiment
lazy from samplecx.problems.blackbox.experiment import BlackBoxExperiment
lazy from samplecx.problems.control.experiment import ControlExperiment

MAX_HORIZON = 100_000
_INDEX_NAMES = ("i", "k", "idx", "index", "t_idx", "t_index", "time_index", "step_idx", "step_index", "_", "_t")
_AMBIGUOUS_NAMES = ("n", "step", "timestep", "time_step")
_UNTRACED_HINT = (
    "; or run it untraced, under PG or FD, with ControlProblem(..., black_box=True) or --set black_box=true"
)


class ControlProblem(PolicyProblem):
    """A dynamical system s[t+1] = step(s[t], a[t]) + noise, with a[t] = policy(s[t] + observation noise).

    Its initial state is `s0` + start noise. The objective is J = E Σ gamma^t reward(s[t], a[t]), t = 0 … horizon−1.
    `step` and `reward` are NumPy functions and may take t as a third argument. Each noise is a standard deviation
    (scalar or per coordinate), a covariance matrix, a function of t that returns either, or a `Noise`.
    `randomize={"mass": (0.8, 1.2)}` draws the keyword `mass` uniformly, once per rollout.

    With `black_box`, `step` and `reward` are called from Python instead of being compiled. That is slow and supports
    only PG and FD, but they may then run arbitrary code, and draw their own noise from an argument named `rng`.
    """

    setting_names = ("s0", "horizon", "noise", "start_noise", "observation_noise", "gamma", "black_box")
    gradient_estimators: tuple[str, ...] = ("mb", "pg", "fd")
    exact_gradient: Callable[[np.ndarray], np.ndarray] | None = None  # of theta, where a closed form is known

    def __init__(
        self,
        step: Callable[..., Any],
        reward: Callable[..., Any],
        policy: Policy,
        *,
        s0: ArrayLike,
        horizon: int,
        noise: NoiseLike,
        start_noise: NoiseLike = 0,
        observation_noise: NoiseLike = 0,
        gamma: float = 1,
        randomize: Mapping[str, tuple[float, float]] | None = None,
        black_box: bool = False,
    ) -> None:
        self._arguments: dict[str, Any] = {"s0": s0, "horizon": horizon, "noise": noise, "start_noise": start_noise}
        self._arguments |= {"observation_noise": observation_noise, "gamma": gamma, "randomize": randomize}
        self.black_box = validation.validate_bool("black_box", black_box)
        if self.black_box:
            self.estimator, self.gradient_estimators = "pg", ("pg", "fd")
        self.step, self.reward, self.policy = step, reward, policy
        self.s0 = validation.validate_vector("s0", s0)
        self.horizon = validation.validate_integer("horizon", horizon, maximum=MAX_HORIZON)
        self.gamma = validation.validate_float("gamma", gamma, minimum=0, maximum=1)
        self.ranges = {name: _validate_range(name, bounds) for name, bounds in (randomize or {}).items()}
        self.noises = {
            "process": validate_noise("noise", noise, self.s0.size, self.horizon),
            "start": validate_noise("start_noise", start_noise, self.s0.size, 1),
            "observation": validate_noise("observation_noise", observation_noise, self.s0.size, self.horizon),
        }
        if self.ranges:
            widths = [[(high - low) / math.sqrt(12) for low, high in self.ranges.values()]]
            self.noises["physical"] = NoiseSource(np.array(widths), "uniform")
        self.settings = {"horizon": self.horizon} | ({"black_box": True} if self.black_box else {})
        self.build_calls()

    @property
    def randomization_means(self) -> np.ndarray:
        """Return the midpoints of the ranges in `randomize`."""
        return np.array([(low + high) / 2 for low, high in self.ranges.values()], float)

    def create_experiment(self, estimator: str | Estimator | None, deterministic_target: bool = False) -> Experiment:
        create = BlackBoxExperiment.from_problem if self.black_box else ControlExperiment.from_problem
        return create(self, self.resolve_estimator(estimator), deterministic_target)

    def with_settings(self, **changes: Any) -> ControlProblem:
        if not changes:
            return copy.copy(self)
        arguments: dict[str, Any] = self._arguments | {"black_box": self.black_box} | changes
        problem = ControlProblem(self.step, self.reward, self.policy, **arguments)
        return problem.with_metadata(estimator_settings=self.estimator_settings)

    def build_calls(self) -> dict[str, tuple[CallSpec, bool]]:
        """Return the calls of `policy`, `step` and `reward`, and whether each takes t. Validate the output shapes."""
        policy, action = build_policy_call(self.policy, self.s0, self.horizon)
        calls = {"policy": (policy, False)}
        accepted: set[str] = set()
        for name, function, size in (("step", self.step, self.s0.size), ("reward", self.reward, 1)):
            invoke, takes_t, keywords = _build_invoker(name, function, list(self.ranges), self.black_box)
            call = CallSpec(
                name, function, invoke, (self.s0, action, self.randomization_means), (size,), _UNTRACED_HINT
            )
            [result] = _call_with_example_args(call, f"s of shape {self.s0.shape} and a of shape {action.shape}")
            if result.size != size or result.squeeze().ndim > 1:
                expected = "one number" if name == "reward" else f"the shape of s0, {self.s0.shape}"
                raise InputError(f"{name} must return {expected}, but returned shape {result.shape}")
            calls[name] = call, takes_t
            accepted |= keywords
        if unknown := sorted(self.ranges.keys() - accepted):
            known = [parameter.name for parameter in _get_extra_parameters(self.step)]
            raise validation.build_name_error("keyword parameter of step", unknown[0], known)
        return calls


def build_policy_call(
    policy: Policy, s0: np.ndarray, horizon: int, state_name: str = "s0"
) -> tuple[CallSpec, np.ndarray]:
    """Validate `policy` on the state `s0`, and return its call and its first action."""
    if not isinstance(policy, Policy):
        raise InputError(f"policy must be a policy object such as LinearPolicy(W), got {type(policy).__name__}")
    if policy.state_size not in (None, s0.size):
        raise InputError(
            f"the policy's weights take {policy.state_size} states (parameters of shape {policy.theta.shape}), "
            f"but {state_name} has shape {s0.shape}"
        )
    if policy.is_open_loop and len(policy.theta) != horizon:
        raise InputError(f"actions has shape {policy.theta.shape}, but the horizon is {horizon}")

    def invoke_policy(fn: Callable[..., Any], t: int, theta: object, s: object, m: object) -> Any:
        return (fn(theta, s), m) if policy.memory is None else fn(theta, s, m)

    memory = policy.initial_memory
    examples = (policy.theta[0] if policy.is_open_loop else policy.theta, s0, memory)
    results = _call_with_example_args(
        CallSpec("policy", policy.fn, invoke_policy, examples, ()), f"s of shape {s0.shape}"
    )
    if len(results) != 2 or results[1].size != memory.size:
        shapes = [result.shape for result in results]
        raise InputError(f"a policy with memory must return (a, m), with m of shape {memory.shape}, got {shapes}")
    if results[0].squeeze().ndim > 1 or not results[0].size:
        raise InputError(f"the policy must return a vector, but returned shape {results[0].shape}")
    return CallSpec("policy", policy.fn, invoke_policy, examples, (results[0].size, memory.size)), results[0].ravel()


def _validate_range(name: str, bounds: ArrayLike) -> tuple[float, float]:
    values = validation.validate_array(f"randomize[{name!r}]", bounds)
    if values.shape != (2,) or values[0] > values[1]:
        raise InputError(f"randomize[{name!r}] must be (low, high), got {values.tolist()}")
    return float(values[0]), float(values[1])


def _get_extra_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of `function` after `s` and `a`."""
    return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())[2:]


def _find_time_parameter(name: str, parameters: list[inspect.Parameter]) -> inspect.Parameter | None:
    """Return the one of `parameters` named t or time, or else a required third parameter with an index-like name."""
    required = [p for p in parameters if p.default is p.empty]
    indices = [p for p in parameters[:1] if p in required and p.name in _INDEX_NAMES]
    time = next(iter([p for p in parameters if p.name in ("t", "time")] + indices), None)
    if unbound := [p.name for p in required if p is not time]:
        raise InputError(
            f"{name}'s argument {unbound[0]} has no value: name it t if it is the time index; "
            "otherwise declare a default value, bind it with functools.partial, or compute it from s and a"
        )
    third = parameters[0] if parameters and time is None else None
    if third and third.name in _INDEX_NAMES + _AMBIGUOUS_NAMES and type(third.default) is int:
        raise InputError(
            f"{name}'s argument {third.name}={third.default} may be the time step or a constant; "
            "name it t if it is the time step, otherwise declare a float default value"
        )
    return time


def _build_invoker(name: str, fn: object, randomized: list[str], black_box: bool) -> tuple[Callable, bool, set[str]]:
    """Return a function that calls `fn`, whether `fn` takes the time index, and its randomised keywords."""
    if not callable(fn):
        raise InputError(f"{name} must be a function of (s, a), got {type(fn).__name__}")
    extra = _get_extra_parameters(fn)
    takes_kwargs = any(p.kind is p.VAR_KEYWORD for p in extra)
    keywords = {key for key in randomized if takes_kwargs or any(p.name == key for p in extra)}
    takes_rng = any(p.name == "rng" and (black_box or p.default is p.empty) for p in extra)
    named = [p for p in extra if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    time = _find_time_parameter(name, [p for p in named if p.name not in (*randomized, "rng")])

    def invoke_function(fn: Callable[..., Any], t: int, s: object, a: object, physical: Any, rng: object = None) -> Any:
        kwargs = {key: physical[i] for i, key in enumerate(randomized) if key in keywords}
        if takes_rng:
            kwargs["rng"] = rng or (ForbiddenGenerator() if isinstance(s, Tracer) else np.random.default_rng(0))
        if time is not None and time.kind is time.POSITIONAL_ONLY:
            return (fn(s, a, t, **kwargs),)
        return (fn(s, a, **kwargs, **({time.name: t} if time else {})),)

    return invoke_function, time is not None, keywords


def _call_with_example_args(call: CallSpec, arguments: str) -> list[np.ndarray]:
    try:
        if call.is_builtin:
            return call.call_untraced_function(0, call.examples)
        with monitor_global_usage():  # which restores the global generators
            return copy_calls([call])[call.name].call_untraced_function(0, call.examples)
    except Exception as error:
        reason = f"{type(error).__name__}: {validation.format_error(error)}"
        raise InputError(f"{call.name} fails on {arguments}{format_error_location(error)}: {reason}") from error
