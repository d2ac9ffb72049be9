"""Normalisation of a text table or workbook into UTF-8 text with one record on each line.

A line that contains a number may be a data row, so it is parsed, rejected, or reported in `skip_lines`.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import pandas as pd

from samplecx import validation
from samplecx.concurrency import suppress_warnings
from samplecx.errors import InputError
from samplecx.readers.base import require_extra

MAX_TEXT_BYTES, MAX_WORKBOOK_BYTES = 2 << 30, 100 << 20
_MIN_HEAD_LINES, _MAX_HEAD_LINES = 10, 200
_MAX_HEAD_BYTES = 1 << 17
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # by priority: the library's own ranking assumes prose
_MARKS = {".": ".", ",": ",", "point": ".", "comma": ","}  # by value of the setting `decimal`
_NUMERIC_CELL = r"(?<![^{0}\n])[^{0}\na-zA-Z\d]*+\d[^{0}\na-df-zA-DF-Z]*+(?![^{0}\n])"
_HASH_LINE = re.compile(rb"#(?!N/A|[A-Z/0]+[!?])")  # #N/A and #NUM! are Excel's error values
_NOT_QUOTE_OR_NEWLINE = bytes(set(range(256)) - set(b'"\n'))


class Line(NamedTuple):
    number: int  # from 1
    cells: list[str]  # without trailing empty cells, and without a comment's "#"


class Table:
    """A normalised table: its text `data`, its separator, and `head`, its first lines split into cells."""

    def __init__(self, path: Path, sheet: object, decimal: object, skip_lines: Collection[int]) -> None:
        self.is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
        max_size = MAX_WORKBOOK_BYTES if self.is_workbook else MAX_TEXT_BYTES
        if (size := path.stat().st_size) > max_size:
            raise InputError(f"the file has {size:,} bytes, over the limit of {max_size >> 20:,} MB for its format")
        self.decimal = None if decimal is None else _MARKS[validation.validate_choice("decimal", decimal, _MARKS)]
        original, self.sheet = _read_sheet(path, sheet) if self.is_workbook else (path.read_bytes(), None)
        data = _decode_text(original)
        if skip_lines:
            data = b"\n".join(b"" if number in skip_lines else x for number, x in enumerate(data.split(b"\n"), 1))
        self.separator = (
            "," if self.is_workbook else _detect_separator(list(_read_first_lines(data).values()), self.decimal)
        )
        self._numeric_cell = re.compile(_NUMERIC_CELL.format(self.separator).encode())
        self.data = self._repair_quotes(data)
        self.path = path if self.data is original and not self.is_workbook else None  # pandas reads a path in parallel
        head = _read_first_lines(self.data)
        self.comments = self._remove_comments(list(head.values()))
        self.skipped_lines = {*skip_lines, *(number for number, text in self.comments.items() if self.has_number(text))}
        rows = {n: self._split_line(text.lstrip("# ") if n in self.comments else text) for n, text in head.items()}
        self.column_count = max(map(len, rows.values()), default=0)
        widths = {number: 1 + max(i for i, cell in enumerate(row) if cell) for number, row in rows.items() if any(row)}
        self.head = [Line(number, rows[number][:width]) for number, width in widths.items()]
        if not self.head:
            raise InputError("the file is empty; expected a transition table or rows of gradient estimates")

    def has_number(self, line: bytes) -> bool:
        return self._numeric_cell.search(line) is not None

    def _split_line(self, line: str) -> list[str]:
        """Split `line` into cells without pandas, which would be slower at this than at parsing a wide table's rows."""
        text = " ".join(line.split()) if self.separator == " " else line
        try:
            return [cell.strip() for cell in next(csv.reader([text], delimiter=self.separator, skipinitialspace=True))]
        except csv.Error as error:
            raise InputError(f"cannot split the line {line!r:.60} into cells: {error}") from None

    def _repair_quotes(self, data: bytes) -> bytes:
        """Join the lines of each quoted cell in `data`. A quote is literal if it is unclosed or would enclose a row."""
        quotes = data.translate(None, _NOT_QUOTE_OR_NEWLINE) if b'"' in data else b""
        if quotes.count(b'"') == 2 * quotes.count(b'""'):  # every line has an even number
            return data
        separator = self.separator.encode()
        number = self._numeric_cell.pattern + rb'(?<!")(?<!"\r)'  # a cell that does not end with the closing quote
        quoted = rb'"(?:[^"\n]|"")*+"|"(?:(?!%b)[^"]|"")*+"(?![^%b \r\n])' % (number, separator)

        def repair_cell(match: re.Match[bytes]) -> bytes:
            return re.sub(rb"\r?\n", b" ", match[1]) if match[1] else b'"%b"' % match[2].replace(b'"', b'""')

        return re.sub(rb'(?<![^%b\n]) *+(?:(%b)|("[^%b\r\n]*))' % (separator, quoted, separator), repair_cell, data)

    def _remove_comments(self, head: list[str]) -> dict[int, bytes]:
        """Replace the comments in `data` with empty lines, and return them by line number.

        A line that starts with "#" is a row, not a comment, if it has a row's cell count and contains a number.
        "# " always starts a comment, unless it also starts a cell within a line.
        """
        comments: dict[int, bytes] = {}
        if b"#" not in self.data:
            return comments
        rows = [line for line in head[len(head) // 2 :] if line[0] != "#" and self.has_number(line.encode())]
        min_cell_count = min((len(self._split_line(row.rstrip(self.separator))) for row in rows), default=0)
        separator = self.separator.encode()
        end = self.data.find(b"\n", self.data.rfind(b"#")) + 1 or len(self.data)  # of the last line with a "#"
        lines = self.data[:end].split(b"\n")
        has_hash_cells = self.data.find(separator + b"# ", 0, end) >= 0
        for index, line in enumerate(lines):
            if _HASH_LINE.match(line):
                is_row = line.count(separator) + 1 >= min_cell_count and self.has_number(line)
                if not is_row or (line[1:2] == b" " and not has_hash_cells):
                    comments[index + 1] = line
                    lines[index] = b""
        self.data = b"\n".join(lines) + memoryview(self.data)[end:]
        return comments


def _decode_text(data: bytes) -> bytes:
    """Return `data` as NFC-normalised UTF-8 in which every line ends with a line feed."""
    if not data.isascii():
        candidates = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf"))
        text = str(min(candidates, key=lambda candidate: _ENCODINGS.index(candidate.encoding)))
        data = unicodedata.normalize("NFC", text).encode()
    if b"\0" in data:
        raise InputError("not a text file (found a NUL byte); a workbook requires the suffix .xlsx, and an array .npy")
    return re.sub(rb"\r(?!\n)", b"\n", data) if b"\r" in data else data


def _read_sheet(path: Path, sheet: object) -> tuple[bytes, str | None]:
    """Return `sheet` of `path` as CSV, and its name if there are several. `sheet=None` selects the numeric sheet."""
    require_extra("openpyxl", "excel", "reading .xlsx")
    try:
        with suppress_warnings():  # openpyxl warns about unsupported styles
            frames = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except Exception as error:
        raise InputError(f"the file is not an Excel workbook, or is corrupt ({error})") from None
    if sheet is None:
        tails = {name: frame.tail(20).to_csv(header=False, index=False) for name, frame in frames.items()}
        counts = {name: len(re.findall(_NUMERIC_CELL.format(",") + ".*", text)) for name, text in tails.items()}
        if len(names := [name for name in frames if counts[name] > 1]) > 1:
            choices = validation.format_list(names)
            raise InputError(f"{len(names)} sheets contain numbers; select one with --set sheet=NAME, from {choices}")
        sheet = max(frames, key=counts.__getitem__)
    spellings = {name.lower(): name for name in frames}
    name = spellings[validation.validate_choice("sheet", str(sheet), spellings)]
    frame = frames[name].replace(r"[\r\n]+", " ", regex=True)
    return frame.to_csv(header=False, index=False).encode(), name if len(frames) > 1 else None


def _read_first_lines(data: bytes) -> dict[int, str]:
    """Return the first non-empty lines of `data` by line number."""
    lines = {}
    file = io.BytesIO(data)
    for number, line in enumerate(file, 1):
        if line.strip(b"\r\n\t ,;"):
            lines[number] = line.decode().rstrip("\r\n")
        if len(lines) >= (_MAX_HEAD_LINES if file.tell() < _MAX_HEAD_BYTES else _MIN_HEAD_LINES):
            break
    return lines


def _detect_separator(head: list[str], decimal: str | None) -> str:
    """Return a separator that delimits a number in most rows of `head`, preferring a constant column count."""
    lines = [line for line in head if not re.match(r"#( |\D*$)", line)]
    lines = [re.sub(r"(?<!\s)\s*+([,;|])\s*", r"\1", re.sub('"[^"]*"', "0", line).strip()) for line in lines]
    rows = [line for line in lines if re.search(r"\d", line)] or lines
    rows = rows[len(rows) // 3 :]

    def is_separator(separator: str) -> bool:
        count = sum(separator in row and bool(re.search(_NUMERIC_CELL.format(separator), row)) for row in rows)
        return 2 * count >= max(len(rows), 1) and separator != decimal

    candidates = list(filter(is_separator, "\t;|,")) or list(filter(is_separator, " "))
    return max(candidates, key=lambda x: len({line.count(x) for line in lines}) == 1, default="\x1f")  # one column
