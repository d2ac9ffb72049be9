"""The commands `n`, `accuracy`, `compare`, `uniform` and `stationary`, which estimate errors on one problem."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import samplecx as sx
from samplecx.cli import options as opt
from samplecx.cli.output import output_result, show_progress
from samplecx.errors import InputError
lazy from samplecx.claims.bounds import parse_inline_claims
lazy from samplecx.readers.files import read_parameters
lazy from samplecx.readers.loader import load_problem_and_estimator

commands = typer.Typer()

_ESTIMATOR_HELP = "value, reinforce, gpomdp, hessian or liu-hessian."
Radius = Annotated[float, typer.Option(help="The radius of the ball, whose center is theta = 0.")]
Replications = Annotated[int, typer.Option(help="The number of independent replications at the given n.")]


@commands.command("n")
@opt.add_search_options
def run_sample_complexity(
    search: opt.SearchOptions,
    problem: opt.Problem,
    estimator_name: opt.Estimator = None,
    eps: opt.Eps = None,
    rel_eps: opt.RelEps = None,
    cosine: opt.Cosine = None,
    delta: opt.Delta = 0.05,
    settings: opt.Settings = None,
    upper: Annotated[list[str] | None, typer.Option(metavar="FORMULA", help="An upper bound on n* to check.")] = None,
    lower: Annotated[list[str] | None, typer.Option(metavar="FORMULA", help="A lower bound on n* to check.")] = None,
    papers: Annotated[bool, typer.Option("--bounds", help="Compare the result with the papers' bounds.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 if a bound is violated.")] = False,
) -> None:
    """Find the smallest n with Pr(‖error‖ ≥ eps) ≤ delta."""
    loaded, estimator = load_problem_and_estimator(problem, estimator_name, opt.parse_settings(settings))
    if has_bounds := upper or lower or papers:
        if cosine is not None:
            raise InputError(f"--upper, --lower and --bounds require --eps or --rel-eps, got --cosine {cosine}")
        parse_inline_claims(loaded, upper or (), lower or ())  # rejects an invalid formula before the search starts
    with search.open_run_context() as keywords:
        keywords.update(eps=eps, rel_eps=rel_eps, cosine=cosine, delta=delta)
        result = sx.sample_complexity(loaded, estimator, **keywords)
    bounds = []
    if has_bounds and not result.cut_short:
        bounds = sx.bounds_beside(loaded, result, upper=upper or (), lower=lower or (), papers=papers)
        result = replace(result, bounds=[bound.to_dict() for bound in bounds])
    output_result(result, search.as_json, search.out, has_figure=result.curve is not None)
    if strict and any(bound.verdict == sx.VerdictKind.VIOLATED for bound in bounds):
        raise typer.Exit(1)


@commands.command("accuracy")
@opt.add_search_options
def run_accuracy(
    search: opt.SearchOptions,
    problem: opt.Problem,
    sample_size: Annotated[float, typer.Option("--n", "-n", help="The number of draws that are averaged.")],
    estimator_name: opt.Estimator = None,
    eps: opt.Eps = None,
    rel_eps: opt.RelEps = None,
    cosine: opt.Cosine = None,
    delta: Annotated[float | None, typer.Option(help="The failure probability allowed; by default 0.05.")] = None,
    settings: opt.Settings = None,
) -> None:
    """Estimate the error eps at sample size n or, with --eps, the failure probability."""
    has_tolerance = (eps, rel_eps, cosine) != (None, None, None)
    if delta is not None and has_tolerance:
        raise InputError(f"--delta {delta} conflicts with --eps, --rel-eps and --cosine, from which delta is computed")
    loaded, estimator = load_problem_and_estimator(problem, estimator_name, opt.parse_settings(settings))
    n = opt.parse_count("n", sample_size) or 0
    with search.open_run_context() as keywords:
        result = (
            sx.failure_probability(loaded, estimator, n=n, eps=eps, rel_eps=rel_eps, cosine=cosine, **keywords)
            if has_tolerance
            else sx.accuracy(loaded, estimator, n=n, delta=0.05 if delta is None else delta, **keywords)
        )
    output_result(result, search.as_json, search.out, has_figure=not has_tolerance and result.eps is not None)


@commands.command("compare")
@opt.add_search_options
def run_comparison(
    search: opt.SearchOptions,
    problem: opt.Problem,
    estimators: Annotated[list[str] | None, typer.Option("--estimator", "-e", help="Repeatable; default: all.")] = None,
    eps: opt.Eps = None,
    rel_eps: opt.RelEps = None,
    cosine: opt.Cosine = None,
    delta: opt.Delta = 0.05,
    settings: opt.Settings = None,
    thetas: Annotated[Path | None, typer.Option(help="A .npy file with one theta per checkpoint.")] = None,
) -> None:
    """Find which estimator requires the fewest rollouts."""
    loaded = sx.load(problem, **opt.parse_settings(settings))
    with search.open_run_context() as keywords:
        keywords.update(eps=eps, rel_eps=rel_eps, cosine=cosine, delta=delta, thetas=thetas and read_parameters(thetas))
        comparison = sx.compare(loaded, estimators or None, **keywords)
    output_result(comparison, search.as_json, search.out, has_figure=True)


@commands.command("uniform")
def estimate_uniform_error(
    problem: opt.Problem,
    estimator: Annotated[str | None, typer.Option("--estimator", "-e", help=_ESTIMATOR_HELP)] = None,
    n: Annotated[float | None, typer.Option("--n", help="Find the largest error at this n.")] = None,
    eps: Annotated[float | None, typer.Option(help="Find the n at which the largest error is below this.")] = None,
    radius: Radius = 1.0,
    delta: opt.Delta = 0.05,
    settings: opt.Settings = None,
    against: Annotated[str, typer.Option(help="target, or the estimator's own mean.")] = "target",
    replications: Replications = 200,
    points: Annotated[int, typer.Option(help="The number of fixed thetas that are evaluated first.")] = 48,
    steps: Annotated[int, typer.Option(help="The number of random-search steps from the best of them.")] = 100,
    precision: opt.Precision = 0.25,
    confidence: opt.Confidence = 0.95,
    seed: opt.Seed = 0,
    threads: opt.Threads = None,
    max_draws: opt.MaxDraws = None,
    out: opt.Out = None,
    as_json: opt.Json = False,
) -> None:
    """Estimate an MDP estimator's maximum error over a ball of parameters."""
    loaded = sx.load(problem, **opt.parse_settings(settings))
    keywords: dict[str, Any] = {"eps": eps, "radius": radius, "delta": delta, "against": against, "seed": seed}
    keywords.update(replications=replications, points=points, steps=steps, precision=precision, confidence=confidence)
    keywords.update(n=opt.parse_count("n", n), max_draws=opt.parse_count("max_draws", max_draws))
    with show_progress() as progress:
        result = sx.uniform(loaded, estimator, **keywords, threads=threads, progress=progress)
    output_result(result, as_json, out, has_figure=result.suprema.size > 0)


@commands.command("stationary")
def run_stationary_points(
    problem: opt.Problem,
    n: Annotated[float, typer.Option("--n", help="The rollout count of the empirical objective.")],
    radius: Radius = 1.0,
    delta: opt.Delta = 0.05,
    settings: opt.Settings = None,
    replications: Replications = 200,
    seed: opt.Seed = 0,
    threads: opt.Threads = None,
    out: opt.Out = None,
    as_json: opt.Json = False,
) -> None:
    """Match an MDP's stationary points with those of its empirical objective."""
    loaded = sx.load(problem, **opt.parse_settings(settings))
    keywords: dict[str, Any] = {"radius": radius, "delta": delta, "replications": replications, "seed": seed}
    result = sx.stationary_points(loaded, n=opt.parse_count("n", n) or 0, threads=threads, **keywords)
    output_result(result, as_json, out, has_figure=bool(result.points))
