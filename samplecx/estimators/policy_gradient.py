"""The policy-gradient estimator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.validation import validate_bool, validate_choice, validate_float


@dataclass(frozen=True)
class PG(Estimator):
    """The policy-gradient estimator Σ_t (reward-to-go[t] − baseline(s[t])) · score[t], with Gaussian action noise.

    If `action_noise`, a standard deviation, is set, the target is the stochastic policy's gradient. If it is None,
    it is tuned and the target is the deterministic policy's gradient. `baseline` is "none", "fitted" or "exact";
    the default is "exact" where available, else "fitted". `whole_return` weights every score by the
    total return, as REINFORCE does, and requires `baseline="none"`.
    """

    tuned_parameter = "action_noise"
    perturbs_actions = True
    is_unbiased = True
    action_noise: float | None = None
    baseline: str | None = None
    whole_return: bool = False

    def __post_init__(self) -> None:
        if self.action_noise is not None:
            self._store_validated_fields(action_noise=validate_float("action_noise", self.action_noise, above=0))
        self._store_validated_fields(whole_return=validate_bool("whole_return", self.whole_return))
        if self.baseline is not None:
            self._store_validated_fields(
                baseline=validate_choice("baseline", self.baseline, ("none", "fitted", "exact"))
            )
        if self.whole_return and self.baseline != "none":
            raise InputError(f"whole_return=True requires baseline='none', got baseline={self.baseline!r}")

    @property
    def name(self) -> str:
        return "reinforce" if self.whole_return else "gpomdp" if self.baseline == "none" else "pg"

    def resolve_baseline(self, supported: Sequence[str], reason: str) -> Self:
        """Return a copy whose `baseline` defaults to `supported[0]`. Raise InputError with `reason` if unsupported."""
        if self.baseline not in (None, *supported):
            choices = " or ".join(map(repr, supported))
            raise InputError(f"baseline={self.baseline!r} is not supported: {reason}; use baseline={choices}")
        return replace(self, baseline=self.baseline or supported[0])
