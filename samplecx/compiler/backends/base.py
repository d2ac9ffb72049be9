"""The `Backend` and `Launcher` interfaces, through which kernels are compiled, loaded and launched."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np

from samplecx.concurrency import PROCESS_STATE_LOCK
from samplecx.storage import cache

if TYPE_CHECKING:
    from samplecx.compiler.kernel import Kernel


class Launcher(Protocol):
    """A loaded kernel with its arguments and scratch memory, for use by one thread."""

    def __call__(self, tile: np.ndarray, count: int, stop: np.ndarray) -> None: ...


class Backend[Function](ABC):
    """A target that compiles kernels and launches them. `Function` is its handle of a loaded kernel."""

    def __init__(self) -> None:
        self._functions: dict[Kernel, Function] = {}

    @property
    @abstractmethod
    def cache_key(self) -> str:
        """A key of the hardware and toolchain properties that affect the generated machine code."""

    @abstractmethod
    def compile_kernel(self, kernel: Kernel, symbol: str) -> bytes:
        """Return the machine code of `kernel`, with `symbol` as its entry point."""

    @abstractmethod
    def link_kernel(self, machine_code: bytes, symbol: str) -> Function:
        """Load `machine_code` from `compile_kernel` into this process, and return its entry point `symbol`."""

    @abstractmethod
    def bind_kernel(self, kernel: Kernel, arguments: Mapping[str, np.ndarray]) -> Launcher:
        """Return a `Launcher` that calls `kernel` with `arguments`."""

    def load_kernel(self, kernel: Kernel) -> Function:
        """Return `kernel` from the in-process cache or the disk cache, and compile it on a cache miss."""
        if kernel not in self._functions:  # checked without the lock, which another thread may hold for seconds
            with PROCESS_STATE_LOCK:
                if kernel not in self._functions:
                    key = kernel.compute_cache_key(self.cache_key)
                    machine_code = cache.read_cache_entry(key)
                    if machine_code is None:
                        machine_code = self.compile_kernel(kernel, f"kernel_{key}")
                        cache.write_cache_entry(key, machine_code)
                    self._functions[kernel] = self.link_kernel(machine_code, f"kernel_{key}")
        return self._functions[kernel]
