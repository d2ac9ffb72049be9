"""NumPy's linear algebra functions, implemented for tracers."""

from typing import Any

import numpy as np

from samplecx.compiler.ir import graph
from samplecx.compiler.tracing.context import abort_trace
from samplecx.compiler.tracing.dispatch import HANDLERS, Function
from samplecx.compiler.tracing.numpy_functions import apply_elementwise_op, wrap_float_handler
from samplecx.compiler.tracing.tracer import BOOL, Tracer, convert_to_float_tracer
from samplecx.errors import InputError

_MAX_SOLVE_SIZE = 12
_MAX_DET_SIZE = 4


def _get_matrix_storage(matrix: Tracer) -> tuple[graph.Node, bool]:
    """Return the node of `matrix` and whether it is stored transposed, so that `W.T @ x` copies nothing."""
    is_transposed = min(matrix.shape) > 1 and matrix.refs[1, 0] == matrix.refs[0, 0] + 1
    return (matrix.T if is_transposed else matrix).to_node(), bool(is_transposed)


def _trace_matmul(a: Tracer, b: Tracer) -> Any:
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise InputError(f"matmul: shapes {a.shape} and {b.shape} do not match")
    if a.ndim > 2 or b.ndim > 2:
        abort_trace(f"@ is traced for vectors and matrices only, got shapes {a.shape} and {b.shape}; use a loop")
    if a.ndim == b.ndim == 1:
        return np.sum(a * b)
    left, right = a.reshape(-1, a.shape[-1]), b.reshape(len(b), -1)
    left_node, is_left_transposed = _get_matrix_storage(left)
    right_node, is_right_transposed = _get_matrix_storage(right)
    product = graph.MatmulShape(len(left), len(right), right.shape[1], is_left_transposed, is_right_transposed)
    return Tracer.from_node(graph.multiply_matrices(left_node, right_node, product), (*a.shape[:-1], *b.shape[1:]))


def _trace_dot(a: Tracer, b: Tracer) -> Any:
    return a @ b if a.ndim and b.ndim else a * b


def _trace_cross(a: Tracer, b: Tracer) -> Any:
    first, second = (0, 1) if a.shape[-1] == b.shape[-1] == 2 else ([1, 2, 0], [2, 0, 1])
    return a[..., first] * b[..., second] - a[..., second] * b[..., first]


def _trace_norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = convert_to_float_tracer(x)
    if ord not in (None, "fro") and x.ndim > 1 and not isinstance(axis, int):
        abort_trace(f"the only matrix norm that can be traced is the Frobenius norm, got ord={ord!r}")
    if ord in (None, "fro", 2):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if ord in (np.inf, -np.inf):
        return (abs(x).max if ord > 0 else abs(x).min)(axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def _trace_solve(matrix: Any, b: Any) -> Any:
    """Solve `matrix @ x = b` by Gaussian elimination with partial pivoting. Each SIMD lane has its own pivots."""
    if matrix.is_constant():
        return np.linalg.inv(matrix.to_constant()) @ b
    size = len(matrix)
    if matrix.shape != (size, size) or size > _MAX_SOLVE_SIZE:
        abort_trace(f"solve and inv are traced for one matrix of up to {_MAX_SOLVE_SIZE} rows, got {matrix.shape}")
    rows = list(np.hstack([matrix, b.reshape(size, -1)]))
    pivot_rows = []
    while rows:
        pivot, *rows = rows
        for i, row in enumerate(rows):
            is_swapped = apply_elementwise_op("pivot", abs(pivot[0]), abs(row[0]), dtype=BOOL)
            pivot, rows[i] = np.where(is_swapped, row, pivot), np.where(is_swapped, pivot, row)
        pivot_rows.append(pivot[1:] / pivot[0])
        rows = [row[1:] - row[0] * pivot_rows[-1] for row in rows]
    solution: list[Any] = []
    for solved_count, row in enumerate(reversed(pivot_rows)):
        solution.insert(0, row[solved_count:] - row[:solved_count] @ np.stack(solution) if solution else row)
    return np.stack(solution).reshape(b.shape)


def _trace_det(matrix: Any) -> Any:
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1] <= _MAX_DET_SIZE:
        abort_trace(f"det is traced for one matrix of up to {_MAX_DET_SIZE} rows, got shape {matrix.shape}")
    if len(matrix) == 1:
        return matrix[0, 0]
    return sum((-1) ** j * matrix[0, j] * _trace_det(np.delete(matrix[1:], j, axis=1)) for j in range(len(matrix)))


_FLOAT_HANDLERS: dict[object, Function] = {
    np.matmul: _trace_matmul,
    np.dot: _trace_dot,
    np.vdot: lambda a, b: a.ravel() @ b.ravel(),
    np.inner: lambda a, b: _trace_dot(a, b.T),
    np.outer: lambda a, b: a.reshape(-1, 1) @ b.reshape(1, -1),
    np.cross: _trace_cross,
    np.linalg.solve: _trace_solve,
    np.linalg.inv: lambda matrix: _trace_solve(matrix, convert_to_float_tracer(np.eye(len(matrix)))),
    np.linalg.det: _trace_det,
}
HANDLERS |= {function: wrap_float_handler(handler) for function, handler in _FLOAT_HANDLERS.items()}
HANDLERS[np.linalg.norm] = _trace_norm
