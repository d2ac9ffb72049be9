"""The validated arguments of an API call: `AccuracySpec` and `RunOptions`."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from samplecx import validation
from samplecx.compiler.codegen.rng import Streams
from samplecx.errors import InputError
from samplecx.montecarlo.experiment import Experiment
from samplecx.montecarlo.pilot import compute_default_max_draws
from samplecx.montecarlo.target import Target
from samplecx.runtime.executor import ChunkExecutor, ProgressCallback
from samplecx.storage.output_directory import OutputDirectory

MAX_DRAWS_LIMIT = 1e18
DEFAULT_BUDGET_SECONDS = 60.0
REFERENCE_ALPHA_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class AccuracySpec:
    """The tolerance, given as exactly one of `eps`, `rel_eps` and `cosine`, and the allowed failure probability."""

    eps: float | None = None
    rel_eps: float | None = None
    cosine: float | None = None
    delta: float = 0.05

    def __post_init__(self) -> None:
        names = [name for name in ("eps", "rel_eps", "cosine") if getattr(self, name) is not None]
        if len(names) != 1:
            raise InputError(f"pass exactly one of eps and rel_eps, or cosine; got {' and '.join(names) or 'none'}")
        validated = {names[0]: validation.validate_float(names[0], getattr(self, names[0]), above=0)}
        if self.cosine is not None:
            validation.validate_probability("cosine", self.cosine)
        validated["delta"] = validation.validate_probability("delta", self.delta)
        vars(self).update(validated)  # the dataclass is frozen

    @property
    def relative_eps(self) -> float | None:
        """The tolerance as a fraction of the target's norm. For `cosine`, the chord length between unit vectors."""
        return self.rel_eps if self.cosine is None else math.sqrt(2 - 2 * self.cosine)

    @property
    def relative_option_name(self) -> str:
        return "rel_eps" if self.rel_eps else "cosine"

    def compute_eps(self, target_norm: float) -> float:
        return self.eps or (self.relative_eps or 0) * target_norm


class RunKeywords(TypedDict, total=False):
    """The fields of `RunOptions`, as the keyword arguments that every estimating function accepts."""

    precision: float
    confidence: float
    seed: int
    threads: int | None
    max_draws: int | None
    budget: float | None
    executor: object
    checkpoint: str | os.PathLike[str] | None
    progress: ProgressCallback | None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of a run, with their defaults. `sample_complexity` documents them."""

    precision: float = 0.05
    confidence: float = 0.95
    seed: int = 0
    threads: int | None = None
    max_draws: int | None = None
    budget: float | None = None
    executor: object = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: ProgressCallback | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            precision=validation.validate_float("precision", self.precision, minimum=0.001, maximum=10),
            confidence=validation.validate_probability("confidence", self.confidence),
            seed=validation.validate_integer("seed", self.seed, minimum=0),
        )
        if self.max_draws is not None:
            vars(self)["max_draws"] = validation.validate_integer("max_draws", self.max_draws, maximum=MAX_DRAWS_LIMIT)

    @property
    def streams(self) -> Streams:
        return Streams(self.seed)

    def resolve_max_draws(self, experiment: Experiment) -> int:
        return self.max_draws or compute_default_max_draws(experiment.build_untuned_sampler())

    def resolve_budget(self, experiment: Experiment) -> float | None:
        """Return `budget`, or a default if `experiment` has a Python sampler (unknown cost) and no `max_draws`."""
        if self.budget is None and self.max_draws is None and experiment.build_untuned_sampler().is_python_callback:
            return DEFAULT_BUDGET_SECONDS
        return self.budget

    def compute_alpha(self, target: Target) -> float:
        """Return the error probability for the failure counts, net of that of any reference run for `target`."""
        return (1 - self.confidence) * (1 if target.assumption is None else 1 - REFERENCE_ALPHA_FRACTION)

    def create_executor(self, experiment: Experiment) -> ChunkExecutor:
        budget = self.resolve_budget(experiment)
        executor = ChunkExecutor(self.threads, budget, self.progress, self.executor, self.checkpoint)
        if self.checkpoint is not None:
            OutputDirectory(Path(self.checkpoint)).check_writable()
        return executor


def collect_settings(experiment: Experiment, spec: AccuracySpec, options: RunOptions) -> dict[str, Any]:
    """Return every setting of `experiment`, `spec` and `options` that determines the result, except the seed."""
    arguments = {"eps": spec.eps, "rel_eps": spec.rel_eps, "delta": spec.delta, "precision": options.precision}
    arguments |= {"confidence": options.confidence, "max_draws": options.max_draws, "cosine": spec.cosine}
    given = {name: value for name, value in arguments.items() if value is not None}
    max_draws = options.resolve_max_draws(experiment)
    return {**experiment.problem.settings, **experiment.settings, **given, "max_draws": max_draws}
