"""Options that several commands share, and the parsing of their values."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from samplecx.cli.output import show_progress
from samplecx.errors import InputError
from samplecx.storage.output_directory import OutputDirectory
lazy from samplecx import validation
lazy from samplecx.runtime.cluster import connect_to_scheduler


def validate_directory(path: Path | None) -> Path | None:
    if path is not None:
        OutputDirectory(path).check_writable()
    return path


Problem = Annotated[str, typer.Argument(help="A name from `samplecx problems`, a file, gym:ID or model.py:name.")]
Estimator = Annotated[
    str | None,
    typer.Option("--estimator", "-e", help="mb, pg, fd, gpomdp, reinforce; for MDPs also value, hessian, liu-hessian."),
]
Eps = Annotated[float | None, typer.Option(help="The error allowed, in the Euclidean norm.")]
RelEps = Annotated[float | None, typer.Option(help="The error allowed, as a fraction of the target's norm.")]
Cosine = Annotated[float | None, typer.Option(help="Instead of an error: the minimum cosine with the target.")]
Delta = Annotated[float, typer.Option(help="The failure probability allowed.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A problem or estimator setting; NAME:=VALUE takes JSON."),
]
Precision = Annotated[float, typer.Option(help="The interval's planned half-width, as a fraction of the estimate.")]
Confidence = Annotated[float, typer.Option(help="The probability that all the reported intervals hold.")]
Seed = Annotated[int, typer.Option(help="Determines the result, on any number of threads.")]
Threads = Annotated[int | None, typer.Option(help="The thread count; by default all cores.")]
MaxDraws = Annotated[float | None, typer.Option(help="Caps each search; by default about a minute on two cores.")]
Out = Annotated[Path | None, typer.Option(callback=validate_directory, help="Directory for results and checkpoints.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


@dataclass(frozen=True)
class SearchOptions:
    """The options that `n`, `accuracy`, `compare` and `sweep` share."""

    precision: Precision = 0.05
    confidence: Confidence = 0.95
    seed: Seed = 0
    threads: Threads = None
    max_draws: MaxDraws = None
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="A timeout for the whole run.")] = None
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run the work.")] = None
    out: Out = None
    as_json: Json = False

    @contextmanager
    def open_run_context(self) -> Iterator[dict[str, Any]]:
        """Connect to `scheduler`, start the progress bar, and yield the keyword arguments for the library call."""
        keywords = {name: getattr(self, name) for name in ("precision", "confidence", "seed", "threads", "budget")}
        keywords.update(max_draws=parse_count("max_draws", self.max_draws), checkpoint=self.out)
        with connect_to_scheduler(self.scheduler) as executor, show_progress() as progress:
            yield keywords | {"executor": executor, "progress": progress}


def add_search_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option to `command` for each field of `SearchOptions`, and pass the instance as its first argument."""
    shared = inspect.signature(SearchOptions).parameters
    _, *specific = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        search = SearchOptions(**{name: arguments.pop(name) for name in shared})
        command(search, **arguments)

    vars(run_command)["__signature__"] = inspect.Signature([*specific, *shared.values()])
    return run_command


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    settings = {}
    for pair in pairs or []:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (name and equals):
            raise InputError(f"--set requires NAME=VALUE, got {pair!r}")
        if not name.endswith(":"):
            settings[name] = validation.parse_setting(text)
            continue
        try:
            settings[name.removesuffix(":").strip()] = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--set {name}=VALUE requires a JSON value, got {text!r:.60}: {error}") from None
    return settings


def parse_count(name: str, value: float | None) -> int | None:
    """Return `value` as an integer. Count options are declared as floats, so that they accept 1e9."""
    return None if value is None else validation.validate_integer(name, value)
