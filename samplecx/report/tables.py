"""CSV and LaTeX tables, in which the user's text is escaped so that it is never executed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from samplecx.formatting import escape_control_characters, format_number, format_settings
from samplecx.report.latex import escape_latex_text


def format_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def format_cell(value: object) -> object:
        value = format_settings(value) if isinstance(value, Mapping) else value
        if not isinstance(value, str):
            return value
        value = escape_control_characters(value, keep="\n")
        return f"'{value}" if re.match(r"\s*[=+\-@]", value) else value

    escaped = frame.map(format_cell).rename(columns=format_cell)
    return escaped.to_csv(index=False, float_format="%.8g", lineterminator="\n")


def format_latex_table(claims: Sequence[Mapping[str, Any]], formulas: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a longtable with a row for each claim. `formulas` has each claim's LaTeX formulas, by id."""
    lines = [r"\begin{longtable}{p{0.27\linewidth}p{0.38\linewidth}ll}"]
    lines.append(r"claim & formula & verdict & bound / measured \\ \hline \endhead")
    for claim in claims:
        slack = "" if claim["rate"] else " to ".join(dict.fromkeys(map(format_number, (claim["slack"] or {}).values())))
        statement = escape_latex_text(f"{claim['subject']} {claim['relation']}")
        statement += f" ${formulas[claim['id']]['formula']}$"
        lines.append(rf"{escape_latex_text(claim['id'])} & {statement} & {claim['verdict']} & {slack} \\")
    comments = ["% Needs the packages amssymb and longtable."]
    if not all(map(str.isascii, lines)):
        comments += [r"% Non-Latin text needs XeLaTeX or LuaLaTeX, and a font that has it: \setmainfont in fontspec."]
    return "\n".join([*comments, *lines, r"\end{longtable}", ""])
