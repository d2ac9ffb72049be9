"""Metrics for the error of a mean relative to its target, in NumPy and in generated code."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from samplecx.compiler.codegen import eigenvalues
from samplecx.compiler.codegen.builder import Buffer, KernelBuilder
from samplecx.compiler.codegen.values import INT, SimdValue
from samplecx.stats.linalg import compute_norm

_MIN_RELATIVE_LENGTH = 1e-9  # a mean this much shorter than the target is rounding error, and has no direction


def convert_chord_to_angle(chord: float) -> tuple[float, float]:
    """Return the cosine and the sine of the angle that `chord` subtends on the unit circle."""
    return 1 - chord * chord / 2, chord * math.sqrt(1 - chord * chord / 4)


@dataclass(frozen=True)
class ErrorMetric:
    """The Euclidean distance from the target, and the base class of the other metrics."""

    is_angular: ClassVar[bool] = False
    is_operator_norm: ClassVar[bool] = False
    has_fixed_angle: ClassVar[bool] = False  # tolerances scale the target's length, and the angle stays that of eps

    def build_arguments(self, target: np.ndarray, eps: float) -> dict[str, float]:
        """Return the kernel arguments that are specific to this metric, for `target` and `eps`."""
        return {}

    def compute_error(self, offset: np.ndarray, target: np.ndarray, eps: float) -> tuple[np.ndarray, float]:
        """Return the error of the mean `target + offset`, and the error's sensitivity to that mean."""
        return offset, 1.0

    def emit_squared_error(self, code: KernelBuilder, sums: Buffer, n: SimdValue, squared_norm: SimdValue) -> SimdValue:
        """Emit (`n` · error / eps)², from `sums`, the summed offsets of `n` draws, and their `squared_norm`."""
        return squared_norm


class OperatorNormMetric(ErrorMetric):
    """The operator norm of the difference of two symmetric matrices, which are stored in row-major order."""

    is_operator_norm = True

    def build_arguments(self, target: np.ndarray, eps: float) -> dict[str, float]:
        return {"order": math.isqrt(target.size)}

    def emit_squared_error(self, code: KernelBuilder, sums: Buffer, n: SimdValue, squared_norm: SimdValue) -> SimdValue:
        return eigenvalues.emit_squared_operator_norm(code, sums, code.get_scalar("order", INT), squared_norm)


class ChordMetric(ErrorMetric):
    """The distance from the target after the mean is rescaled to the target's norm. It depends only on their angle."""

    is_angular = True

    def compute_error(self, offset: np.ndarray, target: np.ndarray, eps: float) -> tuple[np.ndarray, float]:
        length = compute_norm(target)
        mean_length = compute_norm(target + offset)
        if not mean_length > _MIN_RELATIVE_LENGTH * length:
            return -2 * target, 1 / _MIN_RELATIVE_LENGTH
        return (target + offset) * (length / mean_length) - target, length / mean_length

    def emit_squared_error(self, code: KernelBuilder, sums: Buffer, n: SimdValue, squared_norm: SimdValue) -> SimdValue:
        target, scale, dimension = code.get_array("target"), code.get_scalar("scale"), code.get_scalar("dimension", INT)
        length = code.get_scalar("length") * n
        sum_length = code.emit_squared_norm(dimension, lambda i: sums[i] + target[i] * scale * n).call_intrinsic("sqrt")
        stretch = 1.0 / sum_length * length

        def emit_difference(i: SimdValue) -> SimdValue:
            expected = target[i] * scale * n
            return (sums[i] + expected) * stretch - expected

        has_direction = (sum_length > length * _MIN_RELATIVE_LENGTH) & (sum_length < math.inf)
        return has_direction.select_value(code.emit_squared_norm(dimension, emit_difference), math.inf)


class ConeMetric(ErrorMetric):
    """The error eps · k, for the minimum k ≥ 0 such that k · target + offset is within the angle that eps subtends."""

    is_angular = has_fixed_angle = True

    def build_arguments(self, target: np.ndarray, eps: float) -> dict[str, float]:
        cosine, sine = convert_chord_to_angle(eps / compute_norm(target))
        return {"cotangent": cosine / sine}

    def compute_error(self, offset: np.ndarray, target: np.ndarray, eps: float) -> tuple[np.ndarray, float]:
        length = compute_norm(target)
        cosine, sine = convert_chord_to_angle(eps / length)
        parallel = offset @ target / length
        deficit = max(0.0, compute_norm(offset - parallel / length * target) * cosine / sine - parallel)
        return offset * (eps / length * deficit / (compute_norm(offset) or 1.0)), eps / length / sine

    def emit_squared_error(self, code: KernelBuilder, sums: Buffer, n: SimdValue, squared_norm: SimdValue) -> SimdValue:
        target, length = code.get_array("target"), code.get_scalar("length")
        dimension = code.get_scalar("dimension", INT)
        to_unit = code.get_scalar("scale") / length
        parallel = code.emit_sum(dimension, lambda i: sums[i] * (target[i] * to_unit))
        orthogonal = code.emit_squared_norm(dimension, lambda i: sums[i] - parallel * (target[i] * to_unit))
        multiple = (orthogonal.call_intrinsic("sqrt") * code.get_scalar("cotangent") - parallel) / length
        return (multiple < 0.0).select_value(0.0, multiple * multiple)
