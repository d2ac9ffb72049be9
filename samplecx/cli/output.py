"""Printing and saving of results. Results go to standard output, and all other text to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from samplecx.cli.terminal import print_error, print_lines, print_object
from samplecx.formatting import escape_control_characters
from samplecx.storage.output_directory import OutputDirectory
lazy from samplecx.api.results.base import BaseResult
lazy from samplecx.report.plots.style import create_axes, render_figure
lazy from samplecx.report.tables import format_csv

INTERRUPTED_STATUS = 130


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int], None] | None]:
    """Yield a progress callback that draws a bar on standard error, or None if that is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", visible=False)

        def update_bar(stage: str, completed: int, total: int) -> None:
            if not completed:
                bar.reset(task)  # discards the previous stage's speed estimate
            description = escape_control_characters(stage)
            bar.update(task, description=description, completed=completed, total=total, visible=True)

        yield update_bar


def print_json(values: dict[str, Any]) -> None:
    print_lines(json.dumps(values, allow_nan=False))


def output_result(result: BaseResult, as_json: bool, directory: Path | None, has_figure: bool) -> None:
    """Print `result`, and save it in `directory` with its table and figure."""
    if as_json:
        print_json(result.to_dict())
    else:
        print_object(result)
    if directory:
        paths = result.write_files(OutputDirectory(directory), render_table_and_figure(result, has_figure))
        print_error(f"Wrote {', '.join(map(str, paths))}")
    if result.interrupted:
        raise typer.Exit(INTERRUPTED_STATUS)


def render_table_and_figure(result: Any, has_figure: bool) -> Iterator[tuple[str, bytes]]:
    """Yield (suffix, content) for the table and the figure of `result`. A timed-out run skips the figure."""
    if "csv" in result.companion_suffixes:
        yield "csv", format_csv(result.to_frame()).encode()
    if has_figure and not result.cut_short and not result.interrupted:
        yield "png", render_figure(result.plot(create_axes()).figure, "png", dpi=130)
