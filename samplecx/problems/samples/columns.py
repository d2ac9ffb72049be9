"""Classification of a table's numeric columns into gradient coordinates and metadata, by name and then by value."""

import re
from collections.abc import Sequence

import numpy as np

# The patterns apply to a label's words, in lower case and joined by spaces.
_GRADIENT = re.compile(r".*\bgrad(s|ients?)?\b.*")
_NUMBERED = re.compile(r"(g )?\d+")
_STATISTIC = re.compile(r".*(?<!log )\b(norm|var|variance|std|mean|max|min|clip|steps?)\b(?!.*(weight|bias|scale)).*")
_QUALIFIED = r"(?!d )(.* )?({})( (mean|std|avg|min|max|total|sum|train|val|test|div|divergence))?"  # d_loss is a slope
_METRIC = re.compile(
    _QUALIFIED.format(
        "loss|rewards?|rew|returns?|accuracy|mse|entropy|kl|perplexity|norm|lr|learning rate|(episode|ep) len(gth)?|"
        "timestamp|(wall|elapsed|run) ?time|elapsed|fps"
    )
)
_POSSIBLE_METRIC = re.compile(_QUALIFIED.format("acc|cost|error|objective|score|epsilon|time|duration|seconds"))
_SAVED_INDEX = re.compile(r"#|unnamed( \d+)*|index|level \d")
_COUNTER = re.compile(
    r"(global |total )?(row|sample|example|episode|ep|rollout|draw|step|time ?step|time|iter|iteration|epoch|seed|"
    r"batch|run|trial|worker|env)?s? ?(id|no|nr|num|number|name)?|.*(idx|index)|[ijknt]"
)
_MIN_SORTED_ROWS = 8  # this many independent rows are sorted by chance once in 20,000 times
_MAX_COMPARED_ROWS = 1000


def classify_columns(values: np.ndarray, labels: Sequence[object], could_be_title: bool) -> tuple[np.ndarray, ...]:
    """Return masks of the columns of `values` that are metadata, and of those that may be metadata.

    An entry of `labels` that is not a str is a column index. With `could_be_title`, a metric name is inconclusive.
    """
    words = r"[A-Z]?[a-z]+|[^\W\d_]+|\d+|#"
    names = [" ".join(re.findall(words, label)).lower() if isinstance(label, str) else "" for label in labels]

    def match_names(pattern: re.Pattern[str]) -> np.ndarray:
        return np.array([bool(name and pattern.fullmatch(name)) for name in names], bool)

    is_metric, is_statistic = match_names(_METRIC) & (len(names) > 1), match_names(_STATISTIC)
    is_gradient = match_names(_GRADIENT) & ~(is_metric & is_statistic)  # grad_norm is a metric
    if is_gradient.sum() > 1:  # the header identifies which columns are coordinates
        return ~is_gradient, is_gradient & is_statistic
    is_integer = np.asarray(((values == np.round(values)) | np.isnan(values)).all(axis=0))
    has_fractions = not is_integer.all()
    has_siblings = len(names) > 1
    steps = np.diff(values[:_MAX_COMPARED_ROWS], axis=0)
    is_sorted = ((steps > 0).all(axis=0) | (steps < 0).all(axis=0)) & has_siblings & (len(values) >= _MIN_SORTED_ROWS)
    is_saved_index, is_numbered = match_names(_SAVED_INDEX), match_names(_NUMBERED)
    is_metadata = (is_metric & (not could_be_title)) | (is_saved_index & (is_integer | is_sorted))
    is_ambiguous = is_saved_index | is_metric | (is_sorted & (len(values) >= 2 * _MIN_SORTED_ROWS))
    is_ambiguous |= match_names(_POSSIBLE_METRIC) & has_siblings
    is_ambiguous |= ~is_numbered & (is_numbered.sum() > 1) | (is_gradient.any() and not could_be_title)
    for index in np.flatnonzero(is_integer):
        column = values[~np.isnan(values[:, index]), index]
        is_count = bool((column >= 0).all())
        has_counter_name = bool(names[index] and _COUNTER.fullmatch(names[index]))
        has_counter_name &= has_fractions or len(names[index]) > 1
        is_row_number = has_siblings and _is_row_counter(column, 3 if has_fractions else 2 * _MIN_SORTED_ROWS)
        is_metadata[index] |= (has_counter_name and is_count) or is_sorted[index] or is_row_number
        is_ambiguous[index] |= has_fractions and is_count and column.any()
    return is_metadata & ~is_gradient, is_ambiguous & ~is_metadata & ~is_gradient


def _is_row_counter(column: np.ndarray, min_rows: int) -> bool:
    """Return True if `column` increases by 1 and occasionally restarts, as the index of concatenated tables does."""
    is_increment = np.diff(column) == 1
    is_restart = ~is_increment & (column[1:] == column.min(initial=np.inf))
    return len(column) >= min_rows and all(is_increment | is_restart) and is_increment.sum() >= 2 * is_restart.sum()
