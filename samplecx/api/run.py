"""Execution of the steps of an estimate under a deadline, so that a cancelled run still has a valid result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

from samplecx.api.identity import InputIdentity
from samplecx.api.options import AccuracySpec, RunOptions
from samplecx.api.preparation import PreparedExperiment
from samplecx.errors import InputError
from samplecx.montecarlo.experiment import Experiment
from samplecx.montecarlo.interval_method import Estimate
from samplecx.montecarlo.pilot import Pilot
from samplecx.montecarlo.pilot_analysis import PilotAnalysis, analyze_pilot
from samplecx.montecarlo.target import Target
from samplecx.problems.control.outliers import estimate_outlier_size
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.worker import RunCancelled
from samplecx.storage.output_directory import RunKey

type Steps[E: Estimate] = Callable[[EstimationRun], Iterator[Snapshot[E]]]


@dataclass
class EstimationRun:
    """The inputs that all steps of a run share, and the number of draws that the run has used."""

    executor: ChunkExecutor
    experiment: Experiment
    specs: Sequence[AccuracySpec]
    options: RunOptions
    truth: object = None

    def __post_init__(self) -> None:
        self.max_draws = self.options.resolve_max_draws(self.experiment)
        self._initial_draw_count = self.executor.draw_count

    @property
    def draw_count(self) -> int:
        return self.executor.draw_count - self._initial_draw_count

    def run_pilot(self, prepared: PreparedExperiment) -> list[PilotAnalysis]:
        """Run one pilot on `prepared`, and return its analysis for each criterion. A cancelled pilot is empty."""
        executor, samplers, streams = self.executor, prepared.samplers, self.options.streams
        bias_streams = streams.derive_child("twin")
        bias_sampler = samplers.select_bias_sampler(executor, bias_streams, self.max_draws // 100, "bias")
        if self.truth is not None and not samplers.compute_moments:  # an unbiased estimator can differ from `truth`
            bias_sampler = bias_sampler or samplers.main
        pilot = Pilot(
            executor=executor,
            sampler=samplers.main,
            bias_sampler=bias_sampler,
            analytic_moments=samplers.compute_moments(prepared.target.search_center)
            if samplers.compute_moments
            else None,
            streams=streams,
            max_draws=self.max_draws - self.draw_count,
            alpha=self.options.compute_alpha(prepared.target),
            is_nominally_unbiased=prepared.experiment.estimator is None or samplers.bias_sampler is None,
            estimate_outlier_size=partial(estimate_outlier_size, executor, prepared.experiment, for_bias=True),
        )
        with suppress(RunCancelled):
            pilot.draw_initial_sample()
        return [analyze_pilot(pilot, criterion) for criterion in prepared.criteria]


@dataclass(frozen=True)
class Snapshot[E: Estimate]:
    """The intermediate state of a run. `analyses` and `estimates` are empty until their steps have completed."""

    experiment: Experiment
    target: Target | None = None
    analyses: Sequence[PilotAnalysis] = ()
    estimates: Sequence[E] = ()


@dataclass(frozen=True)
class RunOutcome[E: Estimate]:
    """The final state of a run for `spec`, and the reason for its termination."""

    run: EstimationRun
    spec: AccuracySpec
    experiment: Experiment
    target: Target | None
    analysis: PilotAnalysis | None
    estimate: E
    draw_count: int
    is_cut_short: bool  # by cancellation or a stage timeout
    has_stage_timeout: bool
    instability_note: str | None
    input_key: RunKey | None


def run_with_deadline[E: Estimate](steps: Steps[E], run: EstimationRun, empty_estimate: E) -> list[RunOutcome[E]]:
    """Run `steps` until done or cancelled. If a stage timed out and time remains, retry without stage timeouts."""
    deadline, cancellation = run.executor.deadline, run.executor.cancellation
    if deadline.budget:
        run.executor.enable_memoization()
    outcomes = _collect_outcomes(steps, run, empty_estimate)
    if cancellation.is_cancelled or not deadline.stage_timed_out:
        return outcomes
    deadline.stage_timeouts_disabled = True
    retry_outcomes = _collect_outcomes(steps, replace(run), empty_estimate)  # the copy has a draw count of 0
    deadline.stage_timeouts_disabled = False
    return outcomes if cancellation.is_cancelled else retry_outcomes


def _collect_outcomes[E: Estimate](steps: Steps[E], run: EstimationRun, empty_estimate: E) -> list[RunOutcome[E]]:
    executor, identity = run.executor, InputIdentity(run.experiment, run.truth)
    executor.deadline.stage_timed_out = False
    snapshot, instability_note = Snapshot[E](run.experiment), None
    try:
        with suppress(RunCancelled):
            with executor.exclude_draws():
                instability_note = run.experiment.describe_instability(executor)
            for snapshot in steps(run):  # noqa: B007  # the last one is the result
                if executor.cancellation.is_cancelled:
                    break
    except KeyboardInterrupt:
        executor.cancellation.cancel_run(is_interrupt=True)
    except InputError as error:
        if executor.cancellation.is_cancelled or not executor.deadline.stage_timed_out:
            if instability_note:
                error.args = (f"{error}. Note that {instability_note}",)
            raise
        snapshot = Snapshot(run.experiment)  # the error may result from the timeout, so the retry decides
    timed_out = executor.deadline.stage_timed_out
    is_cut_short = timed_out or executor.cancellation.is_cancelled
    status = run.draw_count, is_cut_short, timed_out, instability_note, identity.build_key(executor)
    return [
        RunOutcome(run, spec, snapshot.experiment, snapshot.target, analysis, estimate or empty_estimate, *status)
        for spec, analysis, estimate in zip_longest(run.specs, snapshot.analyses, snapshot.estimates)
    ]
