"""Code generation for gathering one row of a float32 or float64 matrix into each SIMD lane."""

from collections.abc import Iterator

from llvmlite import ir

from samplecx.compiler.codegen.builder import Buffer, FunctionBuilder
from samplecx.compiler.codegen.values import FLOAT, INT32, SimdValue, pack_lanes

TRANSPOSE_LANES = 8  # with this lane count, blocks of columns are transposed in registers
_BLOCK_COLUMNS = 4


def emit_row_gather(
    code: FunctionBuilder, matrix: Buffer, itemsize: int, offsets: list[SimdValue], column_count: SimdValue
) -> Iterator[tuple[SimdValue, SimdValue]]:
    """Yield (column index, float64 values) for the rows of `matrix` that start at `offsets`, one offset per lane."""
    builder = code.builder
    element_type = FLOAT if itemsize == 8 else ir.FloatType()
    pointer = builder.bitcast(matrix.pointer, element_type.as_pointer())

    def load_elements(offset: SimdValue, llvm_type: ir.Type) -> ir.Value:
        return builder.load(builder.bitcast(builder.gep(pointer, [offset.raw]), llvm_type.as_pointer()), align=1)

    def shuffle_lanes(left: ir.Value, right: ir.Value, start: int, pattern: tuple[int, ...]) -> ir.Value:
        mask = ir.Constant(ir.VectorType(INT32, len(pattern)), [start + index for index in pattern])
        return builder.shuffle_vector(left, right, mask)

    def convert_to_float64(vector: ir.Value) -> SimdValue:
        return SimdValue(builder, vector if itemsize == 8 else builder.fpext(vector, ir.VectorType(FLOAT, code.lanes)))

    transposed_count = column_count & (-_BLOCK_COLUMNS if code.lanes == TRANSPOSE_LANES else 0)
    if code.lanes == TRANSPOSE_LANES:
        for column in code.emit_loop(transposed_count, step=_BLOCK_COLUMNS):
            rows = [load_elements(offset + column, ir.VectorType(element_type, _BLOCK_COLUMNS)) for offset in offsets]
            joined = [shuffle_lanes(rows[lane], rows[lane + 4], 0, tuple(range(8))) for lane in range(4)]
            for k in (0, 2):
                low, high = (shuffle_lanes(joined[i], joined[i + 1], k, (0, 8, 1, 9, 4, 12, 5, 13)) for i in (0, 2))
                for h in (0, 1):
                    yield (
                        column + (k + h),
                        convert_to_float64(shuffle_lanes(low, high, 2 * h, (0, 1, 8, 9, 4, 5, 12, 13))),
                    )
    for column in code.emit_loop(column_count, transposed_count):
        scalars = [SimdValue(builder, load_elements(offset + column, element_type)) for offset in offsets]
        yield column, convert_to_float64(pack_lanes(scalars).raw)
