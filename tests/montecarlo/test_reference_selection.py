"""Reference runs and tuning on chaotic and discontinuous systems, compared with quadrature."""

import numpy as np
import pytest
from scipy import stats

import samplecx as sx

HORIZON, NOISE, START = 25, 0.05, 0.3
GRID = np.linspace(-1.5, 2.5, 801)


def map_logistic(s):
    x = np.clip(s, 0, 1)
    return 3.8 * x * (1 - x)


def map_doubling(s):
    return 1.8 * abs(s) % 1


def create_problem(mapping, parameter_count=1):
    policy = sx.Policy(lambda theta, s: np.sum(theta, keepdims=True), np.zeros(parameter_count))
    return sx.ControlProblem(
        lambda s, a: mapping(s) + a, lambda s, a: s[0], policy, s0=[START], horizon=HORIZON, noise=NOISE
    )


def compute_gradient(mapping, action_noise=0.0):
    """Propagate the state's density on a grid, and differentiate J by central differences."""

    def compute_objective(theta):
        scale, weight = np.hypot(NOISE, action_noise), GRID[1] - GRID[0]
        # Each cell is subdivided, so that a discontinuity of the map is integrated accurately.
        points = GRID[:, None] + weight * np.linspace(-0.4, 0.4, 5)
        transition = stats.norm.pdf(GRID, mapping(points)[..., None] + theta, scale).mean(axis=1) * weight
        density, total = stats.norm.pdf(GRID, mapping(START) + theta, scale) * weight, 0.0
        for _ in range(HORIZON - 1):
            density, total = density @ transition, total + density @ GRID
        return total

    return (compute_objective(1e-5) - compute_objective(-1e-5)) / 2e-5


@pytest.mark.parametrize("mapping", [map_logistic, map_doubling])
@pytest.mark.parametrize(("action_noise", "method"), [(None, "FD"), (0.1, "PG")])
@pytest.mark.slow
def test_reference_gradient_of_a_chaotic_system_matches_quadrature(mapping, action_noise, method):
    target = sx.true_gradient(create_problem(mapping), action_noise=action_noise, rel_error=0.05)
    expected = compute_gradient(mapping, action_noise or 0.0)
    assert abs(target.value[0] - expected) <= target.error < 0.15 * abs(expected)
    assert method in target.method


@pytest.mark.slow
def test_reference_run_on_a_chaotic_system_uses_pg_for_many_parameters():
    target = sx.true_gradient(create_problem(map_doubling, 64), rel_error=0.1)
    expected = np.full(64, compute_gradient(map_doubling))
    assert np.linalg.norm(target.value - expected) <= target.error < 0.3 * np.linalg.norm(expected)
    assert "PG with an action noise" in target.method


def test_mb_is_selected_as_reference_when_its_variance_is_low():
    target = sx.true_gradient(create_problem(lambda s: np.tanh(s) / 2), action_noise=0.1, rel_error=0.01)
    assert target.method.startswith("a reference run of MB")


@pytest.mark.parametrize("estimator", ["pg", "fd"])
@pytest.mark.slow
def test_accuracy_on_a_chaotic_system_matches_direct_simulation(estimator):
    problem, expected = create_problem(map_logistic), compute_gradient(map_logistic)
    result = sx.accuracy(problem, estimator, n=20, precision=0.2)
    assert abs(result.target.value[0] - expected) <= result.target.error

    def simulate_error(scale):
        means = sx.draw(problem, {"pg": sx.PG, "fd": sx.FD}[estimator](scale), 40_000).reshape(-1, 20).mean(axis=1)
        return np.quantile(abs(means - expected), 0.95)

    assert result.eps == pytest.approx(
        simulate_error(result.settings.get("step") or result.settings["action_noise"]), rel=0.25
    )
    assert result.eps < 1.3 * min(map(simulate_error, (0.01, 0.03, 0.1, 0.3)))


def create_bandit(compute_reward, theta, noise):
    """Return a one-step problem whose objective is the mean of `compute_reward(theta + noise)`."""
    policy = sx.Policy(lambda theta, s: theta, theta)
    return sx.ControlProblem(
        lambda s, a: s,
        lambda s, a: compute_reward(a + s),
        policy,
        s0=np.zeros(len(theta)),
        horizon=1,
        noise=0,
        start_noise=noise,
    )


def test_pg_reference_is_not_selected_when_its_rollouts_never_cross_the_discontinuity():
    problem = create_bandit(lambda x: x[0] + 3e5 * np.where(x[0] > 5, 1, 0), [0.0], 0.8)
    target = sx.sample_complexity(problem, sx.PG(0.6), eps=1, max_draws=10**7).target
    assert abs(target.value[0] - (1 + 3e5 * stats.norm.pdf(5))) <= target.error


@pytest.mark.slow
def test_action_noise_tuning_ignores_mb_draws_for_a_saturated_reward():
    """Every MB draw is 0, so a bias measured with MB would exceed eps at every action noise."""
    problem = create_bandit(lambda x: np.tanh(1e9 * x[0]), [0.0], 1.0)
    result = sx.sample_complexity(problem, "pg", rel_eps=0.5, precision=0.3)
    assert result.label == "conditional"
    assert result.n < 2 * sx.sample_complexity(problem, sx.PG(0.5), rel_eps=0.5, precision=0.3).n


