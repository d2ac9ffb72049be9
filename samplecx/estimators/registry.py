"""The registry of estimator names and setting names, which `load`, claims and the command line accept."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from samplecx import validation
from samplecx.estimators.base import Estimator
from samplecx.estimators.derivatives import Hessian, Value
from samplecx.estimators.finite_difference import FD
from samplecx.estimators.model_based import MB
from samplecx.estimators.policy_gradient import PG

_REINFORCE = PG(baseline="none", whole_return=True)
_STANDARD = MB(), PG(), FD(), PG(baseline="none"), _REINFORCE, Value(), Hessian(), Hessian(unbiased=False)
# `register_estimator` extends both collections in place.
NAMED_ESTIMATORS: dict[str, Estimator] = {estimator.name: estimator for estimator in _STANDARD}
ESTIMATOR_SETTINGS = list(dict.fromkeys(name for estimator in _STANDARD for name in vars(estimator)))


def register_estimator[E: Estimator](estimator_type: type[E]) -> type[E]:
    """Register the name and settings of `estimator_type`. Use this decorator above `@dataclass`."""
    estimator = estimator_type()
    NAMED_ESTIMATORS[estimator.name] = estimator
    ESTIMATOR_SETTINGS.extend(name for name in vars(estimator) if name not in ESTIMATOR_SETTINGS)
    return estimator_type


def resolve_estimator(estimator: str | Estimator, defaults: Mapping[str, Any]) -> Estimator:
    """Return `estimator` with `defaults` applied to each setting that is not implied by its name, or that is None."""
    if isinstance(estimator, Estimator):
        unset_names = [name for name, value in vars(estimator).items() if value is None]
    else:
        estimator = NAMED_ESTIMATORS[validation.validate_choice("estimator", estimator, NAMED_ESTIMATORS)]
        unset_names = [name for name, value in vars(estimator).items() if value == getattr(type(estimator), name)]
    return replace(estimator, **{name: defaults[name] for name in unset_names if name in defaults})
