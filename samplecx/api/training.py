"""Stochastic gradient ascent on a traced system, with one draw of a compiled estimator per step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from samplecx import validation
from samplecx.api.results.base import BaseResult
from samplecx.compiler.codegen.builder import Buffer, KernelBuilder
from samplecx.compiler.codegen.rng import STATE_WORDS, Streams, emit_stream_seeding
from samplecx.compiler.codegen.values import FLOAT, INT, SimdValue
from samplecx.compiler.kernel import run_kernel
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.problems.base import Problem
from samplecx.problems.baseline import QuadraticValue, compute_reward_to_go
from samplecx.problems.control.experiment import ControlExperiment
from samplecx.problems.control.samplers import build_sampler
from samplecx.problems.control.trajectory_sampler import build_trajectory_sampler
from samplecx.problems.experiments import create_experiment
from samplecx.runtime.executor import ChunkExecutor, create_interruptible_executor
from samplecx.runtime.sampler import KernelSampler
from samplecx.runtime.sampling import draw_rows

_INITIAL_BASELINE_ROLLOUTS = 16
_BASELINE_UPDATE_RATE = 0.1
_MAX_STORED_ELEMENTS = 500_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Training(BaseResult):
    type_tag = "training"
    steps: np.ndarray  # [checkpoint]
    thetas: np.ndarray  # [run, checkpoint, parameter]
    returns: np.ndarray  # [run, checkpoint]: the deterministic policy's mean over independent rollouts

    def __repr__(self) -> str:
        first, last = np.median(self.returns[:, [0, -1]], axis=0)
        return f"median return {first:.4g}, then {last:.4g} after {self.steps[-1]:,} steps; runs: {len(self.returns)}"

    def to_frame(self) -> pd.DataFrame:
        run, checkpoint = np.indices(self.returns.shape).reshape(2, -1)
        return pd.DataFrame({"run": run, "step": self.steps[checkpoint], "return": self.returns.ravel()})


def train(
    problem: Problem,
    estimator: str | Estimator | None = None,
    *,
    rate: float,
    steps: int,
    starts: Iterable[ArrayLike] | None = None,
    clip: float | None = None,
    every: int = 50,
    evaluations: int = 20,
    seed: int = 0,
    threads: int | None = None,
) -> Training:
    """Apply the update theta += `rate` · draw `steps` times, with each draw's norm clipped to `clip`.

    `starts` has one initial theta per run; by default there is one run, from the problem's theta. Checkpoints are
    `every` steps apart. As theta changes, PG's baseline is a moving average of each step's reward-to-go.
    """
    experiment = create_experiment(problem, estimator)
    if not isinstance(experiment, ControlExperiment):
        raise InputError(f"train() requires a traced dynamical system, got problem {problem.name!r}")
    if name := experiment.unset_parameter:
        raise InputError(f"train() cannot tune {name} for estimator {experiment.name!r}; pass {name} explicitly")
    system = experiment.problem
    thetas = np.array([system.theta] if starts is None else [system.at(start).theta for start in starts])
    steps, every = validation.validate_integer("steps", steps), validation.validate_integer("every", every)
    element_count = thetas.size * (steps // every + 2)
    validation.validate_integer(
        "the stored theta elements (starts, steps / every)", element_count, maximum=_MAX_STORED_ELEMENTS
    )
    evaluations = validation.validate_integer("evaluations", evaluations)
    rate = validation.validate_float("rate", rate)
    clip = math.inf if clip is None else validation.validate_float("clip", clip, above=0)
    streams = Streams(validation.validate_integer("seed", seed, minimum=0), "training")
    checkpoints = np.append(np.arange(0, steps, every), steps)
    history, returns = [], []
    with create_interruptible_executor(threads) as executor:
        runs = [_TrainingRun(executor, experiment, x, streams.derive_child(f"run {i}")) for i, x in enumerate(thetas)]
        for start, count in zip(checkpoints, np.diff(checkpoints, append=steps).tolist(), strict=True):
            history.append(thetas.copy())
            returns.append([run.estimate_returns(run.evaluator, f"evaluation {start}", evaluations)[0] for run in runs])
            run_steps = partial(_TrainingRun.run_steps, start=start, count=count, rate=rate, clip=clip)
            list(executor.map_chunks("training", run_steps, ((run, count) for run in runs), count * len(runs)))
    return Training(checkpoints, np.stack(history, axis=1), np.array(returns).T)


class _TrainingRun:
    """One run of `train`. Its kernels read `theta` and `baseline` at each call, and steps update them in place."""

    def __init__(self, executor: ChunkExecutor, experiment: ControlExperiment, theta: np.ndarray, streams: Streams):
        self.executor = executor
        self.theta = theta
        self.streams = streams
        self.horizon = experiment.problem.horizon
        self.has_baseline = experiment.settings.get("baseline", "none") != "none"
        value = QuadraticValue.create_zero_function(self.horizon, experiment.problem.s0.size)
        self.baseline = value.constant
        action_noise = experiment.settings.get("action_noise")
        system = experiment.system.with_action_noise(action_noise) if action_noise else experiment.system
        sampler = build_sampler(experiment.estimator, system, *([value] if self.has_baseline else []))
        self.sampler = sampler.with_arguments(theta=theta)
        self.recorder = build_trajectory_sampler(system).with_arguments(theta=theta)  # repeats the sampler's rollouts
        self.evaluator = build_trajectory_sampler(experiment.system).with_arguments(theta=theta)
        if self.has_baseline:
            self.baseline[:] = self.estimate_returns(self.recorder, "baseline", _INITIAL_BASELINE_ROLLOUTS)

    @np.errstate(all="ignore")
    def estimate_returns(self, sampler: KernelSampler, stream_name: str, size: int) -> np.ndarray:
        """Return the mean reward-to-go from each step, over `size` trajectories from `sampler`."""
        rows = draw_rows(self.executor, sampler, self.streams.derive_child(stream_name), size, "evaluating")
        return compute_reward_to_go(rows.reshape(size, self.horizon, -1)[..., -1].mean(axis=0))

    def run_steps(self, start: int, count: int, rate: float, clip: float) -> None:
        launchers = self.sampler.create_launcher(), self.recorder.create_launcher()
        arguments: dict[str, ArrayLike] = {
            "rate": rate,
            "clip": clip,
            "sources": [launcher.get_addresses() for launcher in launchers],
            "source": np.zeros(3, int),
            "baseline": self.baseline,
            "key": self.streams.derive_child(f"from {start}").compute_key(),
            "dimension": len(self.theta),
            "horizon": self.horizon,
            "row_size": self.recorder.dimension,
            "width": self.recorder.dimension // self.horizon,
        }
        lanes, stop = self.sampler.lane_count, self.executor.cancellation.flag
        run_kernel(_emit_training_steps, self.has_baseline, arguments, self.theta, count, lanes=lanes, stop=stop)


def _emit_training_steps(code: KernelBuilder, has_baseline: bool) -> None:
    """Emit `code.count` gradient-ascent steps on theta, stored in the tile. Only the draws of lane 0 are used."""
    dimension, horizon, width = (code.get_scalar(name, INT) for name in ("dimension", "horizon", "width"))
    theta = code.tile.view_as_type(FLOAT)
    total = code.allocate_stack(uniform=True)
    stream, saved_stream = code.allocate_stack(STATE_WORDS, INT), code.allocate_stack(STATE_WORDS, INT)

    def emit_draw(sampler_index: int, state: Buffer, size: SimdValue) -> Buffer:
        code.copy_buffer(
            code.get_array("source", INT), code.get_array("sources", INT).slice_from_offset(3 * sampler_index), 3
        )
        code.emit_sampler_call(state, tile := code.allocate_buffer(1, size), code.to_value(1, INT))
        return tile.view_as_type(FLOAT).slice_from_offset(0, code.lanes)

    emit_stream_seeding(code, stream, code.get_array("key", INT), code.to_value(0, INT))
    for _ in code.emit_loop(code.count):
        code.copy_buffer(saved_stream, stream, STATE_WORDS)
        gradient = emit_draw(0, stream, dimension)
        if has_baseline:  # the same rollout is repeated for its rewards
            rewards = emit_draw(1, saved_stream, code.get_scalar("row_size", INT)).slice_from_offset(width - 1)
            baseline = code.get_array("baseline")
            total[0] = 0.0
            for t in code.emit_loop(-1, horizon - 1, -1):
                total[0] += rewards[t * width]
                baseline[t] += (total[0] - baseline[t]) * _BASELINE_UPDATE_RATE
        total[0] = 0.0
        for i in code.emit_loop(dimension):
            total[0] += gradient[i] * gradient[i]
        norm, clip = total[0].call_intrinsic("sqrt"), code.get_scalar("clip")
        factor = (norm > clip).select_value(clip / norm, 1.0) * code.get_scalar("rate")
        for i in code.emit_loop(dimension):
            theta[i] += factor * gradient[i]
