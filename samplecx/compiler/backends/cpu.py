"""The CPU back end: Numba's code generator compiles a kernel, and llvmlite links it without Numba."""

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from samplecx.compiler.backends.base import Backend
from samplecx.compiler.codegen.builder import ALIGNMENT, KernelBuilder
from samplecx.errors import InputError

if TYPE_CHECKING:
    from samplecx.compiler.kernel import Kernel

MAX_SCRATCH_BYTES = 4 << 30
_POINTER = ctypes.c_void_p
ENTRY_POINT_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, _POINTER, _POINTER, _POINTER, _POINTER, ctypes.c_int64, _POINTER)
type EntryPoint = Callable[..., int]  # see `KernelBuilder`; a call releases the GIL


def allocate_aligned(size: int) -> np.ndarray:
    """Return an uninitialised float64 array of `size` elements, aligned to a cache line."""
    padded = np.empty(size + ALIGNMENT // 8)
    start = -padded.ctypes.data % ALIGNMENT // 8
    return padded[start : start + size]


class HostLauncher:
    """An entry point in this process with its arguments and scratch memory, for use by one thread."""

    def __init__(self, entry_point: EntryPoint, arrays: Iterable[np.ndarray]) -> None:
        self._entry_point = entry_point
        self._arrays = list(arrays)  # the kernel holds only their addresses
        self._arguments = np.array([array.ctypes.data for array in self._arrays], np.uint64)
        scratch_bytes = entry_point(self._arguments.ctypes.data, None, None, None, 0, None)
        if scratch_bytes > MAX_SCRATCH_BYTES:
            raise InputError(
                f"one block of rollouts requires {scratch_bytes / 2**30:.1f} GB of memory, over the limit of "
                f"{MAX_SCRATCH_BYTES >> 30} GB; reduce horizon"
            )
        self._scratch = allocate_aligned(scratch_bytes // 8 + 1)
        self.error: BaseException | None = None

    def get_addresses(self) -> np.ndarray:
        """Return the addresses by which another kernel calls this one: see `KernelBuilder.emit_sampler_call`."""
        entry_point = ctypes.cast(self._entry_point, _POINTER).value  # type: ignore[arg-type]
        return np.array([entry_point, self._arguments.ctypes.data, self._scratch.ctypes.data], np.uint64)

    def __call__(self, tile: np.ndarray, count: int, stop: np.ndarray) -> None:
        arguments, scratch = self._arguments.ctypes.data, self._scratch.ctypes.data
        self._entry_point(arguments, scratch, None, tile.ctypes.data, count, stop.ctypes.data)

    def raise_error(self) -> None:
        """Raise the exception that a Python callback stored, as it cannot propagate through a compiled caller."""
        if self.error is not None:
            raise self.error


class CPUBackend(Backend[EntryPoint]):
    """The back end that runs one replication per SIMD lane on the calling thread."""

    def __init__(self) -> None:
        super().__init__()
        self._features = os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())
        self.register_width = 8 if "+avx512f" in self._features else 4  # in float64; narrower registers are paired

    @cached_property
    def cache_key(self) -> str:
        numba_settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
        machine = llvm.get_process_triple(), llvm.get_host_cpu_name(), self._features, self.register_width
        return repr((version("numba"), version("llvmlite"), machine, numba_settings))

    def build_module(self, kernel: Kernel, symbol: str) -> ir.Module:
        module = ir.Module("samplecx")
        module.triple = llvm.get_process_triple()
        code = KernelBuilder(module, symbol, kernel.names, kernel.lanes, self.register_width)
        kernel.emit(code, kernel.structure)
        code.finish_function()
        return module

    def compile_kernel(self, kernel: Kernel, symbol: str) -> bytes:
        # A warm cache needs only llvmlite, which loads ten times faster than Numba.
        from numba.core.codegen import JITCPUCodegen
        from numba.core.compiler_lock import global_compiler_lock

        module = self.build_module(kernel, symbol)
        with global_compiler_lock:
            library = JITCPUCodegen("samplecx").create_library("samplecx")
            library.enable_object_caching()
            library.add_ir_module(module)
            library.finalize()
            _, _, (machine_code, _) = library.serialize_using_object_code()
        return bytes(machine_code)

    @cached_property
    def _jit_engine(self) -> llvm.ExecutionEngine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)

    def link_kernel(self, machine_code: bytes, symbol: str) -> EntryPoint:
        self._jit_engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._jit_engine.finalize_object()
        return ENTRY_POINT_TYPE(self._jit_engine.get_function_address(symbol))

    def bind_kernel(self, kernel: Kernel, arguments: Mapping[str, np.ndarray]) -> HostLauncher:
        return HostLauncher(self.load_kernel(kernel), (arguments[name] for name in kernel.names))


CPU = CPUBackend()
