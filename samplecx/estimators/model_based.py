"""The model-based estimator."""

from dataclasses import dataclass

from samplecx.estimators.base import Estimator


@dataclass(frozen=True)
class MB(Estimator):
    """The model-based estimator: the pathwise gradient of one rollout's return through the dynamics, at fixed noise."""

    is_pathwise = True
    is_unbiased = True
