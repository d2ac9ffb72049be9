"""The base class of samplers that run Python code, which compiled kernels call through a C callback."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from samplecx.compiler.backends.cpu import ENTRY_POINT_TYPE, HostLauncher
from samplecx.compiler.codegen.rng import STATE_WORDS
from samplecx.errors import InputError

# (rng, size, check_stopped) -> draws. A slow one calls `check_stopped` often, which raises once the run is stopped.
type DrawFunction = Callable[[np.random.Generator, int, Callable[[], None]], np.ndarray]


class _RunStopped(Exception):
    """The exception that unwinds a draw function when the stop flag is set."""


class PythonSampler(ABC):
    """A sampler whose draws come from a Python function."""

    is_python_callback = True
    sparse_sampler = None
    lane_count = 32
    dimension: int

    @abstractmethod
    def create_draw_function(self) -> DrawFunction:
        """Return a draw function for use by one thread."""

    def create_launcher(self) -> HostLauncher:
        draw = self.create_draw_function()

        def handle_kernel_call(
            arguments: int, scratch: int | None, stream: int, tile: int, count: int, stop: int
        ) -> int:
            if scratch is not None:  # otherwise the caller only asks for the scratch size
                stop_flag = ctypes.c_int64.from_address(stop)
                try:
                    self._fill_tile(draw, stream, tile, count, stop_flag)
                except _RunStopped:
                    pass
                except BaseException as error:  # it cannot propagate through the kernel, so it is raised later
                    bound_sampler.error = error
                    stop_flag.value = 1
            return 0

        bound_sampler = HostLauncher(ENTRY_POINT_TYPE(handle_kernel_call), [])
        return bound_sampler

    def _fill_tile(self, draw: DrawFunction, stream: int, tile: int, count: int, stop_flag: ctypes.c_int64) -> None:
        """Write `count` draws per lane at address `tile`, from one generator seeded by the first lane's state."""

        def check_stopped() -> None:
            if stop_flag.value:
                raise _RunStopped

        words = np.frombuffer((ctypes.c_uint64 * (STATE_WORDS * self.lane_count)).from_address(stream), np.uint64)
        state = words[:: self.lane_count]
        rng = np.random.Generator(np.random.SFC64(state.tolist()))
        state[-1] += 1
        draws = draw(rng, count * self.lane_count, check_stopped)
        if draws.shape[1] != self.dimension:
            raise InputError(f"the sampler returned {draws.shape[1]} columns, expected {self.dimension} as before")
        output = np.frombuffer((ctypes.c_double * draws.size).from_address(tile))
        output.reshape(count, self.dimension, self.lane_count)[...] = draws.reshape(
            count, self.lane_count, self.dimension
        ).mT
