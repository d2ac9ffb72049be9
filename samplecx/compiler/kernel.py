"""The `Kernel` type, which pairs a code emitter with its compile-time structure, and functions that run kernels."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samplecx.compiler.backends.cpu import CPU
from samplecx.compiler.codegen.builder import KernelBuilder
from samplecx.paths import PACKAGE_ROOT

type Emitter = Callable[[KernelBuilder, Any], None]  # the second parameter is the kernel's structure

# It is computed at import, so that it describes the code that is running.
SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(PACKAGE_ROOT.rglob("*.py")))).hexdigest()


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel specification. `emit(code, structure)` reads no run-time argument, so the fields determine the code."""

    emit: Emitter
    structure: Hashable  # its repr must describe it completely
    names: tuple[str, ...]  # of the run-time arguments
    lanes: int

    @cached_property
    def digest(self) -> str:
        """A digest of the kernel's computation, independent of the machine and the lane count."""
        identity = (self.emit.__module__, self.emit.__qualname__, self.structure, self.names, SOURCE_DIGEST)
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and (self.digest, self.lanes) == (other.digest, other.lanes)

    def compute_cache_key(self, backend_key: str) -> str:
        return hashlib.sha256(repr((self.digest, self.lanes, backend_key)).encode()).hexdigest()[:40]


def choose_lane_count(register_count: int) -> int:
    """Return the lane count at which one value occupies `register_count` SIMD registers."""
    return register_count * CPU.register_width


def convert_arguments_to_arrays(arguments: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Convert `arguments` to float64 or int64 arrays. An array that already has that dtype is not copied."""
    return {
        name: np.ascontiguousarray(value, np.float64 if np.asarray(value).dtype.kind == "f" else np.int64)
        for name, value in arguments.items()
    }


def run_kernel(
    emit: Emitter,
    structure: Hashable,
    arguments: Mapping[str, ArrayLike],
    tile: np.ndarray,
    count: int,
    *,
    lanes: int,
    stop: np.ndarray | None = None,
) -> None:
    """Run the kernel `emit(code, structure)` once on `arguments`. It returns early if another thread sets `stop[0]`."""
    launch = CPU.bind_kernel(
        Kernel(emit, structure, tuple(sorted(arguments)), lanes), convert_arguments_to_arrays(arguments)
    )
    launch(tile, count, np.zeros(1, np.int64) if stop is None else stop)
