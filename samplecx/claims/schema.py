"""The schema of a claim, which is the same in a claim file and in Python."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, ValidateAs, field_validator, model_validator

from samplecx.claims.formulas.parser import Condition, Formula
from samplecx.claims.problem_factory import ProblemFactory, create_factory
from samplecx.claims.quantities.context import ProblemKind
from samplecx.claims.quantities.registry import AGAINST_VALUES, QUANTITIES, Quantity
from samplecx.errors import InputError
from samplecx.validation import validate_choice

type ParsedFormula = Annotated[Formula, ValidateAs(str, Formula.from_text)]
MAX_LET_COUNT = 100


@dataclass(frozen=True, eq=False)
class Part:
    """One `[[claim.over]]` table with its problem and estimator. `number` is its 1-based index."""

    factory: ProblemFactory
    estimator: str | None
    over: dict[str, Any]
    number: int = 1
    is_only_part: bool = True


class Claim(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True):
    """A bound on a quantity. Its fields, apart from `file` and `in_catalog`, are the keys of a claim file."""

    id: str
    problem: object = None  # with `estimator`, the default for each of `parts`
    estimator: str | None = None
    upper: ParsedFormula | None = None
    lower: ParsedFormula | None = None
    assume: tuple[Annotated[Condition, ValidateAs(str, Condition.from_text)], ...] = ()
    quantity: Annotated[str, AfterValidator(lambda x: validate_choice("name", x.replace(" ", "_"), QUANTITIES))] = "n"
    of: ParsedFormula | None = None
    against: Annotated[str, AfterValidator(lambda x: validate_choice("value", x, AGAINST_VALUES))] = "target"
    rate: bool = False  # only the bound's exponents are claimed
    tight: bool = False  # the exponents are claimed from both sides
    toward: dict[str, float] = {}
    systems: tuple[Annotated[str, AfterValidator(str.lower)], ...] = ()  # if any, the only problems allowed
    problem_kind: ProblemKind | None = None  # the family that it applies to; `bounds_beside` selects by it
    source: str = ""
    status: str = "as printed"
    reading: str = ""
    parts: Annotated[tuple[Part, ...], ValidateAs(list[dict[str, Any]], tuple)] = pydantic.Field(alias="over")
    let: dict[str, ParsedFormula] = {}
    file: Path | None = None
    in_catalog: bool = False

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @field_validator("parts")
    @classmethod
    def _build_parts(cls, tables: tuple[dict[str, Any], ...], info: pydantic.ValidationInfo) -> tuple[Part, ...]:
        parts = []
        for number, over in enumerate(map(dict, tables), 1):
            factory = create_factory(over.pop("problem", info.data.get("problem")))
            if isinstance(estimator := over.pop("estimator", info.data.get("estimator")), list | dict):
                raise InputError(f"estimator must be one name, got {estimator!r}; use one [[claim.over]] per name")
            parts.append(Part(factory, estimator, over, number, is_only_part=len(tables) == 1))
        return tuple(parts)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        quantity = self.quantity_definition
        if (self.upper is None) == (self.lower is None):
            raise InputError(f"expected exactly one of upper and lower, got {'both' if self.upper else 'neither'}")
        if quantity.takes_formula != (self.of is not None):
            raise InputError(f"quantity {self.quantity!r} {'does not accept' if self.of else 'requires'} the key `of`")
        if quantity.is_upper_only and self.lower:
            raise InputError(f"quantity {self.quantity!r} allows only an upper bound, got lower = {self.lower.text!r}")
        if (self.tight or self.toward) and not self.rate:
            raise InputError(f"the key {'tight' if self.tight else 'toward'} requires rate = true, got rate = false")
        if self.against not in quantity.against_values:
            raise InputError(f"against = {self.against!r} does not apply to the quantity {self.quantity}")
        if not all(limit > -math.inf for limit in self.toward.values()):
            raise InputError(f"each limit under toward must be a finite number or inf, got {self.toward}")
        if len(self.let) > MAX_LET_COUNT:
            raise InputError(f"let must have at most {MAX_LET_COUNT} formulas, got {len(self.let)}")
        if invalid_names := [name for name in self.let if not name.isidentifier()]:
            raise InputError(f"each name under let must be an identifier, got {invalid_names[0]!r}")
        if not self.parts:
            raise InputError("over must have at least one table, got an empty list")
        return self

    @property
    def quantity_definition(self) -> Quantity:
        return QUANTITIES[self.quantity]

    @property
    def side(self) -> Literal["upper", "lower"]:
        return "upper" if self.upper else "lower"

    @property
    def bound(self) -> Formula:
        return getattr(self, self.side)

    @property
    def source_location(self) -> str:
        return f"{self.file}, claim {self.id!r}" if self.file else f"claim {self.id!r}"

    @property
    def relation(self) -> str:
        signs = {"upper": "≲", "lower": "≳"} if self.rate else {"upper": "≤", "lower": "≥"}
        return "≍" if self.tight else signs[self.side]

    @property
    def variables(self) -> set[str]:
        return {name for f in (self.bound, self.of, *self.assume, *self.let.values()) if f for name in f.variables}

    def with_parts(self, parts: Iterable[Part]) -> Self:
        return self.model_copy(update={"parts": tuple(parts)})

    def __repr__(self) -> str:
        return f"<claim {self.id}: {self.quantity} {self.relation} {self.bound.text}>"

    __str__ = __repr__


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def normalize_keys(table: dict[str, Any], known_keys: Collection[str]) -> dict[str, Any]:
    """Return `table` with its keys in lower case. Reject a key that is not in `known_keys`, or is repeated."""
    normalized = {validate_choice("key", key, known_keys): value for key, value in table.items()}
    if len(normalized) < len(table):
        raise InputError(f"keys must be unique when letter case is ignored, got {', '.join(table)}")
    return normalized


def parse_claim(table: object) -> Claim:
    if isinstance(table, dict):
        keys = [field.alias or name for name, field in Claim.model_fields.items() if name not in ("file", "in_catalog")]
        table = {"over": {}} | normalize_keys(table, keys)
        table |= {key: [table[key]] for key in ("assume", "systems", "over") if isinstance(table.get(key), str | dict)}
    try:
        return Claim.model_validate(table)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        message = str(first["ctx"]["error"]) if first["type"] == "value_error" else first["msg"]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{key}: {message}" if key else message) from None


def claim(id: str = "inline", **keys: Any) -> Claim:
    """Return a claim with the `keys` of a claim file. `problem` may also be a problem, or a function of settings."""
    return parse_claim({"id": id, "status": "as given", **keys})
