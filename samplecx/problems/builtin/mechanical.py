"""Three nonlinear mechanical systems, which use only the public interface."""

import numpy as np

from samplecx import validation
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.policies import LinearPolicy, MLPPolicy

GRAVITY = 9.81


def build_pendulum(sigma: float = 0.01, horizon: int = 50, hidden: int = 100, network_seed: int = 0) -> ControlProblem:
    """Bastani's pendulum (Section 6) is controlled by a randomly initialised ReLU network."""

    def compute_next_state(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        angle, speed = s
        speed = speed + 0.05 * (15 * np.sin(angle) + 3 * np.clip(a[0], -2, 2))
        return np.array([angle + 0.05 * speed, np.clip(speed, -8, 8)])

    def compute_reward(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        angle_error = (s[0] + np.pi) % (2 * np.pi) - np.pi
        return -(angle_error**2 + 0.1 * s[1] ** 2 + 0.01 * np.clip(a[0], -2, 2) ** 2)

    hidden = validation.validate_integer("hidden", hidden, maximum=100_000)
    rng = np.random.default_rng(validation.validate_integer("network_seed", network_seed, minimum=0))
    layers = [
        (rng.uniform(-1, 1, (rows, columns)) / np.sqrt(columns), rng.uniform(-1, 1, rows) / np.sqrt(columns))
        for rows, columns in ((hidden, 2), (1, hidden))
    ]
    return ControlProblem(
        compute_next_state, compute_reward, MLPPolicy(layers), s0=[0.05, 0.0], horizon=horizon, noise=sigma
    )


def build_cartpole(sigma: float = 0.01, horizon: int = 50) -> ControlProblem:
    """A linear controller balances a pole on a cart. The state is (x, x', angle, angle')."""
    cart_mass, pole_mass = 1.0, 0.1
    half_length, dt = 0.5, 0.02
    mass = cart_mass + pole_mass

    def compute_next_state(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        _, velocity, angle, angle_rate = s
        sin, cos = np.sin(angle), np.cos(angle)
        base_accel = (a[0] + pole_mass * half_length * angle_rate**2 * sin) / mass
        angle_accel = (GRAVITY * sin - cos * base_accel) / (half_length * (4 / 3 - pole_mass / mass * cos**2))
        acceleration = base_accel - pole_mass * half_length / mass * angle_accel * cos
        return s + dt * np.array([velocity, acceleration, angle_rate, angle_accel])

    def compute_reward(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        return -(s[0] ** 2 + 0.1 * s[1] ** 2 + 10 * s[2] ** 2 + 0.1 * s[3] ** 2 + 0.001 * a[0] ** 2)

    policy = LinearPolicy([[1.0, 2.0, 30.0, 6.0]])
    return ControlProblem(
        compute_next_state, compute_reward, policy, s0=[0.0, 0.0, 0.1, 0.0], horizon=horizon, noise=sigma
    )


def build_quadrotor(sigma: float = 0.01, horizon: int = 50) -> ControlProblem:
    """A linear controller returns a 12-state quadrotor to hover. The dynamics use Runge-Kutta steps.

    The state is position, velocity, (roll, pitch, yaw) and body rates; the action is the thrust beyond
    hover and three torques.
    """
    mass, inertia, dt = 0.5, np.array([0.005, 0.005, 0.009]), 0.02

    def compute_derivative(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        velocity, angles, rates = s[3:6], s[6:9], s[9:]
        (sr, sp, sy), (cr, cp, cy) = np.sin(angles), np.cos(angles)
        thrust_axis = np.array([cy * sp * cr + sy * sr, sy * sp * cr - cy * sr, cp * cr])
        acceleration = (GRAVITY + a[0] / mass) * thrust_axis - np.array([0.0, 0.0, GRAVITY])
        yaw_rate = (sr * rates[1] + cr * rates[2]) / cp
        euler_rates = np.array([rates[0] + sp * yaw_rate, cr * rates[1] - sr * rates[2], yaw_rate])
        torque = a[1:] - np.cross(rates, inertia * rates)
        return np.concatenate([velocity, acceleration, euler_rates, torque / inertia])

    def compute_next_state(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        k1 = compute_derivative(s, a)
        k2 = compute_derivative(s + dt / 2 * k1, a)
        k3 = compute_derivative(s + dt / 2 * k2, a)
        k4 = compute_derivative(s + dt * k3, a)
        return s + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    def compute_reward(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        return -(s[:3] @ s[:3] + 0.1 * s[3:] @ s[3:] + 0.1 * a @ a)

    gain = np.zeros((4, 12))
    gain[0, [2, 5]] = -2.0, -1.5
    gain[1, [1, 4, 6, 9]] = 0.05, 0.05, -0.3, -0.06
    gain[2, [0, 3, 7, 10]] = -0.05, -0.05, -0.3, -0.06
    gain[3, [8, 11]] = -0.1, -0.05
    s0 = np.concatenate([[0.5, -0.3, 0.2], np.zeros(3), [0.1, -0.1, 0.2], np.zeros(3)])
    return ControlProblem(compute_next_state, compute_reward, LinearPolicy(gain), s0=s0, horizon=horizon, noise=sigma)
