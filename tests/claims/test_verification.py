"""The soundness and power of `verify`, and its search for counterexamples."""

import pytest
from support.claims import create_pendulum, load_without_exact_distribution, verify_claim

import samplecx as sx
from samplecx.claims import counterexamples
from samplecx.errors import InputError

EXACT_N = "ceil((z(delta / 2) * (T - 2) * beta^(T - 3) * sigma / eps)^2)"
RANGES = {"eps": 0.1, "sigma": 0.1, "T": 5, "beta": {"min": 1.0, "max": 1.3}}


@pytest.mark.parametrize("side", ["upper", "lower"])
def test_tight_valid_bound_is_not_violated(side):
    keys = {"over": RANGES, side: EXACT_N}
    assert verify_claim(problem="bastani-mb", **keys).verdict == "holds"
    simulated = verify_claim(problem=load_without_exact_distribution, max_draws=3_000_000, **keys)
    assert simulated.verdict in ("holds", "undecided")


@pytest.mark.slow
def test_counterexample_in_a_narrow_subrange_is_found_and_simplified():
    narrow_factor = "(1 - 0.2 * min(1, max(0, 16 - 1000 * abs(beta - 1.213))))"
    keys = {"upper": f"{narrow_factor} * {EXACT_N}", "over": RANGES | {"T": {"min": 5, "max": 7}}}
    verdict = verify_claim(problem=load_without_exact_distribution, max_draws=3_000_000, **keys)
    assert verdict.verdict == "violated"
    assert verdict.witness["searched"]
    assert (verdict.witness["settings"]["beta"], verdict.witness["settings"]["T"]) == (1.2, 5)
    assert verdict.slack["least"] == pytest.approx(0.8, abs=0.1)
    assert 1 < verdict.best_constant < 1.27


def test_counterexample_search_varies_theta_and_mdp_seed():
    over = {"states": 3, "actions": 2, "H": 5, "mdp_seed": {"min": 0, "max": 500}, "theta": {"min": -3.0, "max": 3.0}}
    keys = {"problem": "garnet", "quantity": "variance"}
    grid_verdict = verify_claim(**keys, upper="100", over=over | {"theta": 0.0, "mdp_seed": [0, 250, 500]})
    witness = verify_claim(**keys, upper=str(1.5 * 100 / grid_verdict.slack["least"]), over=over).witness
    problem = sx.load("garnet", **witness["settings"] | {"theta": list(witness["settings"]["theta"])})
    assert sx.draw(problem, "pg", 200_000).var(axis=0).sum() == pytest.approx(witness["measured"], rel=0.05)


def test_counterexample_search_skips_settings_rejected_by_the_problem_function():
    def create_problem(scale):
        if scale not in (1, 2, 3):
            raise ValueError("scale must be an integer")
        return sx.load("noise", sigma=scale)

    keys = {"problem": create_problem, "quantity": "variance", "upper": "100"}
    assert verify_claim(**keys, over={"scale": {"min": 1.0, "max": 3.0}}).verdict == "holds"
    with pytest.raises(InputError, match=r"create_problem rejected the settings .*1\.5.*must be an integer"):
        verify_claim(**keys, over={"scale": 1.5})


def test_problem_function_without_signature_raises_input_error():
    with pytest.raises(InputError, match="problem must be a function with a readable signature, got <class 'int'>"):
        sx.verify("liu.lem-8", problem=int)
    with pytest.raises(InputError, match="readable signature"):
        verify_claim(problem=int, quantity="variance", upper="1")


@pytest.mark.parametrize(
    ("function", "message"), [(lambda: 3, "must return a Problem"), (len, "rejected the settings")]
)
def test_problem_function_that_returns_no_problem_raises_input_error(function, message):
    with pytest.raises(InputError, match=message):
        verify_claim(problem=function, quantity="variance", upper="1")


def test_internal_error_during_search_is_not_suppressed(monkeypatch):
    def raise_shape_error(*arguments):
        raise ValueError("shape mismatch")

    monkeypatch.setattr(counterexamples, "approximate_sample_size", raise_shape_error)
    with pytest.raises(ValueError, match="shape mismatch") as raised:
        verify_claim(problem="bastani-mb", upper="1e9", over=RANGES)
    assert not isinstance(raised.value, InputError)


@pytest.mark.parametrize(("kind", "expected"), [(None, "holds"), ("mdp", "holds"), ("control", "not applicable")])
def test_claim_applies_only_to_its_problem_kind(kind, expected):
    assert verify_claim(problem="coin", problem_kind=kind, quantity="variance", upper="100").verdict == expected


def test_catalog_claims_are_verified_on_other_problems_only_if_applicable():
    options = {"problem": "two-states", "settings": {"horizon": 5}}
    control_verdicts = sx.verify("bastani.sec", "bastani.lem-D", **options)
    assert {verdict.verdict for verdict in control_verdicts if "common" not in verdict.id} == {"not applicable"}
    assert sx.verify("liu.lem-7a", **options).claims[0].verdict == "holds"
    assert sx.verify("liu.lem-7a", settings={"horizon": 5, "states": 2}, part=3).claims[0].verdict == "holds"
    assert sx.verify("bastani.sec-4.linear.bias", problem="sine").claims[0].verdict == "not applicable"


def test_misspelled_setting_error_suggests_closest_match():
    with pytest.raises(InputError, match="did you mean 'gamma'"):
        sx.verify("liu.lem-7", settings={"gama": 0.5})


def test_replay_command_includes_part_number(tmp_path):
    tables = "".join(f'[[claim.over]]\nestimator = "{name}"\n' for name in ("value", "reinforce"))
    (tmp_path / "c.toml").write_text(
        f'[[claim]]\nid = "c"\nproblem = "two-states"\nquantity = "variance"\nupper = 10\n{tables}'
    )
    assert "--part 2" in sx.verify(tmp_path / "c.toml", part=2, problem="bandit")["c"].command


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"over": {"eps": 0.1}}, "eps under .* has no effect on the quantity variance"),
        ({"quantity": "tail", "over": {"n": 1, "eps": 1, "delta": 0.1}}, "delta under .* has no effect"),
        ({"over": {"step": 0.1}}, "step = 0.1 cannot be applied to the estimator mb"),
        ({"estimator": "gpomdp", "over": {"action_noise": 1, "baseline": "fitted"}}, "baseline = fitted cannot"),
        ({"upper": "T", "over": {"T": [10, 20]}}, "T = 20 .* cannot be applied: custom has T = 10"),
        ({"upper": "sigma", "over": {"sigma": 1}}, "sigma = 1 .* cannot be applied"),
        ({"quantity": "mean", "of": "mean_noise", "over": {"n": 2}}, "mean_noise is not a function of their mean"),
        ({"quantity": "second_moment", "against": "mean"}, "does not apply to the quantity second_moment"),
        ({"problem": "coin", "quantity": "uniform_error", "over": {"n": 5, "theta": 1}}, "theta under .* no effect"),
        ({"problem": "linear", "rate": True, "toward": {"sigam": 0}, "over": {"sigma": [1, 2, 3]}}, "mean 'sigma'"),
        ({"problem": "linear", "rate": True, "toward": {"sigma": 2}, "over": {"sigma": [1, 3, 4]}}, "on one side"),
    ],
)
def test_inapplicable_name_in_a_claim_raises_input_error(keys, message):
    with pytest.raises(InputError, match=message):
        verify_claim(**{"problem": create_pendulum(), "quantity": "variance", "upper": "1"} | keys)
