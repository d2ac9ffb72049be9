"""Shell commands that reproduce a finding with the same draws."""

import json
import shlex

from samplecx import validation
from samplecx.claims.decision import TESTS_PER_POINT, Finding
from samplecx.claims.evidence import EvidenceKind
from samplecx.claims.grid import Values
from samplecx.claims.measurement_cache import MeasurementCache
from samplecx.claims.schema import Claim, Part
from samplecx.formatting import escape_control_characters
from samplecx.readers.loader import is_python_model


def _format_path(path: object) -> str:
    """Return `path` as a positional argument that cannot be parsed as an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _format_setting(name: str, value: object) -> str:
    """Return the argument of `--set`: NAME=VALUE if that parses back to `value`, otherwise NAME:=JSON."""
    value = json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else list(x)))
    json_text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    text = json_text if isinstance(value, list) else str(value)
    return f"{name}={text}" if repr(validation.parse_setting(text)) == repr(value) else f"{name}:={json_text}"


def _format_command(cache: MeasurementCache, arguments: list[object], settings: Values, *options: object) -> str:
    """Return a POSIX shell command for `arguments` and `settings`, with `--escaped` for any control characters."""
    set_options = [text for name, value in settings.items() for text in ("--set", _format_setting(name, value))]
    draw_limit = ["--max-draws", cache.max_draws] if cache.max_draws else []
    texts = list(map(str, [*arguments, *set_options, *options, "--seed", cache.seed, *draw_limit]))
    if any(escape_control_characters(text) != text for text in texts):
        texts = ["--escaped", *(escape_control_characters(text.replace("\\", "\\\\")) for text in texts)]
    return shlex.join(["samplecx", *texts])


def format_claim_command(
    cache: MeasurementCache, claim: Claim, part: Part | None, settings: Values, point_count: int, thorough: bool = False
) -> str | None:
    """Return the command that verifies `claim` or one `part` of it, or None if either was defined in Python.

    The command's confidence level preserves this run's alpha for each of `point_count` points.
    """
    parts = [part] if part else claim.parts
    if not (claim.file or claim.in_catalog) or not all(each.factory.is_loadable for each in parts):
        return None
    arguments: list[object] = ["verify", *([_format_path(claim.file)] if claim.file else []), "--claim", claim.id]
    arguments += ["--thorough"] if thorough else []
    problems = list(dict.fromkeys(each.factory.name for each in parts))
    if len(problems) == 1:
        arguments += ["--problem", problems[0]]
    else:
        arguments += [argument for model in filter(is_python_model, problems) for argument in ("--model", model)]
    arguments += ["--part", parts[0].number] if len(parts) == 1 and not parts[0].is_only_part else []
    confidence = round(1 - TESTS_PER_POINT * max(point_count, 1) * cache.alpha, 15)
    return _format_command(cache, arguments, settings, "--confidence", confidence)


def format_finding_command(cache: MeasurementCache, claim: Claim, finding: Finding) -> str | None:
    """Return a `samplecx n` command if only the search for n* decided `finding`, and otherwise `samplecx verify`."""
    point, case, result = finding.point, finding.point.case, finding.result
    is_from_search = finding.evidence.kind in (EvidenceKind.INTERVAL, EvidenceKind.BIAS)
    if not (case and result and is_from_search and case.factory.is_loadable):
        return format_claim_command(cache, claim, point.part, point.values, point_count=1)
    estimator = cache.get_context(case).estimator
    arguments: list[object] = ["n", _format_path(case.factory.name), *(["-e", estimator] if estimator else [])]
    arguments += ["--eps", result.eps, "--delta", result.delta]
    options = "--precision", cache.precision, "--confidence", cache.search_options["confidence"]
    return _format_command(cache, arguments, dict(case.settings), *options)
