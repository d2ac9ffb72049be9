"""The finite-difference kernel, which systems and MDPs share."""

import math
from typing import Any

from samplecx.compiler.codegen.builder import Buffer, KernelBuilder
from samplecx.compiler.codegen.values import INT, SimdValue
from samplecx.compiler.codegen.ziggurat import OPERATIONS_PER_NORMAL, emit_normals
from samplecx.estimators.finite_difference import FD
from samplecx.problems.control.rollout import Rollout
from samplecx.problems.control.system import System
from samplecx.problems.mdp.rollout import MDPRolloutEmitter, Walks
from samplecx.runtime.sampler import KernelSampler, bind


def build_difference_sampler(
    estimator: FD, system: System | Walks, rollouts: type[Rollout | MDPRolloutEmitter]
) -> KernelSampler:
    assert estimator.step is not None
    size = system.structure.parameters
    own = {"step": estimator.step, "weight": (0.5 if estimator.scheme == "central" else 1) / estimator.step}
    numbers = system.numbers | own | {"subtracted": 1.0, "fresh_noise": int(not estimator.common_noise)}
    operations = estimator.rollouts(size) * system.rollout_operations + (4 + OPERATIONS_PER_NORMAL) * size
    structure: Any = rollouts, system.structure, estimator.directions, estimator.scheme
    return bind(_emit_differences, structure, numbers, lanes=system.lanes, dimension=size, operations=operations)


def _emit_differences(code: KernelBuilder, structure: tuple[Any, Any, str, str]) -> None:
    rollouts, shape, directions, scheme = structure
    rollout, size = rollouts(code, shape), shape.parameters
    theta, step = code.get_array("theta"), code.get_scalar("step")
    along_axes = directions == "coordinate"
    moved = code.allocate_buffer(size, uniform=along_axes and scheme != "one-point")
    direction, used = code.allocate_buffer(size), code.allocate_stack(1, INT, uniform=True)
    code.copy_buffer(moved, theta, size)

    def simulate(parameters: Buffer) -> SimdValue:
        with code.emit_if(used[0].is_not_equal(0)):
            rollout.draw_noise()
        used[0] = code.get_scalar("fresh_noise", INT)
        code.return_if_stopped()
        return rollout.emit_rollout(parameters)

    def move(axis: SimdValue | None, distance: SimdValue) -> Buffer:
        for i in code.unroll_loop(size) if axis is None else [axis]:
            moved[i] = theta[i] + (distance if along_axes and scheme != "one-point" else distance * direction[i])
        return moved

    def quotient(axis: SimdValue | None, unmoved: SimdValue | None) -> SimdValue:
        ahead = simulate(move(axis, step))
        if scheme == "one-point":
            return ahead * code.get_scalar("weight")
        behind = simulate(move(axis, -step)) if unmoved is None else unmoved
        return (ahead - behind * code.get_scalar("subtracted")) * code.get_scalar("weight")

    for draw in code.emit_loop(code.count):
        out = code.tile.slice_from(draw * size)
        used[0] = 1
        if not along_axes or scheme == "one-point":
            emit_normals(code, direction, size)
        unmoved = simulate(theta) if scheme == "forward" else None
        if along_axes:
            for axis in code.emit_loop(size):
                if scheme == "one-point":
                    direction[axis] = (direction[axis] < 0.0).select_where(-1.0, 1.0)
                slope = quotient(axis, unmoved)
                out[axis] = slope * direction[axis] if scheme == "one-point" else slope
                moved[axis] = theta[axis]
            continue
        if directions == "sphere":
            _emit_normalisation(code, direction, size)
        slope = quotient(None, unmoved) * (size if directions == "sphere" else 1)
        for i in code.unroll_loop(size):
            out[i] = slope * direction[i]


def _emit_normalisation(code: KernelBuilder, vector: Buffer, size: int) -> None:
    square = code.allocate_stack()
    square[0] = math.ulp(0.0)
    for i in code.unroll_loop(size):
        square[0] += vector[i] * vector[i]
    inverse = 1.0 / square[0].call_intrinsic("sqrt")
    for i in code.unroll_loop(size):
        vector[i] *= inverse
