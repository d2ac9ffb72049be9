"""Parsing of numbers in table cells, with locale-dependent separators and currency symbols."""

import math
import re
from collections.abc import Iterable

_MISSING_VALUES = {"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "-", "#num!", "#div/0!", "#value!"}
_KEYWORD_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "inf": math.inf, "-inf": -math.inf}
_SYMBOL_TRANSLATION = str.maketrans("\u2212\u2013", "--", "\u00a0\u2009\u202f\u2019'$€£")
_SPACED_THOUSANDS = re.compile(r"(?<=\d) (?=\d{3}(?!\d))")
_NUMBER = re.compile(r"([-+]?)(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)? ?(%|/ ?[1-9]\d*)?")
_GROUPED_DIGITS = {".": re.compile(r"[1-9]\d{0,2}(,\d{3})+"), ",": re.compile(r"[1-9]\d{0,2}(\.\d{3})+")}


def is_missing_value(cell: str) -> bool:
    return cell.strip().lower() in _MISSING_VALUES


def is_text(cell: str) -> bool:
    """Return True if `cell` is neither a missing value nor a number under either decimal mark."""
    return not is_missing_value(cell) and math.isnan(parse_number(cell, ".")) and math.isnan(parse_number(cell, ","))


def is_integer(cell: str) -> bool:
    return cell.strip().removeprefix("-").isdecimal()


def parse_number(cell: str, decimal: str) -> float:
    """Parse `cell` as a decimal, fraction or percentage, with optional thousands separators. Return NaN on failure."""
    text = _SPACED_THOUSANDS.sub("", cell.translate(_SYMBOL_TRANSLATION).strip().lower())
    if not (match := _NUMBER.fullmatch(f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text)):
        return _KEYWORD_VALUES.get(text, math.nan)
    sign, digits, exponent, divisor = match.groups("")
    integer, _, fraction = digits.partition(decimal)
    if _GROUPED_DIGITS[decimal].fullmatch(integer):
        integer = re.sub("[.,]", "", integer)
    if not (integer + fraction).isdecimal():
        return math.nan
    return float(f"{sign}{integer}.{fraction}{exponent}") / (100 if divisor == "%" else float(divisor[1:] or 1))


def find_decimal_marks(cells: Iterable[str]) -> dict[str, str]:
    """Map each decimal mark to one of `cells` that requires it, and "?" to an ambiguous one, such as 1,234."""
    examples: dict[str, str] = {}
    for cell in cells:
        point, comma = parse_number(cell, "."), parse_number(cell, ",")
        if point != comma and not (math.isnan(point) and math.isnan(comma)):
            examples.setdefault("." if math.isnan(comma) else "," if math.isnan(point) else "?", cell.strip())
    return examples
