"""A cache of measurements, which all the claims of one run share."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from samplecx.api.complexity import sample_complexity
from samplecx.api.results.complexity import Result
from samplecx.claims.problem_factory import ProblemFactory
from samplecx.claims.quantities.constants import ProblemConstants
from samplecx.claims.quantities.context import Measurement, MeasurementContext
from samplecx.claims.quantities.registry import Quantity
from samplecx.claims.quantities.variables import SampleFormula
from samplecx.problems.base import Problem
from samplecx.runtime.executor import ChunkExecutor

type Items = tuple[tuple[str, Any], ...]
_CACHED_PROBLEM_COUNT = 16
_SCREENING_SEED_OFFSET = 2**40


@dataclass(frozen=True)
class Case:
    """The cache key of a measurement. `parameters` has the quantity's parameters, such as n, eps and delta."""

    factory: ProblemFactory
    estimator: str | None
    settings: Items
    parameters: Items = ()
    against: str = "target"

    def create_problem(self) -> tuple[Problem, str | None]:
        settings = {name: list(value) if isinstance(value, tuple) else value for name, value in self.settings}
        return self.factory.create_problem(self.estimator, settings)


@dataclass
class MeasurementCache:
    """The measurements of one run. Each interval and each test has an error probability of at most `alpha`."""

    executor: ChunkExecutor
    alpha: float
    seed: int
    max_draws: int | None = None
    precision: float = 0.15  # a sequential test decides close cases, so the intervals for n* need not be narrow
    results: dict[Case, Result] = field(default_factory=dict)
    is_screening: bool = False

    def __post_init__(self) -> None:
        self.get_constants = lru_cache(_CACHED_PROBLEM_COUNT)(self._create_constants)
        self._get_problem = lru_cache(_CACHED_PROBLEM_COUNT)(Case.create_problem)
        self._measurements: dict[tuple[Case, Quantity, int, tuple[SampleFormula, ...]], Measurement] = {}

    @property
    def search_options(self) -> dict[str, Any]:
        limits = {"max_draws": self.max_draws, "threads": self.executor.thread_count}
        return {"precision": self.precision, "confidence": round(1 - self.alpha, 15), "seed": self.seed, **limits}

    def create_screening_cache(self) -> MeasurementCache:
        """Return a cache with another seed, so that the points selected with it are confirmed on independent draws."""
        return replace(self, alpha=0.5, seed=self.seed + _SCREENING_SEED_OFFSET, results={}, is_screening=True)

    def _create_constants(self, case: Case) -> ProblemConstants:
        problem, estimator = self._get_problem(Case(case.factory, case.estimator, case.settings))
        run = self.executor, self.alpha, self.seed, self.max_draws, self.is_screening
        return ProblemConstants(MeasurementContext(problem, estimator, dict(case.parameters), case.against, *run))

    def get_context(self, case: Case) -> MeasurementContext:
        return self.get_constants(case).context

    def search_sample_size(self, case: Case) -> Result:
        if case not in self.results:
            context = self.get_context(case)
            options = dict(case.parameters) | self.search_options
            result = sample_complexity(context.problem, context.estimator, **options)
            if result.interrupted:
                raise KeyboardInterrupt
            self.results[case] = result
        return self.results[case]

    def measure_quantity(self, case: Case, quantity: Quantity, round_index: int, *of: SampleFormula) -> Measurement:
        """Measure `quantity` for `case` in round `round_index`. `of` is the quantity's formula, if it requires one."""
        assert quantity.measure is not None
        if (key := (case, quantity, round_index, of)) not in self._measurements:
            self._measurements[key] = quantity.measure(self.get_context(case), round_index, *of)
        return self._measurements[key]
