"""The array type that replaces the arguments of a function while it is traced.

A tracer is an integer array of references to elements of graph nodes. Indexing, reshaping, stacking and
assignment are delegated to NumPy on those integers, so they have NumPy's semantics, including views.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from samplecx.compiler.ir.graph import IndexMap, Node, compress_indices, gather_scatter_add
from samplecx.compiler.tracing.context import ACTIVE_CONTEXT, STORED_VALUE_MESSAGE, TraceContext, abort_trace
lazy from samplecx.compiler.tracing.dispatch import HANDLERS, dispatch_call

FLOAT, BOOL, INTEGER = np.dtype(float), np.dtype(bool), np.dtype(int)
_ELEMENT_BITS = 32  # a reference is (node index << _ELEMENT_BITS) + element index
_BITWISE_FUNCTIONS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_INTEGER_MESSAGE = "a state-dependent value is used as an integer; use np.floor or np.where"
_BRANCH_MESSAGE = (
    "Python cannot branch on a value that depends on the state (`if`, `while`, `and`, `or`); "
    "use np.where(condition, a, b), np.clip, np.minimum or np.maximum, with & and | in conditions"
)
_FLOAT_MESSAGE = (
    "a state-dependent value is converted to a float by a `math` function, C code or an array created outside the "
    "function; use NumPy's functions (np.sin for math.sin), and create arrays inside it with np.zeros or np.array"
)


def _create_operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(*operands: Any) -> Any:
        operands = operands[::-1] if is_reflected else operands
        if function is np.multiply and any(isinstance(x, np.matrix) for x in operands) and all(map(np.ndim, operands)):
            # With an np.matrix, * is the matrix product, and a vector counts as a row.
            return dispatch_call(np.matmul, *(x if x.ndim > 1 else x[None] for x in map(convert_to_tracer, operands)))
        if not all(map(is_python_scalar, operands)):
            return dispatch_call(function, *operands)
        if function not in _BITWISE_FUNCTIONS:  # Python's bool is an integer in arithmetic, unlike NumPy's
            operands = tuple(x.with_dtype(INTEGER) if isinstance(x, Tracer) and x.is_bool else x for x in operands)
        return convert_to_python_scalar(dispatch_call(function, *operands))

    return apply_operator


def _create_operators(function: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """Return the forward, reflected and in-place operator methods that apply `function`."""
    apply_forward = _create_operator(function)

    def apply_inplace_operator(self: Tracer, other: object) -> Any:
        if self.ndim == 0:  # a scalar is immutable
            return apply_forward(self, other)
        self[...] = dispatch_call(function, self, other)
        return self

    return apply_forward, _create_operator(function, is_reflected=True), apply_inplace_operator


class Tracer:
    """A symbolic array with NumPy's interface. Its own attributes must not shadow the methods of `np.ndarray`."""

    __slots__ = ("context", "dtype", "is_python", "refs")
    __array_priority__ = 100  # np.matrix then defers `matrix * tracer` to `__rmul__`

    def __init__(self, refs: ArrayLike, context: TraceContext, dtype: np.dtype, is_python: bool = False) -> None:
        self.refs = np.asarray(refs)
        self.context = context
        self.dtype = dtype
        self.is_python = is_python  # it represents a Python scalar, as `item`, `tolist` and `float` return

    @staticmethod
    def from_node(node: Node, shape: tuple[int, ...], dtype: np.dtype = FLOAT) -> Tracer:
        context = ACTIVE_CONTEXT.get()
        if dtype == BOOL:
            context.binary_nodes.add(len(context.nodes))
        start = len(context.nodes) << _ELEMENT_BITS
        context.nodes.append(node)
        return Tracer(np.arange(start, start + node.size).reshape(shape), context, dtype)

    def with_refs(self, refs: ArrayLike) -> Tracer:
        return Tracer(refs, self.context, self.dtype)

    def with_dtype(self, dtype: np.dtype) -> Tracer:
        """Return a tracer of the same values with the type `dtype`, which must be able to represent them."""
        return Tracer(self.refs, self.context, dtype)

    def _get_node_indices(self) -> set[int]:
        return set((self.refs >> _ELEMENT_BITS).ravel().tolist()) if self.ndim else {int(self.refs) >> _ELEMENT_BITS}

    def _iterate_sources(self) -> Iterator[tuple[Node, np.ndarray, np.ndarray]]:
        """Yield each referenced node, the flat indices that refer to it, and the element indices within that node."""
        node_indices, elements = np.divmod(self.refs.ravel(), 1 << _ELEMENT_BITS)
        for index in sorted(set(node_indices.tolist())):
            positions = (node_indices == index).nonzero()[0]
            yield self.context.nodes[index], positions, elements[positions]

    def is_binary(self) -> bool:
        """Return True if every element is provably 0 or 1."""
        return self.is_bool or self._get_node_indices() <= self.context.binary_nodes

    def is_constant(self) -> bool:
        """Return True if no element depends on the traced arguments, as in a new `np.zeros(n)`."""
        return all(self.context.nodes[index].op in ("constant", "literal") for index in self._get_node_indices())

    def to_constant(self, message: str = "a state-dependent value is used where a constant is required") -> np.ndarray:
        """Return the elements as an `np.ndarray`, or abort the trace with `message` if they are not constant."""
        if not self.is_constant():
            causes = (node.detail for node, _, _ in self._iterate_sources() if node.op == "invalid")
            abort_trace(next(causes, message), self.context)
        values = np.zeros(self.size)
        for node, positions, elements in self._iterate_sources():
            values[positions] = np.ravel(node.detail)[elements]
        return values.reshape(self.shape).astype(self.dtype)

    def to_node(self) -> Node:
        """Return one graph node that holds the flattened elements."""
        if self.ndim == 0 and (node := self.context.nodes[int(self.refs) >> _ELEMENT_BITS]).size == 1:
            return node
        parts = []
        for node, positions, elements in self._iterate_sources():
            if node.op == "constant":
                node = Node("constant", (), len(elements), node.detail[elements])
                elements = np.arange(len(elements))
            if node is not self.context.nodes[0]:
                parts.append((node, IndexMap(compress_indices(positions), compress_indices(elements))))
        return gather_scatter_add(self.size, parts)

    shape = property(lambda self: self.refs.shape)
    ndim = property(lambda self: self.refs.ndim)
    size = property(lambda self: self.refs.size)
    is_bool = property(lambda self: self.dtype == BOOL)
    T = property(lambda self: self.with_refs(self.refs.T))

    def __len__(self) -> int:
        return len(self.refs)

    def __iter__(self) -> Iterator[Any]:
        return iter([self[i] for i in range(len(self))])

    def __getitem__(self, key: object) -> Any:
        item = self.with_refs(self.refs[_convert_key_to_constant(key)])
        return item.to_constant()[()] if item.ndim == 0 and item.is_constant() else item

    def __setitem__(self, key: object, value: object) -> None:
        if isinstance(key, Tracer) and key.is_bool and key.shape == self.shape and convert_to_tracer(value).ndim == 0:
            self[...] = dispatch_call(np.where, key, cast_tracer(value, self.dtype), self)
        else:
            self.refs[_convert_key_to_constant(key)] = cast_tracer(value, self.dtype).refs

    def __bool__(self) -> bool:
        return bool(self.to_constant(_BRANCH_MESSAGE))

    def __float__(self) -> float:
        return float(self.to_constant(_FLOAT_MESSAGE).item())

    def __int__(self) -> int:
        return int(self.to_constant(_INTEGER_MESSAGE))

    def __index__(self) -> int:
        return self.to_constant(_INTEGER_MESSAGE).__index__()

    def __repr__(self) -> str:
        return f"Tracer(shape={self.shape})"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.is_constant():
            return self.to_constant()
        elements = np.empty(self.shape, object)  # code that imported the real NumPy can still do arithmetic on these
        for index in np.ndindex(self.shape):
            elements[index] = self[index]
        return elements

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        return dispatch_call(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Callable[..., Any], types: object, args: Any, kwargs: Any) -> Any:
        return dispatch_call(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Return the traced NumPy function `name` as a method, or else ndarray's, which requires constants."""
        if name.startswith("_") or not callable(method := getattr(np.ndarray, name, None)):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        function = getattr(np, name) if getattr(np, name, None) in HANDLERS else method
        return lambda *args, **kwargs: dispatch_call(function, self, *args, **kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Tracer:
        return self.with_refs(self.refs.reshape(*shape, **kwargs))

    def transpose(self, *axes: Any) -> Tracer:
        return self.with_refs(self.refs.transpose(*axes))

    def flatten(self, order: Any = "C") -> Tracer:
        return self.with_refs(self.refs.flatten(order))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        return dispatch_call(np.array if copy else np.asarray, self, dtype)

    def fill(self, value: object) -> None:
        self[...] = value

    def item(self, *index: int) -> Any:
        scalar = Tracer(self.refs.item(*index), self.context, self.dtype, is_python=True)
        return scalar.to_constant().item() if scalar.is_constant() else scalar

    def tolist(self) -> Any:
        return [self.with_refs(refs).tolist() for refs in self.refs] if self.ndim else self.item()

    __add__, __radd__, __iadd__ = _create_operators(np.add)
    __sub__, __rsub__, __isub__ = _create_operators(np.subtract)
    __mul__, __rmul__, __imul__ = _create_operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _create_operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _create_operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _create_operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _create_operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _create_operators(np.matmul)
    __and__, __rand__, __iand__ = _create_operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _create_operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _create_operators(np.bitwise_xor)
    __neg__, __pos__, __abs__ = map(_create_operator, (np.negative, np.positive, np.absolute))
    __invert__, __round__ = _create_operator(np.invert), _create_operator(np.round)
    __lt__, __le__, __gt__, __ge__ = map(_create_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = map(_create_operator, (np.equal, np.not_equal))


def _convert_key_to_constant(key: object) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_convert_key_to_constant, key))
    return key.to_constant("an index depends on the state; use np.where") if isinstance(key, Tracer) else key


def is_python_scalar(value: object) -> bool:
    return value.is_python if isinstance(value, Tracer) else type(value) in (bool, int, float)


def convert_to_python_scalar(value: object) -> Any:
    return value.item() if isinstance(value, Tracer | np.generic) else value


def iterate_tracers(value: object) -> Iterator[Tracer]:
    if isinstance(value, Tracer):
        yield value
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in value.flat if isinstance(value, np.ndarray) else value:
            yield from iterate_tracers(item)


def has_tracers(value: object) -> bool:
    return next(iterate_tracers(value), None) is not None


def convert_to_tracer(value: Any) -> Tracer:
    """Convert `value` (a scalar, array, or nested list of scalars and tracers) to a tracer of the active context."""
    if isinstance(value, Tracer):
        return (
            value
            if value.context is ACTIVE_CONTEXT.get()
            else convert_to_tracer(value.to_constant(STORED_VALUE_MESSAGE))
        )
    if not has_tracers(value):
        array = np.asarray(value)
        if array.dtype.kind not in "biufO":
            abort_trace(f"only real numbers can be traced, got dtype {array.dtype}")
        node = Node("constant", (), array.size, array.astype(float).ravel())
        return Tracer.from_node(node, array.shape, FLOAT if array.dtype == object else array.dtype)
    if isinstance(value, np.ndarray):
        return convert_to_tracer(value.tolist())
    items = [convert_to_tracer(item) for item in value]
    return Tracer(np.array([x.refs for x in items]), ACTIVE_CONTEXT.get(), np.result_type(*{x.dtype for x in items}))


def convert_to_float_tracer(value: object) -> Tracer:
    tracer = convert_to_tracer(value)
    return tracer if tracer.dtype == FLOAT else tracer.with_dtype(FLOAT)


def cast_tracer(value: object, dtype: DTypeLike | None) -> Tracer:
    """Convert `value` as `astype(dtype)` does, if `dtype` is given. Reject a dtype that float64 cannot emulate."""
    tracer = convert_to_tracer(value)
    if dtype is None:
        return tracer
    dtype = np.dtype(dtype)
    if dtype == FLOAT or dtype.hasobject or tracer.is_binary():
        return tracer.with_dtype(FLOAT if dtype.hasobject else dtype)
    if dtype == tracer.dtype:
        return tracer
    if tracer.is_constant():
        return convert_to_tracer(tracer.to_constant().astype(dtype))
    if dtype == BOOL:
        return convert_to_tracer(tracer != 0.0)
    if dtype.kind != "i" or dtype.itemsize < 4:
        abort_trace(f"kernels compute in float64, but a state-dependent value is stored as {dtype}")
    return convert_to_tracer(dispatch_call(np.trunc, tracer.with_dtype(FLOAT))).with_dtype(dtype)
