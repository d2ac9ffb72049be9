"""The kernels of traced systems, compared with NumPy references on the same noise."""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import reference

import samplecx as sx
from samplecx.estimators.base import Estimator
from samplecx.estimators.registry import ESTIMATOR_SETTINGS, NAMED_ESTIMATORS, register_estimator
from samplecx.problems import policies
from samplecx.problems.builtin import bastani, mechanical, registry
from samplecx.problems.control import linear_quadratic
from samplecx.problems.control.samplers import build_sampler
from samplecx.problems.control.system import System

jax.config.update("jax_enable_x64", True)
RNG = np.random.default_rng(0)


def create_layers(*widths):
    return [(RNG.normal(size=(b, a)) / a**0.5, RNG.normal(size=b) / 3) for a, b in itertools.pairwise(widths)]


def compute_pid_action(gains, s, memory):
    integral, last = memory
    return gains[0] * s[0] + gains[1] * integral + gains[2] * (s[0] - last), np.array([integral + s[0], s[0]])


def create_pendulum(policy, horizon=6, **options):
    def step_state(s, a, t, mass=1.0, dt=0.2):
        return np.array([s[0] + dt * s[1], s[1] + dt * (np.sin(s[0] + 0.1 * t) + a[0] / mass)])

    options = {"noise": 0.1} | options
    return sx.ControlProblem(
        step_state, lambda s, a: -(s @ s) - np.cos(a[0]), policy, s0=[0.5, 0], horizon=horizon, **options
    )


LINEAR = sx.LinearPolicy([[-1.0, -0.5]])
PROBLEMS = {
    "affine": create_pendulum(sx.AffinePolicy([[-1.0, -0.5]], [0.2])),
    "open loop": create_pendulum(sx.OpenLoopPolicy(np.linspace(-1, 1, 15)), horizon=15),
    "pid": create_pendulum(
        sx.Policy(compute_pid_action, [-1.0, -0.1, -0.3], memory=[0.0, 0.5]), observation_noise=0.05
    ),
    "tanh network": create_pendulum(sx.MLPPolicy(create_layers(2, 15, 1), "tanh")),
    "deep network": create_pendulum(sx.MLPPolicy(create_layers(2, 13, 15, 5, 1)), horizon=19),
    "one step": create_pendulum(LINEAR, horizon=1, start_noise=0.3),
    "all noise sources": create_pendulum(
        LINEAR,
        noise=lambda t: [[0.02, 0.01], [0.01, 0.01 * (1 + t)]],
        start_noise=[0.1, 0.2],
        observation_noise=0.05,
        gamma=0.9,
        randomize={"mass": (0.5, 2), "dt": (0.1, 0.3)},
    ),
    "noise on some steps": create_pendulum(LINEAR, noise=np.outer([1, 0, 2, 0, 0, 0], [0.1, 0.2])),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in registry.BUILTIN_PROBLEMS if "mb" in sx.load(name).gradient_estimators]
)
def test_mb_matches_jax_gradient_on_builtin_problem(name, monkeypatch):
    problem = sx.load(name, **({"T": 12} if name == "quadrotor" else {}))
    problem = problem.at(problem.theta + 0.01 * np.cos(np.arange(problem.theta.size)))
    actual, calls = sx.draw(problem, "mb", 2), problem.build_calls()
    noises = [reference.split_noise(problem, iter(z)) for z in reference.draw_normals(2, 1000)]
    monkeypatch.setattr(mechanical, "np", jnp)
    monkeypatch.setattr(bastani, "np", jnp)
    if name == "pendulum":
        problem.policy.fn = lambda w, s: w[300:400] @ jax.nn.relu(w[:200].reshape(100, 2) @ s + w[200:300]) + w[400]

    def compute_return(theta, noise):
        return sum(reference.simulate_rollout(problem, theta, noise, calls, jnp)[1])

    for row, noise in zip(actual, noises, strict=True):
        expected = jax.grad(compute_return)(jnp.array(problem.theta), noise)
        assert np.linalg.norm(row - expected) <= 1e-10 * np.linalg.norm(expected) > 0


@pytest.mark.parametrize("name", PROBLEMS)
def test_mb_draws_match_numpy_reference(name):
    np.testing.assert_allclose(
        sx.draw(PROBLEMS[name], "mb", 2), reference.compute_mb_draws(PROBLEMS[name], 2), 1e-6, 1e-7
    )


def test_mlp_parameters_are_ordered_by_layer_then_row():
    (w1, b1), (w2, b2) = pairs = create_layers(2, 4, 3)
    policy, s = policies.MLPPolicy(pairs), np.array([0.3, -1.0])
    assert (policy.theta == np.concatenate([w1.ravel(), b1, w2.ravel(), b2])).all()
    assert policy.fn(policy.theta, s) == pytest.approx(w2 @ np.maximum(w1 @ s + b1, 0) + b2)


