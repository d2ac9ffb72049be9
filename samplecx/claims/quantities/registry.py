"""The registry of the quantities that a claim can bound. To add one, decorate a function with `register_quantity`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from samplecx.claims.quantities.context import Measurement

type MeasureFunction = Callable[..., Measurement]  # takes a context and a round index
AGAINST_VALUES = ("target", "mean", "deterministic")
TARGETS = ("target", "deterministic")  # the values of `against` that do not depend on the estimator's mean


@dataclass(frozen=True, eq=False)
class Quantity:
    """A measurable quantity, with all the properties that parsing, verification, solving and sweeps depend on."""

    label: str
    measure: MeasureFunction | None  # None for n*, which has its own search
    required: tuple[str, ...] = ()  # the names that it reads from `context.parameters`
    optional: tuple[str, ...] = ()
    against_values: tuple[str, ...] = AGAINST_VALUES
    unused_settings: Sequence[str] = ()  # the settings that cannot affect it
    takes_formula: bool = False  # it requires `of`, which `measure` receives as a third argument
    takes_batch_size: bool = False  # with `n`, it applies to the mean of n draws
    is_upper_only: bool = False  # a lower bound on it cannot be decided
    is_probability: bool = False  # of an error of eps at n, so a bound on it is solved by comparison with delta
    is_error_quantile: bool = False  # at n, so a bound on it is an eps
    is_supremum: bool = False  # round 0 gives only a lower bound, and an open interval means "not refuted"

    @property
    def is_sample_size(self) -> bool:
        return self.measure is None


QUANTITIES = {"n": Quantity("n*", None, required=("eps", "delta"), against_values=("target",))}
PARAMETER_DEFAULTS = {"delta": 0.05, "radius": 1.0}


def register_quantity[F: MeasureFunction](name: str, label: str, **properties: Any) -> Callable[[F], F]:
    """Return a decorator that registers a measurement function as the `Quantity` `name`, with `properties`."""

    def register_function(measure: F) -> F:
        QUANTITIES[name] = Quantity(label, measure, **properties)
        return measure

    return register_function
