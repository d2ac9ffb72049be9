"""Builders that emit a kernel's control flow and memory accesses as LLVM IR."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

from samplecx.compiler.codegen.values import (
    FLOAT,
    INT,
    INT32,
    Operand,
    SimdValue,
    convert_to_llvm_value,
    create_vector_type,
)
from samplecx.compiler.ir.graph import MAX_UNROLL

ALIGNMENT = 64
ADDRESS = ir.IntType(8).as_pointer()
type Index = SimdValue | int


@dataclass(frozen=True)
class Buffer:
    """A strided view of memory whose elements are scalars or vectors of one number per lane."""

    builder: ir.IRBuilder
    pointer: ir.Value
    stride: int = 1

    @property
    def element_type(self) -> ir.Type:
        return self.pointer.type.pointee

    @property
    def _alignment_bytes(self) -> int:
        return max(1, self.element_type.width // 8) if isinstance(self.element_type, ir.IntType) else 8

    def _compute_address(self, index: Index) -> ir.Value:
        return self.builder.gep(
            self.pointer, [convert_to_llvm_value(index if self.stride == 1 else index * self.stride, INT)], True
        )

    def __getitem__(self, index: Index) -> SimdValue:
        return SimdValue(self.builder, self.builder.load(self._compute_address(index), align=self._alignment_bytes))

    def __setitem__(self, index: Index, value: Operand) -> None:
        self.builder.store(
            convert_to_llvm_value(value, self.element_type), self._compute_address(index), align=self._alignment_bytes
        )

    def load_atomic(self, index: Index) -> SimdValue:
        """Emit an atomic load of element `index`, which LLVM does not hoist, so other threads' writes are visible."""
        return SimdValue(self.builder, self.builder.load_atomic(self._compute_address(index), "monotonic", align=8))

    def emit_prefetch(self, index: Index) -> None:
        module, llvm_type = self.builder.module, ir.FunctionType(ir.VoidType(), [ADDRESS, *[INT32] * 3])
        function = module.globals.get("llvm.prefetch.p0") or ir.Function(module, llvm_type, "llvm.prefetch.p0")
        self.builder.call(
            function, [self.builder.bitcast(self._compute_address(index), ADDRESS), *map(INT32, (0, 3, 1))]
        )

    def slice_from_offset(self, start: Index, stride: int = 1) -> Buffer:
        return replace(self, pointer=self._compute_address(start), stride=self.stride * stride)

    def view_as_type(self, element: ir.Type, width: int | None = None) -> Buffer:
        return replace(
            self, pointer=self.builder.bitcast(self.pointer, create_vector_type(element, width).as_pointer())
        )


