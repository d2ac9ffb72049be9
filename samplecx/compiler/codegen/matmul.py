"""Code generation for matrix products that are too large to unroll."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from samplecx.compiler.codegen.builder import Buffer, FunctionBuilder, Index, KernelBuilder
from samplecx.compiler.codegen.values import INT, SimdValue
from samplecx.compiler.ir.graph import MatmulShape

_BUFFERED_STEPS = 10


@dataclass(frozen=True)
class Sink:
    """The destination of a result, which overwrites its elements or is added to them."""

    buffer: Buffer
    accumulates: bool = False
    start: int = 0
    stride: int = 1

    def write_element(self, index: Index, value: SimdValue) -> None:
        position = (index if self.stride == 1 else index * self.stride) + self.start
        self.buffer[position] = self.buffer[position] + value if self.accumulates else value

    def select_range(self, indices: range) -> Sink:
        return replace(self, start=self.start + indices.start * self.stride, stride=self.stride * indices.step)


def compute_left_index(product: MatmulShape, row: Index, k: Index) -> Index:
    return k * product.rows + row if product.flip_left else row * product.inner + k


def compute_right_index(product: MatmulShape, k: Index, column: Index) -> Index:
    return column * product.inner + k if product.flip_right else k * product.columns + column


def _iterate_blocks(code: FunctionBuilder, extent: int, size: int) -> Iterator[list[Index]]:
    full_extent = extent - extent % size
    if full_extent:
        for start in code.emit_loop(full_extent, step=size) if full_extent > size else [0]:
            yield [start + i for i in range(size)]
    if full_extent < extent:
        yield list(range(full_extent, extent))


def emit_matmul(
    code: FunctionBuilder, product: MatmulShape, left: Buffer, right: Buffer, sink: Sink, inner: Index | None = None
) -> None:
    """Emit `left @ right` into `sink` with register blocking, summing the first `inner` terms (by default all)."""
    registers = 12 if code.register_width == 4 else 16 if 1 in (product.rows, product.columns) else 24
    block_size = max(2, registers * code.register_width // code.lanes)
    width = (
        1 if product.columns == 1 else min(product.columns, block_size if product.rows == 1 else 2 + block_size // 8)
    )
    height = min(product.rows, max(1, block_size // width))
    for rows in _iterate_blocks(code, product.rows, height):
        for columns in _iterate_blocks(code, product.columns, width):
            sums = code.allocate_stack(len(rows) * len(columns))
            block = list(enumerate((i, j) for i in range(len(rows)) for j in range(len(columns))))
            for position, _ in block:
                sums[position] = -0.0
            for k in code.unroll_loop(product.inner if inner is None else inner):
                left_factors = [left[compute_left_index(product, row, k)] for row in rows]
                right_factors = [right[compute_right_index(product, k, column)] for column in columns]
                for position, (i, j) in block:
                    sums[position] += left_factors[i] * right_factors[j]
            for position, (i, j) in block:
                sink.write_element(rows[i] * product.columns + columns[j], sums[position])


class OuterProductAccumulator:
    """An accumulator of the outer products that a loop adds to the same elements at every time step.

    Adding them one at a time would be memory-bound. Their factors are buffered for a few steps
    and then added as one matrix product.
    """

    def __init__(self, code: KernelBuilder) -> None:
        self._code = code
        self._flushes: list[Callable[[], None]] = []

    def add_product(self, product: MatmulShape, left: Buffer, right: Buffer, sink: Sink) -> None:
        code = self._code
        buffered_count = code.allocate_stack(1, INT, uniform=True)
        with code.enter_prologue():
            buffered_count[0] = 0
        left_factors, right_factors = (
            code.allocate_buffer(size * _BUFFERED_STEPS) for size in (product.rows, product.columns)
        )
        code.copy_buffer(left_factors.slice_from_offset(buffered_count[0], _BUFFERED_STEPS), left, product.rows)
        code.copy_buffer(right_factors.slice_from_offset(buffered_count[0], _BUFFERED_STEPS), right, product.columns)
        buffered_count[0] += 1
        stacked = MatmulShape(product.rows, _BUFFERED_STEPS, product.columns, flip_right=True)

        def flush_buffer(count: Index) -> None:
            emit_matmul(code, stacked, left_factors, right_factors, sink, count)
            buffered_count[0] = 0

        def flush_remainder() -> None:
            with code.emit_if_block(buffered_count[0] > 0):
                flush_buffer(buffered_count[0])

        with code.emit_if_block(buffered_count[0].is_equal(_BUFFERED_STEPS)):
            flush_buffer(_BUFFERED_STEPS)
        self._flushes.append(flush_remainder)

    def flush_products(self) -> None:
        for flush_remainder in self._flushes:
            flush_remainder()
