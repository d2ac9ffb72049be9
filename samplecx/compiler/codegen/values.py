"""Values in generated code: scalars that are uniform across SIMD lanes, and vectors with one element per lane."""

from collections.abc import Callable

from llvmlite import ir

FLOAT, INT, INT32 = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
type Operand = SimdValue | int | float


def _define_arithmetic(
    float_instruction: str | None, integer_instruction: str | None, swap: bool = False
) -> Callable[..., SimdValue]:
    def emit_operation(self: SimdValue, other: Operand) -> SimdValue:
        left, right = broadcast_operands(self, other)
        if swap:
            left, right = right, left
        if self.element_type == FLOAT:
            # `contract` permits fused multiply-adds and nothing else: NaN and infinity stay exact.
            return self.wrap_llvm_value(getattr(self.builder, str(float_instruction))(left, right, flags=("contract",)))
        return self.wrap_llvm_value(getattr(self.builder, str(integer_instruction))(left, right))

    return emit_operation


def _define_comparison(symbol: str) -> Callable[..., SimdValue]:
    def emit_operation(self: SimdValue, other: Operand) -> SimdValue:
        compare = self.builder.icmp_signed
        if self.element_type == FLOAT:
            compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return self.wrap_llvm_value(compare(symbol, *broadcast_operands(self, other)))

    return emit_operation


