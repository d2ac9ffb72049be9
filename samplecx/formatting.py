"""Conversion of values to display text and to JSON values."""

import math
import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

from samplecx.errors import InputError

# C0, DEL and C1; line separators and bidirectional overrides; the surrogates that stand for a path's undecodable bytes
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_PER_UNIT = {"years": 365.25 * 86400, "days": 86400, "hours": 3600, "minutes": 60}


def escape_control_characters(text: str, keep: str = "") -> str:
    """Replace each control character that is not in `keep` with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def unescape_text(text: str) -> str:
    """Decode the Python escape sequences in `text`."""
    try:
        return text.encode("ascii", "backslashreplace").decode("unicode_escape")
    except UnicodeDecodeError as error:
        raise InputError(f"invalid escape sequence in {text!r}: {error.reason}") from None


def format_count(count: float) -> str:
    return f"{round(count):,}" if count < 1e9 else f"{float(count):.3g}"


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, as in "1,200" and "2.5e-7". None gives an empty string."""
    if value is not None and 10**digits <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return "" if value is None else re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def format_settings(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={list(x) if isinstance(x, tuple) else x}" for name, x in values.items())


def format_interval(low: int, high: int | None) -> str:
    return f"at least {low:,}" if high is None else f"in [{low:,}, {high:,}]"


def format_details(headline: str, rows: list[tuple[str, str]]) -> str:
    return "\n".join(map(escape_control_characters, [headline, *(f"  {name:<10} {text}" for name, text in rows)]))


def format_table(rows: list[list[str]]) -> list[str]:
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows]


def convert_to_json_value(value: Any) -> Any:
    """Convert `value` to dicts, lists and scalars, with None for NaN and infinity."""
    if isinstance(value, Enum):
        return value.value
    if is_dataclass(value):
        return convert_to_json_value(value.to_dict() if hasattr(value, "to_dict") else vars(value))
    if isinstance(value, Mapping):
        return {str(key): convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json_value(item) for item in value]
    if hasattr(value, "tolist"):
        return convert_to_json_value(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, length in _SECONDS_PER_UNIT.items() if seconds >= 2 * length), "s")
    return f"{float(f'{max(seconds / _SECONDS_PER_UNIT.get(unit, 1), 1):.2g}'):,.0f} {unit}"
