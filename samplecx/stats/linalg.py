"""Array operations that avoid overflow and large temporary copies."""

import math
from collections.abc import Iterator

import numpy as np

_BLOCK_ELEMENT_COUNT = 1 << 20


def compute_norm(vector: np.ndarray) -> float:
    """Return the Euclidean norm of `vector`, with no intermediate overflow or underflow."""
    return math.hypot(*vector)


def iterate_blocks(row_count: int, row_size: int) -> Iterator[slice]:
    """Yield slices that split `row_count` rows of `row_size` elements into blocks that are small enough to copy."""
    step = math.ceil(_BLOCK_ELEMENT_COUNT / row_size)
    return (slice(start, start + step) for start in range(0, row_count, step))


def is_contiguous_float(array: np.ndarray) -> bool:
    """Return True if `array` is C-contiguous float32 or float64, which a kernel can read without a copy."""
    return array.flags.c_contiguous and array.dtype in (np.float32, np.float64)


def compute_squared_row_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)
