"""Additive noise: its distribution, and its standard deviations or covariance at each time step."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike

from samplecx.errors import InputError
from samplecx.validation import validate_array, validate_choice, validate_float

type Scale = ArrayLike | Callable[[int], ArrayLike]
type NoiseLike = Noise | Scale

_NORMALS_PER_VALUE = {"gaussian": 1, "rademacher": 1, "uniform": 2, "student-t": 2}


@dataclass(frozen=True)
class Noise:
    """A specification of zero-mean noise that is independent across time steps.

    Pass `std` (a scalar, a vector, or one row per time step) or `cov` (a matrix, or one per time step); either may
    also be a function of t. Independent unit-variance samples of the distribution `law` are multiplied by `std` or
    by the symmetric square root of `cov`. Student-t with `df` ≤ 2 has no finite variance, so in that case the
    standard t variable is multiplied.
    """

    std: Scale | None = None
    _: KW_ONLY
    cov: Scale | None = None
    law: str = "gaussian"
    df: float | None = None


@dataclass(frozen=True)
class NoiseSource:
    """A validated noise source. `scales` has standard deviations or a covariance square root, once or per step."""

    scales: np.ndarray
    distribution: str = "gaussian"
    df: float = math.inf

    @property
    def dimension(self) -> int:
        return self.scales.shape[1]

    @property
    def normals_shape(self) -> tuple[int, int]:
        """Return the shape of the standard normals that `transform_normals` consumes in one time step."""
        return _NORMALS_PER_VALUE[self.distribution], self.dimension

    def get_scale(self, t: int) -> np.ndarray:
        return self.scales[t % len(self.scales)]

    def count_active_steps(self, steps: int) -> int:
        """Return the time step, at most `steps`, from which the noise is zero and consumes no random numbers."""
        nonzero = np.count_nonzero(self.scales.reshape(len(self.scales), -1), axis=1) > 0
        if len(nonzero) == 1:
            return steps if nonzero[0] else 0
        return int(nonzero[:steps].nonzero()[0].max(initial=-1)) + 1

    def compute_covariance(self, t: int) -> np.ndarray:
        scale = self.get_scale(t)
        return np.diag(scale**2) if scale.ndim == 1 else scale @ scale.T

    def transform_normals(self, z: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Return the noise, an exact transform of the standard normals `z[k, coordinate]`, multiplied by `scale`."""
        if self.distribution == "gaussian":
            unit = z[0]
        elif self.distribution == "rademacher":
            unit = np.where(z[0] < 0, -1.0, 1.0)
        else:
            radius2 = z[0] ** 2 + z[1] ** 2  # exp(-radius2 / 2) is uniform, and independent of the angle
            if self.distribution == "uniform":
                unit = math.sqrt(12) * (np.exp(-0.5 * radius2) - 0.5)
            else:  # Bailey's polar method
                multiplier = self.df - 2 if self.df > 2 else self.df
                unit = z[0] * np.sqrt(multiplier * np.expm1(radius2 / self.df) / radius2)
        return scale * unit if scale.ndim == 1 else scale @ unit


def validate_noise(name: str, value: NoiseLike, size: int, steps: int) -> NoiseSource:
    """Return the noise source that `value` describes, for `size` coordinates and `steps` time steps."""
    noise = value if isinstance(value, Noise) else _convert_to_noise(name, value, size, steps)
    if (noise.std is None) == (noise.cov is None):
        given = "neither" if noise.std is None else "both"
        raise InputError(f"{name} requires exactly one of std and cov, got {given}")
    law = validate_choice(f"{name} law", noise.law, _NORMALS_PER_VALUE)
    if (law == "student-t") != (noise.df is not None):
        raise InputError(f"{name}: df must be given if and only if law='student-t', got law={law!r} and df={noise.df}")
    df = math.inf if noise.df is None else validate_float(f"{name} df", noise.df, above=0)
    if noise.cov is not None:
        covariances = _build_per_step_table(name, noise.cov, (size, size), steps)
        return NoiseSource(_compute_square_roots(name, covariances), law, df)
    assert noise.std is not None
    stds = _build_per_step_table(name, noise.std, (size,), steps)
    if (stds < 0).any():
        raise InputError(f"{name} is a standard deviation and must be non-negative, got {stds.min():g}")
    return NoiseSource(stds, law, df)


def _convert_to_noise(name: str, value: Scale, size: int, steps: int) -> Noise:
    if callable(value):
        return Noise(cov=value) if np.ndim(value(0)) == 2 else Noise(value)
    shape = validate_array(name, value).shape
    if shape == (size, size) and steps == size:
        raise InputError(
            f"{name} of shape {shape} is ambiguous: it may be a covariance or deviations per time step; "
            "pass Noise(cov=...) or Noise(std=...)"
        )
    return Noise(cov=value) if shape == (size, size) or len(shape) == 3 else Noise(value)


def _build_per_step_table(name: str, value: Scale, shape: tuple[int, ...], steps: int) -> np.ndarray:
    if callable(value):
        return np.concatenate([_build_per_step_table(f"{name} at t = {t}", value(t), shape, 1) for t in range(steps)])
    values = validate_array(name, value)
    if values.shape == shape or (values.ndim == 0 and (len(shape) == 1 or shape == (1, 1))):
        return np.broadcast_to(values, (1, *shape)).copy()
    if len(shape) == 1 and values.shape in ((steps,), (steps, 1)) and (values.ndim == 2 or shape == (1,)):
        return np.broadcast_to(values.reshape(steps, 1), (steps, *shape)).copy()
    if values.shape != (steps, *shape):
        raise InputError(f"{name} has shape {values.shape}; expected {shape}, or {(steps, *shape)} if time-varying")
    return values


def _compute_square_roots(name: str, covariances: np.ndarray) -> np.ndarray:
    eigenvalues, vectors = np.linalg.eigh(covariances)
    tolerance = 1e-10 * np.abs(covariances).max()
    if (asymmetry := np.abs(covariances - covariances.mT).max()) > tolerance or eigenvalues.min() < -tolerance:
        raise InputError(
            f"{name} must be a symmetric positive semidefinite covariance matrix, "
            f"got asymmetry {asymmetry:g} and minimum eigenvalue {eigenvalues.min():g}"
        )
    return (vectors * np.sqrt(eigenvalues.clip(0))[:, None, :]) @ vectors.mT
