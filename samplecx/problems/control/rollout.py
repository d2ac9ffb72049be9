"""The code generator for the loop over time steps: a forward pass that records a tape, and a backward pass."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from samplecx.compiler.codegen.builder import MAX_UNROLL, Buffer, Index, KernelBuilder
from samplecx.compiler.codegen.lowering import Elements, emit_graph
from samplecx.compiler.codegen.matmul import OuterProductAccumulator, Sink
from samplecx.compiler.codegen.values import INT, SimdValue
from samplecx.compiler.codegen.ziggurat import emit_normals
from samplecx.compiler.ir.autodiff import build_vjp_graph, select_residuals
from samplecx.problems.control.system import Stage, Structure

_POLICY_INPUTS = (0, 1, 2)


class RolloutEmitter:
    """An emitter of a system's rollouts. Its tape holds the rows named in `record`, if any, and the policy's inputs."""

    def __init__(self, code: KernelBuilder, structure: Structure, record: Collection[str] = ()) -> None:
        self.code, self.structure = code, structure
        self.horizon = code.get_scalar("horizon", INT)
        self._noises = {stage.name: stage for stage in structure.noises}
        self._all_normals = self._normals = code.allocate_buffer(1, code.get_scalar("normal_buffer_size", INT))
        self.physical = code.allocate_buffer(structure.physical_size)
        self._is_open_loop = structure.policy.get_input_size(0) != structure.parameter_count
        self._observed_name = "observation" if "observation" in self._noises else "state"
        [self._policy] = structure.policy.graphs
        self._residuals = select_residuals(self._policy, _POLICY_INPUTS) if record else ()
        self._layer_sizes = {f"layer {i}": self._policy.instructions[i].size for i in self._residuals}
        self._sizes = {
            "state": structure.state_size,
            "observation": structure.state_size,
            "memory": structure.memory_size,
        }
        self._sizes |= {"action": structure.action_size, "reward": 1} | self._layer_sizes
        names = sorted({*record, self._observed_name, "memory", *self._layer_sizes}) if record else []
        self._tape = {name: code.allocate_buffer(self._sizes[name], self.horizon) for name in names}

    def emit_stage(
        self, stage: Stage, t: Index, inputs: Sequence[Elements], sinks: Sequence[Sink], wrt: tuple[int, ...] = ()
    ) -> None:
        """Emit the graph of `stage` at step `t`, or its vector-Jacobian product for the inputs `wrt`."""
        code, count = self.code, len(stage.graphs)
        constants = code.get_array(f"{stage.name}.constants")
        if stage.is_time_varying:
            constants = constants.slice_from_offset(code.get_scalar(f"{stage.name}.width", INT) * t)
        for phase in code.emit_switch(code.get_array(f"{stage.name}.phases", INT)[t], count) if count > 1 else [0]:
            graph = stage.graphs[phase]
            emit_graph(code, build_vjp_graph(graph, wrt) if wrt else graph, inputs, constants, sinks)

    def draw_noise(self) -> None:
        emit_normals(self.code, self._normals, self.code.get_scalar("normal_count", INT))

    def iterate_draws(self) -> Iterator[SimdValue]:
        """Yield the index of each draw of the tile, with new noise, which is batched for short rollouts."""
        code = self.code
        normal_count, batch_size = code.get_scalar("normal_count", INT), code.get_scalar("noise_batch_size", INT)
        for first in code.emit_loop(code.count, step=batch_size):
            size = (code.count - first).call_intrinsic("smin", batch_size)
            emit_normals(code, self._all_normals, size * normal_count)
            for i in code.emit_loop(size):
                self._normals = self._all_normals.slice_from_offset(i * normal_count)
                yield first + i

    def iterate_gradients(self, is_two_sided: bool) -> Iterator[tuple[Buffer, Buffer]]:
        """Yield theta and the buffer for its gradient, for each of the tile's draws.

        If `is_two_sided`, a draw is the mean of the gradients at theta ± `kink_offset`, on the same noise.
        """
        code, size = self.code, self.structure.parameter_count
        for draw in self.iterate_draws():
            out = code.tile.slice_from_offset(draw * size)
            if not is_two_sided:
                yield code.get_array("theta"), out
                continue
            theta, gradient = code.allocate_buffer(size, uniform=True), code.allocate_buffer(size)
            code.clear_buffer(out, size)
            for side in code.emit_loop(2):
                sign = side.is_equal(0).select_value(1.0, -1.0)
                for i in code.unroll_loop(size):
                    theta[i] = code.get_array("theta")[i] + code.get_array("kink_offset")[i] * sign
                yield theta, gradient
                for i in code.unroll_loop(size):
                    out[i] += gradient[i] * 0.5

    def get_normals(self, noise: str, t: Index) -> Buffer:
        offset = self.code.get_scalar(f"{noise}.offset", INT)
        return self._normals.slice_from_offset(offset + t * self._noises[noise].get_input_size(0))

    def get_tape_row(self, name: str, t: SimdValue) -> Buffer:
        return self._tape[name].slice_from_offset(t * self._sizes[name])

    def _add_noise(self, values: Buffer, noise: str, t: Index) -> None:
        if stage := self._noises.get(noise):
            code = self.code
            with code.emit_if_block(code.get_scalar(f"{noise}.steps", INT) > t):
                scale = code.get_array(f"{noise}.scales").slice_from_offset(code.get_scalar(f"{noise}.stride", INT) * t)
                self.emit_stage(stage, t, [self.get_normals(noise, t), scale], [Sink(values, accumulates=True)])

    def _get_step_parameters(self, parameters: Buffer, t: SimdValue) -> Buffer:
        return (
            parameters.slice_from_offset(t * self.structure.policy.get_input_size(0))
            if self._is_open_loop
            else parameters
        )

    def emit_rollout(self, theta: Buffer) -> SimdValue:
        """Emit one rollout at `theta` on the current noise, and return its discounted return (eliminated if unused)."""
        code, structure = self.code, self.structure
        row = {name: code.allocate_buffer(size) for name, size in self._sizes.items()}
        state, memory, action, observation = row["state"], row["memory"], row["action"], row[self._observed_name]
        next_state = code.allocate_buffer(structure.state_size)
        next_memory = code.allocate_buffer(structure.memory_size)
        total = code.allocate_stack()
        code.copy_buffer(state, code.get_array("s0"), structure.state_size)
        code.copy_buffer(memory, code.get_array("memory"), structure.memory_size)
        code.copy_buffer(self.physical, code.get_array("physical"), structure.physical_size)
        self._add_noise(state, "start", 0)
        self._add_noise(self.physical, "physical", 0)
        total[0] = 0.0
        policy = replace(self._policy, outputs=self._policy.outputs + self._residuals)
        step_inputs = [state, action, self.physical]
        for t in code.emit_loop(self.horizon):
            if observation is not state:
                code.copy_buffer(observation, state, structure.state_size)
                self._add_noise(observation, "observation", t)
            inputs = [self._get_step_parameters(theta, t), observation, memory]
            sinks = [Sink(action), Sink(next_memory), *(Sink(row[name]) for name in self._layer_sizes)]
            emit_graph(code, policy, inputs, code.get_array("policy.constants"), sinks)
            self._add_noise(action, "action", t)
            if not self._tape or "reward" in self._tape:
                self.emit_stage(structure.reward, t, step_inputs, [Sink(row["reward"])])
                row["reward"][0] *= code.get_array("discounts")[t]
                total[0] += row["reward"][0]
            for name in self._tape:
                code.copy_buffer(self.get_tape_row(name, t), row[name], self._sizes[name])
            with code.emit_if_block(t + 1 < self.horizon):
                code.clear_buffer(next_state, structure.state_size)
                self.emit_stage(structure.step, t, step_inputs, [Sink(next_state, accumulates=True)])
                code.copy_buffer(state, next_state, structure.state_size)
                code.copy_buffer(memory, next_memory, structure.memory_size)
                self._add_noise(state, "process", t)
        return total[0]

    def emit_backward_pass(
        self, theta: Buffer, out: Buffer, state_cotangent: Buffer | None = None
    ) -> Iterator[tuple[SimdValue, Buffer]]:
        """Yield each step t in reverse order, with a zeroed action cotangent to which the caller adds.

        The policy propagates that cotangent to theta, summed into `out`, and to `state_cotangent` if it is given.
        """
        code, structure, size = self.code, self.structure, self.structure.parameter_count
        gradient = code.allocate_stack(size) if size <= MAX_UNROLL else out
        action_cotangent = code.allocate_buffer(structure.action_size)
        memory_cotangent, next_memory_cotangent = (code.allocate_buffer(structure.memory_size) for _ in range(2))
        code.clear_buffer(gradient, size)
        code.clear_buffer(next_memory_cotangent, structure.memory_size)
        vjp = build_vjp_graph(self._policy, _POLICY_INPUTS, self._residuals)
        products = OuterProductAccumulator(code)
        state_sink = Sink(state_cotangent, accumulates=True) if state_cotangent else None
        for t in code.emit_loop(-1, self.horizon - 1, -1):
            code.clear_buffer(action_cotangent, structure.action_size)
            yield t, action_cotangent
            rows = [self.get_tape_row(name, t) for name in (self._observed_name, "memory", *self._layer_sizes)]
            inputs = [self._get_step_parameters(theta, t), *rows[:2], action_cotangent, next_memory_cotangent]
            sinks = [Sink(self._get_step_parameters(gradient, t), accumulates=True), state_sink, Sink(memory_cotangent)]
            emit_graph(code, vjp, inputs + rows[2:], code.get_array("policy.constants"), sinks, products)
            code.copy_buffer(next_memory_cotangent, memory_cotangent, structure.memory_size)
        products.flush_products()
        if gradient is not out:
            code.copy_buffer(out, gradient, size)