def test_tuned_action_noise_is_near_optimal_for_cosine_criterion():
    """A large action noise has a small variance, but its mean is too short for a pilot to measure its direction."""
    problem = create_bandit(lambda x: np.where(x @ x < 1, x[0], 0.0), [0.0, 0.0], 0.3)
    options = {"cosine": 0.9, "precision": 0.3, "truth": [1, 0]}
    tuned, manual = (sx.sample_complexity(problem, x, **options) for x in ("pg", sx.PG(0.3)))
    assert tuned.n < 1.5 * manual.n


def test_tuned_step_is_below_the_first_local_maximum_of_the_bias():
    """FD's bias is about step²·exp(1 − step²) / 5: it peaks at a step of 1 and vanishes again for large steps."""
    problem = create_bandit(lambda x: x[0] + x[0] ** 3 * np.exp(1 - x[0] ** 2) / 5, [0.0], 0.05)
    result = sx.sample_complexity(problem, sx.FD(), eps=0.025, precision=0.3)
    assert 0.1 < result.settings["step"] < 1
    coarse = sx.sample_complexity(problem, sx.FD(), eps=0.22, precision=0.3)
    assert coarse.settings["step"] < 1


def test_action_noise_tuning_finds_the_global_minimum():
    """PG's bias exceeds eps at an action noise of 0.3, and is small again at 3, where the variance is far lower."""

    def compute_reward(x):
        return x[0] + 30 * x[0] ** 3 * np.exp(-10 * x[0] ** 2) + 5 * np.sin(300 * x[1])

    policy = sx.Policy(lambda theta, s: theta, [0.0])
    problem = sx.ControlProblem(
        lambda s, a: s, lambda s, a: compute_reward([a[0], s[0]]), policy, s0=[0], horizon=1, noise=0, start_noise=1
    )
    tuned, manual = (sx.sample_complexity(problem, x, eps=0.3, precision=0.3, truth=[1]) for x in ("pg", sx.PG(3.0)))
    assert tuned.n < 1.5 * manual.n


@pytest.mark.parametrize("option", [{"rel_eps": 0.1}, {"cosine": 0.9}])
def test_target_indistinguishable_from_zero_has_no_prediction(option):
    policy = sx.Policy(lambda theta, s: theta, [0.0, 0.0])
    problem = sx.ControlProblem(
        lambda s, a: s, lambda s, a: np.cos(a[0]), policy, s0=[0], horizon=1, noise=0, black_box=True
    )
    options = option | {"max_draws": 5000}
    for result in (
        sx.sample_complexity(problem, sx.PG(0.5), **options),
        sx.failure_probability(problem, sx.PG(0.5), n=10**6, **options),
    ):
        assert (result.label, result.predicted) == ("partial", None)
        assert any("cannot be distinguished from zero" in note for note in result.notes)


@pytest.mark.slow
def test_accuracy_computes_a_target_for_a_system_with_dry_friction():
    """The first reference run accepts any error, which must not admit a step at which the loop diverges."""

    def compute_next_state(s, a):
        speed = s[1] + 0.05 * (a[0] - 1.5 * np.sign(s[1]))
        return np.array([s[0] + 0.05 * speed, speed])

    policy = sx.LinearPolicy([[-4.0, -0.5]])
    problem = sx.ControlProblem(
        compute_next_state, lambda s, a: -(s[0] ** 2), policy, s0=[1, 0], horizon=60, noise=[0, 0.03]
    )
    result = sx.accuracy(problem, "mb", n=100, precision=0.3)
    expected = sx.draw(problem, sx.FD(0.01, common_noise=True), 100_000).mean(axis=0)
    bias = np.linalg.norm(sx.draw(problem, "mb", 10_000).mean(axis=0) - expected)
    assert result.eps == pytest.approx(bias, rel=0.3)


@pytest.mark.slow
def test_tuner_skips_steps_that_float32_actions_cannot_resolve():
    """Actions near 10,000 are rounded to 0.001, so the tuner's first step works and an eighth of it does not."""
    gymnasium = pytest.importorskip("gymnasium")

    class Environment(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-1, 1, (1,))
        action_space = gymnasium.spaces.Box(-1e5, 1e5, (1,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return np.zeros(1, np.float32), {}

        def step(self, action):
            offset = float(action[0]) - 1e4
            compute_reward = offset + 15 * offset**3 + 0.002 * self.np_random.standard_normal()
            return np.zeros(1, np.float32), compute_reward, True, False, {}

    problem = sx.from_gymnasium(Environment(), horizon=1, policy=sx.Policy(lambda theta, s: theta + 1e4, [0.0]))
    with pytest.raises(ValueError, match="too small"):
        sx.draw(problem, sx.FD(0.0125), 32)
    result = sx.sample_complexity(problem, "fd", eps=0.5, truth=[1], max_draws=50_000, precision=0.5)
    assert result.interval.high is not None


def test_small_draw_limit_reserves_draws_for_a_smaller_step():
    problem = sx.ControlProblem(
        lambda s, a: s,
        lambda s, a: np.where(a[0] + s[0] > 0, 1.0, 0.0),
        sx.Policy(lambda theta, s: theta, [0.0]),
        s0=[0.0],
        start_noise=1.0,
        horizon=1,
        noise=0,
    )
    result = sx.sample_complexity(problem, "mb", eps=0.1, max_draws=10**7)
    assert result.label == "unreachable"
    assert abs(result.gradient_norm - (2 * np.pi) ** -0.5) <= result.target.error < 0.03
