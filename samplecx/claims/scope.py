"""Name resolution for a claim's formulas at one point."""

from collections.abc import Iterable, Mapping

import numpy as np

from samplecx import validation
from samplecx.claims.formulas import interval_arithmetic
from samplecx.claims.formulas.interval_arithmetic import Enclosure, evaluate_on_columns
from samplecx.claims.formulas.parser import MATH_CONSTANTS, Condition, Formula, UndefinedValueError, mp
from samplecx.claims.quantities.constants import PROBLEM_CONSTANTS, Constant, ProblemConstants
from samplecx.claims.quantities.context import Column
from samplecx.claims.quantities.variables import VARIABLE_NAMES, SampleFormula, is_sample_variable
from samplecx.claims.schema import Claim
from samplecx.errors import InputError
from samplecx.problems.builtin.registry import BUILTIN_PROBLEMS


class Scope:
    """A namespace with this lookup order: the point's values, `let`, the problem's settings, the constants."""

    def __init__(self, claim: Claim, values: Mapping[str, object], constants: ProblemConstants) -> None:
        self.claim = claim
        self.constants = constants
        self.used_constants: dict[str, Constant] = {}
        problem = constants.context.problem
        settings: Mapping[str, object] = {**problem.settings, **problem.estimator_settings}
        if claim.in_catalog and problem.name not in BUILTIN_PROBLEMS:  # the user's L or d is not the paper's
            reserved = (claim.let.keys() | PROBLEM_CONSTANTS.keys()) & problem.settings.keys()
            values, settings = ({k: x for k, x in table.items() if k not in reserved} for table in (values, settings))
        if "sigma" in settings:
            settings = {**settings, "noise": settings["sigma"]}
        self._lets = {name: formula for name, formula in claim.let.items() if name not in values}
        given = {name: x for name, x in settings.items() if name not in self._lets} | dict(values)
        numbers = {name: x for name, x in given.items() if isinstance(x, int | float | mp.mpf)}
        self._values = {name: Enclosure.from_exact(x) for name, x in numbers.items()}
        self._let_dependencies: dict[str, set[str]] = {}

    def validate_names(self, parameter_names: Iterable[str]) -> None:
        """Raise `InputError` for an unknown name, a circular `let`, or a sample variable outside `of`."""
        visible = [*self._values, *self._lets, *parameter_names, *PROBLEM_CONSTANTS, *MATH_CONSTANTS]
        for name in sorted(self.claim.variables.difference(visible)):
            if not (self.claim.of and is_sample_variable(name)):
                known = [*visible, *VARIABLE_NAMES] if self.claim.of else visible
                raise validation.build_name_error("variable", name, known)
        for formula in self._lets.values():
            self._find_dependencies(formula)
        formulas: list[Formula | Condition] = [self.claim.bound, *self.claim.assume]
        if sampled := set().union(*map(self._find_sample_names, formulas)):
            raise InputError(f"variable {min(sampled)} is a sample variable, so it can appear only in `of`")

    def _find_dependencies(self, formula: Formula | Condition, path: tuple[str, ...] = ()) -> set[str]:
        """Return the names that `formula` reads, directly or through `let`. `path` has the enclosing `let` names."""
        names = set(formula.variables)
        for name in formula.variables & self._lets.keys():
            if name in path:
                raise InputError(f"circular definition under [claim.let]: {' -> '.join([*path, name])}")
            if name not in self._let_dependencies:
                self._let_dependencies[name] = self._find_dependencies(self._lets[name], (*path, name))
            names |= self._let_dependencies[name]
        return names

    def _find_sample_names(self, formula: Formula | Condition) -> set[str]:
        return set(filter(is_sample_variable, self._find_dependencies(formula))).difference(self._values, self._lets)

    def __getitem__(self, name: str) -> Enclosure:
        if name not in self._values:
            if name in self._lets:
                self._values[name] = self.enclose_formula(self._lets[name])
            elif name in MATH_CONSTANTS:
                return Enclosure.from_exact(+getattr(mp, name))
            elif name not in PROBLEM_CONSTANTS:
                raise UndefinedValueError(f"variable {name} is undefined at this point")
            else:
                self.used_constants[name] = constant = self.constants[name]
                if not abs(constant.estimate) < np.inf:
                    raise UndefinedValueError(f"constant {name} could not be measured, got {constant.estimate}")
                self._values[name] = Enclosure(value=constant.estimate, low=constant.low, high=constant.high)
        return self._values[name]

    def enclose_formula(self, formula: Formula) -> Enclosure:
        return interval_arithmetic.compute_enclosure(formula, {name: self[name] for name in sorted(formula.variables)})

    def check_hypotheses(self, skipped_name: str = "") -> tuple[str | None, str | None]:
        """Return messages on the first false and the first undecided hypothesis that does not read `skipped_name`."""
        undecided_reason = None
        for condition in (each for each in self.claim.assume if skipped_name not in self._find_dependencies(each)):
            try:
                is_true = interval_arithmetic.evaluate_condition(condition, self.enclose_formula)
            except UndefinedValueError:
                is_true = None
            if is_true is False:
                description = condition.text in PROBLEM_CONSTANTS and PROBLEM_CONSTANTS[condition.text].description
                return f"{condition.text}{f' ({description})' if description else ''} does not hold", None
            if is_true is None and not undecided_reason:
                undecided_reason = f"{condition.text} could not be decided"
        return None, undecided_reason

    def bind_sample_formula(self, formula: Formula) -> SampleFormula | None:
        """Return `formula` as a function of its sample variables, or None if it has none."""
        if not (sampled := self._find_sample_names(formula)):
            return None
        names = sorted(self._find_dependencies(formula) - sampled)
        bindings = tuple((name, self._lets[name].text if name in self._lets else self[name]) for name in names)
        return SampleFormula((formula.text, bindings), sampled, lambda x: self._evaluate_on_samples(formula, dict(x)))

    def _evaluate_on_samples(self, formula: Formula, columns: dict[str, Column]) -> Column:
        def get_column(name: str) -> Column:
            if name not in columns and name in self._lets and self._find_sample_names(self._lets[name]):
                columns[name] = evaluate_on_columns(self._lets[name].expression, get_column)
            elif name not in columns and not self[name].is_exact:
                raise InputError(f"{name} is not exact, so it cannot appear in `of`; move it to upper or lower")
            return columns[name] if name in columns else Column.from_exact(np.array(float(self[name].value)))

        return evaluate_on_columns(formula.expression, get_column)