class FunctionBuilder:
    """The emitter of one LLVM function. Its prologue runs once, before the function body."""

    def __init__(self, module: ir.Module, name: str, llvm_type: ir.FunctionType, lanes: int, register: int) -> None:
        self.module = module
        self.lanes = lanes
        self.register_width = register
        self.function = ir.Function(module, llvm_type, name)
        self.function.attributes.add("nounwind")
        self.function.attributes.alignstack = ALIGNMENT  # or spilled registers straddle cache lines
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._prologue = self.builder.block
        body = self.function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def to_value(self, operand: Operand, element: ir.Type = FLOAT) -> SimdValue:
        return (
            operand
            if isinstance(operand, SimdValue)
            else SimdValue(self.builder, convert_to_llvm_value(operand, element))
        )

    @contextmanager
    def enter_prologue(self) -> Iterator[None]:
        with self.builder.goto_block(self._prologue):
            yield

    def allocate_stack(self, count: int = 1, element: ir.Type = FLOAT, *, uniform: bool = False) -> Buffer:
        """Allocate `count` elements on the stack. LLVM uses registers if every index is a Python int."""
        element_type = create_vector_type(element, None if uniform else self.lanes)
        with self.enter_prologue():
            storage = self.builder.alloca(ir.ArrayType(element_type, max(count, 1)))
            storage.align = ALIGNMENT
            return Buffer(self.builder, self.builder.bitcast(storage, element_type.as_pointer()))

    def create_table(self, values: Sequence[Any] | np.ndarray) -> Buffer:
        """Embed `values` in the module as a constant array, which makes them part of the kernel's structure."""
        array = np.asarray(values)
        element = FLOAT if array.dtype.kind == "f" else INT
        data = bytearray(array.astype(np.float64 if element == FLOAT else np.int64).tobytes())
        llvm_type = ir.ArrayType(ir.IntType(8), len(data))
        variable = ir.GlobalVariable(self.module, llvm_type, self.module.get_unique_name("table"))
        variable.initializer, variable.global_constant = ir.Constant(llvm_type, data), True
        variable.linkage, variable.align = "internal", ALIGNMENT
        return Buffer(self.builder, self.builder.bitcast(variable, element.as_pointer()))

    def emit_loop(self, stop: Index, start: Index = 0, step: Index = 1) -> Iterator[SimdValue]:
        """Emit a run-time loop over `range(start, stop, step)`. The caller's `for` body emits the loop body once."""
        counter = self.allocate_stack(1, INT, uniform=True)
        counter[0] = start
        for _ in self.emit_while_loop(lambda: counter[0] > stop if step == -1 else counter[0] < stop):
            index = counter[0]
            yield index
            counter[0] = index + step

    def unroll_loop(self, count: Index) -> Iterator[Index]:
        """Unroll the loop if `count` is a Python int of at most `MAX_UNROLL`; otherwise emit it as `emit_loop` does."""
        return iter(range(count)) if isinstance(count, int) and count <= MAX_UNROLL else self.emit_loop(count)

    def emit_while_loop(self, condition: Callable[[], SimdValue]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test).set_metadata("llvm.loop", self._create_loop_metadata())
        self.builder.position_at_end(after)

    def _create_loop_metadata(self) -> ir.MDValue:
        """Return metadata that disables LLVM's unrolling, which only adds compile time to explicit SIMD code."""
        hints = [
            self.module.add_metadata([name]) for name in ("llvm.loop.unroll.disable", "llvm.loop.disable_nonforced")
        ]
        node = self.module.add_metadata([f"loop {len(self.module.metadata)}"])
        node.operands = (node, *hints)
        return node

    @contextmanager
    def emit_if_block(self, condition: SimdValue, *, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.raw, likely=likely):
            yield

    def emit_switch(self, selector: SimdValue, count: int) -> Iterator[int]:
        """Yield 0 … count−1. The code that the caller emits for i is the branch for `selector == i`."""
        blocks = [self.function.append_basic_block() for _ in range(count)]
        after = self.function.append_basic_block()
        switch = self.builder.switch(selector.raw, blocks[-1])
        for index, block in enumerate(blocks):
            switch.add_case(INT(index), block)
            self.builder.position_at_end(block)
            yield index
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def emit_call(
        self, name: str, body: Callable[..., SimdValue | None], *args: SimdValue | Buffer, inline: bool = True
    ) -> SimdValue:
        """Emit a call of `body(code, *args)` as the LLVM function `name`, defined once per module and signature."""
        operands = [x.raw if isinstance(x, SimdValue) else x.pointer for x in args]
        return_type = next(raw.type for raw, x in zip(operands, args, strict=True) if isinstance(x, SimdValue))
        name = f"{name}.{return_type}".translate(str.maketrans("< >", "___"))
        if name not in self.module.globals:
            llvm_type = ir.FunctionType(return_type, [raw.type for raw in operands])
            callee = FunctionBuilder(self.module, name, llvm_type, self.lanes, self.register_width)
            callee.function.linkage = "internal"
            if not inline:
                callee.function.attributes.add("noinline")
            parameters = [type(x)(callee.builder, raw) for x, raw in zip(args, callee.function.args, strict=True)]
            result = body(callee, *parameters)
            callee.builder.ret(ir.Constant(return_type, ir.Undefined) if result is None else result.raw)
        return SimdValue(self.builder, self.builder.call(self.module.globals[name], operands))

    def emit_sum(self, count: Index, emit_term: Callable[[SimdValue], SimdValue]) -> SimdValue:
        """Emit a loop that sums `emit_term(i)` in each lane, for i below `count`."""
        total = self.allocate_stack()
        total[0] = 0.0
        for i in self.emit_loop(count):
            total[0] += emit_term(i)
        return total[0]

    def emit_squared_norm(self, count: Index, emit_element: Callable[[SimdValue], SimdValue]) -> SimdValue:
        return self.emit_sum(count, lambda i: (element := emit_element(i)) * element)

    def fill_buffer(self, target: Buffer, count: Index, value: Operand) -> None:
        for i in self.unroll_loop(count):
            target[i] = value

    def clear_buffer(self, target: Buffer, count: Index) -> None:
        self.fill_buffer(target, count, -0.0)  # x + -0.0 is x for every x, so LLVM drops the first addition

    def copy_buffer(self, target: Buffer, source: Buffer, count: Index) -> None:
        for i in self.unroll_loop(count):
            target[i] = source[i]


