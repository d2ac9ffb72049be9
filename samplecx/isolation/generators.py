"""Detection, seeding and locking of the private and global random generators that a simulator uses."""

import dis
import itertools
import os
import random
import sys
import threading
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any, NamedTuple

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from samplecx.isolation.object_graph import ObjectGraph

# A simulator's *usage* is a set of these: the global generators that it calls, and whether it seeds one of them.
NUMPY, PYTHON, SEEDING = "numpy.random", "random", "seeding"
GLOBAL_GENERATORS = np.random.mtrand._rand, random._inst
_USAGE_BY_ID = dict(zip(map(id, GLOBAL_GENERATORS), (NUMPY, PYTHON), strict=True))
_NUMPY_FUNCTIONS = {id(getattr(np.random, x)) for x in ("seed", "sample", "ranf", "set_bit_generator")}
_SEEDING_NAMES = {"seed", "set_state", "setstate", "set_bit_generator"}
_GENERATOR_TYPES = np.random.Generator, np.random.BitGenerator, np.random.RandomState, np.random.SeedSequence
_UNMONITORED_FILES = __file__, random.seed.__code__.co_filename
_MONITORING_TOOL = 4  # `sys.monitoring` reserves 0, 1, 2 and 5


class SeedSource(ISpawnableSeedSequence):
    """A stream of seeds for many generators, at a fifth of the cost of one `SeedSequence` for each."""

    def __init__(self, seed: int) -> None:
        self._words = np.random.PCG64([seed, 2])

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return self._words.random_raw(n_words).astype(dtype, copy=False)

    def spawn(self, n_children: int) -> list[Any]:
        return np.random.SeedSequence(self.draw_seed()).spawn(n_children)

    def draw_seed(self) -> int:
        return self._words.random_raw()


def is_private_generator(value: object) -> bool:
    cls = type(value)
    is_generator = issubclass(cls, (*_GENERATOR_TYPES, random.Random)) or hasattr(cls, "manual_seed")  # as in PyTorch
    return is_generator and id(value) not in _USAGE_BY_ID


def reseed_generator(generator: Any, source: Any) -> None:
    """Reseed `generator` in place from the `SeedSource` `source`, so that references to it stay valid."""
    if isinstance(generator, np.random.Generator):
        type(generator.bit_generator).__init__(generator.bit_generator, source)
    elif isinstance(generator, np.random.BitGenerator):
        type(generator).__init__(generator, source)
    elif isinstance(generator, np.random.RandomState):
        type(generator).__init__(generator, type(generator._bit_generator)(source))
    elif isinstance(generator, np.random.SeedSequence):
        type(generator).__init__(generator, source.draw_seed())
    else:
        (generator.seed if isinstance(generator, random.Random) else generator.manual_seed)(source.draw_seed())


def _classify_call(function: Any) -> set[str]:
    """Return how a call of `function` uses the global random generators."""
    if type(function) is partial:
        return _classify_call(function.func)
    owner = function.__self__ if type(function) is MethodType or type(function) is BuiltinMethodType else None
    if (generator := NUMPY if id(function) in _NUMPY_FUNCTIONS else _USAGE_BY_ID.get(id(owner))) is None:
        return set()
    return {generator, SEEDING} if function.__name__ in _SEEDING_NAMES else {generator}


@lru_cache(maxsize=4096)
def _find_usage_in_code(code: CodeType) -> frozenset[str]:
    usage = set().union(*(_find_usage_in_code(x) for x in code.co_consts if isinstance(x, CodeType)))
    if "random" in code.co_names:
        for first, second in itertools.pairwise(dis.get_instructions(code)):
            if first.argval == "random" and second.opname == "LOAD_ATTR":  # np.random.x, or else random.x
                usage |= _classify_call(getattr(np.random if first.opname == "LOAD_ATTR" else random, second.argval, 0))
    if "rvs" in code.co_names and not any(isinstance(x, tuple) and "random_state" in x for x in code.co_consts):
        usage.add(NUMPY)  # scipy.stats
    return frozenset(usage)


def find_global_usage(graph: ObjectGraph) -> set[str]:
    """Return the global generator usage in the code of `graph`, including branches that a trial run may not execute."""
    usage = set().union(*(_find_usage_in_code(function.__code__) for function in graph.functions))
    return usage.union(*(_classify_call(node.original) for node in graph.nodes.values()))


class _Monitor(NamedTuple):
    usage: set[str]
    cleanup: ExitStack
    lock_depth: int  # at its start; a deeper acquisition belongs to a nested run, which has its own usage


