"""Reading and selecting claims from the catalog in `bounds/` and from the user's claim files."""

import tomllib
from collections.abc import Collection, Iterable
from copy import replace
from functools import cache
from importlib import resources
from pathlib import Path

from samplecx import validation
from samplecx.claims.problem_factory import create_factory
from samplecx.claims.schema import Claim, Part, normalize_keys, parse_claim, prefix_errors
from samplecx.errors import InputError
from samplecx.problems.builtin.registry import BUILTIN_PROBLEMS
from samplecx.readers.loader import is_python_model

type ClaimSource = str | Path | Claim
MAX_FILE_BYTES = 1 << 20


def _parse_claims(text: str) -> list[Claim]:
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"invalid TOML: {error}") from None
    if not (tables := normalize_keys(document, ["claim"]).get("claim")):
        raise InputError("expected at least one [[claim]] table, found none")
    claims = []
    for number, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
        with prefix_errors(f"claim {table.get('id', number) if isinstance(table, dict) else number!r}"):
            claims.append(parse_claim(table))
    return claims


def _resolve_problem_path(part: Part, file: Path) -> Part:
    """Return `part` with a relative problem path resolved against the directory of the claim `file`."""
    if part.factory.source is None:
        return part
    if "\0" in (name := str(part.factory.source).strip()):
        raise InputError(f"{file}: problem {name!r} contains a null character")
    if name.lower() in BUILTIN_PROBLEMS:
        name = name.lower()
    elif "." in name and not name.lower().startswith("gym:"):
        name = str(file.parent / name)
    return replace(part, factory=create_factory(name))


def read_claims(file: Path) -> list[Claim]:
    if "\0" in str(file):
        raise InputError(f"cannot read {str(file)!r}: the path contains a null character")
    try:
        with file.open("rb") as stream, prefix_errors(file):
            if len(content := stream.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise InputError(f"the file exceeds the limit of {MAX_FILE_BYTES >> 20} MB for a claim file")
            claims = _parse_claims(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text, which TOML requires; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{file} is nested too deeply to parse") from None
    return [replace(c, file=file).with_parts(_resolve_problem_path(part, file) for part in c.parts) for c in claims]


def _compute_model_key(model: str) -> tuple[Path | str, str]:
    path, _, member = (model, "", "") if model.lower().endswith(".py") else model.rpartition(":")
    return path if path.lower().startswith("gym:") else Path(path).resolve(), member


def reject_unlisted_models(claim: Claim, models: Collection[str]) -> None:
    """Raise `InputError` if `claim` is from a file and names a Python model that is not in the allow-list `models`."""
    for name in (part.factory.name for part in claim.parts if claim.file):
        if is_python_model(name) and _compute_model_key(name) not in map(_compute_model_key, models):
            raise InputError(
                f"{claim.source_location} would run the Python code in {name}; pass --model {name} to allow it"
            )


@cache
def load_catalog() -> tuple[Claim, ...]:
    files = sorted((f for f in resources.files("samplecx.catalog").iterdir() if f.name.endswith(".toml")), key=str)
    return tuple(replace(claim, in_catalog=True) for file in files for claim in _parse_claims(file.read_text("utf-8")))


def select_claims(*groups: ClaimSource | Iterable[ClaimSource]) -> list[Claim]:
    """Return the claims selected by `groups` of claims, file paths or catalog id prefixes; by default the catalog."""
    sources = (x for group in groups for x in ([group] if isinstance(group, str | Path | Claim) else group))
    selected: dict[str, Claim] = {}
    for source in dict.fromkeys(x if isinstance(x, Claim) else str(x) for x in sources) or [""]:
        if isinstance(source, Claim):
            matches = [source]
        elif source.lower().endswith(".toml") or Path(source).is_file():
            matches = read_claims(Path(source))
        elif not (matches := [claim for claim in load_catalog() if claim.id.lower().startswith(source.lower())]):
            raise validation.build_name_error("claim", source, [claim.id for claim in load_catalog()])
        for claim in matches:
            if selected.setdefault(claim.id, claim) is not claim:
                raise InputError(f"{claim.source_location}: the id {claim.id!r} is used twice")
    return list(selected.values())
