"""A whole report as one page of blocks, from which each format for people is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from quantcli.api.report import Report
from quantcli.reports.blocks import Block, Facts, Note, Table
from quantcli.reports.views import (
    calibration,
    drift,
    embedding,
    fusion,
    gates,
    generation,
    inspection,
    program,
    summary,
    task,
)
from quantcli.reports.views.verdict import headline, last_line

# The facts that decide whether to ship come first, in this order. The minor ones are for -v.
_LEADING = (
    *("Agreement", "KL", "Perplexity", "Words", "Boxes", "Cosine", "Edits", "Sound"),
    *("Size", "Speed", "Prefill", "Decode", "CPU time", "Memory", "Load with"),
)
_MINOR = ("Model", "Models", "Fitted on", "Schemes")


@dataclass(frozen=True)
class Page:
    """`details` are for look-up: HTML shows them, and the terminal with -v."""

    title: str
    verdict: Note
    blocks: Sequence[Block]
    warnings: Sequence[Note] = ()
    details: Sequence[Block] = ()
    # The verdict in a few words, for a format that gives the whole of it last.
    headline: Note | None = None


def title_of(report: Report) -> str:
    return f"quantcli {report.command}: {PurePath(report.reference.path).name}"


def page_of(report: Report) -> Page:
    facts = task.facts(report.task, report.drift) if report.task else []
    facts += summary.facts(report)
    facts += generation.facts(report.generation) if report.generation else []
    facts += program.facts(report.program) if report.program else []
    work: list[Block] = []
    if report.embedding:
        work += embedding.blocks(report.embedding)
    if report.fusion:
        work += fusion.blocks(report.fusion)
    details: list[Block] = []
    if report.calibration:
        facts += calibration.facts(report.calibration)
        # Here tables and fusions are steps on the way.
        work, details = calibration.blocks(report.calibration, report.kernels), work
    if report.inspection:
        if report.command == "inspect":
            facts += inspection.facts(report.inspection)
            work += inspection.contents(report.inspection)
        work += inspection.quantization(report.inspection, report.kernels)
    if report.folder:
        rows = [[each.name, each.reason] for each in report.folder.left_out]
        work.append(Table("Left out of the folder", ["file", "reason"], rows, brief=0))
    measured = program.blocks(report)
    measured += task.blocks(report.task) if report.task and not report.program else []
    measured += generation.blocks(report.generation) if report.generation else []
    measured += drift.blocks(report.drift) if report.drift and not report.program else []
    is_about_a_result = report.command != "inspect"
    if is_about_a_result:
        facts.sort(key=lambda row: _LEADING.index(row[0]) if row[0] in _LEADING else len(_LEADING))
    lead = Facts(facts, _MINOR if is_about_a_result else ())
    return Page(
        title_of(report),
        last_line(report),
        [lead, *measured, *gates.blocks(report.gates, report.changes), *work],
        [Note(text, "bad" if text in report.alerts else "warn") for text in report.warnings],
        details,
        headline(report),
    )
