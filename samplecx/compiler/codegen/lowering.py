"""Lowering of graphs to LLVM IR. Short vectors are unrolled into registers, and loops over long ones are fused."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import add

from samplecx.compiler.codegen.builder import Buffer, Index, KernelBuilder
from samplecx.compiler.codegen.matmul import (
    OuterProductAccumulator,
    Sink,
    compute_left_index,
    compute_right_index,
    emit_matmul,
)
from samplecx.compiler.codegen.primitives import LOWERING_RULES
from samplecx.compiler.codegen.schedule import Schedule, is_reduction
from samplecx.compiler.codegen.values import Operand, SimdValue
from samplecx.compiler.ir.graph import MAX_UNROLL, Graph, IndexMap, Indices, Instruction

type Elements = Buffer | list[SimdValue]
_UNROLLED_TERMS = 200


def emit_graph(
    code: KernelBuilder,
    graph: Graph,
    inputs: Sequence[Elements],
    constants: Buffer,
    sinks: Sequence[Sink | None],
    accumulator: OuterProductAccumulator | None = None,
) -> None:
    """Emit `graph` on `inputs`, and write its outputs to `sinks`. No sink may overlap an input."""
    schedule = Schedule(graph, sinks)
    lowering = _GraphLowering(code, schedule, inputs, constants, accumulator)
    for (_, extent), members in sorted(schedule.groups.items()):
        if extent:
            lowering.emit_fused_loop(extent, members)
        else:
            for index in members:
                lowering.emit_instruction(index)


class _DotProduct(SimdValue):
    """A single-use sum of products. An addend becomes its initial value, so every term is one multiply-add."""

    __slots__ = ("terms",)

    def __init__(self, terms: list[SimdValue]) -> None:
        super().__init__(terms[0].builder, reduce(add, terms).raw)
        self.terms = terms

    def __add__(self, other: Operand) -> SimdValue:
        return reduce(
            add,
            self.terms,
            self.wrap_llvm_value(other.raw) if isinstance(other, SimdValue) else self.create_constant(other),
        )

    __radd__ = __add__


class _GraphLowering:
    def __init__(
        self,
        code: KernelBuilder,
        schedule: Schedule,
        inputs: Sequence[Elements],
        constants: Buffer,
        accumulator: OuterProductAccumulator | None,
    ) -> None:
        self.code = code
        self.constants = constants
        self.accumulator = accumulator
        self.steps, self.sinks, self.users = schedule.graph.instructions, schedule.sinks, schedule.users
        self.elements: dict[int, Elements] = dict(enumerate(inputs))

    def _store_value_in_memory(self, index: int) -> Buffer:
        elements = self.elements[index]
        if isinstance(elements, Buffer):
            return elements
        buffer = self.code.allocate_buffer(len(elements), uniform=not any(value.vector_width for value in elements))
        for i, value in enumerate(elements):
            buffer[i] = value
        return buffer

    def _read_element(self, index: int, position: Index) -> SimdValue:
        elements = self.elements[index]
        position = 0 if self.steps[index].size == 1 else position
        if isinstance(elements, Buffer):
            return elements[position]
        assert isinstance(position, int)
        return elements[position]

    def _write_sinks(self, index: int) -> None:
        size = self.steps[index].size
        for sink in self.sinks[index]:
            for i in self.code.unroll_loop(size) if isinstance(self.elements[index], Buffer) else range(size):
                sink.write_element(i, self._read_element(index, i))

    def emit_instruction(self, index: int) -> None:
        step = self.steps[index]
        if step.op == "matmul" and (
            max(step.detail[:3]) > MAX_UNROLL or step.size * step.detail.inner > _UNROLLED_TERMS
        ):
            self._emit_large_product(index)
            return
        if step.op != "input":
            self.elements[index] = self._unroll_instruction(index)
        self._write_sinks(index)

    def _unroll_instruction(self, index: int) -> Elements:
        step = self.steps[index]
        match step.op:
            case "literal":
                return [self.code.to_value(step.detail)]
            case "constant":
                return self.constants.slice_from_offset(step.detail)
            case "route":
                return self._lower_gather(step)
            case "sum":
                return [
                    reduce(add, (self._read_element(step.args[0], i) for i in range(self.steps[step.args[0]].size)))
                ]
            case "matmul":
                rows, inner, columns = map(range, step.detail[:3])
                return [self._emit_dot_product(index, i, inner, j, {}) for i in rows for j in columns]
        lower = LOWERING_RULES[step.op]
        return [lower(self.code, *(self._read_element(arg, i) for arg in step.args)) for i in range(step.size)]

    def _emit_dot_product(
        self, index: int, row: Index, inner: Sequence[Index], column: Index, fused_values: dict[int, SimdValue]
    ) -> SimdValue:
        def read_factor(arg: int, position: Index) -> SimdValue:
            return fused_values[arg] if arg in fused_values else self._read_element(arg, position)

        (left, right), shape = self.steps[index].args, self.steps[index].detail
        terms = [
            read_factor(left, compute_left_index(shape, row, k))
            * read_factor(right, compute_right_index(shape, k, column))
            for k in inner
        ]
        return _DotProduct(terms) if len(self.users[index]) + len(self.sinks[index]) == 1 else reduce(add, terms)

    def _emit_large_product(self, index: int) -> None:
        step, sinks = self.steps[index], self.sinks[index]
        left, right = map(self._store_value_in_memory, step.args)
        if self.users[index] or len(sinks) > 1:
            self.elements[index] = result = self.code.allocate_buffer(step.size)
            emit_matmul(self.code, step.detail, left, right, Sink(result))
            self._write_sinks(index)
        elif self.accumulator and step.detail.inner == 1 and sinks[0].accumulates:
            self.accumulator.add_product(step.detail, left, right, sinks[0])
        else:
            emit_matmul(self.code, step.detail, left, right, sinks[0])

    def _lower_gather(self, step: Instruction) -> Elements:
        parts: list[tuple[int, IndexMap]] = list(zip(step.args, step.detail, strict=True))
        if len(parts) == 1:
            [(arg, (targets, sources))] = parts
            operand = self.elements[arg]
            if isinstance(operand, Buffer) and targets == range(step.size) and isinstance(sources, range):
                return operand.slice_from_offset(sources.start, sources.step)
        if step.size <= MAX_UNROLL and all(len(piece.destination) <= MAX_UNROLL**2 for _, piece in parts):
            terms = defaultdict(list)
            for arg, piece in parts:
                for target_index, source_index in zip(*piece, strict=True):
                    terms[target_index].append(self._read_element(arg, source_index))
            return [reduce(add, terms[i] or [self.code.to_value(0.0)]) for i in range(step.size)]
        result = self.code.allocate_buffer(step.size)
        is_permutation = sorted(position for _, piece in parts for position in piece.destination) == list(
            range(step.size)
        )
        if not is_permutation:
            self.code.fill_buffer(result, step.size, 0.0)
        for arg, (targets, sources) in parts:
            source = self.elements[arg] if len(targets) <= MAX_UNROLL else self._store_value_in_memory(arg)
            for i in self.code.unroll_loop(len(targets)):
                value = source[self._select_index(sources, i)]  # type: ignore[index]
                Sink(result, accumulates=not is_permutation).write_element(self._select_index(targets, i), value)
        return result

    def _select_index(self, indices: Indices, i: Index) -> Index:
        if isinstance(i, int):
            return indices[i]
        return i * indices.step + indices.start if isinstance(indices, range) else self.code.create_table(indices)[i]

    def emit_fused_loop(self, extent: int, members: list[int]) -> None:
        code = self.code
        # LLVM cannot tell that stores do not alias the operands, so all loads come before them.
        for arg in sorted({arg for index in members for arg in self.steps[index].args} - set(members)):
            size = self.steps[arg].size
            self.elements[arg] = (
                self._store_value_in_memory(arg)
                if size > MAX_UNROLL
                else [self._read_element(arg, i) for i in range(size)]
            )
        reductions = [index for index in members if is_reduction(self.steps[index], extent)]
        sinks = {index: [] if index in reductions else list(self.sinks[index]) for index in members}
        for index in members:
            size = self.steps[index].size
            if index in reductions or not self.users[index].issubset(members):
                self.elements[index] = buffer = code.allocate_buffer(size)
                sinks[index].append(Sink(buffer, accumulates=index in reductions))
                if index in reductions:
                    code.clear_buffer(buffer, size)
        for i in code.emit_loop(extent):
            fused_values: dict[int, SimdValue] = {}
            results = []
            for index in members:
                for position, value in self._emit_iteration(index, extent, i, fused_values):
                    results += [(sink, position, value) for sink in sinks[index]]
                    if self.steps[index].size == extent:
                        fused_values[index] = value
            for sink, position, value in results:
                sink.write_element(position, value)
        for index in reductions:
            self._write_sinks(index)

    def _emit_iteration(
        self, index: int, extent: int, i: SimdValue, fused_values: dict[int, SimdValue]
    ) -> list[tuple[Index, SimdValue]]:
        """Return the (index, value) pairs that iteration `i` writes to instruction `index`, or adds to a reduction."""
        step = self.steps[index]
        if step.op == "matmul":
            axes: list[Sequence[Index]] = [[i] if length == extent else range(length) for length in step.detail[:3]]
            return [
                (row * step.detail.columns + column, self._emit_dot_product(index, row, axes[1], column, fused_values))
                for row in axes[0]
                for column in axes[2]
            ]
        operands = [fused_values[arg] if arg in fused_values else self._read_element(arg, i) for arg in step.args]
        return [(0, operands[0])] if step.op == "sum" else [(i, LOWERING_RULES[step.op](self.code, *operands))]
