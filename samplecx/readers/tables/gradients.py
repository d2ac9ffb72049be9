"""The reader of tables with one gradient estimate in each row, and optional label, index and metric columns."""

import re

import numpy as np

from samplecx import validation
from samplecx.errors import InputError
from samplecx.problems.samples.array import from_samples
from samplecx.problems.samples.columns import classify_columns
from samplecx.readers.base import ProblemBuilder
from samplecx.readers.tables import cells
from samplecx.readers.tables.gradient_header import find_header
from samplecx.readers.tables.parser import Table
from samplecx.readers.tables.rows import SUMMARY_LABEL, Rows, find_columns
from samplecx.readers.tables.transitions import REQUIRED_COLUMNS

_DATE = re.compile(r"\d\d:\d\d|\d+([-/.])\d\d?\1\d\d")
_MALFORMED_NUMBER = re.compile(r"\d[.,]\d|[][()]|^[^a-z]*\d[^a-z]*$", re.IGNORECASE)  # such as [0.5 or tensor(0.5)
_SAMPLED_ROW_COUNT, _SAMPLED_LABEL_COUNT = 10_000, 200


def read_gradients(table: Table, header: object, skip: object, keep: object) -> ProblemBuilder:
    """Read the estimates in `table`. `header`, `skip` and `keep` are the user's settings of those names."""
    _reject_split_decimals(table)
    has_header = None if header is None else validation.validate_bool("header", header)
    header_lines, first_line = find_header(table, has_header)
    header_end = header_lines[-1].number if header_lines else 0  # a line of empty cells after it may be a row
    has_titles = any(header_end < line.number < first_line for line in table.head)
    rows = Rows(table, first_line - 1 if has_titles else header_end, header_lines)
    names = rows.align_header(header_lines[0].cells) if header_lines else []
    labels = [name or index + 1 for index, name in enumerate(names + [""] * (rows.frame.shape[1] - len(names)))]
    present = [index for index, count in enumerate(rows.frame.count()) if count or isinstance(labels[index], str)]
    skipped = find_columns(skip, labels)
    kept = present if validation.parse_names(keep) == ["all"] else find_columns(keep, labels)
    numeric = sorted(set(present) - set(skipped))
    numeric = [index for index in numeric if rows.is_numeric[index] or not _is_label_column(rows, index)]
    values = rows.parse_numbers(numeric)
    if header is None and not keep:
        _reject_transition_table(values[:: 1 + len(values) // _SAMPLED_ROW_COUNT])
    first_name = next((index for index, name in enumerate(names) if name), 0)  # pandas writes no name above its index
    could_be_title = bool(names) and (header_lines[0].number in table.comments or len(names) <= present[-1])
    numeric_labels = ["index" if index < first_name else labels[index] for index in numeric]
    is_metadata, is_ambiguous = classify_columns(values, numeric_labels, could_be_title)
    is_kept = np.isin(numeric, kept)
    if ambiguous := [str(labels[index]) for index in np.compress(is_ambiguous & ~is_kept, numeric)]:
        listed = ",".join(ambiguous[:20])
        remedy = f"--set skip={listed} or keep={listed}"
        raise InputError(f"column {listed} may be a coordinate or metadata; pass {remedy}")
    if not (columns := np.compress(is_kept | ~is_metadata, numeric).tolist()):
        raise InputError(f"the table has no gradient column, and no transition table header ({REQUIRED_COLUMNS})")
    values = values if columns == numeric else values[:, is_kept | ~is_metadata]
    unused = sorted(set(present) - set(columns))
    rows.validate_cells(np.isfinite(values), columns, [f"column {labels[x]}" for x in columns], "a finite number")
    _reject_non_estimate_rows(table, rows, unused)
    has_numeric_header = header_lines and not any(map(cells.is_text, header_lines[-1].cells))
    report = {
        "skip": [labels[index] for index in unused],
        "header": bool(has_numeric_header),
        **rows.build_skip_settings(),
    }
    return ProblemBuilder(from_samples(values).with_truth, ["truth"], "gradient estimates", report)


def _is_label_column(rows: Rows, column: int) -> bool:
    codes, texts = rows.factorize_columns([column])
    sample = [texts[code] for code in codes[:: 1 + len(codes) // _SAMPLED_LABEL_COUNT, 0]]
    sample = [text for text in sample if not cells.is_missing_value(text)]
    is_label = (_DATE.search(text) or (cells.is_text(text) and not _MALFORMED_NUMBER.search(text)) for text in sample)
    return bool(sample) and all(is_label)


def _reject_non_estimate_rows(table: Table, rows: Rows, unused: list[int]) -> None:
    """Reject `rows` that include a summary row, or a line of empty cells, which pandas writes for a row of NaN."""
    for column in (column for column in unused if not rows.is_numeric[column]):
        codes, texts = rows.factorize_columns([column])
        for code in (code for code, text in enumerate(texts) if SUMMARY_LABEL.fullmatch(text)):
            if len(numbers := rows.line_numbers[codes[:, 0] == code]) == 1:
                raise InputError(f"line {numbers[0]} summarises other rows; pass --set skip_lines={numbers[0]}")
    if not unused and (blank := rows.blank_lines[rows.blank_lines < rows.line_numbers[-1]].tolist()):
        lines = table.data.split(b"\n")
        if empty := ",".join(str(number) for number in blank if lines[number - 1].strip(b" \r")):
            raise InputError(f"line {empty[:80]} may be a row of NaN; to ignore it, list it in --set skip_lines=")


def _reject_split_decimals(table: Table) -> None:
    """Reject `table` if its comma-separated integers may be decimal-comma numbers: 0,25 is one value or two."""
    rows = [line.cells for line in table.head if all(map(cells.is_integer, line.cells))]
    if table.separator != "," or table.decimal or table.is_workbook or 2 * len(rows) <= len(table.head):
        return
    width = max(map(len, rows))
    fractions = [cell for row in rows for cell in row[1::2]]
    has_names = [len(line.cells) for line in table.head if not all(map(cells.is_integer, line.cells))][-1:] == [width]
    has_long_fractions = width % 2 == 0 and any(re.match(r"0\d|\d{3}", cell) for cell in fractions)
    if not has_names and (width == 2 or has_long_fractions) and all(map(str.isdecimal, fractions)):
        example = ",".join(max(rows, key=len)[:2])
        remedy = "decimal=comma" if width == 2 else "save the file with semicolons as separators"
        raise InputError(f"{example} may be one number or two; for two, pass --set decimal=point; for one, {remedy}")


def _reject_transition_table(values: np.ndarray) -> None:
    """Reject `values` that resemble a transition table: few columns, two of state indices and one of probabilities."""
    if 4 <= values.shape[1] <= 7 and np.isfinite(values).all():
        low, high = values.min(axis=0), values.max(axis=0)
        is_integer = (values == values.round()).all(axis=0)
        is_probability = (low > 0) & (high <= 1)
        if ((low >= 0) & is_integer & ~is_probability).sum() >= 2 and is_probability.any():
            raise InputError(
                "the file has index and probability columns like a transition table, but no header "
                f"({REQUIRED_COLUMNS}); add one, or pass --set keep=all if the rows are gradient estimates"
            )
