"""A control problem after tracing: its structure, which determines the kernel, and its run-time arguments."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from samplecx.compiler.codegen.ziggurat import OPERATIONS_PER_NORMAL, SLAB_ROWS
from samplecx.compiler.ir.continuity import may_be_discontinuous
from samplecx.compiler.ir.graph import Graph
from samplecx.compiler.ir.interpreter import count_operations
from samplecx.compiler.kernel import choose_lane_count
from samplecx.compiler.tracing.call import CallSpec
from samplecx.compiler.tracing.trace import trace_function, trace_functions
from samplecx.compiler.tracing.traced_function import TracedFunction
from samplecx.problems.control import plain_rollouts
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.noise import NoiseSource


@dataclass(frozen=True)
class Stage:
    """The structure of one traced function. The names of its run-time arguments start with `name`."""

    name: str
    graphs: tuple[Graph, ...]
    is_time_varying: bool

    def get_input_size(self, position: int) -> int:
        return self.graphs[0].instructions[position].size


def build_stage(name: str, traced: TracedFunction) -> tuple[Stage, dict[str, Any]]:
    arguments = {"constants": traced.constants, "width": traced.constants.shape[1], "phases": traced.phases}
    return Stage(name, traced.graphs, traced.is_time_varying), {f"{name}.{key}": x for key, x in arguments.items()}


def trace_formula(name: str, formula: Callable[..., Any], examples: list[np.ndarray], size: int) -> TracedFunction:
    return trace_function(CallSpec(name, formula, lambda fn, t, *inputs: (fn(*inputs),), examples, (size,)))


@dataclass(frozen=True)
class Structure:
    policy: Stage  # (theta, observation, memory) -> (action, memory)
    step: Stage  # (state, action, physical) -> state
    reward: Stage  # (state, action, physical) -> reward
    noises: tuple[Stage, ...]  # (normals, scale) -> noise, in the order that their normals are drawn
    kinked_functions: tuple[str, ...]  # those whose slopes must be averaged over theta ± `kink_offset`
    parameter_count: int

    state_size = property(lambda self: self.step.get_input_size(0))
    action_size = property(lambda self: self.step.get_input_size(1))
    physical_size = property(lambda self: self.step.get_input_size(2))
    memory_size = property(lambda self: self.policy.get_input_size(2))


@dataclass(frozen=True)
class System:
    problem: ControlProblem
    functions: Mapping[str, TracedFunction]
    noises: Mapping[str, NoiseSource]
    noise_functions: Mapping[str, TracedFunction]
    kinked_functions: tuple[str, ...]

    @staticmethod
    def from_problem(problem: ControlProblem) -> System:
        """Trace `problem`. The trace is not cached, so that a change to a helper function or a global takes effect."""
        calls = problem.build_calls()
        traced = trace_functions(
            [calls[name][0] for name in ("policy", "reward", "step")],
            {"policy": problem.horizon, "reward": problem.horizon, "step": max(problem.horizon - 1, 1)},
            [name for name, (_, is_time_varying) in calls.items() if is_time_varying],
            partial(plain_rollouts.record_rollouts, problem),
        )
        functions = {name: traced[name] for name in calls}
        noises = {name: noise for name, noise in problem.noises.items() if name == "process" or noise.scales.any()}
        noise_functions = {name: _trace_noise(noise) for name, noise in noises.items()}
        kinked_functions = plain_rollouts.find_inconsistent_kinks(problem, functions)
        return System(problem, functions, noises, noise_functions, kinked_functions)

    def with_action_noise(self, std: float) -> System:
        noise = NoiseSource(np.full((1, self.structure.action_size), std))
        functions = {**self.noise_functions, "action": _trace_noise(noise)}
        return replace(self, noises={**self.noises, "action": noise}, noise_functions=functions)

    def make_antithetic(self) -> System:
        """Return the system with all noise negated. All noise distributions are symmetric, so they are unchanged."""
        return replace(self, noises={name: replace(x, scales=-x.scales) for name, x in self.noises.items()})

    @cached_property
    def _stages(self) -> dict[str, tuple[Stage, dict[str, Any]]]:
        return {name: build_stage(name, traced) for name, traced in {**self.functions, **self.noise_functions}.items()}

    @cached_property
    def structure(self) -> Structure:
        policy, step, reward, *noises = (stage for stage, _ in self._stages.values())
        return Structure(policy, step, reward, tuple(noises), self.kinked_functions, self.problem.parameter_count)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Return the run-time arguments of the system's kernels."""
        problem = self.problem
        arguments = {key: value for _, values in self._stages.values() for key, value in values.items()}
        step_counts = {"process": problem.horizon - 1, "start": 1, "physical": 1}
        normal_count = 0
        for name, noise in self.noises.items():
            step_count = noise.count_active_steps(step_counts.get(name, problem.horizon))
            stride = noise.scales[0].size if len(noise.scales) > 1 else 0
            values = {"scales": noise.scales, "stride": stride, "steps": step_count, "offset": normal_count}
            arguments |= {f"{name}.{key}": value for key, value in values.items()}
            normal_count += step_count * math.prod(noise.normals_shape)
        if self.kinked_functions:
            arguments["kink_offset"] = plain_rollouts.compute_kink_offset(problem.theta)
        batch_size = max(1, SLAB_ROWS // max(normal_count, 1))
        return arguments | {
            "theta": problem.theta,
            "s0": problem.s0,
            "memory": problem.policy.initial_memory,
            "physical": problem.randomization_means,
            "horizon": problem.horizon,
            "discounts": problem.gamma ** np.arange(problem.horizon),
            "normal_count": normal_count,
            "noise_batch_size": batch_size,
            "normal_buffer_size": normal_count * batch_size,
        }

    @property
    def is_deterministic(self) -> bool:
        return not self.arguments["normal_count"]

    @property
    def may_be_discontinuous(self) -> bool:
        """Return True if an operation with a discontinuity acts on a value that depends on theta."""
        return any(
            may_be_discontinuous(graph, plain_rollouts.DEPENDENT_INPUTS[name], traced.constants[traced.phases == i])
            for name, traced in self.functions.items()
            for i, graph in enumerate(traced.graphs)
        )

    @cached_property
    def rollout_operations(self) -> float:
        total = 20.0 + OPERATIONS_PER_NORMAL * self.arguments["normal_count"]
        total += 4 * self.structure.state_size * self.problem.horizon
        for name, traced in {**self.functions, **self.noise_functions}.items():
            costs = np.array([count_operations(graph) for graph in traced.graphs])
            total += costs[traced.phases].mean() * self.arguments.get(f"{name}.steps", self.problem.horizon)
        return float(total)

    @property
    def lane_count(self) -> int:
        """Return the SIMD lane count. A small system is latency-bound, so it uses more registers per value."""
        size = self.structure.state_size + self.structure.action_size + self.structure.parameter_count
        return choose_lane_count(register_count=4 if size <= 4 else 2)


def _trace_noise(noise: NoiseSource) -> TracedFunction:
    return trace_formula(
        "noise", noise.transform_normals, [np.ones(noise.normals_shape), noise.scales[0]], noise.dimension
    )
