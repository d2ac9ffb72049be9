"""Replicas of a simulator: copies of the user's objects, each with its own state and its own random streams.

Every rollout, or call of a sampler, receives a new replica, so its result depends only on its seed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

EXPLORATORY_SEED = 3  # the trial run with this seed has more action noise, so that it reaches more states


@dataclass(frozen=True)
class Replicas:
    objects: Sequence[tuple[Any, ...]]  # for each replica, the copies of the user's objects
    activate: Callable[[int], None] | None  # if set, call it with a replica's index before each use


type CreateReplicas = Callable[[int, int], Replicas]  # (seed, count)
type Trial = Callable[[Replicas, int], Iterator[np.ndarray]]  # runs one replica with a seed, and yields each step


@dataclass(frozen=True)
class ReplicaSpec:
    name: str  # for error messages
    objects: tuple[Any, ...]
    run_trial: Trial
    seeded_source: str  # where the simulator should draw its random numbers from
    is_reusable: bool  # the user's object serves one run after another, so runs must not depend on earlier ones
    is_interleaved: bool  # the runs have steps, and several replicas are stepped alternately
