"""The calling convention of a user's function on flat inputs, and the error raised if it cannot be traced."""

import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from samplecx.errors import InputError
from samplecx.isolation.code_summary import is_library_file
from samplecx.paths import PACKAGE_ROOT
lazy from samplecx.isolation.object_graph import create_isolated_copies


class TracingError(InputError):
    """The function named `function_name` cannot be traced, or its trace and its untraced call disagree."""

    def __init__(self, function_name: str, reason: str) -> None:
        super().__init__(function_name, reason)
        self.function_name = function_name
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.function_name} {self.reason}"


@dataclass(frozen=True)
class CallSpec:
    """A function with its calling convention: `invoke(function, t, *inputs)` returns a tuple of outputs."""

    name: str
    function: Callable[..., Any]
    invoke: Callable[..., Sequence[Any]]
    examples: Sequence[np.ndarray]  # typical inputs, which also define the input shapes
    output_sizes: Sequence[int]
    error_hint: str = ""  # appended to the message of a `TracingError`

    @property
    def is_builtin(self) -> bool:
        """Whether samplecx defines `function`. It is then pure, and the tests compare its trace with NumPy."""
        return str(getattr(self.function, "__globals__", {}).get("__name__")).startswith("samplecx.")

    def call_untraced_function(self, t: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Call `function` on copies of `inputs` at time step `t`, and return its outputs as float arrays."""
        with np.errstate(all="ignore"):
            outputs = self.invoke(self.function, t, *(np.array(x) for x in inputs))
        if any(x is None for x in outputs):
            raise TypeError(f"{self.name} returned None, expected a numeric array")
        return [np.array(x, dtype=float) for x in outputs]


def copy_calls(calls: Iterable[CallSpec]) -> dict[str, CallSpec]:
    """Return `calls` by name, with the user's functions and their reachable objects replaced by one isolated copy."""
    copies = {call.name: call for call in calls}
    user_calls = [call for call in copies.values() if not call.is_builtin]
    functions = create_isolated_copies(*(call.function for call in user_calls)) if user_calls else ()
    return copies | {call.name: replace(call, function=copy) for call, copy in zip(user_calls, functions, strict=True)}


def format_error_location(error: BaseException) -> str:
    """Return " at FILE, line N (`SOURCE`)" for the innermost frame of user code in the traceback of `error`, or ""."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not Path(x.filename).is_relative_to(PACKAGE_ROOT)]
    frames = [frame for frame in frames if not is_library_file(frame.filename)] or frames[:1]
    if not frames:
        return ""
    source = f" (`{frames[-1].line}`)" if frames[-1].line else ""
    return f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}{source}"
