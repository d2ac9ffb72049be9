"""A policy on a simulator that is called from Python, and the interface that such a simulator implements."""

from dataclasses import KW_ONLY, dataclass
from typing import Protocol

import numpy as np

from samplecx import validation
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.problems.base import PolicyProblem
from samplecx.problems.blackbox.replicas import Replicas, ReplicaSpec, Trial
from samplecx.problems.control.problem import MAX_HORIZON, build_policy_call
from samplecx.problems.policies import Policy
lazy from samplecx.montecarlo.experiment import Experiment
lazy from samplecx.problems.blackbox.experiment import BlackBoxExperiment

OPERATIONS_PER_MICROSECOND = 3e4  # converts a time to the planner's cost unit, on two cores


class VectorEnvironment(Protocol):
    """The interface of simulator replicas that are stepped synchronously. Arrays have one row per replica."""

    size: int  # the number of rollouts that `RolloutRunner.run_rollouts` returns

    def start_episodes(self, seed: int, replicas: Replicas) -> np.ndarray:
        """Start one episode on each of `replicas` with `seed`, and return the initial observations."""

    def apply_actions(self, t: int, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Apply `actions` at step `t`, and return the next observations, the rewards and a mask of ended episodes."""


class Simulator(Protocol):
    @property
    def can_terminate(self) -> bool:
        """Return True if an episode can terminate before the horizon."""

    @property
    def batch_size(self) -> int:
        """Return the preferred number of replicas per batch."""

    @property
    def step_operation_count(self) -> float:
        """Return a machine-independent estimate of the cost of one replica's step."""

    @property
    def action_limits(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the bounds to which continuous actions are clipped, in the dtype to which they are then rounded."""

    def create_replica_spec(self, run_trial: Trial) -> ReplicaSpec: ...

    def create_vector_env(self, size: int) -> VectorEnvironment: ...


@dataclass(eq=False, repr=False)
class BlackBoxProblem(PolicyProblem):
    """A black-box problem with objective J = E Σ gamma^t r[t], summed until termination or `horizon` steps.

    With `is_discrete`, the policy's outputs are the logits of a softmax over discrete actions.
    """

    estimator = "pg"
    gradient_estimators = ("pg", "fd")
    simulator: Simulator
    policy: Policy
    observation: np.ndarray
    output_size: int
    _: KW_ONLY
    is_discrete: bool
    horizon: int
    gamma: float

    def __post_init__(self) -> None:
        self.horizon = validation.validate_integer("horizon", self.horizon, maximum=MAX_HORIZON)
        self.gamma = validation.validate_float("gamma", self.gamma, minimum=0, maximum=1)
        self.settings = {"gamma": self.gamma, "horizon": self.horizon}
        size = build_policy_call(self.policy, self.observation, self.horizon, "an observation")[1].size
        if size != self.output_size:
            expected = "a logit for each of {} actions" if self.is_discrete else "an action of {} numbers"
            raise InputError(f"the policy must return {expected.format(self.output_size)}, but returned {size}")

    def create_experiment(self, estimator: str | Estimator | None, deterministic_target: bool = False) -> Experiment:
        return BlackBoxExperiment.from_problem(self, self.resolve_estimator(estimator), deterministic_target)
