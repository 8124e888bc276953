"""The last line of a report: whether the result can be used, and where it is."""

from quantcli.api.report import Report
from quantcli.evaluate.latency import is_clearly_slower
from quantcli.evaluate.record import FLOOR
from quantcli.reports.blocks import Note, Tone, counted
from quantcli.targets import target_named


def last_line(report: Report) -> Note:
    failed = [gate.title for gate in report.gates if not gate.passed]
    asked = [gate for gate in report.gates if gate.gate != FLOOR]
    if failed:
        more = f" and {len(failed) - 2} more" if len(failed) > 2 else ""
        text = f"FAILED: {', '.join(failed[:2])}{more}."
    else:
        text = f"PASSED {counted(len(asked), 'gate')}." if asked else "Done."
    judgement, tone = _fitness(report)
    text += f" {judgement}" if judgement else ""
    if report.written and report.candidate:
        text += f" Wrote {report.candidate.path}" + (" (--keep-failed)." if failed else "")
    elif report.candidate and report.command not in ("compare", "replay"):
        text += " No model was written."
    return Note(text, tone)


def headline(report: Report) -> Note | None:
    judgement, tone = _fitness(report)
    return Note(judgement, tone) if judgement else None


def _fitness(report: Report) -> tuple[str, Tone]:
    """Whether the model is fit to ship, in plain words."""
    has_data = report.drift is not None and not report.drift.is_made_up
    if not report.passed or report.alerts:
        thin = " The evidence is too thin." if report.thin_evidence and has_data else ""
        return f"Not fit to ship.{thin}", "bad"
    if report.command == "inspect":
        return "", "good"
    reservations = []
    if report.thin_evidence and not has_data:
        reservations.append(
            "Accuracy was not measured, so the evidence is too thin; give data before you ship it."
        )
    elif report.thin_evidence:
        reservations.append("The evidence is too thin; give more data before you ship it.")
    elif report.warnings:
        reservations.append(f"Check {counted(len(report.warnings), 'warning')} before you ship it.")
    # A decoder spends its time on single tokens.
    latency = (report.generation and report.generation.decode) or report.latency
    if latency and is_clearly_slower(latency):
        reservations.append(f"It is slower than the original here, by {latency.ratio:.2f} times.")
    if report.models and report.command == "calibrate":
        reservations.append(
            "Check the program's answers with `quantcli replay` before you ship it."
        )
    if report.client and not reservations:
        return "Fit to ship as far as this CPU shows: it was never run in a browser.", "warn"
    if target := _target_not_run(report):
        if not reservations:
            return (
                f"Fit to ship as far as a simulation shows: it was never run on {target}.",
                "warn",
            )
        reservations.append(f"It was never run on {target}.")
    return (" ".join(reservations), "warn") if reservations else ("Fit to ship.", "good")


def _target_not_run(report: Report) -> str | None:
    name: str | None = report.config.get("target")
    provider = target_named(name).provider if name else None
    if provider is None or any(provider in ran.lower() for ran in report.placement or ()):
        return None
    return name
