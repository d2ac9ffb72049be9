"""The result of `verify`: a verdict for each claim, with its counterexamples, tables and figures."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from samplecx.api.results.base import BaseResult, JsonObject
from samplecx.claims.decision import Finding
from samplecx.claims.description import describe_claim, describe_finding, describe_rate, format_number, format_quantity
from samplecx.claims.evidence import VerdictKind
from samplecx.claims.rates import Rate
from samplecx.claims.schema import Claim
from samplecx.errors import InputError
from samplecx.formatting import convert_to_json_value, escape_control_characters
from samplecx.storage.output_directory import OutputDirectory
lazy from samplecx.report.html import FigureFactory, write_report
lazy from samplecx.report.plots.bounds import create_bound_figures
lazy from samplecx.report.plots.claims import create_claim_figure, plot_claim, plot_slack
lazy from samplecx.report.plots.style import create_axes

_POINT_VERDICTS = (VerdictKind.VIOLATED, VerdictKind.HOLDS, VerdictKind.UNDECIDED, VerdictKind.NOT_APPLICABLE)
_FAILING = (VerdictKind.VIOLATED, VerdictKind.INCONSISTENT)
_PASSING = (VerdictKind.HOLDS, VerdictKind.CONSISTENT)
_PRECEDENCE = (*_FAILING, VerdictKind.UNDECIDED, *_PASSING)
_NESTED_POINT_KEYS = ("interval", "constants")


@dataclass(frozen=True)
class Counterexample:
    """A point or an exponent at which a claim fails."""

    text: str
    command: str | None  # None for a claim or a problem that was created in Python
    row: JsonObject
    finding: Finding | None = None

    def to_dict(self) -> JsonObject:
        return self.row | {"text": self.text, "command": self.command}


@dataclass(frozen=True, repr=False)
class Verdict:
    """The outcome of one claim, computed from its `findings` at each point or, for a rate, from its `rates`."""

    claim: Claim
    findings: tuple[Finding, ...]
    witnesses: tuple[Counterexample, ...] = ()  # one for each table under `over` in which the claim fails
    rates: tuple[Rate, ...] = ()
    replay_command: str | None = None

    id = property(lambda self: self.claim.id)

    @property
    def counts(self) -> dict[str, int]:
        """The number of points (for a rate claim, of exponents) with each verdict."""
        if self.claim.rate:
            return dict(Counter(str(rate.verdict) for rate in self.rates))
        counts = {str(kind): sum(finding.verdict == kind for finding in self.findings) for kind in _POINT_VERDICTS}
        return counts | {"vacuous": sum(finding.vacuous for finding in self.findings)}

    @property
    def verdict(self) -> VerdictKind:
        """The overall verdict, which is "holds" only if every applicable point holds."""
        return next(filter(self.counts.get, _PRECEDENCE), VerdictKind.NOT_APPLICABLE)

    @property
    def slack(self) -> dict[str, float] | None:
        """The minimum and the maximum ratio of the bound to the measurement."""
        ratios = [float(finding.bound_ratio) for finding in self.findings if finding.bound_ratio is not None]
        return {"least": min(ratios), "greatest": max(ratios)} if ratios else None

    @property
    def best_constant(self) -> float | None:
        """The minimum constant factor on an upper bound (maximum on a lower bound) consistent with every interval."""
        is_upper = self.claim.side == "upper"
        factors = [
            measured.low / bound.high if is_upper else measured.high / bound.low
            for measured, bound in ((finding.measured, finding.point.bound) for finding in self.findings)
            if measured and bound and bound.low > 0 and (is_upper or not measured.searched)
        ]
        best = float((max if is_upper else min)(factors, default=math.nan))
        return best if 0 < best < math.inf else None

    @property
    def witness(self) -> JsonObject | None:
        return self.witnesses[0].to_dict() if self.witnesses else None

    @property
    def command(self) -> str | None:
        """The shell command that reproduces the first counterexample or, if there is none, the whole claim."""
        return self.witnesses[0].command if self.witnesses else self.replay_command

    def format_slack(self) -> str:
        ratios = sorted(
            each.bound_ratio for each in self.findings if each.bound_ratio is not None and not self.claim.rate
        )
        return " to ".join(dict.fromkeys(format_number(ratio, 3) for ratio in ratios[:1] + ratios[-1:]))

    def format_summary(self) -> str:
        counts, verdict = self.counts, self.verdict
        if verdict == VerdictKind.NOT_APPLICABLE:
            return self.findings[0].evidence.message if self.findings else "no setting varies, so no exponent is fitted"
        if self.claim.rate:
            rates = [rate for rate in self.rates if rate.verdict == verdict]
            names = ", ".join(dict.fromkeys(rate.name for rate in rates))
            parts = [f"in {names}" if verdict == VerdictKind.CONSISTENT else str(rates[0])]
        else:
            point_count = len(self.findings) - counts[VerdictKind.NOT_APPLICABLE]
            parts = [f"at {counts[verdict]} of {point_count} {'points' if point_count > 1 else 'point'}"]
            extra_counts = ["vacuous"]
            if verdict == VerdictKind.UNDECIDED:
                parts.append(next(each.evidence.message for each in self.findings if each.verdict == verdict))
                extra_counts = [VerdictKind.HOLDS, "vacuous"]
            parts += [f"{name} at {counts[name]}" for name in extra_counts if counts[name]]
        return "; ".join([*parts, *self._iterate_caveats()])

    def _iterate_caveats(self) -> Iterator[str]:
        deciding_verdicts = {self.verdict, VerdictKind.FITTED} - {VerdictKind.UNDECIDED}
        findings = [finding for finding in self.findings if finding.verdict in deciding_verdicts]
        kinds = Counter(finding.evidence.kind for finding in findings)
        yield from filter(None, (kind.format_caveat(count) for kind, count in kinds.items()))
        assumptions = dict.fromkeys(finding.measured.assumption for finding in findings if finding.measured)
        yield from (f"if {assumption}" for assumption in assumptions if assumption)
        results = (x.result for x in findings if x.point.case and "step" not in dict(x.point.case.settings))
        if self.verdict in _PASSING and any(result and "step" in result.settings for result in results):
            yield "at the tuned step only"

    def to_dict(self) -> JsonObject:
        names = "id", "verdict", "slack", "best_constant", "witness", "counts", "command"
        values = {name: getattr(self, name) for name in names} | {"summary": self.format_summary()}
        values |= {"witnesses": self.witnesses, "exponents": [*map(describe_rate, self.rates)]}
        return convert_to_json_value(
            values | describe_claim(self.claim) | {"points": [*map(describe_finding, self.findings)]}
        )

    def __repr__(self) -> str:
        return escape_control_characters(f"{self.id}: {self.verdict} ({self.format_summary()})")

    def points(self) -> pd.DataFrame:
        """Return a table with one row for each point that was measured."""
        rows = [
            {"id": self.id, "side": self.claim.side, "quantity": self.claim.quantity, "part": finding.point.part.number}
            | {name: value for name, value in describe_finding(finding).items() if name not in _NESTED_POINT_KEYS}
            | {"own_settings": ", ".join(finding.point.computed_settings)}
            | {"witness": any(finding is each.finding for each in self.witnesses)}
            for finding in self.findings
            if finding.measured
        ]
        return pd.DataFrame(rows)

    def _collect_exponents(self) -> dict[tuple[int, str], float | None]:
        return {(x.findings[0].point.part.number, x.name): x.fitted.value if x.fitted else None for x in self.rates}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the bound against the measurements on `ax`, on a slice through the counterexample if there is one."""
        if (points := self.points()).empty:
            raise InputError(f"cannot plot claim {self.id!r}: no point was measured")
        return plot_claim(points, format_quantity(self.claim), self._collect_exponents(), ax)

    def create_figure(self) -> Figure | None:
        """Return a figure with a panel for each table and setting, or None if no point was measured."""
        if (points := self.points()).empty:
            return None
        return create_claim_figure(points, self.id, format_quantity(self.claim), self._collect_exponents())

    def create_landscape_figure(self) -> Figure | None:
        """For a stationary-point claim, return a figure of both objectives at the counterexample or the minimum n."""
        findings = [each.finding for each in self.witnesses if each.finding] or self.findings
        results = [finding.measured.detail for finding in findings if finding.measured and finding.measured.detail]
        return min(results, key=lambda result: result.n).plot(create_axes()).get_figure(root=True) if results else None


