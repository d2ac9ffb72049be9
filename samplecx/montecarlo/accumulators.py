"""Generated code for the running sums of a block of replications, and for their distance from the target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import NamedTuple

from numpy.typing import ArrayLike

from samplecx.compiler.codegen.builder import Buffer, Index, KernelBuilder
from samplecx.compiler.codegen.rng import STATE_WORDS, emit_stream_seeding
from samplecx.compiler.codegen.values import FLOAT, INT, SimdValue, create_vector_type
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.montecarlo.metrics import ErrorMetric
from samplecx.runtime.sampler import KernelSampler, Sampler
from samplecx.stats.linalg import compute_norm

_TILE_ELEMENTS = 1024
_MAX_SPARSE_TARGET_NORM = 1000  # in units of eps; an expanded square loses twice as many digits
_MAX_RESCALING = 1e6  # a mean this much shorter than the target is rounding error
_CACHE_LINE_ELEMENTS = 8


class AccumulatorStructure(NamedTuple):
    metric: ErrorMetric
    run_length: int  # of a sparse sampler's draws; 0 for dense draws


def select_summed_sampler(sampler: Sampler, criterion: FailureCriterion) -> Sampler:
    """Return the sparse form of `sampler` if it has one that is accurate enough for `criterion`, else `sampler`."""
    is_accurate = compute_norm(criterion.target) < _MAX_SPARSE_TARGET_NORM * criterion.eps
    return sampler.sparse_sampler if sampler.sparse_sampler and is_accurate else sampler


def describe_accumulator(
    sampler: Sampler, criterion: FailureCriterion
) -> tuple[AccumulatorStructure, dict[str, ArrayLike]]:
    """Return the `AccumulatorStructure` and the accumulator's kernel arguments for `sampler` and `criterion`."""
    batch = max(sampler.min_batch_size, _TILE_ELEMENTS // (sampler.dimension * sampler.lane_count))
    arguments = {"batch": batch, "tile": batch * sampler.dimension, "draw_size": sampler.dimension}
    arguments["first_batch"] = 1 if sampler.is_python_callback else batch
    structure = AccumulatorStructure(criterion.metric, sampler.run_length if isinstance(sampler, KernelSampler) else 0)
    return structure, {**criterion.build_arguments(), **arguments}


class Accumulator(ABC):
    """A code emitter for one running sum per SIMD lane. All norms are in units of eps."""

    def __init__(self, code: KernelBuilder, structure: AccumulatorStructure) -> None:
        self.code = code
        self.structure = structure
        self.dimension = code.get_scalar("dimension", INT)
        self.target = code.get_array("target")
        self.scale = code.get_scalar("scale")
        self.tile = code.allocate_buffer(1, code.get_scalar("tile", INT))
        self.sums = code.allocate_buffer(1, self.dimension)

    @staticmethod
    def from_structure(code: KernelBuilder, structure: AccumulatorStructure) -> Accumulator:
        return (_SparseAccumulator if structure.run_length else _DenseAccumulator)(code, structure)

    def iterate_draws(self, block: SimdValue, draw_count: SimdValue) -> Iterator[tuple[SimdValue, Buffer]]:
        """Reset the sums, and emit a loop that yields n and the nth draw of `block`, for n = 1 to `draw_count`.

        A Python callback cannot be interrupted, so each batch is limited to a small fraction of the completed draws.
        """
        code = self.code
        self.reset_sums()
        first = code.get_scalar("first", INT) + block * code.lanes
        stream = code.allocate_stack(STATE_WORDS, INT)
        emit_stream_seeding(code, stream, code.get_array("key", INT), first)
        batch = code.get_scalar("batch", INT)
        earlier_work = (first >> 7).call_intrinsic("smin", batch * 8) * draw_count.call_intrinsic("smin", batch * 8)
        completed = code.allocate_stack(1, INT, uniform=True)
        completed[0] = 0
        for _ in code.emit_while_loop(lambda: completed[0] < draw_count):
            start = completed[0]
            row_count = code.get_scalar("first_batch", INT) + ((earlier_work + start) >> 3)
            row_count = row_count.call_intrinsic("smin", batch).call_intrinsic("smin", draw_count - start)
            code.emit_sampler_call(stream, self.tile, row_count)
            for row in code.emit_loop(row_count):
                yield start + row + 1, self.tile.slice_from_offset(row * code.get_scalar("draw_size", INT))
            completed[0] = start + row_count

    def reset_sums(self) -> None:
        self.code.fill_buffer(self.sums, self.dimension, 0.0)

    @abstractmethod
    def add_draw(self, draw: Buffer, active: SimdValue | None = None) -> SimdValue:
        """Add `draw` to the sums and return its squared error, which is 0 in lanes that are not `active`."""

    @abstractmethod
    def emit_squared_error(self, n: SimdValue) -> SimdValue:
        """Emit `n`² times the squared error of the mean. Call this directly after `add_draw` for draw `n`."""

    def emit_overflow_flag(self) -> SimdValue | float:
        """Emit NaN if any draw was non-finite, and 0 otherwise."""
        return 0.0


class _DenseAccumulator(Accumulator):
    """An accumulator of the draws' offsets from the target."""

    def __init__(self, code: KernelBuilder, structure: AccumulatorStructure) -> None:
        super().__init__(code, structure)
        self._squares = code.allocate_stack(2)  # the squared norms of the sum and of the last draw

    def add_draw(self, draw: Buffer, active: SimdValue | None = None) -> SimdValue:
        squares = self._squares
        squares[0] = squares[1] = 0.0
        for i in self.code.emit_loop(self.dimension):
            offset = (draw[i] - self.target[i]) * self.scale
            offset = offset if active is None else active.select_value(offset, 0.0)
            self.sums[i] = total = self.sums[i] + offset
            squares[0] += total * total
            squares[1] += offset * offset
        return squares[1]

    def emit_squared_error(self, n: SimdValue) -> SimdValue:
        return self.structure.metric.emit_squared_error(self.code, self.sums, n, self._squares[0])

    def emit_overflow_flag(self) -> SimdValue:
        return self.code.emit_sum(self.dimension, lambda i: self.sums[i] * 0.0)


class _SparseAccumulator(Accumulator):
    """An accumulator that updates ‖S‖² and S · target with the sum S, in time linear in a draw's non-zero count."""

    def __init__(self, code: KernelBuilder, structure: AccumulatorStructure) -> None:
        super().__init__(code, structure)
        self._products = code.allocate_stack(2)  # ‖S‖² and S · target
        self._length = code.get_scalar("length")

    def reset_sums(self) -> None:
        super().reset_sums()
        self.code.fill_buffer(self._products, 2, 0.0)

    def add_draw(self, draw: Buffer, active: SimdValue | None = None) -> SimdValue:
        code, run_length = self.code, self.structure.run_length
        draw_size = code.get_scalar("draw_size", INT)
        totals = code.allocate_stack(3)  # the change in ‖S‖², draw · target and draw · S
        partial_totals = code.allocate_stack(3, create_vector_type(FLOAT, run_length), uniform=True)

        def get_run_slice(buffer: Buffer, start: Index) -> Buffer:
            return buffer.slice_from_offset(start).view_as_type(FLOAT, run_length)

        for lane in code.emit_loop(code.lanes):
            entries = draw.view_as_type(FLOAT).slice_from_offset(lane * draw_size)
            lane_sums = self.sums.view_as_type(FLOAT).slice_from_offset(lane * self.dimension)
            code.fill_buffer(partial_totals, 3, 0.0)
            for first in code.emit_loop(draw_size, step=run_length + 1):
                for buffer in (lane_sums, self.target):
                    for i in sorted({*range(0, run_length, _CACHE_LINE_ELEMENTS), run_length - 1}):
                        buffer.emit_prefetch(entries.view_as_type(INT)[first] + i)
            for is_update in (False, True):  # runs may overlap, so draw · S is complete before S changes
                for first in code.emit_loop(draw_size, step=run_length + 1):
                    start = entries.view_as_type(INT)[first]
                    values = get_run_slice(entries, first + 1)[0] * self.scale
                    previous = get_run_slice(lane_sums, start)[0]
                    if is_update:
                        get_run_slice(lane_sums, start)[0] = updated = previous + values
                        partial_totals[0] += values * (previous + updated)
                    else:
                        partial_totals[1] += values * get_run_slice(self.target, start)[0]
                        partial_totals[2] += values * previous
            for k in range(3):
                terms = partial_totals.slice_from_offset(k).view_as_type(FLOAT)
                totals.slice_from_offset(k).view_as_type(FLOAT)[lane] = reduce(
                    add, (terms[i] for i in range(run_length))
                )
        projection = totals[1] * self.scale
        self._products[0] += totals[0]
        self._products[1] += projection
        squared_error = totals[0] - 2.0 * totals[2] - 2.0 * projection + self._length * self._length
        return squared_error if active is None else active.select_value(squared_error, 0.0)

    def emit_squared_error(self, n: SimdValue) -> SimdValue:
        squared_norm, projection, length = self._products[0], self._products[1] * n, self._length * n
        if not self.structure.metric.is_angular:
            return squared_norm - 2.0 * projection + length * length
        stretch = length / squared_norm.call_intrinsic("sqrt")
        return (stretch < _MAX_RESCALING).select_value(2.0 * (length * length - stretch * projection), math.inf)
