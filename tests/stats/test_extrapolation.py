"""Tests of predicted sample sizes against closed forms."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats
from support import reference
from support.assertions import is_covered

import samplecx as sx
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.stats.extrapolation import Extrapolator


def predict_sample_size(sample, eps, delta):
    origin = np.zeros(sample.shape[1])
    return Extrapolator(sample, origin, 0.0, None, 0.025).predict_sample_size(
        FailureCriterion(origin, eps, (1.0,)), delta
    )


@pytest.mark.parametrize(("horizon", "approximate_n"), [(30, 1e13), (60, 1.5e24)])
def test_exponentially_large_n_is_predicted_with_few_draws(horizon, approximate_n):
    result = sx.sample_complexity(sx.load("bastani-mb", beta=1.5, T=horizon, sigma=0.1), eps=0.1, confidence=0.999)
    exact = (stats.norm.isf(0.025) * (horizon - 2) * 1.5 ** (horizon - 3)) ** 2
    assert exact == pytest.approx(approximate_n, rel=0.1)
    assert (result.label, result.n) == ("predicted", pytest.approx(exact, rel=0.01))
    assert is_covered(result.interval, exact)
    assert 10_000 < result.counted.low < exact and result.counted.high is None
    assert result.draws < result.settings["max_draws"] / 100
    assert "no guarantee" in str(result).splitlines()[0]


@pytest.mark.parametrize(("delta", "exact"), [(1e-9, 378), (1e-12, 521)])
def test_small_delta_uses_saddlepoint_approximation(delta, exact):
    assert special.chdtrc(exact, 1.5 * exact) <= delta < special.chdtrc(exact - 1, 1.5 * (exact - 1))
    result = sx.sample_complexity(sx.load("bastani-pg", beta=1), eps=0.5, delta=delta)
    assert (result.label, result.n) == ("predicted", pytest.approx(exact, rel=0.03))
    assert "saddlepoint" in result.notes[0]


def test_multivariate_saddlepoint_covers_exact_sample_size():
    """Each draw is normal with an exponentially distributed variance, so the mean is conditionally normal."""
    rng = np.random.default_rng(0)
    sample = rng.standard_normal((100_000, 10)) * np.sqrt(rng.exponential(size=(100_000, 1)))

    def compute_failure_probability(n):
        return integrate.quad(lambda g: stats.gamma.pdf(g, n) * special.chdtrc(10, n * n / g), n / 4, 4 * n)[0]

    exact, prediction = (
        optimize.brentq(lambda n: math.log(compute_failure_probability(n) / 1e-9), 40, 100),
        predict_sample_size(sample, 1.0, 1e-9),
    )
    assert stats.chi2.isf(1e-9, 10) < 0.9 * exact
    assert prediction.low <= exact <= prediction.high < 1.3 * prediction.low


def test_prediction_interval_covers_sampling_error():
    exact, samples = 2 * stats.norm.isf(0.025) ** 2 * 1e12, np.random.default_rng(0).laplace(size=(60, 5000, 1))
    prediction = [predict_sample_size(sample, 1e-6, 0.05) for sample in samples]
    assert np.mean([x.low <= exact <= x.high for x in prediction]) >= 0.85
    assert max(x.high / x.low for x in prediction) < 1.25


def test_fewer_draws_than_dimensions_do_not_inflate_the_prediction():
    sample = np.random.default_rng(0).standard_normal((200, 5000))
    assert predict_sample_size(sample, 1e-3, 0.05).estimate == pytest.approx(stats.chi2.isf(0.05, 5000) * 1e6, rel=0.01)


def test_prediction_accounts_for_bias():
    result = sx.sample_complexity(sx.load("bastani-fd", sigma=1e3, step=0.06, d=2), eps=0.1, confidence=0.999)
    assert (result.label, result.n) == ("predicted", pytest.approx(result.exact, rel=0.02))
    assert is_covered(result.interval, result.exact)


def test_unmeasurable_bias_prevents_prediction():
    """The bias at step=0.01 is about 100 times eps, and far below the sampling error."""
    result = sx.sample_complexity(sx.load("linear"), sx.FD(step=0.01), eps=1e-5, max_draws=10**8)
    assert (result.label, result.predicted) == ("partial", None)
    assert "the bias has standard error" in str(result)


def test_unbiased_estimator_is_predicted_with_approximate_target():
    result = sx.sample_complexity(sx.from_sampler(lambda rng, size: rng.normal(3, 2, size)), eps=1e-7, confidence=0.999)
    assert result.label == "predicted" and result.target.error > 1e-7
    assert is_covered(result.interval, (2 * stats.norm.isf(0.025) * 1e7) ** 2)
    assert result.interval.high < 1.05 * result.interval.low


def test_target_norm_error_widens_relative_prediction():
    problem = sx.from_sampler(lambda rng, size: rng.normal(0.1, 1, size))
    result = sx.sample_complexity(problem, rel_eps=1e-6, confidence=0.999, max_draws=10**7)
    assert result.label == "predicted" and is_covered(result.interval, (stats.norm.isf(0.025) * 1e7) ** 2)
    assert result.interval.high / result.interval.low > 1 + 3 * result.target.error / result.gradient_norm


@pytest.mark.parametrize(
    ("distribution", "options", "reason"),
    [
        (sx.Noise(1.0, law="student-t", df=2), {"eps": 1e-6}, "heavy tails"),
        (sx.Noise(1.0, law="student-t", df=5), {"eps": 0.3, "delta": 1e-12}, "one outlier"),
        (sx.Noise(1.0), {"eps": 8, "delta": 1e-12}, "largest draws"),
    ],
)
def test_unsampled_tail_prevents_prediction(distribution, options, reason):
    for seed in range(3):
        result = sx.sample_complexity(reference.create_noise_problem(distribution), **options, seed=seed)
        assert (result.label, result.n, result.predicted) == ("partial", None, None)
        assert any(note.startswith("no prediction") and reason in note for note in result.notes)
        assert result.draws < result.settings["max_draws"] / 100


def draw_outliers(rng, size):
    u = rng.random(size)
    return 1000.0 * (u < 0.5e-4) - 1000.0 * (u > 1 - 0.5e-4)


def test_nonmonotone_range_caused_by_outliers_is_detected():
    n = np.arange(1, 2001)
    first_failing = n[1 - special.i0e(n * 1e-4) > 0.05].min()  # the outliers of each sign are Poisson
    result = sx.sample_complexity(sx.from_sampler(draw_outliers, truth=0), eps=0.5)
    assert (result.n, result.n_stable, result.label, result.predicted) == (1, 2001, "certified", None)
    assert result.fails_again == (pytest.approx(first_failing, rel=0.12), 2000) and 510 < first_failing < 530
    assert "fails again" in str(result)


def test_rare_reward_prevents_prediction():
    result = sx.sample_complexity(sx.load("chain"), rel_eps=0.1)
    assert (result.label, result.predicted) == ("partial", None)
    assert "no prediction: rare outliers" in str(result)


@pytest.mark.parametrize(
    ("name", "options"), [("bastani-mb", {"eps": 0.02}), ("bastani-fd", {"eps": 0.05}), ("cartpole", {"rel_eps": 0.2})]
)
@pytest.mark.parametrize("max_draws", [20_000, 200_000])
def test_suggested_max_draws_certifies_result(name, options, max_draws):
    limited = sx.sample_complexity(sx.load(name), **options, max_draws=max_draws, confidence=0.99)
    assert limited.label == "partial" and f"--max-draws {limited.draws_to_certify:.0e}" in str(limited)
    full = sx.sample_complexity(sx.load(name), **options, max_draws=int(limited.draws_to_certify), confidence=0.99)
    assert full.label in ("certified", "conditional")
    assert is_covered(limited.interval, full.n, allow_open=True)