def compute_pg_draw(problem, z, action_noise, value=None, whole_return=False):
    noise = reference.split_noise(problem, iter(z), action_noise)
    states, rewards = reference.simulate_rollout(problem, problem.theta, noise, problem.build_calls())

    def compute_surrogate(theta):
        total, memory = 0.0, problem.policy.memory
        for t, s in enumerate(states):
            mean, memory = reference.compute_action(problem, theta, t, s + noise["observation"][t], memory)
            x = 0 if value is None else s - value.centre[t]
            baseline = 0 if value is None else value.constant[t] + x @ (value.linear[t] + value.square[t] @ x)
            total += (sum(rewards[0 if whole_return else t :]) - baseline) * mean @ noise["action"][t] / action_noise**2
        return total

    return reference.differentiate_numerically(compute_surrogate, problem.theta, 1e-5)


@pytest.mark.parametrize("name", ["open loop", "pid", "deep network", "all noise sources"])
@pytest.mark.parametrize("whole_return", [False, True])
def test_pg_draws_match_numpy_reference(name, whole_return):
    problem = PROBLEMS[name]
    expected = [compute_pg_draw(problem, z, 0.3, None, whole_return) for z in reference.draw_normals(2, 200)]
    np.testing.assert_allclose(sx.draw(problem, sx.PG(0.3, "none", whole_return), 2), expected, 1e-6, 1e-6)


def test_pg_subtracts_exact_value_function():
    problem = sx.load("lqr", horizon=5)
    value = linear_quadratic.compute_exact_solution(System.from_problem(problem).with_action_noise(0.3))[1]
    expected = [compute_pg_draw(problem, z, 0.3, value) for z in reference.draw_normals(2, 200)]
    np.testing.assert_allclose(sx.draw(problem, sx.PG(0.3), 2), expected, 1e-7, 1e-7)


def test_bastani_pg_draw_equals_gain_times_squared_normal():
    actual = sx.draw(sx.load("bastani-pg", beta=1.2, T=6, sigma=0.3), "pg", 50)
    np.testing.assert_allclose(actual, 1.2**4 * reference.draw_normals(50, 1) ** 2, atol=1e-13)


def compute_fd_draw(problem, z, fd):
    theta, size, calls, z, shared = problem.theta, problem.theta.size, problem.build_calls(), iter(z), []
    random = np.array([next(z) for _ in theta]) if fd.directions != "coordinate" or fd.scheme == "one-point" else None

    def compute_return(at):
        if not (fd.common_noise and shared):
            shared[:] = [reference.split_noise(problem, z)]
        return sum(reference.simulate_rollout(problem, at, shared[0], calls)[1])

    if fd.directions == "coordinate":
        directions = np.eye(size) if random is None else np.diag(np.sign(random))
    else:
        directions = [random / np.linalg.norm(random) if fd.directions == "sphere" else random]
    unperturbed, estimate = compute_return(theta) if fd.scheme == "forward" else 0, np.zeros(size)
    for u in directions:
        perturbed = compute_return(theta + fd.step * u)
        estimate += (
            u
            * (
                (perturbed - compute_return(theta - fd.step * u)) / 2
                if fd.scheme == "central"
                else perturbed - unperturbed
            )
            / fd.step
        )
    return estimate * (size if fd.directions == "sphere" else 1)


FD_VARIANTS = list(
    itertools.product([False, True], ["coordinate", "sphere", "gaussian"], ["central", "forward", "one-point"])
)


@pytest.mark.parametrize("variant", FD_VARIANTS)
def test_fd_draws_match_numpy_reference(variant):
    fd = sx.FD(0.05, *variant)
    for problem in (PROBLEMS["all noise sources"], PROBLEMS["tanh network"]):
        expected = [compute_fd_draw(problem, z, fd) for z in reference.draw_normals(2, 2000)]
        np.testing.assert_allclose(sx.draw(problem, fd, 2), expected, 1e-9, 1e-9)


A, B, K = np.array([[0.9, 0.2], [-0.1, 0.8]]), np.array([[0.0], [0.5]]), np.array([[0.3, 0.4]])
REGULATOR = sx.lqr(A, B, [[1, 0.2], [0.2, 2]], [[0.5]], K=K, s0=[1, -1], horizon=4, noise=0.3)


def test_fitted_baseline_variance_is_close_to_exact_baseline_variance():
    none, fitted, exact = (
        sx.draw(REGULATOR, sx.PG(0.5, b), 400_000).var(axis=0).sum() for b in ("none", "fitted", "exact")
    )
    assert fitted < 1.05 * exact < none / 3


@pytest.mark.parametrize("policy", [sx.AffinePolicy([[-0.3, -0.4]], [0.2]), sx.OpenLoopPolicy([0.1, -0.2, 0.3, 0.5])])
def test_user_defined_linear_quadratic_system_has_exact_gradient(policy):
    problem = sx.ControlProblem(
        lambda s, a, t: A @ s * (1 + 0.1 * t) + B @ a + 0.3,
        lambda s, a, t: -np.sum((s - t) ** 2) - a[0] ** 2 + s[0] * a[0] + (s[1] if t == 3 else 0),
        policy,
        s0=[1, -1],
        horizon=4,
        noise=sx.Noise(cov=[[0.2, 0.1], [0.1, 0.3]], law="uniform"),
        start_noise=0.4,
        observation_noise=[0.5, 0.3],
        gamma=0.8,
    )
    assert sx.true_gradient(problem).error == 0
    assert reference.is_within_sampling_error(sx.draw(problem, "mb", 2_000_000), sx.true_gradient(problem).value)
    noisy = sx.true_gradient(problem, action_noise=0.7).value
    assert reference.is_within_sampling_error(sx.draw(problem, sx.PG(0.7), 2_000_000), noisy)


