"""Detection of an unstable closed loop, which amplifies perturbations of its state."""

import math

import numpy as np

from samplecx.problems.control import linear_quadratic
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.control.system import System
from samplecx.problems.control.trajectories import Simulate, create_variant

# A loop is reported if it amplifies a perturbation by this factor within the horizon. A nonlinear loop has the higher
# threshold because it can do so temporarily.
_MIN_LINEAR_AMPLIFICATION, _MIN_AMPLIFICATION = 1.01, 1.5
_PERTURBATION = 1e-7  # relative to the initial state
_MAX_LINEAR_RESPONSE = 1e4  # beyond this amplification, the perturbation may no longer be small
_MAX_STEPS = 2000


def describe_linear_instability(system: System) -> str | None:
    """Return a warning message if the closed loop of a linear-quadratic `system` is unstable."""
    log_rate = linear_quadratic.compute_log_growth_rate(system)
    is_unstable = log_rate * (system.problem.horizon - 1) >= math.log(_MIN_LINEAR_AMPLIFICATION)
    return _format_note(log_rate) if is_unstable else None


@np.errstate(all="ignore")
def describe_instability(problem: ControlProblem, simulate: Simulate, max_directions: int) -> str | None:
    """Return a warning message if most rollouts of `problem` amplify a perturbation of the initial state.

    The amplification is the spectral radius of ∂s[t]/∂s[0], by finite differences. Unlike a norm, it does not depend
    on the units of the coordinates. With more than `max_directions` coordinates, the Jacobian is projected on a random
    subspace of that dimension.
    """
    size, rng = problem.s0.size, np.random.default_rng(0)
    horizon = problem.horizon if problem.policy.is_open_loop else min(problem.horizon, _MAX_STEPS)
    basis = np.eye(size) if size <= max_directions else np.linalg.qr(rng.standard_normal((size, max_directions)))[0]
    step = _PERTURBATION * max(1.0, float(np.abs(problem.s0).max()))
    start = problem.s0 + 2 * step * rng.uniform(1, 2, size)  # s0 itself may be on a discontinuity

    def simulate_from_state(s0: np.ndarray) -> np.ndarray:
        return simulate(create_variant(problem, s0=s0, horizon=horizon)).states @ basis

    unperturbed = simulate_from_state(start)
    jacobians = np.stack([simulate_from_state(start + step * axis) - unperturbed for axis in basis.T], axis=-1) / step
    is_linear = np.logical_and.accumulate(np.abs(jacobians).max(axis=(2, 3)) < _MAX_LINEAR_RESPONSE, axis=1)
    step_counts = np.maximum(is_linear.sum(axis=1) - 1, 0)
    final = np.nan_to_num(jacobians[np.arange(len(jacobians)), step_counts], posinf=0.0, neginf=0.0)
    amplifications = np.abs(np.linalg.eigvals(final)).max(axis=1)
    if not np.median(amplifications) >= _MIN_AMPLIFICATION:
        return None
    return _format_note(float(np.median(np.log(amplifications) / np.maximum(step_counts, 1))))


def _format_note(log_rate: float) -> str:
    digits = max(3, 2 - math.floor(math.log10(log_rate)))
    return (
        "the closed loop is unstable at this theta: a perturbation of the state grows by a factor of about "
        f"{math.exp(min(log_rate, 700)):.{digits}g} per step, so the result depends strongly on the horizon"
    )
