"""Parsing of the rows below a table's header into columns of numbers or labels."""

import io
import itertools
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from samplecx import validation
from samplecx.concurrency import suppress_warnings
from samplecx.errors import InputError
from samplecx.readers.tables import cells
from samplecx.readers.tables.parser import Line, Table

_MAX_FOOTER_LINES = 10
_SAMPLED_CELL_COUNT = 500  # for the detection of the decimal mark
SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|mean|average|avg|median|std|var|min|max|count):?", re.IGNORECASE)


class Rows:
    """The non-empty lines after line `header_end`, except trailing notes. Columns are addressed by index."""

    def __init__(self, table: Table, header_end: int, header: list[Line]) -> None:
        self._table = table
        self._header_end = header_end
        leading_lines = enumerate(itertools.islice(io.BytesIO(table.data), header_end), 1)
        self.skipped_lines = table.skipped_lines | {number for number, text in leading_lines if table.has_number(text)}
        self.skipped_lines -= {line.number for line in header}
        no_rows_error = InputError(f"the table has no rows after line {header_end}")
        if not (sample := [line.cells for line in table.head if line.number > header_end]):
            raise no_rows_error
        self._marks = cells.find_decimal_marks(itertools.islice(itertools.chain(*sample), _SAMPLED_CELL_COUNT))
        decimal = table.decimal or ("," if self._marks.keys() - {"?"} == {","} else ".")
        self._decimal = "." if table.separator == "," else decimal  # a cell that pandas cannot parse stays text
        self.frame = frame = self._parse_frame()
        self.is_numeric = [dtype.kind in "iuf" for dtype in frame.dtypes]
        is_blank = frame[np.argmax(self.is_numeric)].isna().to_numpy(copy=True)  # a numeric column is fastest to test
        is_blank[is_blank] = frame[is_blank].isna().all(axis=1)
        self.blank_lines = self.line_numbers[is_blank]
        if is_blank.all():
            raise no_rows_error
        self.frame = frame[~is_blank] if is_blank.any() else frame
        self.drop_footer()

    def build_skip_settings(self) -> dict[str, object]:
        """Return the settings that record which lines were skipped and which sheet was read."""
        return {"skip_lines": sorted(self.skipped_lines), "sheet": self._table.sheet}

    def _parse_frame(self, dtype: type | None = None) -> pd.DataFrame:
        table = self._table
        path = table.path if max(table.comments, default=0) <= self._header_end else None
        try:
            with suppress_warnings(pd.errors.DtypeWarning):  # parsed again as text
                frame = pd.read_csv(
                    path or io.BytesIO(table.data),
                    skiprows=self._header_end,
                    sep=r"\s+" if table.separator == " " else table.separator,
                    decimal=self._decimal,
                    dtype=dtype,
                    header=None,
                    names=range(table.column_count),
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    keep_default_na=False,
                    na_values=[""],
                )
        except ValueError as error:
            if match := re.search(r"in line (\d+), saw (\d+)", str(error)):
                raise InputError(f"line {match[1]}: expected {table.column_count} columns, found {match[2]}") from None
            raise InputError(f"cannot parse the rows after line {self._header_end}: {error}") from None
        if not frame.index.equals(pd.RangeIndex(len(frame))):  # pandas makes the first row's extra cells an index
            counts = f"expected {table.column_count} columns, found {table.column_count + frame.index.nlevels}"
            raise InputError(f"line {self._header_end + 1}: {counts}; check the line for invisible characters")
        return frame

    @cached_property
    def _text_frame(self) -> pd.DataFrame:
        return self._parse_frame(object)

    @property
    def line_numbers(self) -> np.ndarray:
        return self.frame.index.to_numpy() + self._header_end + 1

    def drop_footer(self, label_columns: Sequence[int] = ()) -> None:
        """Drop trailing notes (a single multi-word cell) and totals rows with an empty cell in `label_columns`."""
        for _ in range(min(len(self.frame) - 1, _MAX_FOOTER_LINES)):
            row = self.frame.iloc[-1].dropna()
            first = str(row.iloc[0]).strip()
            is_note = len(row) == 1 and bool(re.match(r"[^-\d].* |\W+$", first)) and cells.is_text(first)
            if not (is_note or (SUMMARY_LABEL.fullmatch(first) and not set(label_columns) <= set(row.index))):
                return
            self.skipped_lines.add(int(self.line_numbers[-1]))
            self.frame = self.frame.iloc[:-1]

    def align_header(self, names: list[str]) -> list[str]:
        """Return `names`, shifted by one if each row starts with a unique label that has no header, as R writes it."""
        frame = self.frame
        if not 0 < len(names) < frame.shape[1] or frame[len(names)].hasnans or not frame[0].is_unique:
            return names
        return names if self.is_numeric[0] and (frame[0] % 1 > 0).any() else ["", *names]

    def factorize_columns(self, columns: Sequence[int]) -> tuple[np.ndarray, list[str]]:
        """Return codes [row, column] for `columns`, numbered by first appearance in each, and each code's text."""
        frame = self.frame[list(columns)]
        if not all(pd.api.types.infer_dtype(frame[column]) == "string" for column in columns):
            frame = self._text_frame.loc[frame.index, list(columns)]
        codes, unstripped = pd.factorize(np.concatenate([np.asarray(frame[column], object) for column in columns]))
        empty = [""] if codes.min() < 0 else []  # the code -1 selects it
        merged, texts = pd.factorize(np.array([*(text.strip() for text in unstripped), *empty], object))
        return merged[codes].reshape(len(columns), -1).T, texts.tolist()

    def parse_numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Parse `columns` into floats [row, column], with NaN for each non-numeric cell."""
        table = self._table
        frame = self.frame[list(columns)]
        # Between semicolons, 1.234 could have a thousands separator, unless another cell shows the decimal mark.
        is_ambiguous = table.separator == ";" and not table.decimal and self._decimal not in self._marks
        is_parsed = np.array([dtype.kind in ("iu" if is_ambiguous else "iuf") for dtype in frame.dtypes], bool)
        if is_parsed.all():
            return frame.to_numpy(float)
        values = np.empty(frame.shape)
        values[:, is_parsed] = parsed = frame.loc[:, is_parsed].to_numpy(float)
        codes, texts = self.factorize_columns(frame.columns[~is_parsed].tolist())
        fractions = (f"{x:.10g}".replace(".", self._decimal) for x in parsed[parsed != parsed.round()][:100])
        marks = {} if table.decimal else cells.find_decimal_marks([*texts, *fractions])
        if "." in marks and "," in marks:
            raise InputError(f"the table mixes decimal points ({marks['.']}) and decimal commas ({marks[',']})")
        if marks.keys() == {"?"} and ("," in marks["?"] or table.separator == ";"):
            raise InputError(f"{marks['?']} has an ambiguous separator; pass --set decimal=point or decimal=comma")
        decimal = table.decimal or ("," if "," in marks else ".")
        values[:, ~is_parsed] = np.array([cells.parse_number(text, decimal) for text in texts])[codes]
        return values

    def validate_cells(self, is_valid: np.ndarray, columns: Sequence[int], names: Sequence[str], expected: str) -> None:
        """Raise InputError for the first False in `is_valid` [row, column], and list the other invalid lines."""
        if is_valid.all():
            return
        row, index = np.argwhere(~is_valid)[0]
        codes, texts = self.factorize_columns([columns[index]])
        text = texts[codes[row, 0]]
        first, *others = self.line_numbers[~is_valid.all(axis=1)].tolist()
        message = f"line {first}: {names[index]} must be {expected}, but is {repr(text) if text else 'empty'}"
        if others:
            message += f" (see also line {validation.format_list(others)})"
        if not is_valid[:, index].any():
            message += f"; to ignore the column, pass --set skip={columns[index] + 1}"
        if not is_valid[row].any():
            message += f"; if the line is not a data row, pass --set skip_lines={first}"
        raise InputError(message)


def find_columns(names: object, labels: Sequence[str | int]) -> list[int]:
    """Return the column indices for `names` (from `skip` or `keep`), each one of `labels` or a 1-based index."""
    indices = []
    for name in map(str, validation.parse_names(names)):
        matches = [index for index, label in enumerate(labels) if str(label) == name]
        matches = matches or [index for index, label in enumerate(labels) if str(label).lower() == name.lower()]
        if not (matches or (name.isdecimal() and 0 < int(name) <= len(labels))):
            raise validation.build_name_error("column", name, map(str, labels))
        indices += matches or [int(name) - 1]
    return indices