@pytest.mark.parametrize(
    ("noise", "distribution"),
    [
        (sx.Noise(2.0), stats.norm(0, 2)),
        (sx.Noise(2.0, law="uniform"), stats.uniform(-(12**0.5), 2 * 12**0.5)),
        (sx.Noise(2.0, law="student-t", df=5), stats.t(5, scale=2 * 0.6**0.5)),
        (sx.Noise(2.0, law="student-t", df=1.5), stats.t(1.5, scale=2)),
    ],
)
def test_noise_samples_match_the_specified_distribution(noise, distribution):
    assert (
        stats.kstest(sx.draw(reference.create_noise_problem(noise), "mb", 300_000)[:, 0], distribution.cdf).pvalue
        > 1e-3
    )


def test_rademacher_noise_has_two_values_and_zero_mean():
    signs = sx.draw(reference.create_noise_problem(sx.Noise(2.0, law="rademacher")), "mb", 100_000)
    assert set(signs.ravel()) == {-2, 2}
    assert reference.is_within_sampling_error(signs, 0)


@pytest.mark.parametrize("covariance", [[[2, -1], [-1, 3]], [[1, 1], [1, 1]]])
def test_noise_samples_match_the_specified_covariance(covariance):
    actual = np.cov(sx.draw(reference.create_noise_problem(covariance, 2), "mb", 500_000).T)
    np.testing.assert_allclose(actual, covariance, atol=0.025)


@pytest.mark.parametrize(
    ("gain", "expected", "tolerance"), [((0, 0), -125.73, 0.005), ((-12.966, -3.282), -0.02575, 5e-6)]
)
def test_noise_free_pendulum_return_matches_reference_value(gain, expected, tolerance):
    pendulum = sx.load("pendulum")
    problem = sx.ControlProblem(
        pendulum.step, pendulum.reward, sx.LinearPolicy(gain), s0=pendulum.s0, horizon=50, noise=0
    )
    step = 1e-10  # a one-point draw is ± the return over the step
    assert -abs(sx.draw(problem, sx.FD(step, scheme="one-point"), 1)[0, 0]) * step == pytest.approx(
        expected, abs=tolerance
    )


def test_new_estimator_requires_only_registered_sampler():
    class Halved(Estimator):
        pass

    @build_sampler.register
    def build_halved_sampler(estimator: Halved, system):
        return build_sampler(sx.MB(), system).with_arguments(discounts=system.arguments["discounts"] / 2)

    result = sx.sample_complexity(sx.load("linear"), Halved(), rel_eps=0.3)
    assert (result.estimator, result.label) == ("halved", "unreachable")
    assert result.bias == pytest.approx(result.gradient_norm / 2, rel=0.02)


@pytest.fixture
def smoothed_estimator_type():
    """Register an estimator with a tuned setting, and restore the registry afterwards."""

    @register_estimator
    @dataclass(frozen=True)
    class Smoothed(Estimator):
        tuned_parameter = "bandwidth"
        bandwidth: float | None = None

    @build_sampler.register
    def build_smoothed_sampler(estimator: Smoothed, system):
        return build_sampler(sx.MB(), system.with_action_noise(estimator.bandwidth))

    yield Smoothed
    del NAMED_ESTIMATORS["smoothed"]
    ESTIMATOR_SETTINGS.remove("bandwidth")


def test_registered_estimator_is_tuned(smoothed_estimator_type):
    result = sx.sample_complexity(sx.load("linear"), "smoothed", rel_eps=0.1, precision=0.3)
    assert (result.estimator, result.label) == ("smoothed", "certified")
    assert 0 < result.settings["bandwidth"] < 0.1


def test_registered_estimator_setting_is_accepted_by_load(smoothed_estimator_type):
    problem = sx.load("linear", bandwidth=0.2)
    assert problem.resolve_estimator("smoothed") == smoothed_estimator_type(0.2)


def test_with_metadata_and_at_methods_do_not_mutate_the_original_problem():
    problem = sx.load("bastani-mb")
    changed = problem.with_metadata(name="other").at([0.1])
    assert (changed.name, changed.theta.tolist(), changed.exact_distributions) == ("other", [0.1], None)
    assert (problem.name, problem.theta.tolist()) == ("bastani-mb", [0.0])
    assert problem.exact_distributions is not None


def test_setting_theta_on_a_from_samples_problem_raises_value_error():
    problem = sx.from_samples(np.random.default_rng(0).normal(size=(50, 2)))
    assert problem.parameter_count == 0
    with pytest.raises(ValueError, match="has no parameters"):
        problem.at([1.0])
