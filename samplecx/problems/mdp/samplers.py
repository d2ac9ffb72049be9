"""The estimators' kernels on an MDP. PG's gradient and both Hessians are weighted sums over one rollout's steps."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial, singledispatch

import numpy as np

from samplecx.compiler.codegen import eigenvalues
from samplecx.compiler.codegen.builder import Buffer, Index, KernelBuilder
from samplecx.compiler.codegen.values import FLOAT, INT, SimdValue
from samplecx.compiler.kernel import Emitter
from samplecx.estimators.base import ErrorNorm, Estimand, Estimator
from samplecx.estimators.derivatives import Hessian, Value
from samplecx.estimators.finite_difference import FD
from samplecx.estimators.policy_gradient import PG
from samplecx.problems.finite_difference import build_difference_sampler
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.problems.mdp.rollout import MDPRolloutEmitter, MDPRolloutTables, MDPStructure, TimeStep
from samplecx.runtime.sampler import KernelSampler, build_kernel_sampler

_MAX_RUN_LENGTH = 64  # actions; each run of a sparse draw is one vector


def build_policy_tables(estimator: Estimator, mdp: TabularProblem, pi: np.ndarray) -> dict[str, np.ndarray]:
    """Return the derivatives of log `pi` that the kernel of `estimator` reads. The last axis indexes the policies."""
    if estimator.estimand is Estimand.VALUE or estimator.perturbs_parameters:
        return {}
    tables = {"scores": pi if _should_sum_by_state_action(mdp) else mdp.policy.compute_scores(pi)}
    if estimator.estimand is Estimand.HESSIAN:
        tables["curvatures"] = mdp.policy.compute_curvatures(pi)
    return tables


@singledispatch
def build_sampler(
    estimator: Estimator, mdp: TabularProblem, rollout: MDPRolloutTables, **tables: np.ndarray
) -> KernelSampler:
    """Return the sampler of `estimator` for one policy's `tables`, which may include PG's `baseline[t, state]`."""
    raise NotImplementedError(f"no MDP sampler is registered for estimator {estimator.name!r}")


@build_sampler.register
def _build_value_sampler(
    _: Value, mdp: TabularProblem, rollout: MDPRolloutTables, **tables: np.ndarray
) -> KernelSampler:
    return _bind_kernel(_emit_value_kernel, rollout.structure, rollout, tables, 1, rollout.rollout_operations)


@build_sampler.register
def _build_pg_sampler(pg: PG, mdp: TabularProblem, rollout: MDPRolloutTables, **tables: np.ndarray) -> KernelSampler:
    size, block_size, horizon = mdp.theta.size, mdp.policy.block_size, mdp.horizon
    by_pair = _should_sum_by_state_action(mdp)
    structure = rollout.structure, by_pair, pg.whole_return, "baseline" in tables
    arguments = tables | {"size": size}
    cost = rollout.rollout_operations + 12 * size + (0 if by_pair else 16 * horizon * block_size)
    dense = _bind_kernel(_emit_gradient, structure, rollout, arguments, size, cost)
    if by_pair or mdp.policy.features is not None or block_size > _MAX_RUN_LENGTH:
        return dense
    size, cost = horizon * (1 + block_size), 2 * rollout.rollout_operations + 30 * horizon * block_size
    sparse = _bind_kernel(_emit_sparse_gradient, structure, rollout, arguments, size, cost)
    return replace(dense, sparse_sampler=replace(sparse, run_length=block_size))


@build_sampler.register
def _build_hessian_sampler(
    hessian: Hessian, mdp: TabularProblem, rollout: MDPRolloutTables, **tables: np.ndarray
) -> KernelSampler:
    size = mdp.theta.size
    structure = rollout.structure, _should_sum_by_state_action(mdp), hessian.unbiased
    arguments = tables | {"size": size, "stride": mdp.policy.block_stride}
    cost = 2 * rollout.rollout_operations + 12 * size**2 + 2 * tables["curvatures"].size
    cost += eigenvalues.count_norm_operations(size) if hessian.error_norm is ErrorNorm.OPERATOR else 0
    return _bind_kernel(_emit_hessian, structure, rollout, arguments, size**2, cost)


@build_sampler.register
def _build_fd_sampler(fd: FD, mdp: TabularProblem, rollout: MDPRolloutTables) -> KernelSampler:
    policy = mdp.policy
    arguments = rollout.arguments | {"theta": mdp.theta, "action_mask": np.where(policy.available, 0.0, -np.inf)}
    arguments |= {} if policy.features is None else {"features": policy.features}
    logit_cost = 60 + 10 * (policy.block_size - policy.block_stride)
    cost = rollout.rollout_operations + mdp.horizon * rollout.structure.action_count * logit_cost
    structure = replace(rollout.structure, parameter_count=mdp.theta.size)
    rollout = MDPRolloutTables(structure, arguments, rollout.lane_count, cost)
    return build_difference_sampler(fd.with_tuned_value(fd.step or 1.0), rollout, MDPRolloutEmitter)


def build_visit_count_sampler(mdp: TabularProblem, rollout: MDPRolloutTables) -> KernelSampler:
    """Return a sampler whose draw is one rollout's visit count for each state-action pair, followed by its return."""
    size = mdp.policy.available.size + 1
    cost = rollout.rollout_operations + 4 * size
    return _bind_kernel(_emit_visit_counts, rollout.structure, rollout, {"size": size}, size, cost)


