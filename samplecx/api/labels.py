"""The labels that state what a result guarantees. docs/guarantees.md defines them."""

from enum import StrEnum


class Label(StrEnum):
    CERTIFIED = "certified"
    CONDITIONAL = "conditional"
    PARTIAL = "partial"
    PREDICTED = "predicted"
    UNREACHABLE = "unreachable"

    __repr__ = str.__repr__
