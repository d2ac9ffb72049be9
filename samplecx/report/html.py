"""The verification report: a self-contained HTML page, with its tables and figures as separate files."""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from samplecx.formatting import escape_control_characters, format_number
from samplecx.report import tables
from samplecx.report.plots import style
from samplecx.storage.output_directory import OutputDirectory

_FIGURE_FORMATS = ("png", "pdf")
type FigureFactory = tuple[str, str, Callable[[], Figure | None]]  # claim id, figure name, function that creates it


def write_report(
    directory: OutputDirectory,
    run: dict[str, Any],
    typeset: Mapping[str, Mapping[str, Any]],
    frames: Mapping[str, pd.DataFrame],
    overviews: Mapping[str, Figure],
    figures: Sequence[FigureFactory],
) -> Path:
    """Write the report to `directory`, and return the HTML path. `typeset` has each claim's formulas by dialect."""
    overview_stems = list(_make_file_stems(overviews))
    figure_stems = [f"figures/{stem}" for stem in _make_file_stems(name for _, name, _ in figures)]

    def render_files() -> Iterator[tuple[str, bytes]]:
        for name, frame in frames.items():
            yield f"{name}.csv", tables.format_csv(frame).encode()
        formulas = {claim_id: dialects["latex"] for claim_id, dialects in typeset.items()}
        yield "verdicts.tex", tables.format_latex_table(run["claims"], formulas).encode()
        overview_urls: list[str] = []
        figure_urls: dict[str, list[str]] = defaultdict(list)
        for stem, overview in zip(overview_stems, overviews.values(), strict=True):
            overview_urls.append((yield from _render_figure_files(stem, overview)))
        for stem, (claim_id, _, create_figure) in zip(figure_stems, figures, strict=True):
            if (figure := create_figure()) is not None:
                figure_urls[claim_id].append((yield from _render_figure_files(stem, figure)))
        yield "report.html", _render_page(run, typeset=typeset, images=figure_urls, overviews=overview_urls).encode()

    names = ["report.html", "verdicts.tex", *(f"{name}.csv" for name in frames)]
    names += [f"{stem}.{suffix}" for stem in (*overview_stems, *figure_stems) for suffix in _FIGURE_FORMATS]
    return directory.write_run("verdicts.json", run, names, render_files())["report.html"]


def _make_file_stems(names: Iterable[str]) -> Iterator[str]:
    """Yield a portable file stem for each of `names`. The stems are unique under case-insensitive comparison."""
    counts: Counter[str] = Counter()
    for name in names:
        stem = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII).strip(".-")[:100] or "claim"
        counts[stem.lower()] += 1
        yield f"{stem}~{counts[stem.lower()]}" if counts[stem.lower()] > 1 else stem


def _render_figure_files(stem: str, figure: Figure) -> Generator[tuple[str, bytes], None, str]:
    """Yield (file name, content) for each format of `figure`, and return its PNG as a data URL."""
    contents = {suffix: style.render_figure(figure, suffix, dpi=100) for suffix in _FIGURE_FORMATS}
    yield from ((f"{stem}.{suffix}", content) for suffix, content in contents.items())
    return f"data:image/png;base64,{base64.b64encode(contents['png']).decode()}"


def _render_page(run: dict[str, Any], **variables: object) -> str:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)
    environment.filters["number"] = format_number
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    verdict_counts = Counter(claim["verdict"] for claim in run["claims"])
    return escape_control_characters(template.render(run=run, verdict_counts=verdict_counts, **variables), keep="\n\t")
