"""Detection of the header of a table of gradients, by three rules.

1. The data starts at the first line that has numbers in the numeric columns.
2. The last line above it with a name for nearly every column is the header. Other lines above it are titles.
3. Leading lines of numbers that differ in type from later rows may also be column names. They are if pandas or R writes
   names in that format, and are ambiguous otherwise.
"""

from collections import Counter
from statistics import median_high
from typing import NamedTuple

import numpy as np

from samplecx import validation
from samplecx.errors import InputError
from samplecx.readers.tables.cells import is_integer, is_text, parse_number
from samplecx.readers.tables.parser import Line, Table

_SAMPLED_COLUMN_COUNT = 50
_MIN_ROWS_TO_COMPARE = 5
_MAX_HEADER_LEVELS = 4


class _Layout(NamedTuple):
    """The cell count of a typical row, and the indices of the columns that are numeric in most rows."""

    width: int
    columns: list[int]

    def select_cells(self, line: Line) -> list[str]:
        """Return the non-empty cells of `line` in the numeric columns."""
        return [line.cells[index] for index in self.columns if index < len(line.cells) and line.cells[index]]


def find_header(table: Table, has_header: bool | None) -> tuple[list[Line], int]:
    """Return the header of `table`, with one line per level of names, and the line number of the first data row."""
    lines = [line for line in table.head if line.number not in table.comments]
    layout = _infer_layout([line.cells for line in lines[len(lines) // 2 :]])
    if not (rows := _find_data_rows(layout, lines)):
        raise InputError(f"lines 1 to {table.head[-1].number} contain no numeric row of gradients or transitions")
    header = _find_text_header(layout, table.head, rows[0])
    is_ambiguous = header and header[0].number not in table.comments and _is_likely_data_row(layout, header[0])
    if is_ambiguous and not _resolve_header(has_header, header[0]):
        return [], header[0].number
    if has_header is not False and len(rows) > 1:
        levels = _find_integer_levels(layout, rows)
        if header and levels and (has_header or _is_multilevel_header(layout, header[0], levels, rows)):
            return header + levels, rows[len(levels)].number
        if not (header and rows[0].cells[0]) and (has_header or _has_numeric_header(layout, levels, rows)):
            return rows[:1], rows[1].number
    return header, rows[0].number


def _infer_layout(sample: list[list[str]]) -> _Layout:
    numeric = (i for row in sample for i, x in enumerate(row[:_SAMPLED_COLUMN_COUNT]) if x and not is_text(x))
    columns = sorted(index for index, count in Counter(numeric).items() if 2 * count > len(sample))
    return _Layout(median_high(map(len, sample or [[]])), columns)


def _find_data_rows(layout: _Layout, lines: list[Line]) -> list[Line]:
    """Return `lines` from the first numeric row on, or an empty list if there is no such row."""
    number_counts = [0 if any(map(is_text, cells)) else len(cells) for cells in map(layout.select_cells, lines)]
    if not layout.columns or len(layout.columns) not in number_counts:
        return []
    start = number_counts.index(len(layout.columns))
    while start and number_counts[start - 1]:
        start -= 1  # a row with empty cells is data too, and is rejected later
    return lines[start:]


def _find_text_header(layout: _Layout, lines: list[Line], first_row: Line) -> list[Line]:
    """Return the last line of column names above `first_row` as a list, which is empty if there is none."""
    header = [line for line in lines if line.number < first_row.number and _has_column_names(layout, line)][-1:]
    has_default_names = _is_index_sequence(first_row.cells) and len(layout.columns) > 1
    is_title = header and has_default_names and header[0].number + 1 < first_row.number
    return [] if is_title else header


def _has_column_names(layout: _Layout, line: Line) -> bool:
    cells = layout.select_cells(line)
    if len(line.cells) < layout.width and not all(is_text(cell) or is_integer(cell) for cell in cells):
        return False  # a title such as gamma,0.9
    name_count = sum(map(bool, line.cells))
    min_name_count = max(min(len(layout.columns), 2), len(layout.columns) - 1)
    skips_index = name_count > 1 and len(line.cells) == layout.width and all(line.cells[-name_count:])
    return any(map(is_text, cells)) and (min_name_count <= name_count <= layout.width + 1 or skips_index)


def _is_likely_data_row(layout: _Layout, line: Line) -> bool:
    """Return True if the numbers in `line`, which also contains text, suggest a data row with a typo."""
    numbers = [cell for cell in layout.select_cells(line) if not is_text(cell)]
    return not _is_index_sequence(line.cells) and (
        2 * len(numbers) > len(layout.columns) or not all(map(is_integer, numbers))
    )


def _find_integer_levels(layout: _Layout, rows: list[Line]) -> list[Line]:
    """Return the all-integer `rows` if they precede all other rows and are few enough to be header levels."""
    integer_rows = [row for row in rows if all(map(is_integer, layout.select_cells(row)))]
    level_count = min(len(integer_rows), _MAX_HEADER_LEVELS, len(rows) - 1)
    return integer_rows if integer_rows == rows[:level_count] else []


def _is_multilevel_header(layout: _Layout, header: Line, levels: list[Line], rows: list[Line]) -> bool:
    """Return True if `levels` make the names in `header` unique, as 0,1,0 below w,w,b. Raise if it is ambiguous."""
    names = set(zip(header.cells, *(line.cells for line in levels), strict=False))
    if len(set(header.cells)) < len(names) == len(header.cells):
        return True
    values = [float(cell) for line in levels for cell in layout.select_cells(line)]
    differs_from_rows = len(rows) - len(levels) >= _MIN_ROWS_TO_COMPARE and min(values) >= 0 and any(values)
    return differs_from_rows and bool(rows[0].cells[0]) and _resolve_header(None, rows[0])


def _has_numeric_header(layout: _Layout, levels: list[Line], rows: list[Line]) -> bool:
    """Return True if the first of `rows` is a header as pandas or R writes it. Raise if it is ambiguous."""
    first, *rest = rows
    is_range = _is_index_sequence(first.cells)
    is_only_integer_row = levels == [first]
    has_unnamed_index = not first.cells[0] and 0 in layout.columns
    if has_unnamed_index and (is_range or all(is_integer(row.cells[0]) for row in rest)):
        return True
    if is_range and is_only_integer_row:
        return True
    numbers = layout.select_cells(first)
    differs_from_rows = (
        is_range or (is_only_integer_row and len(set(numbers)) > 1) or _is_increasing_grid(numbers, rest)
    )
    return differs_from_rows and _resolve_header(None, first)


def _resolve_header(has_header: bool | None, line: Line) -> bool:
    """Return `has_header`, the user's `header` setting. Raise InputError for the ambiguous `line` if it is None."""
    if has_header is None:
        text = validation.format_list(line.cells)
        raise InputError(f"line {line.number} ({text}) may be a header or data; pass --set header=true or false")
    return has_header


def _is_index_sequence(row: list[str]) -> bool:
    """Return True if the numbers in `row` are 0, 1, 2, … or 1, 2, 3, …, the default column names of pandas and R."""
    numbers = sorted(float(cell) for cell in row if is_integer(cell))
    start = 1 if len(numbers) > 1 and numbers[0] == 1 else 0
    is_range = bool(numbers) and numbers == list(range(start, start + len(numbers)))
    return is_range and all(is_text(cell) for cell in row if cell and not is_integer(cell))


def _is_increasing_grid(names: list[str], rows: list[Line]) -> bool:
    """Return True if `names` increase, either in equal steps or with fewer digits than `rows`, like a time grid."""
    steps = np.diff([parse_number(name.replace(",", "."), ".") for name in names])
    if len(rows) < _MIN_ROWS_TO_COMPARE or not (steps.size and (steps > 0).all()):
        return False
    is_shorter = max(map(len, names)) + 1 < min(max(map(len, row.cells)) for row in rows)
    return is_shorter or (steps.size > 1 and np.ptp(steps) < 1e-6 * steps[0])
