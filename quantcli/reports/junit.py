"""JUnit XML, which CI systems show as test results: one case for each gate."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from quantcli.api.report import Report
from quantcli.evaluate.record import Verdict
from quantcli.reports.blocks import as_cell, visible
from quantcli.reports.views import summary, task
from quantcli.reports.views.gates import finding
from quantcli.reports.views.verdict import last_line
from quantcli.system.seals import BLANK


@dataclass(frozen=True)
class Case:
    """One check, which passed unless it has a failure or an error."""

    name: str
    failure: str | None = None
    error: str | None = None
    output: str = ""
    seconds: float | None = None
    """By default an equal share of what the suite's other cases leave of its time."""


@dataclass(frozen=True)
class Suite:
    name: str
    cases: Sequence[Case]
    seconds: float = 0.0
    warnings: Sequence[str] = ()
    output: Sequence[str] = ()


def suite_of(report: Report, name: str) -> Suite:
    """A run without gates is one case, since CI systems take an empty file for a fault."""
    cases = [case_of(gate) for gate in report.gates]
    facts = [
        *(task.facts(report.task, report.drift) if report.task else ()),
        *summary.facts(report),
    ]
    output = [*(f"{label}: {as_cell(x).text}" for label, x in facts), last_line(report).text]
    return Suite(name, cases or [Case(report.command)], report.seconds, report.warnings, output)


def case_of(gate: Verdict) -> Case:
    """A gate, with its figures whether it passed or not."""
    return Case(gate.title, None if gate.passed else finding(gate), output=finding(gate))


def render(suites: Sequence[Suite]) -> str:
    """The document. `visible` also removes the characters that XML 1.0 cannot hold."""
    every = [case for suite in suites for case in suite.cases]
    root = Element("testsuites", _totals("quantcli", every, sum(suite.seconds for suite in suites)))
    for suite in suites:
        parent = SubElement(root, "testsuite", _totals(suite.name, suite.cases, suite.seconds))
        left = max(suite.seconds - sum(case.seconds or 0 for case in suite.cases), 0)
        share = left / max(sum(case.seconds is None for case in suite.cases), 1)
        for case in suite.cases:
            _add_case(parent, case, suite.name, share if case.seconds is None else case.seconds)
        if suite.output:
            SubElement(parent, "system-out").text = "\n".join(map(visible, suite.output))
        if suite.warnings:
            SubElement(parent, "system-err").text = "\n".join(map(visible, suite.warnings))
    indent(root)
    body = tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n<!-- {BLANK} -->\n'


def _add_case(parent: Element, case: Case, suite: str, seconds: float) -> None:
    element = SubElement(
        parent, "testcase", name=visible(case.name), classname=visible(suite), time=f"{seconds:.3f}"
    )
    for tag, text in (("failure", case.failure), ("error", case.error)):
        if text is not None:
            lines = [visible(line) for line in text.splitlines()] or [""]
            SubElement(element, tag, message=lines[0]).text = "\n".join(lines)
    if case.output:
        SubElement(element, "system-out").text = visible(case.output)


def _totals(name: str, cases: Sequence[Case], seconds: float) -> dict[str, str]:
    return {
        "name": visible(name),
        "tests": str(len(cases)),
        "failures": str(sum(case.failure is not None for case in cases)),
        "errors": str(sum(case.error is not None for case in cases)),
        "skipped": "0",
        "time": f"{seconds:.3f}",
    }
