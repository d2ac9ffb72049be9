"""Assignment of an archive's variables to settings. A variable that is not read is reported in `skip`."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from samplecx import validation
from samplecx.errors import InputError
from samplecx.readers.archives import Archive

_MAX_SPARSE_SIZE = 10**8


class Rule(NamedTuple):
    """A rule that assigns to `setting` each variable whose name matches `pattern` and whose value passes `test`."""

    setting: str
    pattern: str
    test: Callable[[np.ndarray], object] | None = None
    ambiguity: str | None = None  # if set, a match rejects the file, because this describes what the variable could be


class Variables:
    """The variables of `archive`, except those in `skip`, with a record of which have been read."""

    def __init__(self, archive: Archive, skip: object, flags: re.RegexFlag = re.NOFLAG) -> None:
        self.archive = archive
        self.flags = flags  # for the patterns of names
        self.sources: dict[str, str] = {}  # setting -> the variable from which it was read
        skip_names = map(str, validation.parse_names(skip))
        skipped = [key for name in skip_names if "[" not in name for key in self.expand_name(name)]
        self.names = [name for name in archive if name not in skipped]
        self.used: set[str] = set()

    def expand_name(self, name: str) -> list[str]:
        """Return the variables that `name` matches: itself, else the fields of that struct, else fields so named."""
        if keys := [name] if name in self.archive else [key for key in self.archive if name in key.split(".")]:
            return keys
        raise validation.build_name_error("array", name, self.archive)

    def find_names(self, pattern: str, test: Callable[[np.ndarray], object] | None = None) -> list[str]:
        """Return the non-empty variables whose names match `pattern`. With `test`, they must be numeric and pass it."""
        names = []
        for name in (name for name in self.names if re.fullmatch(pattern, name.rpartition(".")[2], self.flags)):
            try:
                value = self.archive[name]()
                if (isinstance(value, list) or 0 not in value.shape) and (not test or test(self.read_array(name))):
                    names.append(name)
            except InputError:
                if not test:
                    raise
        return names

    def read_array(self, name: str) -> np.ndarray:
        """Return the variable `name` as a dense array. A cell array's matrices are stacked along the first axis."""
        value = self.archive[name]()
        parts = value if isinstance(value, list) else [value]
        if (size := max((math.prod(x.shape) for x in parts if hasattr(x, "toarray")), default=0)) > _MAX_SPARSE_SIZE:
            limit = f"the limit of {_MAX_SPARSE_SIZE:,}"
            raise InputError(f"the sparse matrix {name} has {size:,} elements, over {limit}; use a transition table")
        parts = [part.toarray() if hasattr(part, "toarray") else part for part in parts]
        return validation.validate_array(name, parts if isinstance(value, list) else parts[0], finite=False)

    def read_setting(self, setting: str, names: list[str]) -> Any:
        """Return the common value of the variables `names` as `setting`, or None if `names` is empty."""
        if not names:
            return None
        value, *others = map(self.read_array, names)
        if not all(np.array_equal(value.squeeze(), other.squeeze()) for other in others):
            choices = validation.format_list(names)
            raise InputError(f"the variables {choices} may each be {setting}; list all but one in --set skip=")
        self.used.update(names)
        self.sources[setting] = names[0]
        return value.item() if value.size == 1 else value

    def fill_settings(self, given: dict[str, Any], rules: Iterable[Rule]) -> dict[str, Any]:
        """Return `given` plus the file's values that match `rules`, with each variable name replaced by its value."""
        settings = {name: value for name, value in given.items() if value is not None}
        for name, value in settings.items():
            if isinstance(value, str) and value in self.archive:
                settings[name] = self.read_setting(name, [value])
        unset = [rule for rule in rules if rule.setting not in settings]
        for setting in dict.fromkeys(rule.setting for rule in unset):
            matches = (self.find_names(x.pattern, x.test) for x in unset if x.setting == setting and not x.ambiguity)
            if names := [name for match in matches for name in match if name not in self.used]:
                settings[setting] = self.read_setting(setting, names)
        for rule in (rule for rule in unset if rule.ambiguity and rule.setting not in settings):
            if names := [name for name in self.find_names(rule.pattern, rule.test) if name not in self.used]:
                remedy = f"if so, pass --set {rule.setting}=, and if not," if rule.setting else "to ignore it, pass"
                raise InputError(f"variable {names[0]} may be {rule.ambiguity}; {remedy} --set skip={names[0]}")
        return settings

    def build_skip_settings(self, *extra_names: str) -> dict[str, list[str]]:
        unused = [*(name for name in self.archive if name not in self.used), *extra_names]
        return {"skip": unused} if unused else {}