def _bind_kernel(
    emit: Emitter, key: Hashable, rollout: MDPRolloutTables, extra: Mapping, size: int, cost: float
) -> KernelSampler:
    arguments = {**rollout.arguments, **extra}
    return build_kernel_sampler(emit, key, arguments, lanes=rollout.lane_count, dimension=size, operations=cost)


def _should_sum_by_state_action(mdp: TabularProblem) -> bool:
    """Return True if weights are summed per state-action pair before scoring, which is slower if visits are sparse."""
    return mdp.policy.features is None and mdp.transitions.state_count <= 4 * mdp.horizon


def _iterate_rows(code: KernelBuilder, size: Index) -> Iterator[Buffer]:
    for draw in code.emit_loop(code.count):
        yield code.tile.slice_from_offset(draw * size)


def _emit_value_kernel(code: KernelBuilder, structure: MDPStructure) -> None:
    emitter = MDPRolloutEmitter(code, structure)
    for out in _iterate_rows(code, 1):
        emitter.emit_forward_pass()
        out[0] = emitter.emit_backward_pass()


def _emit_visit_counts(code: KernelBuilder, structure: MDPStructure) -> None:
    emitter, size = MDPRolloutEmitter(code, structure), code.get_scalar("size", INT)
    for out in _iterate_rows(code, size):
        code.fill_buffer(out, size, 0.0)
        emitter.emit_forward_pass(out)
        out[size - 1] = emitter.emit_backward_pass()


def _emit_advantage(code: KernelBuilder, step: TimeStep, has_baseline: bool) -> SimdValue:
    if not has_baseline:
        return step.reward_to_go
    baseline = code.get_array("baseline").slice_from_offset(step.t * code.get_scalar("state_count", INT))
    return step.reward_to_go - baseline[step.state]