class SimdValue:
    """An LLVM value whose operators emit instructions. A scalar is broadcast against a vector."""

    __slots__ = ("builder", "raw")

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw = builder, raw

    @property
    def vector_width(self) -> int | None:
        return self.raw.type.count if isinstance(self.raw.type, ir.VectorType) else None

    @property
    def element_type(self) -> ir.Type:
        return self.raw.type.element if self.vector_width else self.raw.type

    def wrap_llvm_value(self, raw: ir.Value) -> SimdValue:
        return SimdValue(self.builder, raw)

    def create_constant(self, number: float) -> SimdValue:
        return self.wrap_llvm_value(convert_to_llvm_value(number, self.raw.type))

    __add__, __radd__ = _define_arithmetic("fadd", "add"), _define_arithmetic("fadd", "add", swap=True)
    __sub__, __rsub__ = _define_arithmetic("fsub", "sub"), _define_arithmetic("fsub", "sub", swap=True)
    __mul__, __rmul__ = _define_arithmetic("fmul", "mul"), _define_arithmetic("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _define_arithmetic("fdiv", None), _define_arithmetic("fdiv", None, swap=True)
    __floordiv__ = _define_arithmetic(None, "udiv")
    __and__, __or__ = _define_arithmetic(None, "and_"), _define_arithmetic(None, "or_")
    __xor__ = _define_arithmetic(None, "xor")
    __lshift__, __rshift__ = _define_arithmetic(None, "shl"), _define_arithmetic(None, "lshr")
    __lt__, __le__ = _define_comparison("<"), _define_comparison("<=")
    __gt__, __ge__ = _define_comparison(">"), _define_comparison(">=")
    is_equal, is_not_equal = _define_comparison("=="), _define_comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("SimdValue has no truth value at code-generation time; use emit_if or select_where")

    def __neg__(self) -> SimdValue:
        return self.wrap_llvm_value(self.builder.fneg(self.raw, flags=("contract",)))

    def __invert__(self) -> SimdValue:
        return self ^ -1

    def __abs__(self) -> SimdValue:
        return self.call_intrinsic("fabs")

    def is_nan(self) -> SimdValue:
        return self.is_not_equal(self)

    def select_value(self, if_true: Operand, if_false: Operand) -> SimdValue:
        values = [x for x in (if_true, if_false) if isinstance(x, SimdValue)]
        width = max(x.vector_width or 0 for x in (self, *values)) or None
        llvm_type = create_vector_type(values[0].element_type if values else FLOAT, width)
        return self.wrap_llvm_value(
            self.builder.select(
                self.raw, convert_to_llvm_value(if_true, llvm_type), convert_to_llvm_value(if_false, llvm_type)
            )
        )

    def is_below_unsigned(self, other: SimdValue) -> SimdValue:
        return self.wrap_llvm_value(self.builder.icmp_unsigned("<", self.raw, other.raw))

    def call_intrinsic(self, name: str, *others: Operand) -> SimdValue:
        """Emit a call of `llvm.<name>` on `self` and `others`, which all have the result's type."""
        operands = broadcast_operands(self, *others)
        llvm_type = operands[0].type
        suffix = "f64" if self.element_type == FLOAT else str(self.element_type)
        full_name = (
            f"llvm.{name}.v{llvm_type.count}{suffix}"
            if isinstance(llvm_type, ir.VectorType)
            else f"llvm.{name}.{suffix}"
        )
        module = self.builder.module
        function = module.globals.get(full_name) or ir.Function(
            module, ir.FunctionType(llvm_type, [llvm_type] * len(operands)), full_name
        )
        return self.wrap_llvm_value(self.builder.call(function, operands))

    def _emit_cast(self, instruction: str, element: ir.Type) -> SimdValue:
        return self.wrap_llvm_value(
            getattr(self.builder, instruction)(self.raw, create_vector_type(element, self.vector_width))
        )

    def to_bits(self) -> SimdValue:
        return self._emit_cast("bitcast", INT)

    def from_bits(self) -> SimdValue:
        return self._emit_cast("bitcast", FLOAT)

    def to_float(self) -> SimdValue:
        return self._emit_cast("sitofp", FLOAT)

    def zero_extend(self) -> SimdValue:
        """Zero-extend this unsigned integer to 64 bits."""
        return self._emit_cast("zext", INT)

    def multiply_high_word(self, other: SimdValue) -> SimdValue:
        """Return the high 64 bits of the unsigned 128-bit product of the scalars `self` and `other`."""
        builder, wide_type = self.builder, ir.IntType(128)
        product = builder.mul(builder.zext(self.raw, wide_type), builder.zext(other.raw, wide_type))
        return self.wrap_llvm_value(builder.trunc(builder.lshr(product, wide_type(64)), INT))

    def _pack_mask(self) -> SimdValue:
        return (
            self.wrap_llvm_value(self.builder.bitcast(self.raw, ir.IntType(self.vector_width)))
            if self.vector_width
            else self
        )

    def is_any_lane_set(self) -> SimdValue:
        return self._pack_mask().is_not_equal(0)

    def to_bitmask(self) -> SimdValue:
        """Convert a mask to an integer with lane i in bit i."""
        return self._pack_mask().zero_extend()

    def count_set_lanes(self) -> SimdValue:
        return self.to_bitmask().call_intrinsic("ctpop")


def get_integer_type(bit_count: int) -> ir.Type:
    return ir.IntType(bit_count)


def create_vector_type(element: ir.Type, width: int | None) -> ir.Type:
    return ir.VectorType(element, width) if width else element


def convert_to_llvm_value(operand: Operand, llvm_type: ir.Type) -> ir.Value:
    """Convert `operand` to an LLVM value of type `llvm_type`, and broadcast a scalar if that is a vector type."""
    is_vector = isinstance(llvm_type, ir.VectorType)
    if not isinstance(operand, SimdValue):
        element = llvm_type.element if is_vector else llvm_type
        return ir.Constant(llvm_type, float(operand) if element == FLOAT else int(operand))
    if operand.vector_width or not is_vector:
        return operand.raw
    first = operand.builder.insert_element(ir.Constant(llvm_type, ir.Undefined), operand.raw, INT32(0))
    return operand.builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(INT32, llvm_type.count), None))


def broadcast_operands(first: SimdValue, *others: Operand) -> list[ir.Value]:
    widest = next((x for x in (first, *others) if isinstance(x, SimdValue) and x.vector_width), first)
    return [convert_to_llvm_value(x, widest.raw.type) for x in (first, *others)]


def pack_lanes(scalars: list[SimdValue]) -> SimdValue:
    builder = scalars[0].builder
    vector = ir.Constant(ir.VectorType(scalars[0].element_type, len(scalars)), ir.Undefined)
    for index, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar.raw, INT32(index))
    return SimdValue(builder, vector)
