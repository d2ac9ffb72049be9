"""The `Sampler` protocol, through which driver kernels read draws, and its kernel implementation."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike

from samplecx.compiler.backends.cpu import CPU, HostLauncher
from samplecx.compiler.kernel import Emitter, Kernel, convert_arguments_to_arrays


class Sampler(Protocol):
    """A picklable value that fills tiles, laid out [draw, coordinate, lane], with the next draws of `lanes` streams."""

    @property
    def dimension(self) -> int: ...

    @property
    def lane_count(self) -> int: ...

    @property
    def operations_per_draw(self) -> float:
        """The approximate cost of one draw in arithmetic operations, which is the same on every machine."""

    @property
    def min_batch_size(self) -> int:
        """The minimum number of draws per lane for which a call is efficient."""

    @property
    def is_python_callback(self) -> bool:
        """Whether the sampler runs Python at an unknown speed, so `operations_per_draw` is only an estimate."""

    @property
    def sparse_sampler(self) -> KernelSampler | None:
        """A sampler of the same draws in sparse form, if each draw has few non-zero coordinates."""

    def create_launcher(self) -> HostLauncher: ...


@dataclass(frozen=True)
class KernelSampler:
    """A sampler that is a kernel with its run-time arguments."""

    is_python_callback: ClassVar[bool] = False
    kernel: Kernel
    arguments: Mapping[str, np.ndarray]
    dimension: int
    operations_per_draw: float
    min_batch_size: int = 1
    sparse_sampler: KernelSampler | None = None
    run_length: int = 0  # a sparse draw is contiguous per lane: an index, this many values to add from there, and so on

    @property
    def lane_count(self) -> int:
        return self.kernel.lanes

    def create_launcher(self) -> HostLauncher:
        return CPU.bind_kernel(self.kernel, self.arguments)

    def with_arguments(self, **arguments: ArrayLike) -> KernelSampler:
        sparse = self.sparse_sampler and self.sparse_sampler.with_arguments(**arguments)
        return replace(
            self, arguments={**self.arguments, **convert_arguments_to_arrays(arguments)}, sparse_sampler=sparse
        )


def build_kernel_sampler(
    emit: Emitter,
    structure: Hashable,
    arguments: Mapping[str, ArrayLike],
    *,
    lanes: int,
    dimension: int = 0,
    operations: float = 0,
) -> KernelSampler:
    """Return the sampler that runs the kernel `emit(code, structure)` on `arguments`."""
    kernel = Kernel(emit, structure, tuple(sorted(arguments)), lanes)
    return KernelSampler(kernel, convert_arguments_to_arrays(arguments), dimension, operations)
