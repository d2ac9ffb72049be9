"""The estimators' kernels on a traced system."""

from functools import singledispatch

import numpy as np

from samplecx.compiler.codegen.builder import KernelBuilder
from samplecx.compiler.codegen.lowering import Elements
from samplecx.compiler.codegen.matmul import Sink
from samplecx.compiler.ir.autodiff import build_vjp_graph
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.estimators.finite_difference import FD
from samplecx.estimators.model_based import MB
from samplecx.estimators.policy_gradient import PG
from samplecx.problems.baseline import QuadraticValue
from samplecx.problems.control.rollout import RolloutEmitter
from samplecx.problems.control.system import Stage, Structure, System, build_stage, trace_formula
from samplecx.problems.finite_difference import build_difference_sampler
from samplecx.runtime.sampler import KernelSampler, build_kernel_sampler

_STATE_AND_ACTION = (0, 1)


@singledispatch
def build_sampler(estimator: Estimator, system: System, baseline: QuadraticValue | None = None) -> KernelSampler:
    """Return the sampler of `estimator` on `system`. Each estimator that supports traced systems registers one."""
    raise InputError(f"estimator {estimator.name!r} does not support a dynamical system; use 'mb', 'pg' or 'fd'")


@singledispatch
def build_return_sampler(estimator: Estimator, system: System) -> KernelSampler | None:
    """Return a sampler of the returns that `estimator` subtracts, or None if it subtracts none."""
    return None


@build_sampler.register
def _build_fd_sampler(estimator: FD, system: System) -> KernelSampler:
    return build_difference_sampler(estimator, system, RolloutEmitter)


def build_common_noise_sampler(system: System, step: float) -> KernelSampler:
    return build_sampler(FD(step, common_noise=True), system)


@build_return_sampler.register
def _build_fd_return_sampler(estimator: FD, system: System) -> KernelSampler:
    return build_sampler(estimator.with_tuned_value(1.0), system).with_arguments(step=0.0, weight=1.0, subtracted=0.0)


@build_sampler.register
def _build_mb_sampler(estimator: MB, system: System) -> KernelSampler:
    structure, size = system.structure, system.structure.parameter_count
    operations = (6 if system.kinked_functions else 3) * system.rollout_operations + 4 * size
    return build_kernel_sampler(
        _emit_mb_kernel, structure, system.arguments, lanes=system.lane_count, dimension=size, operations=operations
    )


def _emit_mb_kernel(code: KernelBuilder, structure: Structure) -> None:
    graphs = structure.step.graphs + structure.reward.graphs
    needs_actions = any(build_vjp_graph(graph, _STATE_AND_ACTION).uses_input(1) for graph in graphs)
    rollout = RolloutEmitter(code, structure, ["state", "action"] if needs_actions else ["state"])
    state_cotangent, next_cotangent = (code.allocate_buffer(structure.state_size) for _ in range(2))
    for theta, gradient in rollout.iterate_gradients(bool(structure.kinked_functions)):
        rollout.emit_rollout(theta)
        code.clear_buffer(state_cotangent, structure.state_size)
        for t, action_cotangent in rollout.emit_backward_pass(theta, gradient, state_cotangent):
            code.copy_buffer(next_cotangent, state_cotangent, structure.state_size)
            code.clear_buffer(state_cotangent, structure.state_size)
            action: Elements = rollout.get_tape_row("action", t) if needs_actions else []
            inputs = [rollout.get_tape_row("state", t), action, rollout.physical]
            sinks = [Sink(state_cotangent, accumulates=True), Sink(action_cotangent, accumulates=True)]
            with code.emit_if_block(t + 1 < rollout.horizon):
                rollout.emit_stage(structure.step, t, [*inputs, next_cotangent], sinks, _STATE_AND_ACTION)
            discount = code.get_array("discounts").slice_from_offset(t)
            rollout.emit_stage(structure.reward, t, [*inputs, discount], sinks, _STATE_AND_ACTION)


@build_sampler.register
def _build_pg_sampler(estimator: PG, system: System, baseline: QuadraticValue | None = None) -> KernelSampler:
    """Return PG's sampler on `system`, which must already include the action noise."""
    size, arguments = system.structure.parameter_count, dict(system.arguments)
    operations = 2 * system.rollout_operations + 4 * size
    baseline_stage = None
    if baseline is not None:
        examples = [np.ones_like(table[0]) for table in (baseline.centre, *baseline)]
        baseline_stage, constants = build_stage("baseline", trace_formula("baseline", _compute_baseline, examples, 1))
        arguments |= constants | {f"baseline.{name}": table for name, table in baseline._asdict().items()}
        operations += baseline.square.size
    key = system.structure, baseline_stage, estimator.whole_return
    return build_kernel_sampler(
        _emit_pg_kernel, key, arguments, lanes=system.lane_count, dimension=size, operations=operations
    )


def _compute_baseline(state: np.ndarray, *row: np.ndarray) -> np.ndarray:
    value = QuadraticValue(*row)
    x = state - value.centre
    return value.constant + x @ (value.linear + value.square @ x)


def _emit_pg_kernel(code: KernelBuilder, key: tuple[Structure, Stage | None, bool]) -> None:
    structure, baseline, whole_return = key
    rollout = RolloutEmitter(code, structure, ["reward", "state"] if baseline else ["reward"])
    reward_to_go, baseline_value = code.allocate_stack(), code.allocate_stack()
    inverse_std = 1.0 / code.get_scalar("action.scales")
    for theta, gradient in rollout.iterate_gradients("policy" in structure.kinked_functions):
        total = rollout.emit_rollout(theta)
        reward_to_go[0] = baseline_value[0] = 0.0
        for t, action_cotangent in rollout.emit_backward_pass(theta, gradient):
            reward_to_go[0] += rollout.get_tape_row("reward", t)[0]
            if baseline:
                tables = enumerate((code.get_array(f"baseline.{name}") for name in QuadraticValue._fields), 1)
                rows = [table.slice_from_offset(t * baseline.get_input_size(i)) for i, table in tables]
                rollout.emit_stage(baseline, t, [rollout.get_tape_row("state", t), *rows], [Sink(baseline_value)])
            weight = ((total if whole_return else reward_to_go[0]) - baseline_value[0]) * inverse_std
            for i in code.unroll_loop(structure.action_size):
                action_cotangent[i] = weight * rollout.get_normals("action", t)[i]
