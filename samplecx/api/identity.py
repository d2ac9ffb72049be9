"""The run key: a digest of a problem and an estimator that matches a saved partial result with its resumed run."""

from collections.abc import Sequence

from samplecx.montecarlo.experiment import Experiment
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import KernelSampler
from samplecx.runtime.sampling import compute_sampler_digest
from samplecx.storage.fingerprint import compute_digest
from samplecx.storage.output_directory import RunKey
from samplecx.validation import validate_array


class InputIdentity:
    """A digest of a run's inputs, computed before tuning so that it is independent of the run's progress."""

    def __init__(self, experiment: Experiment, truth: object) -> None:
        problem, sampler = experiment.problem, experiment.build_untuned_sampler()
        kernel_digest = compute_sampler_digest(sampler) if isinstance(sampler, KernelSampler) else None
        self._is_kernel = kernel_digest is not None
        truths = [x if x is None else validate_array("truth", x) for x in (truth, getattr(problem, "truth", None))]
        inputs = problem.name, sorted(problem.settings.items()), experiment.name, experiment.settings, kernel_digest
        self._input_digest = compute_digest(*inputs, *truths)

    def build_key(self, executor: ChunkExecutor) -> RunKey | None:
        """Return the run key after the run, or None for a Python sampler if `executor` has no checkpoint directory.

        Hashing a Python sampler can be slow, so the key reuses the digest that was computed for its checkpoints.
        """
        if self._is_kernel:
            return RunKey(self._input_digest, "", False)
        if not (executor.checkpoints and executor.checkpoints.directory):
            return None
        entries = executor.checkpoints.sampler_digests.values()
        digests = (value for sampler, value in entries if not isinstance(sampler, KernelSampler))
        return RunKey(self._input_digest, next(digests, ""), False)


def combine_keys(keys: Sequence[RunKey | None], *parts: object) -> RunKey | None:
    """Return the key of a composite run, as a digest of the `keys` of its component runs and of `parts`."""
    present_keys = [key for key in keys if key]
    if not present_keys or len(present_keys) < len(keys):
        return None
    input_digest = compute_digest(*(key.input_digest for key in present_keys), *parts)
    return RunKey(input_digest, present_keys[0].sampler_digest, any(key.cut_short for key in present_keys))
