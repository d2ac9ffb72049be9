"""A sampler of complete rollouts. Row i has the noise of MB's draw i, or of PG's if there is action noise."""

from samplecx.compiler.codegen.builder import KernelBuilder
from samplecx.problems.control.rollout import RolloutEmitter
from samplecx.problems.control.system import Structure, System
from samplecx.runtime.sampler import KernelSampler, build_kernel_sampler


def build_trajectory_sampler(system: System) -> KernelSampler:
    """Return a sampler of `system` whose draws contain each time step's state, action and discounted reward."""
    structure = system.structure
    size = system.problem.horizon * (structure.state_size + structure.action_size + 1)
    operations = system.rollout_operations + size
    return build_kernel_sampler(
        _emit_trajectories, structure, system.arguments, lanes=system.lane_count, dimension=size, operations=operations
    )


def _emit_trajectories(code: KernelBuilder, structure: Structure) -> None:
    rollout = RolloutEmitter(code, structure, ["state", "action", "reward"])
    state_size, action_size = structure.state_size, structure.action_size
    width = state_size + action_size + 1
    for draw in rollout.iterate_draws():
        rollout.emit_rollout(code.get_array("theta"))
        for t in code.emit_loop(rollout.horizon):
            row = code.tile.slice_from_offset((draw * rollout.horizon + t) * width)
            code.copy_buffer(row, rollout.get_tape_row("state", t), state_size)
            code.copy_buffer(row.slice_from_offset(state_size), rollout.get_tape_row("action", t), action_size)
            row[width - 1] = rollout.get_tape_row("reward", t)[0]