@dataclass(frozen=True, repr=False)
class SavedVerdict:
    """A `Verdict` loaded from the JSON object `saved`, without the problem objects that figures require."""

    id: str
    verdict: VerdictKind
    slack: dict[str, float] | None
    best_constant: float | None
    witness: JsonObject | None
    witnesses: tuple[JsonObject, ...]
    counts: dict[str, int]
    command: str | None
    saved: JsonObject

    def to_dict(self) -> JsonObject:
        return dict(self.saved)

    def __repr__(self) -> str:
        return escape_control_characters(f"{self.id}: {self.verdict} ({self.saved['summary']})")

    def points(self) -> pd.DataFrame:
        """Return a table with one row for each point that was measured."""
        claim = {name: self.saved[name] for name in ("id", "side", "quantity")}
        rows = [claim | point for point in self.saved["points"] if point["interval"]]
        return pd.DataFrame(rows).drop(columns=list(_NESTED_POINT_KEYS), errors="ignore")


@dataclass(frozen=True, eq=False, repr=False)
class Verdicts(BaseResult):
    """The verdicts on the claims of one `verify` call, in order and by id."""

    type_tag = "verdicts"

    claims: tuple[Verdict | SavedVerdict, ...]
    confidence: float  # the probability that all simulated verdicts of the run are correct
    seed: int

    def __getitem__(self, claim_id: str) -> Verdict | SavedVerdict:
        return {verdict.id: verdict for verdict in self.claims}[claim_id]

    def __iter__(self) -> Iterator[Verdict | SavedVerdict]:
        return iter(self.claims)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.claims))

    def _repr_html_(self) -> str:
        return self.to_frame()[["id", "verdict", "summary"]].to_html(index=False)

    @property
    def failures(self) -> list[Verdict | SavedVerdict]:
        return [verdict for verdict in self.claims if verdict.verdict in _FAILING]

    @property
    def computed_claims(self) -> list[Verdict]:
        """The verdicts that were computed in this process, which excludes those loaded from a file."""
        return [verdict for verdict in self.claims if isinstance(verdict, Verdict)]

    @classmethod
    def restore_fields(cls, saved: JsonObject) -> JsonObject:
        claims = []
        for claim in saved["claims"]:
            slack = claim["slack"] and {key: math.inf if x is None else x for key, x in claim["slack"].items()}
            claims.append(claim | {"slack": slack, "saved": claim})
        return saved | {"claims": claims}

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row for each claim."""
        return pd.DataFrame(
            {name: values[name] for name in ("id", "verdict")}
            | {f"{key}_slack": (verdict.slack or {}).get(key) for key in ("least", "greatest")}
            | {name: values[name] for name in ("best_constant", "summary")}
            | {"witness": verdict.witness and verdict.witness["text"], "replay": verdict.command}
            | {name: values[name] for name in ("source", "status", "formula")}
            for verdict, values in zip(self.claims, self.to_dict()["claims"], strict=True)
        )

    def points(self) -> pd.DataFrame:
        """Return a table with one row for each claim and measured point."""
        return pd.DataFrame([row for verdict in self.claims for row in verdict.points().to_dict("records")])

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the slack of each explicit claim on `ax`."""
        return plot_slack(self.to_frame(), ax)

    def figures(self) -> dict[str, Figure]:
        """Return figures by name: the explicit bounds on n* for each problem and estimator, then each claim."""
        if self.claims and not self.computed_claims:
            raise InputError("figures() is unavailable for verdicts loaded from a file; run verify again")
        figures = {name: figure for _, name, create in self._list_figure_factories() if (figure := create())}
        return self._create_overviews() | figures

    def _create_overviews(self) -> dict[str, Figure]:
        explicit = tuple(
            x for x in self.computed_claims if x.claim.quantity_definition.is_sample_size and not x.claim.rate
        )
        return create_bound_figures(Verdicts(explicit, self.confidence, self.seed).points())

    def _list_figure_factories(self) -> list[FigureFactory]:
        return [
            (verdict.id, verdict.id + suffix, create)
            for verdict in self.computed_claims
            for suffix, create in (("", verdict.create_figure), (".landscape", verdict.create_landscape_figure))
        ]

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Write the HTML report with its JSON, CSV, LaTeX, PNG and PDF files to `directory`, and return its path.

        If `directory` has a different report, file names use the first unused index: `report-1.html`, `figures-1/`.
        Verdicts that were loaded from a file write only the JSON.
        """
        if self.claims and not self.computed_claims:
            return super().save(directory)
        dialects = "mathml", "latex"
        formulas = {x.id: {key: describe_claim(x.claim, key) for key in dialects} for x in self.computed_claims}
        tables = {"verdicts": self.to_frame(), "points": self.points()}
        overviews, factories = self._create_overviews(), self._list_figure_factories()
        return write_report(OutputDirectory(Path(directory)), self.to_dict(), formulas, tables, overviews, factories)
