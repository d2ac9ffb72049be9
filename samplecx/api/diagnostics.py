"""The label, prediction, advice and other fields that are common to all Monte-Carlo results."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from samplecx.api.labels import Label
from samplecx.api.options import DEFAULT_BUDGET_SECONDS, MAX_DRAWS_LIMIT, collect_settings
from samplecx.api.preparation import build_reference_tolerance
from samplecx.api.run import RunOutcome
from samplecx.errors import InputError
from samplecx.formatting import format_duration
from samplecx.montecarlo.pilot import compute_default_max_draws
from samplecx.montecarlo.pilot_analysis import PilotAnalysis
from samplecx.montecarlo.target import Target
from samplecx.stats.extrapolation import NoPredictionError, Prediction

_DRAW_OVERHEAD = 1.5  # for the pilot and for tuning
type Predictor = Callable[[PilotAnalysis], Prediction]


@dataclass(frozen=True)
class Diagnosis:
    label: Label
    prediction: Prediction | None = None
    draws_to_certify: float | None = None
    notes: Sequence[str] = ()


def diagnose_outcome(
    outcome: RunOutcome[Any], predict: Predictor | None, is_unreachable: bool = False, advice: str | None = None
) -> Diagnosis:
    """Return the label of `outcome`, with a prediction and advice if uncertified. `advice` overrides the default."""
    spec, target, analysis, estimate = outcome.spec, outcome.target, outcome.analysis, outcome.estimate
    if analysis is None or target is None:
        return Diagnosis(Label.PARTIAL)
    if is_unreachable and not outcome.has_stage_timeout:
        return Diagnosis(Label.UNREACHABLE)
    if estimate.is_converged and not outcome.has_stage_timeout:
        return Diagnosis(Label.CONDITIONAL if estimate.assumption or target.assumption else Label.CERTIFIED)
    prediction, notes = None, []
    if predict and (pilot_size := len(analysis.pilot.sample)):
        try:
            if spec.relative_eps and get_nonzero_norm(target) is None:
                raise NoPredictionError(f"the target of {spec.relative_option_name} cannot be distinguished from zero")
            prediction = predict(analysis)
            assumption = f", and assumes {analysis.prediction_assumption}" if analysis.prediction_assumption else ""
            notes.append(f"the prediction is by {prediction.method} from {pilot_size:,} draws{assumption}")
        except NoPredictionError as reason:
            notes.append(f"no prediction: {reason}")
    required_draws = None
    if estimate.required_draws is not None and not estimate.overflow_count:
        growth = max(1.0, prediction.estimate / estimate.expected_n) if prediction and estimate.expected_n else 1.0
        required_draws = _estimate_max_draws(outcome, target, analysis.criterion.eps, estimate.required_draws * growth)
    if outcome.is_cut_short:
        return Diagnosis(Label.PARTIAL, prediction, required_draws, notes)
    if advice:
        notes.append(advice)
    elif not estimate.overflow_count:
        notes += _iterate_advice(outcome, target, analysis, required_draws, prediction is not None)
    label = Label.PREDICTED if prediction and estimate.is_infeasible else Label.PARTIAL
    return Diagnosis(label, prediction, required_draws, notes)


def get_nonzero_norm(target: Target | None) -> float | None:
    """Return the norm of `target`, or None if it cannot be distinguished from zero."""
    with suppress(InputError):
        if target:
            target.require_nonzero_norm("", 0.0)
            return target.norm
    return None


def _estimate_max_draws(outcome: RunOutcome[Any], target: Target, eps: float, counting_draws: float) -> float | None:
    """Return a `max_draws` that covers `counting_draws` and the required reference run, rounded up to one digit."""
    run = outcome.run
    required = max(_DRAW_OVERHEAD * counting_draws, 2.0 * run.max_draws)
    max_error = build_reference_tolerance(run.experiment, outcome.spec, run.options).target_fraction * eps
    if target.draws and max_error < target.error < math.inf:
        ratio = target.error / (4 * max_error)
        required = max(required, 3 * target.draws * ratio * ratio)
    if not required < 1e300:
        return None
    unit = 10.0 ** math.floor(math.log10(required))
    return math.ceil(required / unit) * unit


def _iterate_advice(
    outcome: RunOutcome[Any], target: Target, analysis: PilotAnalysis, required: float | None, has_prediction: bool
) -> Iterator[str]:
    """Yield advice for certifying `outcome`. Unless `has_prediction`, the draw count `required` may be far too low."""
    if analysis.criterion.is_target_too_inaccurate:
        yield f"the target's error, {target.error:.2g}, is at least eps, so no n can be shown to pass; {target.advice}"
        if target.has_specific_advice:
            return
    if required is None:
        yield f"the interval did not converge within {outcome.run.max_draws:,} draws; raise max_draws (--max-draws)"
    elif required > MAX_DRAWS_LIMIT:
        yield f"certification needs about {required:.0e} draws, but max_draws can be at most {MAX_DRAWS_LIMIT:.0e}"
    else:
        sampler = outcome.experiment.build_untuned_sampler()
        seconds = DEFAULT_BUDGET_SECONDS * required / _DRAW_OVERHEAD / compute_default_max_draws(sampler)
        duration = "" if sampler.is_python_callback else f", roughly {format_duration(seconds)} on two cores"
        yield f"to certify it{'' if has_prediction else ', try at least'}: --max-draws {required:.0e}{duration}"


def _iterate_notes(outcome: RunOutcome[Any], diagnosis: Diagnosis) -> Iterator[str]:
    target, estimate, executor = outcome.target, outcome.estimate, outcome.run.executor
    for assumption in filter(None, [target and target.assumption, estimate.assumption]):
        yield f"conditional on this: {assumption}"
    if estimate.overflow_count:
        fraction = f"{estimate.overflow_count:,} of {estimate.replications:,}"
        yield f"{fraction} replications overflowed (NaN or infinity) and count as failures"
    yield from diagnosis.notes
    if outcome.instability_note:
        yield outcome.instability_note
    if outcome.is_cut_short:
        budget = executor.deadline.budget
        cause = "Ctrl-C" if executor.cancellation.is_interrupted else f"the time budget (--budget) of {budget:.3g} s"
        is_saved = executor.checkpoints and executor.checkpoints.directory
        yield f"stopped by {cause}; {'repeat the run to resume it' if is_saved else 'with --out, a run can be resumed'}"


def build_common_fields(outcome: RunOutcome[Any], diagnosis: Diagnosis) -> dict[str, Any]:
    """Return the `MonteCarloResult` arguments for `outcome` and `diagnosis`, except intervals and prediction."""
    experiment, target, analysis = outcome.experiment, outcome.target, outcome.analysis
    variance, bias = (analysis.variance, analysis.bias) if analysis else (None, None)
    unmeasured_bias = 0.0 if analysis and analysis.pilot.is_unbiased else None
    target_norm = get_nonzero_norm(target)
    return {
        "problem": experiment.problem.name,
        "estimator": experiment.name,
        "label": diagnosis.label,
        "draws": outcome.draw_count,
        "draws_to_certify": diagnosis.draws_to_certify,
        "seed": outcome.run.options.seed,
        "settings": collect_settings(experiment, outcome.spec, outcome.run.options),
        "target": target,
        "gradient_norm": target.norm if target else None,
        "variance": variance,
        "bias": bias.size if bias else unmeasured_bias,
        "bias_error": bias.standard_error if bias else unmeasured_bias,
        "noise_scale": variance / target_norm / target_norm if target_norm and variance is not None else None,
        "overflowed": outcome.estimate.overflow_count,
        "notes": tuple(_iterate_notes(outcome, diagnosis)),
        "interrupted": outcome.run.executor.cancellation.is_interrupted,
        "cut_short": outcome.is_cut_short,
        "input_key": outcome.input_key,
    }