class KernelBuilder(FunctionBuilder):
    """A kernel's entry point: `i64 kernel(arguments, scratch, stream, tile, count, stop)`.

    `arguments` points at one address per named array. Called with null scratch, the kernel only
    returns how many scratch bytes `arguments` require. `stop` points at a flag that requests an early return.
    """

    FUNCTION_TYPE = ir.FunctionType(INT, [ADDRESS, ADDRESS, ADDRESS, ADDRESS, INT, ADDRESS])

    def __init__(self, module: ir.Module, name: str, names: Sequence[str], lanes: int, register: int) -> None:
        super().__init__(module, name, self.FUNCTION_TYPE, lanes, register)
        self._names = list(names)
        arguments, self._scratch, stream, tile, count, stop = self.function.args
        self._scratch_size = self.to_value(0, INT)
        with self.enter_prologue():
            self._arguments = Buffer(self.builder, arguments).view_as_type(ADDRESS)
            self.rng_state = Buffer(self.builder, stream).view_as_type(INT, lanes)
            self.tile = Buffer(self.builder, tile).view_as_type(FLOAT, lanes)
            self.stop_flag = Buffer(self.builder, stop).view_as_type(INT)
        self.count = SimdValue(self.builder, count)

    def get_array(self, name: str, element: ir.Type = FLOAT) -> Buffer:
        with self.enter_prologue():
            address = self._arguments[self._names.index(name)]
            return Buffer(self.builder, address.raw).view_as_type(element)

    def get_scalar(self, name: str, element: ir.Type = FLOAT) -> SimdValue:
        array = self.get_array(name, element)
        with self.enter_prologue():
            return array[0]

    def allocate_buffer(self, count: int, times: Index = 1, *, uniform: bool = False) -> Buffer:
        """Allocate `count * times` elements. A run-time `times` must be defined in the prologue."""
        if isinstance(times, int) and count * times <= 4 * MAX_UNROLL:
            return self.allocate_stack(count * times, uniform=uniform)
        width = None if uniform else self.lanes
        with self.enter_prologue():
            start = Buffer(self.builder, self._scratch).slice_from_offset(self._scratch_size)
            size = self.to_value(times, INT) * (count * 8 * (width or 1))
            self._scratch_size += (size + ALIGNMENT - 1) & -ALIGNMENT
            return start.view_as_type(FLOAT, width)

    def emit_sampler_call(self, stream: Buffer, tile: Buffer, count: SimdValue) -> None:
        """Emit a call of the sampler in the `source` argument, which writes `count` draws from `stream` to `tile`."""
        entry_point, arguments, scratch = (self.get_array("source", ADDRESS)[i].raw for i in range(3))
        addresses = [self.builder.bitcast(buffer.pointer, ADDRESS) for buffer in (stream, tile, self.stop_flag)]
        function = self.builder.bitcast(entry_point, self.FUNCTION_TYPE.as_pointer())
        self.builder.call(function, [arguments, scratch, *addresses[:2], count.raw, addresses[2]])
        self.return_if_stopped()

    def return_if_stopped(self) -> None:
        with self.emit_if_block(self.stop_flag.load_atomic(0).is_not_equal(0), likely=False):
            self.builder.ret(INT(0))

    def finish_function(self) -> None:
        self.builder.ret(INT(0))
        [body] = self._prologue.terminator.operands
        self.builder.position_at_end(self._prologue)
        self.builder.remove(self._prologue.terminator)
        with self.builder.if_then(self.builder.icmp_unsigned("==", self._scratch, ADDRESS(None))):
            self.builder.ret(self._scratch_size.raw)
        self.builder.branch(body)
