"""The base class of every result type: JSON conversion, equality and saving."""

import html
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from samplecx.formatting import convert_to_json_value
from samplecx.storage.output_directory import OutputDirectory, RunKey

type JsonObject = dict[str, Any]

# The `metadata` of a dataclass field that `to_dict` omits. The field needs a default, which older files receive.
SAVED_ONLY = {"json": "saved only"}
UNSAVED = {"json": "unsaved"}


class Interval(NamedTuple):
    """A confidence interval with integer or float endpoints. `high` is None if it is unbounded above."""

    low: Any
    high: Any


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BaseResult:
    """A result that can be saved as JSON, with one key for each field, and loaded with `read_result`.

    A subclass is a dataclass with `frozen=True, eq=False, repr=False`, whose annotations determine how it is loaded.
    """

    type_tag: ClassVar[str]  # the value of the JSON key "type", and the stem of the file names
    companion_suffixes: ClassVar[tuple[str, ...]] = ("png",)  # of the files that `--out` writes beside the JSON

    versions: Mapping[str, str] | None = field(default=None, metadata=UNSAVED)  # None unless the result was loaded

    @property
    def interrupted(self) -> bool:
        return False

    @property
    def cut_short(self) -> bool:
        return False

    @property
    def run_key(self) -> RunKey | None:
        """The key that matches this result with its resumed run, or None if the inputs have no digest."""
        return None

    def collect_fields(self, metadata: Mapping[str, str] | None = None) -> JsonObject:
        """Return the fields of `to_dict` by name or, if `metadata` is passed, the non-None fields marked with it."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.metadata == (metadata or {})}
        return {name: value for name, value in values.items() if value is not None or metadata is None}

    def to_dict(self) -> JsonObject:
        """Return the JSON object that `--json` prints, with None for NaN and infinity."""
        return convert_to_json_value({"type": self.type_tag} | self.collect_fields())

    def to_saved_dict(self) -> JsonObject:
        """Return the JSON object that `save` writes, which adds the `SAVED_ONLY` fields to `to_dict()`."""
        return self.to_dict() | convert_to_json_value(self.collect_fields(SAVED_ONLY))

    @classmethod
    def restore_fields(cls, saved: JsonObject) -> JsonObject:
        """Return each field's JSON value from the file content `saved`. Override it if the file layout differs."""
        return saved

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Write JSON for `read_result` to `directory`, and return its path. No other result is overwritten."""
        return self.write_files(OutputDirectory(Path(directory)))[0]

    def write_files(self, directory: OutputDirectory, companions: Iterable[tuple[str, bytes]] = ()) -> list[Path]:
        """Write the JSON file and each (suffix, content) of `companions` to `directory`, and return their paths."""
        names = {suffix: f"{self.type_tag}.{suffix}" for suffix in self.companion_suffixes}
        files = ((names[suffix], content) for suffix, content in companions)
        values = self.to_saved_dict() | {"versions": self.versions}
        paths = directory.write_run(f"{self.type_tag}.json", values, list(names.values()), files, self.run_key)
        return list(paths.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()


def format_html_table(caption: str, rows: Iterable[Sequence[str]]) -> str:
    """Return `rows` as an HTML table in which the first cell of each row is its heading."""

    def format_cell(text: str, tag: str = "td") -> str:
        return f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>'

    body = "".join(f"<tr>{format_cell(heading, 'th')}{''.join(map(format_cell, row))}</tr>" for heading, *row in rows)
    return f"<div><p><strong>{html.escape(caption)}</strong></p><table>{body}</table></div>"
