"""The main function works with any `IntervalMethod`, and returns its last estimate when the run is interrupted."""

import pytest

import samplecx as sx
from samplecx.api.complexity import estimate_sample_sizes
from samplecx.api.options import AccuracySpec, RunOptions
from samplecx.montecarlo.interval_method import SampleSizeEstimate
from samplecx.montecarlo.intervals import SampleSizeInterval
from samplecx.problems.experiments import create_experiment

MB = sx.load("bastani-mb", beta=0.5)


class StubMethod:
    """An interval method that yields a wide interval, and then a converged one unless it raises `error`."""

    def __init__(self, assumption=None, error=None):
        self.assumption, self.error = assumption, error

    def refine_intervals(self, analyses, deltas, precision):
        yield [SampleSizeEstimate(interval=SampleSizeInterval(100, 300))]
        if self.error:
            raise self.error
        interval = SampleSizeInterval(180, 190, 184, 184)
        yield [SampleSizeEstimate(interval=interval, is_converged=True, assumption=self.assumption)]


def run_method(method):
    experiment, options = create_experiment(MB, None), RunOptions()
    with options.create_executor(experiment) as executor:
        return estimate_sample_sizes(executor, experiment, [AccuracySpec(eps=0.1)], options, method=method)[0]


def test_result_contains_the_last_interval_of_the_interval_method():
    result = run_method(StubMethod())
    assert (result.label, result.interval, result.n, result.notes) == ("certified", (180, 190), 184, ())


def test_interval_method_with_an_assumption_returns_a_conditional_result():
    result = run_method(StubMethod(assumption="the blocks are long enough"))
    assert (result.label, result.notes) == ("conditional", ("conditional on this: the blocks are long enough",))


def test_interrupted_method_returns_previous_interval():
    result = run_method(StubMethod(error=KeyboardInterrupt()))
    assert (result.label, result.interval, result.interrupted) == ("partial", (100, 300), True)


def test_internal_error_in_an_interval_method_propagates():
    with pytest.raises(ValueError, match="shape mismatch"):
        run_method(StubMethod(error=ValueError("shape mismatch")))


@pytest.mark.parametrize("interrupted_stage", ["tuning", "pilot", "bias", "counting"])
def test_interrupt_at_any_stage_returns_a_partial_result(interrupted_stage):
    def interrupt_stage(stage, completed_draws, planned_draws):
        if stage == interrupted_stage:
            raise KeyboardInterrupt

    result = sx.sample_complexity(sx.load("bastani-fd"), eps=0.05, progress=interrupt_stage)
    assert (result.label, result.interrupted, result.interval.high) == ("partial", True, None)
    assert result.target is not None
    assert (result.variance is not None) == (interrupted_stage in ("bias", "counting"))