def _emit_score_sum(
    emitter: MDPRolloutEmitter, by_pair: bool, out: Buffer, is_weighted: bool, has_baseline: bool = False
) -> SimdValue:
    """Emit a rollout that sums its scores into `out`, times the advantage if `is_weighted`. Return the return G."""
    code, structure = emitter.code, emitter.structure
    size, scores = code.get_scalar("size", INT), code.get_array("scores")
    is_count = by_pair and not is_weighted

    def emit_step(step: TimeStep) -> None:
        weight = _emit_advantage(code, step, has_baseline) if is_weighted else code.to_value(1.0)
        sums = out.view_as_type(FLOAT).slice_from_offset(step.lane, code.lanes)
        if by_pair:
            sums[step.pair] += weight
            return
        block = sums if structure.has_features else sums.slice_from_offset(step.state * structure.block_size)
        for i in code.unroll_loop(structure.block_size):
            block[i] += weight * scores.slice_from_offset(step.pair * structure.block_size)[i]

    code.fill_buffer(out, size, 0.0)
    emitter.emit_forward_pass(out if is_count else None)
    returns = emitter.emit_backward_pass(None if is_count else emit_step)
    if by_pair:
        state_total = code.allocate_stack()
        for first_pair in code.emit_loop(size, step=structure.action_count):
            state_total[0] = -0.0
            for action in code.unroll_loop(structure.action_count):
                state_total[0] += out.slice_from_offset(first_pair)[action]
            for action in code.unroll_loop(structure.action_count):
                out.slice_from_offset(first_pair)[action] -= (
                    state_total[0] * scores.slice_from_offset(first_pair)[action]
                )
    return returns


def _emit_gradient(code: KernelBuilder, options: tuple[MDPStructure, bool, bool, bool]) -> None:
    structure, by_pair, whole_return, has_baseline = options
    emitter, size = MDPRolloutEmitter(code, structure), code.get_scalar("size", INT)
    for out in _iterate_rows(code, size):
        returns = _emit_score_sum(emitter, by_pair, out, not whole_return, has_baseline)
        if whole_return:
            for i in code.emit_loop(size):
                out[i] *= returns


def _emit_sparse_gradient(code: KernelBuilder, options: tuple[MDPStructure, bool, bool, bool]) -> None:
    """Emit a sparse gradient with one segment per time step: the state's logit offset, then the weighted score."""
    structure, _, whole_return, has_baseline = options
    emitter, returns = MDPRolloutEmitter(code, structure), code.allocate_stack()
    length = structure.block_size
    row_size = emitter.horizon * (1 + length)

    def emit_step(out: Buffer, step: TimeStep) -> None:
        run = out.view_as_type(FLOAT).slice_from_offset(step.lane * row_size + step.t * (1 + length))
        weight = returns.view_as_type(FLOAT)[step.lane] if whole_return else _emit_advantage(code, step, has_baseline)
        score = code.get_array("scores").slice_from_offset(step.pair * length).view_as_type(FLOAT, length)[0]
        run.view_as_type(INT)[0], run.slice_from_offset(1).view_as_type(FLOAT, length)[0] = (
            step.state * length,
            weight * score,
        )

    for out in _iterate_rows(code, row_size):
        emitter.emit_forward_pass()
        if whole_return:
            returns[0] = emitter.emit_backward_pass()
        emitter.emit_backward_pass(partial(emit_step, out))


def _emit_hessian(code: KernelBuilder, options: tuple[MDPStructure, bool, bool]) -> None:
    structure, by_pair, unbiased = options
    emitter = MDPRolloutEmitter(code, structure)
    size, state_count, stride = (code.get_scalar(name, INT) for name in ("size", "state_count", "stride"))
    visits, scores = code.allocate_buffer(1, state_count), code.allocate_buffer(1, size)

    def emit_step(step: TimeStep) -> None:
        visits.view_as_type(FLOAT).slice_from_offset(step.lane, code.lanes)[step.state] += 1.0

    for out in _iterate_rows(code, size * size):
        if unbiased:
            _emit_score_sum(emitter, by_pair, scores, is_weighted=False)
        else:
            emitter.emit_forward_pass()
        code.fill_buffer(visits, state_count, 0.0)
        returns = emitter.emit_backward_pass(emit_step)
        for i in code.emit_loop(size):
            for j in code.emit_loop(size):
                out[i * size + j] = returns * scores[i] * scores[j] if unbiased else 0.0
        for state in code.emit_loop(state_count):
            weight, block = returns * visits[state], out.slice_from_offset(state * stride * (size + 1))
            curvature = code.get_array("curvatures").slice_from_offset(state * structure.block_size**2)
            for i in code.emit_loop(structure.block_size):
                for k in code.unroll_loop(structure.block_size):
                    block[i * size + k] += weight * curvature[i * structure.block_size + k]
