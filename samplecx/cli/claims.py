"""The commands `verify`, `bounds`, `sweep` and `problems`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Column, Table
lazy from rich.text import Text

import samplecx as sx
from samplecx.cli import options as opt
from samplecx.cli.output import output_result, print_json, show_progress
from samplecx.cli.terminal import print_error, print_lines, print_object
from samplecx.errors import InputError
from samplecx.formatting import escape_control_characters, format_details, format_settings
from samplecx.storage.output_directory import OutputError
lazy from samplecx import validation
lazy from samplecx.claims.catalog import select_claims
lazy from samplecx.claims.description import describe_claim
lazy from samplecx.problems.builtin import registry

_MAX_DETAILED_CLAIMS = 8
_DETAIL_KEYS = ("source", "status", "problem", "estimator", "reading")
_VERDICT_STYLES = {"violated": "bold red", "holds": "green", "undecided": "yellow", "not applicable": "dim"}
_VERDICT_STYLES |= {"inconsistent": "bold red", "consistent": "green"}
commands = typer.Typer()

Sources = Annotated[list[str] | None, typer.Argument(metavar="[ID_PREFIX | FILE.toml]...", help="Default: catalog.")]
OtherProblem = Annotated[str | None, typer.Option("--problem", help="Use this problem instead of the claims' own.")]
_MODEL_HELP = "A Python model that a claim file may run."
Models = Annotated[list[str] | None, typer.Option("--model", metavar="FILE.py:NAME", help=_MODEL_HELP)]


def _print_table(headings: list[str], rows: list[list[Any]]) -> None:
    *fixed, last = headings
    table = Table(*(Column(heading, no_wrap=True) for heading in fixed), last, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 120).print(table)


def _output_verdicts(verdicts: sx.Verdicts, as_json: bool, directory: Path | None) -> None:
    """Print `verdicts` and write the report. A write failure is an error only if the user passed `directory`."""
    if as_json:
        print_json(verdicts.to_dict())
    else:
        rows = []
        for each in verdicts.computed_claims:
            claim_id, summary = map(escape_control_characters, (each.id, each.format_summary()))
            rows.append([claim_id, Text(each.verdict, _VERDICT_STYLES[each.verdict]), each.format_slack(), summary])
        _print_table(["claim", "verdict", "bound / measured", "at the points tried"], rows)
        for each in verdicts.computed_claims:
            for failure in each.witnesses:
                print_lines(f"{each.id}, {each.claim.status}: {failure.text}. Replay:", f"  {failure.command}", "")
    try:
        print_error(f"Wrote {verdicts.save(directory or 'samplecx-report')}")
    except OutputError as error:
        if directory:
            raise
        print_error(f"No report was written ({error}); choose a directory with --out")


def _print_claims(claims: list[dict[str, Any]], as_json: bool) -> None:
    """Print `claims` in detail or, if there are more than `_MAX_DETAILED_CLAIMS`, on one line each."""
    if as_json:
        print_json({"claims": claims})
        return
    for claim in claims:
        quantity = f"{claim['subject']} of {claim['of']}" if claim["of"] else claim["subject"]
        statement = f"{quantity} {claim['relation']} {claim['formula']}"
        if len(claims) > _MAX_DETAILED_CLAIMS:
            print_lines(f"{claim['id']:<34} {statement}")
            continue
        rows = [("claim", statement), *(("where", " = ".join(binding)) for binding in claim["let"])]
        rows += [("if", ", ".join(claim["assume"])), *((name, claim[name]) for name in _DETAIL_KEYS)]
        print_object(format_details(claim["id"], [(name, " ".join(text.split())) for name, text in rows if text]))


@commands.command("verify")
def run_verification(
    sources: Sources = None,
    claim: Annotated[str | None, typer.Option(help="Verify only the claim with this id.")] = None,
    part: Annotated[int | None, typer.Option(help="Verify only the table with this number under `over`.")] = None,
    problem: OtherProblem = None,
    models: Models = None,
    settings: opt.Settings = None,
    thorough: Annotated[bool, typer.Option("--thorough", help="Screen more points for counterexamples.")] = False,
    confidence: Annotated[float, typer.Option(help="The probability that no simulated verdict is wrong.")] = 0.95,
    seed: opt.Seed = 0,
    threads: opt.Threads = None,
    max_draws: opt.MaxDraws = None,
    out: Annotated[Path | None, typer.Option(help="Directory for the report; by default samplecx-report.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 if a claim fails.")] = False,
    as_json: opt.Json = False,
) -> None:
    """Verify claims by simulation, and write a report."""
    opt.validate_directory(out)
    keywords: dict[str, Any] = {"claim": claim, "part": part, "problem": problem, "models": models or ()}
    keywords.update(thorough=thorough, confidence=confidence, seed=seed, threads=threads)
    keywords.update(settings=opt.parse_settings(settings), max_draws=opt.parse_count("max_draws", max_draws))
    with show_progress() as progress:
        verdicts = sx.verify(sources or [], **keywords, progress=progress)
    _output_verdicts(verdicts, as_json, out)
    if strict and verdicts.failures:
        raise typer.Exit(1)


@commands.command("bounds")
def run_bounds(
    sources: Sources = None,
    eps: Annotated[float | None, typer.Option(help="Solve one claim for the n that it gives at this error.")] = None,
    n: Annotated[float | None, typer.Option("--n", help="Solve one claim for its error at this n.")] = None,
    delta: Annotated[float | None, typer.Option(help="By default the claim's own.")] = None,
    problem: OtherProblem = None,
    models: Models = None,
    settings: opt.Settings = None,
    latex: Annotated[bool, typer.Option("--latex", help="Print the formulas as LaTeX.")] = False,
    as_json: opt.Json = False,
) -> None:
    """List and typeset claims, or solve one for n or eps."""
    sources = sources or []
    if eps is None and n is None:
        dialect = "latex" if latex else None if as_json else "text"
        _print_claims([{"id": claim.id} | describe_claim(claim, dialect) for claim in select_claims(sources)], as_json)
        return
    if len(sources) != 1:
        raise InputError(f"--eps and --n require exactly one claim id or file, got {len(sources)}")
    keywords: dict[str, Any] = {"eps": eps, "n": opt.parse_count("n", n), "delta": delta, "problem": problem}
    bound = sx.solve_bound(sources[0], **keywords, models=models or (), settings=opt.parse_settings(settings))
    if as_json:
        print_json(bound.to_dict())
    else:
        inputs = format_settings({name: x for name, x in bound.point.values.items() if name != bound.name})
        print_object(format_details(repr(bound), [("at", f"{bound.point.part.factory.name} {inputs}")]))


def _parse_varied_settings(assignments: list[str]) -> dict[str, Any]:
    varied: dict[str, Any] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        endpoints = [validation.parse_setting(endpoint) for endpoint in text.split(":")]
        if not text or len(endpoints) > 2:
            raise InputError(f"--vary requires NAME=A,B,C or NAME=MIN:MAX, got {assignment!r}")
        values = [validation.parse_setting(value) for value in text.strip("[]").split(",")]
        varied[name] = dict(zip(("min", "max"), endpoints, strict=True)) if len(endpoints) == 2 else values
    return varied


@commands.command("sweep")
@opt.add_search_options
def run_sweep(
    search: opt.SearchOptions,
    problem: opt.Problem,
    vary: Annotated[list[str], typer.Option(metavar="NAME=A,B,C | NAME=MIN:MAX", help="Give it once or twice.")],
    estimator: Annotated[str | None, typer.Option("--estimator", "-e", help="By default the problem's own.")] = None,
    eps: opt.Eps = None,
    rel_eps: opt.RelEps = None,
    delta: opt.Delta = 0.05,
    settings: opt.Settings = None,
    quantity: Annotated[str, typer.Option(help="n, or another quantity that a claim can bound.")] = "n",
    against: Annotated[str, typer.Option(help="For errors: target, or the estimator's own mean.")] = "target",
    claims: Annotated[list[str] | None, typer.Option("--claim", help="An id prefix or a file to overlay.")] = None,
) -> None:
    """Vary one or two settings, and fit exponents."""
    fixed: dict[str, Any] = {"eps": eps, "rel_eps": rel_eps, "delta": delta} | opt.parse_settings(settings)
    with search.open_run_context() as keywords:
        keywords.update(vary=_parse_varied_settings(vary), quantity=quantity, against=against, claims=claims or ())
        if conflicts := fixed.keys() & {*keywords, "problem", "estimator"}:
            raise InputError(f"--set does not accept {min(conflicts)!r}, which is an option of sweep, not a setting")
        result = sx.sweep(problem, estimator, **keywords, **fixed)
    output_result(result, search.as_json, search.out, has_figure=True)


@commands.command("problems")
def list_problems(as_json: opt.Json = False) -> None:
    """List the built-in problems and their settings."""
    rows: list[dict[str, Any]] = [
        {"name": x, "summary": registry.get_summary(x), "settings": registry.get_default_settings(x)}
        for x in registry.BUILTIN_PROBLEMS
    ]
    if as_json:
        print_json({"problems": rows})
        return
    settings = (" ".join(f"{name}={value}" for name, value in row["settings"].items()) for row in rows)
    cells = [[row["name"], f"{row['summary']}\n{defaults}\n"] for row, defaults in zip(rows, settings, strict=True)]
    _print_table(["problem", "description and settings"], cells)
