"""Tests that the copies from `create_isolated_copies` behave like their originals and are independent of them."""

import collections
import ctypes
import dataclasses
import functools
import itertools
import logging
import os
import queue
import random
import sys
import threading
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from gymnasium.utils import EzPickle

from samplecx.isolation.object_graph import create_isolated_copies

# Each source defines `count`, which returns 1, 2, 3, ... on successive calls.
COUNTERS = {
    "global": "n = 0\ndef count():\n global n\n n += 1\n return n",
    "new global": "def count():\n global n\n n = globals().get('n', 0) + 1\n return n",
    "helper's global": "log = []\ndef add(): log.append(0)\ndef count():\n add()\n return len(log)",
    "nonlocal": "def make():\n n = 0\n def count():\n  nonlocal n\n  n += 1\n  return n\n return count\ncount = make()",
    "default": "def count(log=[]):\n log.append(0)\n return len(log)",
    "keyword default": "def count(*, log=[]):\n log.append(0)\n return len(log)",
    "function attribute": "def count():\n count.n = getattr(count, 'n', 0) + 1\n return count.n",
    "instance": "class C:\n n = 0\n def f(self):\n  self.n += 1\n  return self.n\ncount = C().f",
    "slots": "class C:\n __slots__ = 'n',\n def __call__(self):\n  self.n += 1\n  return self.n\n"
    "count = C()\ncount.n = 0",
    "class attribute": "class C:\n n = 0\ndef count():\n C.n += 1\n return C.n",
    "type(self)": "class C:\n n = 0\n def f(self):\n  type(self).n += 1\n  return self.n\ncount = C().f",
    "classmethod": "class C:\n n = 0\n @classmethod\n def f(cls):\n  cls.n += 1\n  return cls.n\ncount = C.f",
    "class list": "class C:\n log = []\n def f(self):\n  self.log.append(0)\n  return len(self.log)\ncount = C().f",
    "super": "log = []\nclass A:\n def f(self): log.append(0)\n"
    "class B(A):\n def f(self):\n  super().f()\n  return len(log)\ncount = B().f",
    "property": "log = []\nclass C:\n @property\n def n(self):\n  log.append(0)\n  return len(log)\n"
    "count = lambda: C().n",
    "dataclass": "log = []\n@dataclasses.dataclass(frozen=True, slots=True)\nclass C:\n x: int = 0\n"
    " def f(self):\n  log.append(self)\n  return log.count(C())\ncount = C().f",
    "array view": "x = np.zeros((2, 3), order='F')\nrow = x[1, ::-1]\ndef count():\n row[0] += 1\n return x[1, 2]",
    "object array": "x = np.array([[], None], object)\ndef count():\n x[0].append(0)\n return len(x[0])",
    "bound builtin": "log = []\nadd = log.append\ndef count():\n add(0)\n return len(log)",
    "partial": "def f(log):\n log.append(0)\n return len(log)\ncount = functools.partial(f, collections.deque())",
    "decorator": "log = []\n@np.errstate(all='ignore')\ndef count():\n log.append(0)\n return len(log)",
    "itertools.count": "clock = itertools.count(2, 2)\ncount = lambda: next(clock) / 2",
    "iterator": "count = iter([1, 2, 3, 4]).__next__",
    "queue": "q = queue.Queue()\ndef count():\n q.put(0)\n return q.qsize()",
    "defaultdict": "d = collections.defaultdict(list)\ndef count():\n d[1, 2].append(0)\n return len(d[1, 2])",
    "instance key": "class C: pass\nk = C()\nd = {k: 0}\ndef count():\n d[k] += 1\n return d[k]",
    "namedtuple": "p = collections.namedtuple('P', 'log')([])\ndef count():\n p.log.append(0)\n return len(p.log)",
    "cycle": "t = ([],)\nt[0].append(t)\ndef count():\n t[0].append(0)\n return len(t[0][0][0]) - 1",
    "weakref": "class C: n = 0\nc = C()\np = weakref.proxy(c)\ndef count():\n p.n += 1\n return c.n",
    "data frame": "d = pd.DataFrame({'n': [0]})\ndef count():\n d.loc[0, 'n'] += 1\n return d.n[0]",
    "module": "m = types.ModuleType('m')\nexec('n = 0\\ndef get(): return n', vars(m))\n"
    "def count():\n m.n += 1\n return m.get()",
}


@pytest.mark.parametrize("source", COUNTERS.values(), ids=COUNTERS)
def test_copy_starts_from_current_state_and_does_not_mutate_original(source):
    modules = collections, dataclasses, functools, itertools, queue, types, weakref
    namespace = {"__name__": "__main__", "np": np, "pd": pd} | {module.__name__: module for module in modules}
    exec(source, namespace)
    original = namespace["count"]
    [first] = create_isolated_copies(original)
    assert [first(), first()] == [1, 2]
    [second] = create_isolated_copies(first)
    assert [second(), second(), first(), original()] == [3, 4, 3, 1]


def test_state_shared_between_objects_is_shared_between_their_copies():
    total = 0

    def add_to_total(value):
        nonlocal total
        total += value

    add_copy, get_copy = create_isolated_copies(add_to_total, lambda: total)
    add_copy(3)
    assert (get_copy(), total) == (3, 0)


@dataclasses.dataclass
class Parameters:
    mass: float = 1.0

    def scale_mass(self, factor):
        self.mass *= np.abs(factor)


def test_libraries_handles_and_constants_are_shared_by_reference():
    table = np.zeros(1000)
    table.flags.writeable = False
    shared = [np, np.sum, np.sin, np.random.normal, random.random, scipy.stats.norm, os.environ, sys.stdout, table]
    shared += [table[::2], threading.Lock(), logging.getLogger("a"), (x for x in "a"), ctypes.c_void_p(1), object()]
    shared += [Parameters, collections.deque, lambda x: np.sin(x), functools.cache(abs)]
    for original, copied in zip(shared, create_isolated_copies(shared)[0], strict=True):
        assert copied is original
    assert type(create_isolated_copies(Parameters())[0]) is Parameters


@pytest.mark.parametrize("create_generator", [np.random.default_rng, np.random.RandomState, random.Random])
def test_private_generator_is_copied_with_its_state(create_generator):
    draw = create_generator(0).random
    assert create_isolated_copies(draw)[0]() == draw()


def test_attributes_are_copied_despite_pickling_hooks_and_handles_are_rebuilt():
    class Engine:
        def __init__(self):
            self.memory, self.mass = ctypes.pointer(ctypes.c_double(9.8)), 1

        gravity = property(lambda self: self.memory[0], lambda self, value: self.memory.__setitem__(0, value))

    class Simulator(EzPickle):
        def __init__(self):
            EzPickle.__init__(self)
            self.engine, self.gain = Engine(), 1

    original = Simulator()
    original.gain, original.engine.mass, original.engine.gravity = 2, 3, 1.6
    [copied] = create_isolated_copies(original)
    assert (copied.gain, copied.engine.mass, copied.engine.gravity) == (2, 3, 1.6)
    copied.engine.gravity = 0
    assert original.engine.gravity == 1.6


def test_deeply_nested_structure_is_copied_without_stack_overflow():
    chain = last = []
    for _ in range(20_000):
        chain = [chain]
    [copied] = create_isolated_copies(chain)
    for _ in range(20_000):
        [copied] = copied
    assert copied == [] and copied is not last
