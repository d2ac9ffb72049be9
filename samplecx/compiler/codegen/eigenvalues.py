"""The operator norm of a symmetric matrix in each lane: Householder's reduction, then bisection."""

import math

from samplecx.compiler.codegen.builder import Buffer, KernelBuilder
from samplecx.compiler.codegen.values import SimdValue

_BISECTION_STEPS = 40


def count_norm_operations(order: int) -> float:
    return 2.0 * order**3 + 30.0 * _BISECTION_STEPS * order


def emit_squared_operator_norm(
    code: KernelBuilder, matrix: Buffer, order: SimdValue, squared_frobenius: SimdValue
) -> SimdValue:
    """Emit the squared operator norm of `matrix`; NaN and infinity propagate. `order` must come from `get_scalar`."""
    with code.enter_prologue():
        element_count = order * order
    work, reflector, image = (code.allocate_buffer(1, size) for size in (element_count, order, order))
    total = code.allocate_stack()
    normaliser = 1.0 / (squared_frobenius + 1e-300).call_intrinsic("sqrt")
    for i in code.emit_loop(order * order):
        work[i] = matrix[i] * normaliser
    for k in code.emit_loop(order - 2):
        row = work.slice_from_offset(k * order)
        total[0] = 0.0
        for i in code.emit_loop(order, k + 1):
            reflector[i] = row[i]
            total[0] += row[i] * row[i]
        row[k + 1] = length = total[0].call_intrinsic("sqrt").call_intrinsic("copysign", row[k + 1])
        reflector[k + 1] += length
        weight = 1.0 / (length * reflector[k + 1] + 1e-200)
        projection = code.allocate_stack()
        projection[0] = 0.0
        for i in code.emit_loop(order, k + 1):
            total[0] = 0.0
            for j in code.emit_loop(order, k + 1):
                total[0] += work[i * order + j] * reflector[j]
            image[i] = total[0] * weight
            projection[0] += image[i] * reflector[i]
        for i in code.emit_loop(order, k + 1):
            image[i] -= reflector[i] * (projection[0] * weight * 0.5)
        for i in code.emit_loop(order, k + 1):
            for j in code.emit_loop(order, k + 1):
                work[i * order + j] -= reflector[i] * image[j] + image[i] * reflector[j]
    relative_norm = _emit_spectral_radius(code, work, order)
    return (squared_frobenius < math.inf).select_value(
        relative_norm * relative_norm * squared_frobenius, squared_frobenius
    )


def _emit_spectral_radius(code: KernelBuilder, tridiagonal: Buffer, order: SimdValue) -> SimdValue:
    """Emit a bisection for the spectral radius of T = `tridiagonal`; x exceeds it iff x ± T have positive pivots."""
    high, pivots, min_pivot = code.allocate_stack(), code.allocate_stack(2), code.allocate_stack()
    stride = code.allocate_stack(uniform=True)
    high[0], stride[0] = 1.0, 0.5
    for _ in code.emit_loop(_BISECTION_STEPS):
        x = high[0] - stride[0]
        pivots[0], pivots[1] = x - tridiagonal[0], x + tridiagonal[0]
        min_pivot[0] = x - abs(tridiagonal[0])
        for i in code.emit_loop(order, 1):
            diagonal, off_diagonal = tridiagonal[i * order + i], tridiagonal[i * order + i - order]
            for end, shifted in enumerate((x - diagonal, x + diagonal)):
                pivots[end] = pivot = shifted - off_diagonal * off_diagonal / pivots[end]
                min_pivot[0] = (pivot < min_pivot[0]).select_value(pivot, min_pivot[0])
        high[0] = (min_pivot[0] > 0.0).select_value(x, high[0])
        stride[0] *= 0.5
    return high[0]