class _ProcessState:
    """The locks and the monitors of this process. A forked child resets them, since it has no other threads."""

    def __init__(self) -> None:
        self.generator_lock, self.monitor_lock = threading.RLock(), threading.Lock()
        self.saved_states: list[tuple[int, tuple]] = []  # the thread, and the arguments of `_restore_states`
        self.monitors: dict[int, list[_Monitor]] = {}  # by thread, innermost last

    def reset_after_fork(self) -> None:
        thread = threading.get_ident()
        if self.saved_states and self.saved_states[0][0] != thread:
            _restore_states(*self.saved_states[0][1])
            random.seed()  # as `random` itself does after a fork
            self.saved_states = []
        self.generator_lock, self.monitor_lock = threading.RLock(), threading.Lock()
        if self.monitors and thread not in self.monitors:
            _release_monitoring_tool()
        self.monitors = {thread: self.monitors[thread]} if thread in self.monitors else {}


_process = _ProcessState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.reset_after_fork)


def _get_lock_depth() -> int:
    return sum(thread == threading.get_ident() for thread, _ in _process.saved_states.copy())


def _restore_states(bit_generator: np.random.BitGenerator, numpy_state: dict[str, Any], python_state: tuple) -> None:
    np.random.set_bit_generator(bit_generator)
    np.random.set_state(numpy_state)
    random.setstate(python_state)


@contextmanager
def lock_global_generators() -> Iterator[None]:
    """Lock the global random generators for this thread, and restore their states on exit."""
    with _process.generator_lock:
        states = np.random.get_bit_generator(), np.random.get_state(legacy=False), random.getstate()
        _process.saved_states.append((threading.get_ident(), states))
        try:
            yield
        finally:
            _restore_states(*states)
            _process.saved_states.pop()


@contextmanager
def monitor_global_usage() -> Iterator[set[str]]:
    """Yield a set that collects this thread's usage of the global generators, which are locked at first use.

    Comparing their states before and after would also attribute other threads' draws to the simulator.
    """
    usage: set[str] = set()
    thread = threading.get_ident()
    with ExitStack() as cleanup:
        with _process.monitor_lock:
            if not _process.monitors:
                with suppress(ValueError):  # another tool has this ID
                    sys.monitoring.use_tool_id(_MONITORING_TOOL, __name__)
                    sys.monitoring.register_callback(_MONITORING_TOOL, sys.monitoring.events.CALL, _record_call)
                    sys.monitoring.set_events(_MONITORING_TOOL, sys.monitoring.events.CALL)
            _process.monitors.setdefault(thread, []).append(_Monitor(usage, cleanup, _get_lock_depth()))
        try:
            yield usage
        finally:
            with _process.monitor_lock:
                _process.monitors[thread].pop()
                if not _process.monitors[thread]:
                    del _process.monitors[thread]
                if not _process.monitors:
                    _release_monitoring_tool()


def _release_monitoring_tool() -> None:
    if sys.monitoring.get_tool(_MONITORING_TOOL) == __name__:
        sys.monitoring.free_tool_id(_MONITORING_TOOL)


def _record_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
    """Record a call of `function` in this thread's usage. For an unbound method, `first_argument` is the instance."""
    if id(first_argument) in _USAGE_BY_ID and hasattr(first_argument, name := getattr(function, "__name__", "")):
        function = getattr(first_argument, name)
    if not (call_usage := _classify_call(function)) or code.co_filename in _UNMONITORED_FILES:
        return
    if monitors := _process.monitors.get(threading.get_ident()):
        monitor = monitors[-1]
        if _get_lock_depth() <= monitor.lock_depth + (1 if monitor.usage else 0):
            if not monitor.usage:
                monitor.cleanup.enter_context(lock_global_generators())
            monitor.usage.update(call_usage)


class GlobalStreams:
    """One state of the locked global generators for each of several interleaved rollouts.

    Saving a state is slow, so it is done only for a simulator that seeds them and so expects specific draws.
    Otherwise NumPy's cached normal variate is discarded at each switch, and `random` is reseeded.
    """

    def __init__(self, usage: Set[str], source: SeedSource, count: int) -> None:
        self._is_exact = SEEDING in usage
        self._current = -1
        bit_generator: Any = np.random.MT19937 if self._is_exact else np.random.PCG64
        self._bit_generators = [bit_generator(source) for _ in range(count)] if NUMPY in usage else []
        self._python_seeds = [source.draw_seed() for _ in range(count)] if PYTHON in usage else []
        self._numpy_states: dict[int, Any] = {}
        self._python_states: dict[int, Any] = {}

    def activate_stream(self, index: int) -> None:
        """Switch the global generators to the streams of rollout `index`."""
        previous, self._current = self._current, index
        if index == previous:
            return
        if self._bit_generators:
            if self._is_exact and previous >= 0:
                self._bit_generators[previous] = np.random.get_bit_generator()
                self._numpy_states[previous] = np.random.get_state(legacy=False)
            np.random.set_bit_generator(self._bit_generators[index])
            if index in self._numpy_states and self._numpy_states[index]["has_gauss"]:
                np.random.set_state(self._numpy_states[index])
        if self._python_seeds:
            if self._is_exact and previous >= 0:
                self._python_states[previous] = random.getstate()
            if index in self._python_states:
                random.setstate(self._python_states[index])
            else:
                self._python_seeds[index] += 1
                random.seed(self._python_seeds[index])
